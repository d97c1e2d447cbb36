"""What a chat template leaves out of a chat, and how to spell the chat so that it leaves out least."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchtitan_like.data.encoding.chat_template import ChatTemplate, Message
from torchtitan_like.data.reading.forms import Chat, with_function
from torchtitan_like.data.reading.records import parsed, unread_texts

CALL = "a tool call"
_LAST_REASONING = "the last answer's reasoning"
_USUAL = ("role", "content", "name", "reasoning_content", "thinking", "reasoning")
_MARK = re.compile(r"Zq(\d+)qZ")


def best_spelling(chat: Chat, template: ChatTemplate, as_text: Callable[[Any], Any]) -> tuple[Chat, dict[str, bool]]:
    """Return the chat in the form that this template writes best, and what the template still drops.

    Templates disagree on whether a call's arguments are an object or JSON text, and on whether its content is null.
    """
    if not any("tool_calls" in message for message in chat.messages):
        chat = replace(chat, messages=as_text(chat.messages))
        return chat, dropped(chat, template)
    tries, failures = [], []
    for arguments, nothing in ((parsed, ""), (parsed, None), (_as_json, ""), (_as_json, None)):
        spelled = replace(chat, messages=as_text([_respelled(each, arguments, nothing) for each in chat.messages]))
        try:
            text = template.render(spelled.messages, chat.tools, variables=chat.variables)
        except ValueError as error:
            failures.append(error)
            continue
        given = [call.get("function", call) for message in chat.messages for call in message.get("tool_calls", ())]
        texts = [
            each["arguments"] for each in given if isinstance(each, dict) and isinstance(each.get("arguments"), str)
        ]
        as_python = any(repr(parsed(each)) in text and _as_json(parsed(each)) not in text for each in texts)
        lost = dropped(spelled, template)
        tries.append((any(lost.values()), as_python, spelled, lost))
        if not any(tries[-1][:2]):
            break
    if not tries:
        raise failures[0]
    return min(tries, key=lambda each: each[:2])[2:]


def field_of(what: str) -> str | None:
    """Return the name in `may_drop` of something that is dropped, or None if templates leave it out by design."""
    if what == _LAST_REASONING:
        return "reasoning"
    name = what.rpartition(" ")[2].strip("'")
    by_design = what in ("reasoning", "a speaker's name") or name in ("assistant", "parallel_tool_calls")
    return None if by_design else name


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _respelled(message: Message, arguments: Callable[[Any], Any], nothing: str | None) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [with_function(call, "arguments", arguments) for call in message["tool_calls"]]
    return {**message, "content": message["content"] or nothing, "tool_calls": calls}


def dropped(chat: Chat, template: ChatTemplate) -> dict[str, bool]:
    """Return each kind of thing that the template drops, and whether that ruins an answer.

    Each text gets a mark, which is then looked for in the rendered chat.
    """
    marked: list[tuple[str, int | None]] = []

    def mark(what: str, turn: int | None, text: Any) -> Any:
        if not isinstance(text, str) or not text.strip():
            return text
        marked.append((what, turn))
        return f"{text}Zq{len(marked) - 1}qZ"

    def with_marks(turn: int, message: Message) -> Message:
        role, new = message["role"], dict(message)
        reasoning = _LAST_REASONING if turn == len(chat.messages) - 1 else "reasoning"
        others = {key: value for key, value in message.items() if key not in _USUAL and isinstance(value, str)}
        for key in unread_texts(others, [message["content"] or _MARK.pattern]):
            new[key] = mark(f"a message's field {key}", None, message[key])
        if content := message["content"]:
            thought, end, rest = content.rpartition("</think>")
            thought = mark(reasoning, turn, thought) if thought.replace("<think>", "").strip() else thought
            new["content"] = thought + end + mark(f"the text of a message of the role {role}", turn, rest)
        if "reasoning_content" in message:
            new["reasoning_content"] = new["thinking"] = mark(reasoning, turn, message["reasoning_content"])
        if "name" in message and role != "tool":
            new["name"] = mark("a speaker's name", None, message["name"])
        if "tool_calls" in message:
            new["tool_calls"] = [with_function(c, "name", lambda n: mark(CALL, turn, n)) for c in message["tool_calls"]]
        return new

    messages = [with_marks(turn, message) for turn, message in enumerate(chat.messages)]
    tools = chat.tools and [with_function(tool, "name", lambda n: mark("the tools", None, n)) for tool in chat.tools]
    found = {f"the variable {name!r}": False for name in chat.variables if name not in template.variables}
    try:
        kept = set(map(int, _MARK.findall(template.render(messages, tools, variables=chat.variables))))
    except ValueError:  # It checks what was changed.
        return found
    written = {turn for number, (_, turn) in enumerate(marked) if number in kept}
    for what, turn in (entry for number, entry in enumerate(marked) if number not in kept):
        found[what] = found.get(what, False) or (turn in chat.answers and (what == CALL or turn not in written))
    return found
