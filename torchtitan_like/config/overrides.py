"""`--section.key value` on the command line."""

from collections.abc import Sequence
from typing import Any, get_args, get_origin

import tomli
from pydantic import BaseModel

from torchtitan_like.config.keys import annotation_of, is_a, table_of
from torchtitan_like.config.section import alternatives
from torchtitan_like.errors import ConfigError

MAX_NESTING = 32


def split_flags(arguments: Sequence[str]) -> list[tuple[str, str | None]]:
    """Return the dotted key and the text of each flag. The text is None when the flag stands alone."""
    flags: list[tuple[str, str | None]] = []
    for argument in arguments:
        if argument.startswith("--"):
            key, equals, text = argument[2:].partition("=")
            flags.append((key.replace("-", "_"), text if equals else None))
        elif flags and flags[-1][1] is None:
            flags[-1] = (flags[-1][0], argument)
        else:
            raise ConfigError(f"unexpected argument {argument[:200]!r}; write overrides as --section.key value")
    return flags


def parse_flag(schema: type[BaseModel], key: str, text: str | None) -> tuple[str, Any]:
    """Return the key and the value that one flag means. None puts a setting back to its default."""
    *tables, name = key.split(".")
    if text is None and name.startswith("no_"):
        name, text = name.removeprefix("no_"), "false"
    key, annotation = ".".join([*tables, name]), annotation_of(schema, [*tables, name])
    if text is not None:
        return key, _parse_value(text, annotation)
    if annotation is Any or is_a(annotation, bool):
        return key, True
    raise ConfigError(f"--{key} needs a value")


def _parse_value(text: str, annotation: Any) -> Any:
    kinds = alternatives(annotation)
    if type(None) in kinds and text.lower() == "none":
        return None
    if str in kinds and not (is_a(annotation, list) and text.startswith("[")):
        return text
    if is_a(annotation, list) and not text.startswith("[") and not table_of(annotation):
        item = next(get_args(kind)[0] for kind in kinds if get_origin(kind) is list)
        return [_parse_value(part.strip(), item) for part in text.split(",") if part.strip()]
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        (value,) = tomli.loads(f"value = {text}").values()
    except (ValueError, RecursionError):
        pass
    else:
        if isinstance(value, bool | int | float | str | list | dict) and "#" not in text.split('"')[0]:
            return value
    try:
        return float(text)  # `.5` and `007`, which TOML lacks
    except ValueError:
        return text


def set_key(raw: dict[str, Any], key: str, value: Any) -> None:
    """Write `value` at a dotted key of nested tables. A number in the key indexes a list, or appends to it."""
    path = key.split(".")
    if len(path) > MAX_NESTING or not all(path):
        raise ConfigError(f"{key[:200]!r} is not a key; write it as section.key, at most {MAX_NESTING} levels deep")
    node: Any = raw
    for depth, part in enumerate(path):
        slot: str | int = part
        if isinstance(node, list) and part.isdecimal() and len(part) < 9 and int(part) <= len(node):
            slot = int(part)
            node += [None] * (slot + 1 - len(node))
        elif isinstance(node, dict):
            node.setdefault(part, None)
        else:
            found = f"has {len(node)} entries, counted from 0" if isinstance(node, list) else "is not a table"
            raise ConfigError(f"cannot set {key}: {'.'.join(path[:depth])} {found}")
        if depth + 1 < len(path):
            if node[slot] is None:
                node[slot] = [] if path[depth + 1].isdecimal() else {}
            node = node[slot]
        elif value is None:
            del node[slot]
        else:
            node[slot] = value
