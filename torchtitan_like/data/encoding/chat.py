"""Fine-tuning examples: from records to tokens and a loss mask."""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer, normalizers

from torchtitan_like.data.cache import digest
from torchtitan_like.data.encoding.chat_template import (
    ChatTemplate,
    Message,
    Spans,
)
from torchtitan_like.data.encoding.dropped import best_spelling, field_of
from torchtitan_like.data.encoding.tokenizer import Encoder, HuggingFaceTokenizer, RankedTokenizer, any_of, templates_of
from torchtitan_like.data.reading.forms import Chat, Segments, normal_form, refuse_unread
from torchtitan_like.data.reading.readers import HALF_A_PAIR
from torchtitan_like.data.reading.records import Record
from torchtitan_like.data.reading.unpacking import RecordFaults, is_valid
from torchtitan_like.errors import ConfigError

Notes = dict[str, str]
"""The findings about one record, each with its detail."""
_BREAK = "\ufdd0"  # Put inside a special token's spelling, and removed only after special tokens have been matched.


class Example(NamedTuple):
    text: str
    answers: Spans
    """The characters that are trained."""
    line: int
    start_ids: Sequence[int] = ()
    """They go before the text's own."""

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.text.encode())


class ChatEncoder:
    """Gives the ids of `apply_chat_template`, except that the spelling of a turn's token in a message stays text."""

    template_class: Callable[..., ChatTemplate] = ChatTemplate

    def __init__(
        self,
        encoder: Encoder | None,
        names: Mapping[str, str] | None = None,
        parses: bool = False,
        may_drop: Sequence[str] = (),
        today: date | None = None,
    ) -> None:
        """`names` and `may_drop` are the source's. With `parses`, a spelling is its token."""
        if not isinstance(encoder, HuggingFaceTokenizer | RankedTokenizer):
            raise ConfigError("chats need a tokenizer from model.tokenizer; this spec brings its own, or none")
        self._encoder, self.vocab_size = encoder, encoder.vocab_size
        self._names, self._parses, self._today = names or {}, parses, today
        self._may_drop = [name.strip().lower() for name in may_drop]
        self._settings, self._controls = dict(encoder.settings), any_of(encoder.control_tokens)
        self._templates: dict[str, ChatTemplate] = {}
        is_dated = "strftime_now" in "".join(templates_of(self._settings).values())
        printed_date = today if is_dated else None
        self.identity = digest(encoder.fingerprint, self._settings, self._names, parses, self._may_drop, printed_date)

    @cached_property
    def _backend(self) -> Tokenizer:
        tokenizer = self._encoder.converted() if isinstance(self._encoder, RankedTokenizer) else self._encoder
        backend = Tokenizer.from_str(tokenizer.backend.to_str())  # A copy, which does match special tokens.
        own = [backend.normalizer] if backend.normalizer is not None else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
        backend.post_processor = None  # It might trim spaces from the offsets.
        return backend

    @cached_property
    def _guarded_backend(self) -> Tokenizer:
        """A backend that matches no control token after normalising.

        Normalising removes `_BREAK`, so a token that is matched afterwards, as DeepSeek's are, would be found in a
        message.
        """
        table = json.loads(self._backend.to_str())
        for token in table["added_tokens"]:
            token["normalized"] &= token["content"] not in self._encoder.control_tokens
        return Tokenizer.from_str(json.dumps(table))

    @cached_property
    def _stops(self) -> list[str]:
        return [spelling for spelling, id in self._encoder.control_tokens.items() if id in self._encoder.stop_ids]

    def _template(self, name: str) -> ChatTemplate:
        if name not in self._templates:
            self._templates[name] = self._make_template(name)
        return self._templates[name]

    def _make_template(self, name: str) -> ChatTemplate:
        specials = any_of([*self._encoder.special_tokens, *self._stops])
        template = self.template_class(self._settings, specials, name, self._today)
        if ends := template.answer_ends(self._controls)[0]:
            template.turn_ends = any_of([*ends, *self._stops])
        return template

    def examples(self, records: Iterable[tuple[int, Record]], faults: RecordFaults) -> Iterator[Example]:
        for line, record in records:
            notes: Notes = {}
            try:
                text, answers, start_ids = self._render(record, notes)
                if not is_valid(text):
                    raise ValueError(HALF_A_PAIR)
            except ConfigError:
                raise
            except (ValueError, RecursionError) as error:
                faults.add(line, str(error))
                continue
            for kind, detail in notes.items():
                faults.note(kind, line, detail)
            if not any(kind.startswith("lost answer") for kind in notes):
                yield Example(text, answers, line, start_ids)

    def _encodings(self, examples: list[Example]) -> Iterator[Encoding]:
        encodings = self._backend.encode_batch([example.text for example in examples], add_special_tokens=False)
        for example, encoding in zip(examples, encodings, strict=True):
            if _BREAK in example.text:
                encoding = self._guarded_backend.encode(example.text, add_special_tokens=False)
            yield encoding

    def encode(self, examples: list[Example]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Give each example's ids, and which of them are trained."""
        for example, encoding in zip(examples, self._encodings(examples), strict=True):
            starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            trained = np.zeros(len(starts), bool)
            for start, end in example.answers:
                trained |= (ends > start) & (starts < end)
            trained = np.concatenate([np.zeros(len(example.start_ids), bool), trained])
            trained[:1] = False  # Nothing comes before it.
            yield np.array([*example.start_ids, *encoding.ids]), trained

    def prompt(self, message: str) -> list[int]:
        """Return the ids that come before the answer to a user's message."""
        return next(self.encode([Example(self._prompt_text(message), [], 1)]))[0].tolist()

    def _prompt_text(self, message: str) -> str:
        chat = [{"role": "user", "content": message}, {"role": "assistant", "content": "Answer"}]
        try:
            text, answers, _ = self._render({"messages": chat}, {})
            asked = [{"role": "user", "content": self._as_text(message, {})}]
            ready, bare = (self._template("default").render(asked, None, wanted) for wanted in (True, False))
            if not is_valid(ready):
                raise ValueError(HALF_A_PAIR)
            if ready == bare:  # The template has no generation prompt.
                ready = text[: answers[0][0]] if answers else bare
        except ValueError as error:
            raise ConfigError(f"--chat: {error}") from None
        return ready

    def _as_text(self, value: Any, notes: Notes) -> Any:
        def break_up(found: re.Match[str]) -> str:
            notes.setdefault("spelling", found[0])
            return found[0][0] + _BREAK + found[0][1:]

        return value if self._parses else _each_text(value, lambda text: self._controls.sub(break_up, text))

    def _render(self, record: Record, notes: Notes) -> tuple[str, Spans, list[int]]:
        """Return the text, its trained spans, and the ids that go before it."""
        return self._written(self._form(record, notes), notes)

    def _form(self, record: Record, notes: Notes) -> Chat | Segments:
        form = self._normal_form(record)
        notes |= {f"unread:{name}": name for name in form.unread if name not in self._may_drop}
        return form

    def _written(self, form: Chat | Segments, notes: Notes) -> tuple[str, Spans, list[int]]:
        as_text = partial(self._as_text, notes=notes)
        if isinstance(form, Segments):
            text, spans = self._joined([(as_text(text), trained) for text, trained in form.texts], form.is_document)
        else:
            text, spans = self._chat(form, as_text, notes)
        if spans and not any(stop in text[slice(*spans[-1])] for stop in self._stops):
            eos, is_chat = self._settings["eos_token"], isinstance(form, Chat)
            fix = 'set data.chat_template to "plain", or another that ends it' if is_chat else "end it"
            notes["no stop"] = f"{fix} with {eos}" + ("" if is_chat else ", and set data.parse_special_tokens = true")
        return text, spans, self._start_ids(form, text)

    def _normal_form(self, record: Record) -> Chat | Segments:
        form = normal_form(record, self._names)
        refuse_unread(form, record, self._names, self._may_drop)
        return form

    def _start_ids(self, form: Chat | Segments, text: str) -> list[int]:
        """BOS goes in as an id, since spelled out it would cost the first word the space that SentencePiece adds."""
        start_ids = self._encoder.start_ids if isinstance(form, Segments) and form.is_document else []
        return [] if text.startswith(self._encoder.decode(start_ids)) else start_ids

    def _field_of(self, dropped: str) -> str | None:
        return field_of(dropped)

    def _joined(self, texts: list[tuple[str, bool]], is_document: bool) -> tuple[str, Spans]:
        if not any(text.strip() for text, trained in texts if trained):
            return "", []
        eos, whole, spans = self._settings["eos_token"], "", []
        if is_document:
            (prompt, _), (answer, _) = texts
            texts = [(prompt, False), (answer if answer.rstrip().endswith(eos) else answer + eos, True)]
        for text, trained in texts:
            if trained:
                spans.append((len(whole), len(whole + text)))
            whole += text
        return whole, spans

    def _chat(self, chat: Chat, as_text: Callable[[Any], Any], notes: Notes) -> tuple[str, Spans]:
        said = [turn for turn in chat.answers if _says_something(chat.messages[turn])]
        if not said:
            return "", []
        notes |= {"empty": ""} if said != chat.answers else {}
        template = self._template("default" if chat.tools is None else "tool_use")
        chat = replace(chat, answers=said, tools=as_text(chat.tools), variables=as_text(chat.variables))
        chat, lost = best_spelling(chat, template, as_text)
        is_lost = any(lost.values())
        for what in (what for what, ruins in lost.items() if ruins == is_lost):
            name = None if is_lost else self._field_of(what)
            if name is None:
                notes[f"{'lost answer' if is_lost else 'dropped'}:{what}"] = what
            elif name.lower() not in self._may_drop:
                raise ValueError(
                    f"the chat template drops {what}; set data.chat_template to one that does not, or accept it with "
                    f"may_drop = {json.dumps([*self._may_drop, name])} in [[data.sources]]"
                )
        untrained = set(range(len(chat.messages))) - set(said)
        return ("", []) if is_lost else template.with_answers(chat.messages, chat.tools, 0, chat.variables, untrained)


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content"))


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
