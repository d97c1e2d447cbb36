"""One normal form for the fine-tuning records of TRL, axolotl, LLaMA-Factory, nanochat and OpenAI.

A field to which one of them gives a meaning is honoured, named in `unread`, or refused with a `ValueError`.
"""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchtitan_like.data.reading.records import (
    QUESTION_PARTS,
    Record,
    field_paths,
    is_turn,
    list_fields,
    parsed,
    renamed,
    shown,
    unread_texts,
)

Message = Record
ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython")
MAX_MESSAGES = 1000
NAME_THE_FIELDS = 'fields = { instruction = "QUESTION", output = "ANSWER" } in [[data.sources]] names those of a pair'

_CHAT, _ANSWER = ("messages", "conversations", "conversation"), ("completion", "output", "response")
_QUESTION, _SYSTEM = ("instruction", "prompt", "input", "context"), ("system", "system_prompt")
_SETTING = (*_SYSTEM, "history", "tools", "functions", "documents", "chat_template_kwargs")
_KNOWN = (*_CHAT, *_ANSWER, *_QUESTION, *_SETTING, "segments")
_PREFERENCES = ("chosen", "rejected", "preferred_output", "non_preferred_output", "completions")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_OTHER_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant"}
_OTHER_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TRAIN_FLAGS = ("weight", "train", "training", "loss")
_DETAILS = ("train_detail", "training_detail", "reasoning_training_detail", "loss_scale")
_IN_PART = "is to be trained in part; give the record as `segments`, a list of {text, label}"


@dataclass
class Chat:
    messages: list[Message]
    """As `apply_chat_template` takes them, each with text as its content."""
    answers: list[int]
    """The messages that are trained."""
    tools: Any = None
    variables: dict[str, Any] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)


@dataclass
class Segments:
    """Texts that are joined without a template, each with whether it is trained."""

    texts: list[tuple[str, bool]]
    is_document: bool
    """Whether BOS and EOS go around them."""
    unread: list[str] = field(default_factory=list)


def example_fields(record: Record) -> list[str]:
    """Return the fields that make a record a fine-tuning example, or none if it is no such thing."""
    names = {key.strip().lower() for key, value in record.items() if value is not None}
    chats = [name for name in (*_CHAT, "segments", "chosen", "preferred_output") if name in names]
    is_pair = names & {"completion", "instruction"} or (names & set(_QUESTION) and names & set(_ANSWER))
    return chats or ([name for name in (*_QUESTION, *_ANSWER) if name in names] if is_pair else [])


def normal_form(record: Record, names: Mapping[Any, str]) -> Chat | Segments:
    """Turn a record into a chat or into segments. `names` says what the source calls the usual fields."""
    given = _present(renamed(record, names) if names else record)
    if names.keys() & {"messages", *_ANSWER}:  # What the source names outranks the fields that would rival it.
        rivals: tuple[str, ...] = _ANSWER + (_CHAT if names.keys() & {"messages", *_QUESTION} else ())
        rivals += ("instruction", "prompt") if names.keys() & {"instruction", "prompt"} else ()
        given = {key: value for key, value in given.items() if key in names or key not in rivals}
    for usual in (names.keys() - given.keys()) & {"messages", "prompt", "instruction", *_ANSWER}:
        raise ValueError(f"no field {names[usual]!r}; its fields are {list_fields(field_paths(record))}")
    _refuse_other_objectives(given, has_chosen=bool(names.keys() & {"messages", *_ANSWER}))
    chat, answer = (next((key for key in keys if key in given), None) for keys in (_CHAT, _ANSWER))
    form: Chat | Segments
    if "segments" in given and not chat:
        form = _segments(given.pop("segments"))
    elif not chat and not (answer and given.keys() & set(_QUESTION)):
        fields = list_fields(field_paths({key: value for key, value in record.items() if value is not None}))
        raise ValueError(f"needs 'messages', or a question and its answer; its fields are {fields} ({NAME_THE_FIELDS})")
    elif not chat and _is_text_pair(given):
        form = Segments([(given.pop("prompt"), False), (given.pop("completion"), True)], is_document=True)
    else:
        form = _chat(given, chat, answer)
    if isinstance(form, Chat) and _repeats(given.get("prompt"), form.messages):
        del given["prompt"]
    texts = [text for text, _ in form.texts] if isinstance(form, Segments) else _texts_of(form)
    rest = {key: value for key, value in given.items() if key not in _PREFERENCES}
    structured = [key for key in _KNOWN if rest.get(key) and not isinstance(rest[key], str)]
    lost = [key for key in _KNOWN if isinstance(rest.get(key), str) and rest[key].strip() not in "\n".join(texts)]
    copies = {key for key in lost if all(text.strip() in rest[key] for text in texts)}
    form.unread = [key for key in dict.fromkeys([*structured, *lost, *unread_texts(rest, texts)]) if key not in copies]
    return form


def _texts_of(chat: Chat) -> list[str]:
    return [text for message in chat.messages for text in (message["content"], message.get("thinking")) if text]


def refuse_unread(form: Chat | Segments, record: Record, names: Mapping[str, str], may_drop: Collection[str]) -> None:
    """Refuse a record with text that would not reach the model.

    If the source names its `fields`, only those to which some tool gives a meaning count.
    """
    for key in form.unread:
        if key in may_drop or (names and key not in {*_KNOWN, *QUESTION_PARTS}):
            continue
        fix, given = "", _present(renamed(record, names))
        free = [usual for usual in ("instruction", "input") if usual not in given]
        if free and isinstance(form, Chat) and isinstance(given[key], str) and not given.keys() & {*_CHAT, "prompt"}:
            fields = ", ".join(f"{usual} = {json.dumps(name)}" for usual, name in {**names, free[0]: key}.items())
            fix = f"fields = {{ {fields} }} adds it to the question, and "
        fix += f"may_drop = {json.dumps([*may_drop, key])} leaves it out"
        raise ValueError(f"its field {key!r} would not be read; in [[data.sources]], {fix}")


def _repeats(prompt: Any, messages: list[Message]) -> bool:
    """Tell whether `prompt` only repeats a part of the whole chat beside it."""
    turns = listed if isinstance(listed := parsed(prompt), list) and listed and is_turn(listed[0]) else [prompt]
    texts = [turn.get("content", turn.get("value")) if isinstance(turn, dict) else turn for turn in turns]
    return all(isinstance(text, str) and any(text.strip() in each["content"] for each in messages) for text in texts)


def _present(record: Record) -> Record:
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def _refuse_other_objectives(given: Record, has_chosen: bool) -> None:
    for key in filter(given.get, _MEDIA):
        fix = '; a model such as model.name = "vision" reads images, though not in pairs' if "image" in key else ""
        raise ValueError(f"it has {key!r}, and only text can be trained on{fix}")
    for key in ("label", "kto_tag"):
        if str(given.get(key)).lower() in (("false", "0") if "completion" in given else ("false",)):
            raise ValueError(f"its {key!r} is false, which marks an answer to avoid")
    for key in () if has_chosen else filter(given.get, _PREFERENCES):
        best = parsed(given.get("chosen"))
        is_whole = isinstance(best, list) and len(best) > 1
        fix = f'; fields = {{ {"messages" if is_whole else "output"} = "chosen" }} in [[data.sources]] takes that side'
        raise ValueError(f"it has {key!r}, so it compares answers, which takes [plugins.dpo]{fix if best else ''}")


def _is_text_pair(given: Record) -> bool:
    texts = [given.get(key) for key in ("prompt", "completion")]
    return all(isinstance(text, str) and not _holds_turns(text) for text in texts) and not any(map(given.get, _SETTING))


def _holds_turns(value: Any) -> bool:
    value = parsed(value)
    return (isinstance(value, list) and bool(value) and is_turn(value[0])) or _is_printed_chat(value)


def _is_printed_chat(value: Any) -> bool:
    """Tell whether it is a list of turns in Python's spelling, as pandas writes one into a CSV file."""
    return isinstance(value, str) and value.startswith("[{'") and "'role': '" in value and "'content': " in value


def _segments(value: Any) -> Segments:
    parts = _objects(value, "segments")
    if not all(isinstance(part.get("text"), str) and part.get("label") in (True, False) for part in parts):
        raise ValueError("each of 'segments' needs a 'text', and a 'label' that is true or false")
    return Segments([(part["text"], bool(part["label"])) for part in parts], is_document=False)


def _chat(given: Record, chat: str | None, answer: str | None) -> Chat:
    """Build a chat from a record's fields, and remove those that it reads from `given`."""
    turns = [turn for pair in _history(given.pop("history", None)) for turn in _turns(pair, "history")]
    if chat:
        own = _turns(given.pop(chat), chat)
    elif not isinstance(given.get("prompt", ""), str) or _holds_turns(given.get("prompt")):
        own = _turns(given.pop("prompt"), "prompt")
    else:
        # Beside an instruction, `prompt` is that in some template, often with the answer.
        keys = [key for key in _QUESTION if key in given and not (key == "prompt" and "instruction" in given)]
        texts = [_text(given.pop(key), repr(key)) for key in keys]
        own = [({"role": "user", "content": "\n".join(dict.fromkeys(filter(None, texts)))}, False)]
    if answer and not (chat and own and own[-1][0]["role"] == "assistant"):
        own = [(message, False) for message, _ in own] + _answer(given.pop(answer), answer)
    turns += own
    for key in filter(given.get, _SYSTEM):
        if not turns or turns[0][0]["role"] != "system":
            turns.insert(0, ({"role": "system", "content": _text(given[key], repr(key))}, False))
        if turns[0][0]["content"] == given[key]:
            del given[key]
    answers = [number for number, (_, is_trained) in enumerate(turns) if is_trained]
    variables = _variables(given)
    return Chat([message for message, _ in turns], answers, _tools(given, variables, chat), variables)


def _history(value: Any) -> list[list[Message]]:
    pairs = parsed(value) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"'history' must be a list of [question, answer], not {shown(value)}")
    return [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in pairs]


def _answer(value: Any, key: str) -> list[tuple[Message, bool]]:
    if isinstance(value, list) or _holds_turns(value):
        return _turns(value, key)
    return _turns([value if is_turn(value) else {"role": "assistant", "content": _text(value, repr(key))}], key)


def _variables(given: Record) -> dict[str, Any]:
    variables = parsed(given.pop("chat_template_kwargs", None)) or {}
    if not isinstance(variables, dict) or variables.keys() & {"messages", "add_generation_prompt", "chat_template"}:
        raise ValueError(f"'chat_template_kwargs' must be an object of a template's variables, not {shown(variables)}")
    others = {key: parsed(given.pop(key)) for key in ("documents", "parallel_tool_calls") if key in given}
    return {key: value for key, value in others.items() if value not in ("", [])} | variables


def _tools(given: Record, variables: dict[str, Any], chat: str | None) -> list[Record] | None:
    """Return the tools in OpenAI's form. An empty list becomes None, or some templates would introduce it."""
    tools = _objects(variables.pop("tools", None) or given.pop("tools", None), "tools")
    bare = _objects(given.pop("functions", None), "functions")
    if chat != "messages" and not any("function" in tool for tool in tools):  # LLaMA-Factory's
        tools, bare = [], bare + tools
    tools += [{"type": "function", "function": function} for function in bare]
    return [with_function(tool, "parameters", parsed) for tool in tools] or None


def with_function(holder: Record, key: str, change: Callable[[Any], Any]) -> Record:
    """Change one field of a tool's or a call's function. Some have no `function` around those fields."""
    if isinstance(holder.get("function"), dict):
        return {**holder, "function": with_function(holder["function"], key, change)}
    return {**holder, key: change(holder[key])} if key in holder else holder


def _objects(value: Any, key: str) -> list[Record]:
    found = parsed(value) or []
    found = list(map(parsed, found)) if isinstance(found, list) else [found]
    if not all(isinstance(each, dict) for each in found):
        fix = ", which is Python's spelling; write it with json.dumps, or as Parquet" if _is_printed_chat(value) else ""
        raise ValueError(f"{key!r} must be a list of objects, not {shown(value)}{fix}")
    return found


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{where} holds {shown(value)}, not text")
    return value


def _turns(value: Any, key: str) -> list[tuple[Message, bool]]:
    """Return each message, and whether it is trained."""
    if len(given := _objects(value, key)) > MAX_MESSAGES:
        raise ValueError(f"{len(given):,} messages are more than {MAX_MESSAGES:,}, the limit for one chat")
    return [turn for number, each in enumerate(given, 1) for turn in _turn(each, f"message {number} of {key!r}")]


def _turn(given: Message, where: str) -> list[tuple[Message, bool]]:
    message = _present(given)
    said = str(message.pop("role" if "role" in message else "from", "")).strip().lower()
    content = message.pop(next((key for key in ("content", "value", "refusal") if key in message), ""), None)
    calls = _objects(message.pop("tool_calls", None), "tool_calls")
    functions = _objects(message.pop("function_call", None), "function_call")
    if said == "function_call" and isinstance(content, str):  # ShareGPT's, which may think first.
        thought, end, rest = content.rpartition("</think>")
        content, functions = thought + end, _objects(rest, "function_call")
    calls += [{"type": "function", "function": function} for function in functions]
    reasoning = next((message[key] for key in _REASONING if key in message), None)
    if not said or (content is None and not calls and not reasoning):
        raise ValueError(f"{where} needs 'role' and 'content'; its fields are {list_fields(given)}")
    if (role := _OTHER_ROLES.get(said, said)) not in ROLES:
        raise ValueError(f"{where} has the role {role[:40]!r}, which is none of {', '.join(ROLES)}")
    for key in filter(message.get, (*_MEDIA, *_DETAILS)):
        raise ValueError(f"{where} {_IN_PART}" if key in _DETAILS else f"{where} has {key!r}, which is not text")
    is_trained = _flag(message, where)
    if is_trained and role != "assistant":
        raise ValueError(f"{where} is marked as trained, which only the assistant's can be; see `segments`")
    parts = [_present(p) if isinstance(p, dict) else {"text": p} for p in content] if isinstance(content, list) else []
    if len(flags := {_flag(part, where) is not False for part in parts}) > 1:
        raise ValueError(f"{where} {_IN_PART}")
    *earlier, last = _from_parts(role, parts or [{"text": "" if content in (None, []) else content}], where)
    message |= {"tool_calls": calls} if calls else {}
    if (reasoning := last.pop("thinking", reasoning)) is not None:  # Under both names that templates read.
        message |= dict.fromkeys(("reasoning_content", "thinking"), _text(reasoning, f"the reasoning of {where}"))
    turns = [*earlier, {**last, **message}]
    return [(turn, turn["role"] == "assistant" and is_trained is not False and False not in flags) for turn in turns]


def _flag(holder: Record, where: str) -> bool | None:
    flags = [(key, holder.pop(key)) for key in _TRAIN_FLAGS if key in holder]
    for key, value in flags:
        if value not in (0, 1):
            raise ValueError(f"{where} has the {key} {shown(value)}, but a message is trained or not; give 0 or 1")
    return all(value for _, value in flags) if flags else None


def _from_parts(role: str, parts: list[Record], where: str) -> list[Message]:
    """Join a message's parts. In nanochat's answers, `python` parts become calls of a tool of that name."""
    messages: list[Message] = [{"role": role, "content": ""}]
    for part in parts:
        kind = part.get("type", "text")
        text = next((part[key] for key in ("text", "content", "value", "thinking", "refusal") if key in part), None)
        if kind not in ("text", "input_text", "output_text", "refusal", *_REASONING, "python", "python_output"):
            raise ValueError(f"{where} has a part of the type {shown(kind)}, and only text can be trained on")
        text, current = _text(text, where), messages[-1]
        if kind == "python":
            function = {"name": "python", "arguments": {"code": text}}
            current["tool_calls"] = [*current.get("tool_calls", []), {"type": "function", "function": function}]
        elif kind == "python_output":
            messages += [{"role": "tool", "content": text}, {"role": role, "content": ""}]
        else:
            key = "thinking" if kind in _REASONING else "content"
            current[key] = current.get(key, "") + text
    return messages
