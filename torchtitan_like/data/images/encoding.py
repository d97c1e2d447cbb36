"""Chats and documents with images: from a record's text and its images' sizes to tokens."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from torchtitan_like.data.encoding.chat import ChatEncoder, Example, Notes
from torchtitan_like.data.encoding.chat_template import ChatTemplate, Message, Spans
from torchtitan_like.data.images.processor import IMAGE, ImageProcessor, Span
from torchtitan_like.data.images.records import placed
from torchtitan_like.data.reading.forms import Chat
from torchtitan_like.data.reading.readers import HALF_A_PAIR
from torchtitan_like.data.reading.records import Record
from torchtitan_like.data.reading.unpacking import is_valid

Size = tuple[int, int]
"""Width and height."""


class ImageExample(NamedTuple):
    example: Example
    images: Spans
    """The characters of each placeholder."""


class Encoded(NamedTuple):
    tokens: np.ndarray
    trained: np.ndarray
    images: list[Span]
    """The tokens of each placeholder."""


class ImageTemplate(ChatTemplate):
    """A template that knows images gets each message as a list of parts. Any other gets the marker as text."""

    def __init__(self, marker: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._marker = marker

    @cached_property
    def _takes_parts(self) -> bool:
        with suppress(ValueError):
            question = {"role": "user", "content": _as_parts(f"{IMAGE}Why?")}
            text = super()._marked([question], None, False, None)
            return self._marker in text and "Why?" in text and "'type'" not in text
        return False

    def _marked(self, messages: list[Message], *arguments: Any) -> str:
        def spelled(content: Any) -> Any:
            if not isinstance(content, str):
                return content
            return _as_parts(content) if self._takes_parts else content.replace(IMAGE, self._marker)

        return super()._marked([{**each, "content": spelled(each.get("content"))} for each in messages], *arguments)


def _as_parts(content: str) -> list[dict[str, str]]:
    pieces = list(filter(None, re.split(f"({IMAGE})", content))) or [""]
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


class ImageEncoder(ChatEncoder):
    """As a processor does, it puts the placeholders into the text, and tokenises all of that together."""

    @cached_property
    def processor(self) -> ImageProcessor:
        assert self._encoder.images is not None
        return self._encoder.images

    @cached_property
    def template_class(self) -> Any:  # type: ignore[override]
        return partial(ImageTemplate, self.processor.marker)

    def chat(self, record: Record, sizes: Sequence[Size], line: int, notes: Notes) -> ImageExample:
        """Without a place of their own, the images go before the first question, as in TRL."""
        form = self._form(record, notes)
        if isinstance(form, Chat):
            first = next((turn for turn, each in enumerate(form.messages) if each["role"] == "user"), 0)
            texts = placed([each["content"] for each in form.messages], first, len(sizes))
            messages = [each | {"content": text} for each, text in zip(form.messages, texts, strict=True)]
            text, answers, start_ids = self._written(replace(form, messages=messages), notes)
            start_ids = start_ids or self._start_of_chat(text)
        else:
            texts = placed([text for text, _ in form.texts], 0, len(sizes))
            segments = [(text, trained) for text, (_, trained) in zip(texts, form.texts, strict=True)]
            text, answers, start_ids = self._written(replace(form, texts=segments), notes)
            text, answers, _ = _replaced(text, answers, IMAGE, [self.processor.in_document] * len(sizes))
        if not answers:  # It is counted among those that have nothing to learn.
            return ImageExample(Example("", [], line), [])
        return self._expanded(Example(text, answers, line, start_ids), sizes)

    def document(self, text: str, sizes: Sequence[Size], line: int, notes: Notes) -> ImageExample:
        """All of its text is trained. Images without any would only teach the model to say nothing."""
        if sizes and not placed([text], 0, len(sizes))[0].replace(IMAGE, "").strip():
            return ImageExample(Example("", [], line), [])
        text = self._in_document(text, len(sizes), notes) + self._settings["eos_token"]
        return self._expanded(Example(text, [(0, len(text))], line, self._encoder.start_ids), sizes)

    def prompt_with(self, text: str, sizes: Sequence[Size], is_chat: bool) -> Encoded:
        """What comes before the model's answer, or before it goes on with the text."""
        if is_chat:
            text = self._prompt_text(placed([text], 0, len(sizes))[0])
            example = Example(text, [], 1, self._start_of_chat(text))
        else:
            example = Example(self._in_document(text, len(sizes), {}), [], 1, self._encoder.start_ids)
        return next(self.encode_with_images([self._expanded(example, sizes)]))

    def _in_document(self, text: str, count: int, notes: Notes) -> str:
        return self._as_text(placed([text], 0, count)[0], notes).replace(IMAGE, self.processor.in_document)

    def _start_of_chat(self, text: str) -> list[int]:
        ids = self._encoder.start_ids
        return ids if self.processor.starts_chats and not text.startswith(self._encoder.decode(ids)) else []

    def _expanded(self, example: Example, sizes: Sequence[Size]) -> ImageExample:
        marker = self.processor.marker
        if not is_valid(example.text):
            raise ValueError(HALF_A_PAIR)
        if (count := example.text.count(marker)) != len(sizes):
            cause = "the chat template drops some" if count < len(sizes) else f"its text spells {marker} besides"
            raise ValueError(f"it has {len(sizes)} images, but {cause}")
        placeholders = [self.processor.placeholder(*size) for size in sizes]
        text, answers, images = _replaced(example.text, example.answers, marker, placeholders)
        return ImageExample(example._replace(text=text, answers=answers), images)

    def encode_with_images(self, examples: list[ImageExample]) -> Iterator[Encoded]:
        """No token of a placeholder is trained."""
        encodings = self._encodings([each.example for each in examples])
        for (example, images), encoding in zip(examples, encodings, strict=True):
            before = [(0, 0)] * len(example.start_ids)
            starts, ends = np.array([*before, *encoding.offsets], np.int64).reshape(-1, 2).T
            trained, spans, stop = np.zeros(len(starts), bool), [], 0
            for first, last in example.answers:
                trained |= (ends > first) & (starts < last)
            for first, last in images:  # A token of white space may reach into two placeholders.
                start, stop = max(stop, int(ends.searchsorted(first, "right"))), int(starts.searchsorted(last))
                trained[start:stop] = False
                spans.append((start, stop))
            trained[:1] = False  # Nothing comes before it.
            yield Encoded(np.array([*example.start_ids, *encoding.ids], np.int64), trained, spans)


def _replaced(text: str, spans: Spans, old: str, news: Sequence[str]) -> tuple[str, Spans, Spans]:
    """Replace each `old` by the next of the `news`. Return the text, the spans in it, and where the `news` are."""
    places = [found.start() for found in re.finditer(re.escape(old), text)][: len(news)]

    def moved(position: int) -> int:
        return position + sum(len(new) - len(old) for at, new in zip(places, news, strict=False) if at < position)

    first, *rest = text.split(old, len(news))
    whole = first + "".join(new + piece for new, piece in zip(news, rest, strict=False))
    inserted = [(moved(at), moved(at) + len(new)) for at, new in zip(places, news, strict=False)]
    return whole, [(moved(start), moved(stop)) for start, stop in spans], inserted
