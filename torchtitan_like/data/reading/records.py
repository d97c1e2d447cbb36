"""The fields of a record, as people name and store them."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

Record = dict[str, Any]
QUESTION_PARTS = {
    *("question", "query", "problem", "instruction", "input", "context", "choices", "options", "hint", "table"),
    *("passage", "passages", "article", "paragraph", "story", "document", "background", "premise", "hypothesis"),
}
"""Fields without which a question loses its sense, however short they are."""
_SENTENCE = re.compile(r"\s\S+[.?!][\"')]?$|[\u3002\uff1f\uff01]|^(\S+\s+){7}\S")


def find_field(wanted: str, names: Collection[str]) -> str | None:
    """Return the name that is `wanted`, or else the only one that is so in another letter case."""
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().lower() == wanted.lower()]
    return alike[0] if len(alike) == 1 else None


def look_up(value: Any, path: str) -> Any:
    """Return a field, where `a.b` is `b` inside `a` and a number indexes a list. Raise `KeyError` if none."""
    if isinstance(value, dict) and (name := find_field(path, value)) is not None:
        return value[name]
    if isinstance(value, list) and path.isdecimal() and int(path) < len(value):
        return value[int(path)]
    outer, dot, inner = path.partition(".")
    if not dot:
        raise KeyError(path)
    return look_up(parsed(look_up(value, outer)), inner)


def value_of(record: Record, path: str) -> Any:
    try:
        return look_up(record, path)
    except KeyError:
        return None


def image_fields(names: Collection[str]) -> list[str]:
    return [name for name in names if name.strip().lower() in ("image", "images")]


def unfolded(record: Record, path: str) -> list[Record]:
    """Make a record of each item that a `*` in the path stands for, with the path as one of its fields."""
    if "*" not in path or find_field(path, record):
        return [record]
    *outer, last = (part.strip(".") for part in path.split("*"))
    items: list[Any] = [record]
    for part in outer:
        holders = [parsed(value_of(item, part)) if part else item for item in items]
        if not all(isinstance(holder, list | dict) for holder in holders):
            return [record]
        items = [item for holder in holders for item in (holder.values() if isinstance(holder, dict) else holder)]
    return [(item if isinstance(item, dict) else {}) | {path: value_of(item, last) if last else item} for item in items]


def renamed(record: Record, names: Mapping[Any, str]) -> Record:
    """Return a record with its fields under their usual names, given what this source calls them."""
    own = {find_field(name, record) for name in (*names, *names.values())}
    others = {key: value for key, value in record.items() if key not in own}
    return others | {usual: value_of(record, name) for usual, name in names.items()}


def parsed(value: Any) -> Any:
    """Parse a list or object that is stored as JSON text, as tables store mixed shapes. Anything else stays."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) and value.lstrip()[:1] in "[{" else value
    except (ValueError, RecursionError):
        return value


def is_turn(value: Any) -> bool:
    names = {key.lower() for key in value} if isinstance(value, dict) else set()
    return bool(names & {"role", "from"} and names & {"content", "value", "tool_calls"})


def list_fields(names: Collection[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"


def field_paths(record: Record) -> list[str]:
    """List the fields as `text_field` names them, down to the second level."""
    inner = {key: value if isinstance(value, dict) and value else None for key, value in record.items()}
    return [f"{key}.{name}" if name else key for key, names in inner.items() for name in names or [""]]


def shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:40]


def unread_texts(record: Record, read: Collection[str]) -> list[str]:
    """Return the fields that look like part of an example, and whose text is not among those `read`.

    An id, a category or a score is no such field.
    """
    found, whole = [], "\n".join(read)
    for name, value in record.items():
        items = listed if isinstance(listed := parsed(value), list) else [value]
        texts = [item.strip() for item in items if isinstance(item, str)]
        if name.strip().lower() in QUESTION_PARTS:
            texts = [str(item).strip() for item in items if item is not None]
        elif not any(map(_SENTENCE.search, texts)):
            continue
        is_formatted_copy = len(texts) == 1 and all(part.strip() in texts[0] for part in read)
        if not is_formatted_copy and not all(text in whole for text in texts):
            found.append(name)
    return found
