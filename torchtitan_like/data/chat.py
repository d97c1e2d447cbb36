"""Fine-tuning examples, as `messages` or as `prompt` and `completion`: from records to tokens and a loss mask."""

import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, normalizers

from torchtitan_like.data.chat_template import ChatTemplate, Message, Spans
from torchtitan_like.data.files import DataFile, format_by_name, is_remote
from torchtitan_like.data.readers import HALF_A_PAIR, find_field, list_fields, read_records
from torchtitan_like.data.tokenizer import Encoder, HuggingFaceTokenizer, RankedTokenizer, digest
from torchtitan_like.data.unpacking import TABLES, Faults, is_valid
from torchtitan_like.errors import ConfigError

ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython")
MAX_MESSAGES = 1000
_BREAK = "\ufdd0"  # Put inside a special token's spelling, and removed only after special tokens have been matched.


class Example(NamedTuple):
    text: str
    answers: Spans
    """The characters that are trained."""
    line: int

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.text.encode())


def holds_chats(file: DataFile, text_field: str, skip_errors: bool) -> bool:
    """Whether a local file's first record is a fine-tuning example and not a text."""
    if is_remote(file.path) or format_by_name(file.path) not in ("jsonl", *TABLES):
        return False
    try:
        with open(file.path, "rb") as opened, closing(read_records(opened, Faults(file.path, skip_errors))) as records:
            _, fields = next(records, (0, {}))
    except (OSError, ConfigError):  # Preparing meets the same fault, and explains it.
        return False
    return not find_field(text_field, fields) and any(find_field(key, fields) for key in ("messages", "completion"))


class ChatEncoder:
    """Gives the ids of `apply_chat_template`, except that a special token's spelling in a message stays text."""

    def __init__(self, encoder: Encoder | None) -> None:
        if not isinstance(encoder, HuggingFaceTokenizer | RankedTokenizer):
            raise ConfigError("chats need a tokenizer from model.tokenizer; this spec brings its own, or none")
        self._encoder, self.vocab_size = encoder, encoder.vocab_size
        self.identity = digest(encoder.fingerprint, encoder.settings)

    @cached_property
    def _backend(self) -> Tokenizer:
        tokenizer = self._encoder.converted() if isinstance(self._encoder, RankedTokenizer) else self._encoder
        backend = Tokenizer.from_str(tokenizer.backend.to_str())  # A copy, which does match special tokens.
        own = [backend.normalizer] if backend.normalizer is not None else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
        backend.post_processor = None  # It might trim spaces from the offsets.
        return backend

    @cached_property
    def _specials(self) -> re.Pattern[str]:
        spellings = [token.content for token in self._backend.get_added_tokens_decoder().values() if token.special]
        return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))))

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._encoder.settings, self._specials)

    @cached_property
    def _tool_template(self) -> ChatTemplate:
        return ChatTemplate(self._encoder.settings, self._specials, "tool_use")

    def examples(self, records: Iterable[tuple[int, dict[str, Any]]], faults: Faults) -> Iterator[Example]:
        for line, record in records:
            try:
                text, answers = self._render(self._as_text(record))
                if not is_valid(text):
                    raise ValueError(HALF_A_PAIR)
            except ConfigError:
                raise
            except (ValueError, RecursionError) as error:
                faults.add(line, str(error))
            else:
                yield Example(text, answers, line)

    def encode(self, examples: list[Example]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each example's ids, and which of them are trained."""
        encodings = self._backend.encode_batch([example.text for example in examples], add_special_tokens=False)
        for example, encoding in zip(examples, encodings, strict=True):
            starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            trained = np.zeros(len(starts), bool)
            for start, end in example.answers:
                trained |= (ends > start) & (starts < end)
            trained[:1] = False  # Nothing comes before it.
            yield np.array(encoding.ids), trained

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._as_text(item) for item in value]
        if isinstance(value, str):
            return self._specials.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        return value

    def _render(self, record: dict[str, Any]) -> tuple[str, Spans]:
        keys = ("messages", "prompt", "completion", "tools")
        record = {key: value for key, value in record.items() if value is not None}
        messages, prompt, completion, tools = (record.get(find_field(key, record) or key) for key in keys)
        if messages is not None:
            chat, first = _messages(messages, "messages"), 0
        elif prompt is None or completion is None:
            raise ValueError(f"needs 'messages', or 'prompt' and 'completion'; its fields are {list_fields(record)}")
        elif isinstance(prompt, str) and isinstance(completion, str):
            return self._joined(prompt, completion)
        else:
            chat = _messages(prompt, "prompt")
            chat, first = chat + _messages(completion, "completion"), len(chat)
        answers = [message for message in chat[first:] if message["role"] == "assistant"]
        if not any(message.get("content", "").strip() or message.get("tool_calls") for message in answers):
            return "", []
        return (self._template if tools is None else self._tool_template).with_answers(chat, tools, first)

    def _joined(self, prompt: str, completion: str) -> tuple[str, Spans]:
        """Two texts are joined as they are, into a document like any other."""
        settings = self._encoder.settings
        prompt = (settings["bos_token"] if self._encoder.bos_id != self._encoder.eos_id else "") + prompt
        text = prompt + completion + settings["eos_token"]
        return text, [(len(prompt), len(text))] if completion.strip() else []


def _messages(value: Any, key: str) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise ValueError(f'{key!r} must be a list of {{"role": ..., "content": ...}}, not {repr(value)[:40]}')
    if len(value) > MAX_MESSAGES:
        raise ValueError(f"{len(value):,} messages are more than {MAX_MESSAGES:,}, the limit for one chat")
    return [_message(message, f"message {number} of {key!r}") for number, message in enumerate(value, 1)]


def _message(given: Message, where: str) -> Message:
    message = {key.strip().lower(): value for key, value in given.items() if value is not None}
    if "role" not in message or not ("content" in message or message.get("tool_calls")):
        raise ValueError(f"{where} needs 'role' and 'content'; its fields are {list_fields(given)}")
    role, content = str(message["role"]).strip().lower(), message.get("content", "")
    if role not in ROLES:
        raise ValueError(f"{where} has the role {role[:40]!r}, which is none of {', '.join(ROLES)}")
    if role == "assistant" and (weight := message.get("weight", 1)) != 1:
        fix = "put answers that are not to be trained in 'prompt', and the rest in 'completion'"
        raise ValueError(f"{where} has the weight {repr(weight)[:40]}, but answers are trained alike; {fix}")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"{where} holds {repr(content)[:40]}, not text")
    return {**message, "role": role, "content": content}
