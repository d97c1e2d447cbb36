"""How the releases turned chats into tokens."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from torchtitan_like.data.cache import digest
from torchtitan_like.data.encoding.chat import ChatEncoder, Notes
from torchtitan_like.data.encoding.chat_template import ChatTemplate, Message, Spans, TemplateInput
from torchtitan_like.data.encoding.tokenizer import NAMED_TEMPLATES, any_of
from torchtitan_like.data.reading.forms import MAX_MESSAGES, ROLES, Chat, Segments, normal_form
from torchtitan_like.data.reading.records import Record, find_field


class _Template(ChatTemplate):
    """In an irregular template, it may start an answer late and end it after its stop token."""

    @cached_property
    def openers(self) -> dict[bool, str]:
        return {}

    def _header(self, chat: TemplateInput, turn: int, prompt: str) -> str:
        return ""

    def _up_to_stop(self, text: str, chat: TemplateInput, turn: int, start: int, end: int) -> tuple[int, int]:
        return start, end


class SecondChats(ChatEncoder):
    """2f84b1c only reported the parts of a record that do not reach the model, and spelled BOS out."""

    template_class = _Template

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.identity = digest(self._encoder.fingerprint, self._settings, self._names, self._parses, False)

    def _normal_form(self, record: Record) -> Chat | Segments:
        return normal_form(record, self._names)

    def _start_ids(self, form: Chat | Segments, text: str) -> list[int]:
        return []

    def _field_of(self, dropped: str) -> str | None:
        return None

    def _joined(self, texts: list[tuple[str, bool]], is_document: bool) -> tuple[str, Spans]:
        if is_document:
            bos = self._encoder.decode(self._encoder.start_ids)
            texts = [(bos + texts[0][0].removeprefix(bos), False), *texts[1:]]
        return super()._joined(texts, is_document)


class FirstChats(SecondChats):
    """0.1.0 knew only `messages`, `prompt` and `completion`, one template, and no stop token but the special ones."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._settings.pop(NAMED_TEMPLATES, None)
        self._controls = any_of(self._encoder.special_tokens)
        reading = (self._names, self._parses, True) if self._names or self._parses else ()
        self.identity = digest(self._encoder.fingerprint, self._settings, *reading)

    @cached_property
    def _guarded_backend(self) -> Tokenizer:
        return self._backend

    def _make_template(self, name: str) -> ChatTemplate:
        return _Template(self._settings, self._controls, name, self._today)

    def _normal_form(self, record: Record) -> Chat | Segments:
        return _first_form(record)

    def _chat(self, chat: Chat, as_text: Callable[[Any], Any], notes: Notes) -> tuple[str, Spans]:
        messages, tools = as_text(chat.messages), as_text(chat.tools)
        answers = [messages[turn] for turn in chat.answers if messages[turn]["role"] == "assistant"]
        if not any(message["content"].strip() or message.get("tool_calls") for message in answers):
            return "", []
        return self._template("default" if tools is None else "tool_use").with_answers(messages, tools, chat.answers[0])


def _first_form(record: dict[str, Any]) -> Chat | Segments:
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
