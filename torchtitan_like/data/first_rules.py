"""How release 0.1.0 chose files and read chats, for its runs alone: they must resume with the same batches.

Nothing here may change, least of all its mistakes.
"""

import os
import re
from typing import Any

from torchtitan_like.data.listing import file_names
from torchtitan_like.data.reading.forms import MAX_MESSAGES, ROLES, Chat, Message, Segments
from torchtitan_like.data.reading.records import find_field

_ABOUT_THE_DATA = re.compile(r"/(readme|licen[cs]e|dataset_(infos?|dict)|state)(\.md|\.txt|\.json)?$", re.IGNORECASE)
_SPLITS = {"train": "train", "test": "test", **dict.fromkeys(("validation", "valid", "val", "dev"), "validation")}


def format_by_name(path: str) -> str | None:
    was_unknown = file_names.extension(path) in (".csv", ".tsv", ".ds") or file_names.is_newly_read(path)
    return None if was_unknown else file_names.format_by_name(path)


def index_of(name: str) -> str | None:
    return name[:-4] + ".idx" if name.lower().endswith(".bin") else None


def files(named: list[str], in_folders: list[str], format: str, for_validation: bool) -> list[str]:
    data = [name for name in in_folders if format not in ("auto", "chat") or format_by_name(name)]
    data = _own_split([name for name in data if not _ABOUT_THE_DATA.search(f"/{name}")], for_validation)
    return [name for name in {*named, *data} if not name.lower().endswith(".idx")]


def _own_split(names: list[str], for_validation: bool) -> list[str]:
    root = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071
    splits = {name: next(filter(None, map(_SPLITS.get, file_names.words_in(name[root:]))), None) for name in names}
    for group in ([name for name in names if format_by_name(name) == "tokens"], names):
        for wanted in ("validation", "test") if for_validation else ("train",):
            if all(map(splits.get, group)) and (own := [name for name in group if splits[name] == wanted]):
                return own
    return names


def normal_form(record: dict[str, Any]) -> Chat | Segments:
    record = {key: value for key, value in record.items() if value is not None}
    keys = ("messages", "prompt", "completion", "tools")
    messages, prompt, completion, tools = (record.get(find_field(key, record) or key) for key in keys)
    if messages is None and isinstance(prompt, str) and isinstance(completion, str):
        return Segments([(prompt, False), (completion, True)], is_document=True)
    first, rest = ([], _messages(messages)) if messages is not None else (_messages(prompt), _messages(completion))
    return Chat(first + rest, list(range(len(first), len(first + rest))), tools)  # Of which the assistant's count.


def _messages(value: Any) -> list[Message]:
    if not isinstance(value, list) or len(value) > MAX_MESSAGES or not all(isinstance(each, dict) for each in value):
        raise ValueError("not a chat of the kind that this run began with")
    return list(map(_message, value))


def _message(given: Message) -> Message:
    message = {key.strip().lower(): value for key, value in given.items() if value is not None}
    role, content = str(message.get("role")).strip().lower(), message.get("content", "")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    is_whole = role in ROLES and isinstance(content, str) and ("content" in message or message.get("tool_calls"))
    if not is_whole or (role == "assistant" and message.get("weight", 1) != 1):
        raise ValueError("not a message of the kind that this run began with")
    return {**message, "role": role, "content": content}
