"""Opening one source for a run: prepared, checked against the model, and split into training and held-out parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from torchtitan_like.checkpoint.record import RULES
from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import JobConfig
from torchtitan_like.config.data import Data, Source
from torchtitan_like.data.cache import cache_folder
from torchtitan_like.data.encoding.tokenizer import Encoder
from torchtitan_like.data.listing.files import STDLIB, DataFile, list_files
from torchtitan_like.data.ordering.passes import Segment, SourceOrder
from torchtitan_like.data.ordering.plan import settled_sources
from torchtitan_like.data.ordering.stream import (
    NO_RANGES,
    Choice,
    PackedSamples,
    Samples,
    Stream,
    complement,
    ends_within,
    held_out,
    tail,
)
from torchtitan_like.data.preparing.prepare import prepare
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.preparing.store import Part, Shard
from torchtitan_like.data.sources import validation_sources
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.spare import cached_in_spares

if TYPE_CHECKING:
    from torchtitan_like.data.cleaning.quotes import ProtectedText
    from torchtitan_like.data.saved_step import SavedStep

DEFAULT_FRACTION = 0.01
DEFAULT_HELD_OUT_TOKENS = 10**7
STDLIB_FRACTION = 0.03
LONG_DOCUMENT_TOKENS = 2**21
"""More than any book has."""
PROTECTED = "the text that data.decontaminate looks for"


class Split(NamedTuple):
    """What is left of a stream after cleaning, as ranges of its tokens."""

    training: np.ndarray
    validation: np.ndarray
    remarks: list[str]


@dataclass
class OpenSource:
    """A source that is prepared whole."""

    opener: Opener
    stream: Stream
    split: Split
    training: Samples
    validation: Samples
    """The held-out part; for a separate validation set, all of it."""
    fraction: float
    """The share that is held out."""
    choice: Choice
    remarks: list[str]
    left_out: str = ""
    """The packed ranges that training leaves out because validation has their text."""

    def leaving_out(self, sets: Sequence[OpenSource], earlier: Sequence[dict[str, Any]]) -> OpenSource:
        """Return the source without the text that these sets validate on.

        If it is one of a checkpoint's `earlier` sources, it leaves out just what that one did.
        """
        if not (sets or self.opener.config.validation.tasks or any(was.get("left_out") for was in earlier)):
            return self
        from torchtitan_like.data.cleaning.overlap import source_without

        return source_without(self, sets, earlier)

    def continues(self, was: dict[str, Any]) -> bool:
        """Tell whether it has the tokens of a source that a checkpoint describes."""
        return "stream" not in was and self.training.at_length(was["seq_len"]).fingerprint == was["fingerprint"]

    def order(self, key: int, segments: Sequence[Segment]) -> SourceOrder:
        return SourceOrder(self.opener.name, self.training, key, segments)

    @property
    def tokens(self) -> int:
        return self.training.tokens

    @property
    def fingerprint(self) -> str:
        return self.training.fingerprint

    @property
    def decodable(self) -> bool:
        return self.opener.is_decodable(self.stream)

    @property
    def has_answers(self) -> bool:
        return self.opener.has_answers(self.stream)

    @property
    def lost_bytes(self) -> float:
        """For each token that can be scored, the bytes of text that the tokenizer normalised away."""
        return sum(part.lost_bytes for part in self.stream.parts) / max(1, self.stream.tokens - 1)


def _prepared(opener: Opener, only_cached: bool = False) -> list[tuple[Shard, int]]:
    config = opener.config
    seed = config.training.seed if config.data.shuffle and not opener.separate else None
    return prepare(opener.name, opener.files, opener.recipe, cache_folder(config) / "tokens", seed, only_cached)


class Opener:
    """The steps from a source's prepared files to its samples. A streamed source takes them for each window."""

    recipe_class: ClassVar[type[Recipe]] = Recipe

    def __init__(
        self,
        name: str,
        source: Source,
        encoder: Encoder | None,
        config: JobConfig,
        separate: bool = False,
        protected: ProtectedText | None = None,
        offline: bool = False,
    ) -> None:
        """`separate` marks a validation set. Training documents that quote the `protected` text are dropped."""
        self.name, self.config, self.separate, self.protected = name, config, separate, protected
        self.files = self.list_files(source, separate, cache_folder(config), offline)
        parses = (
            config.data.parse_special_tokens if source.parse_special_tokens is None else source.parse_special_tokens
        )
        self.recipe = self.recipe_class(
            source.model_copy(update={"parse_special_tokens": parses}),
            encoder,
            vocab_size=config.model.args.get("vocab_size") or (encoder.vocab_size if encoder else None),
            skip_errors=config.data.on_error == "skip",
            today=stored_run_of(config).record.date,
            pairs=config.data.pairs,
        )
        self.unread = self.recipe.look_at(self.files[0])
        """The fields of the first record that show another kind of data than is read."""
        if (encoder and encoder.images) or source.image_field or source.image_folder or source.fetch_images:
            from torchtitan_like.data.images.sources import reads_images

            self.recipe.with_images = reads_images(self.recipe, self.files)
        is_borrowed = separate and not config.validation.sources  # A set that is given by its path has training's.
        has_settings = source.model_dump(exclude_defaults=True, exclude={"path", "name", "weight", "stream"})
        if (has_settings or parses or config.data.pairs) and not is_borrowed:
            from torchtitan_like.data.source_checks import check_settings

            check_settings(self, source)

    @classmethod
    def list_files(
        cls, source: Source, separate: bool, cache: Path | None = None, offline: bool = False
    ) -> list[DataFile]:
        return list_files(source, separate, cache, offline)

    @classmethod
    def training_sources(cls, config: JobConfig, saved: SavedStep | None, is_own: bool) -> dict[str, Source]:
        return settled_sources(config, saved, is_own)

    def cleaning(self) -> dict[str, Any]:
        """Return the settings that drop or change documents, as a checkpoint keeps them. None stands for off."""
        own = self.recipe.source.model_dump(include={"where", "dedup", "fim_rate"})
        own[PROTECTED] = self.protected and self.protected.fingerprint
        return {key: value or None for key, value in own.items()}

    def is_decodable(self, stream: Stream) -> bool:
        """Tell whether the run's tokenizer has every id. Ready-made tokens may come from another."""
        return self.recipe.encoder is not None and stream.max_id < self.recipe.encoder.vocab_size

    def ends_known(self, stream: Stream) -> bool:
        return self.is_decodable(stream) or self.recipe.source.eos_id is not None or stream.indexed

    def has_answers(self, stream: Stream) -> bool:
        """Tell whether its documents are fine-tuning examples, which are never cut."""
        is_masked = stream.masked or any(part.untrainable for part in stream.parts)
        return self.recipe.kind == "chat" or (self.recipe.kind == "ids" and is_masked)

    def fraction(self, tokens: int) -> float:
        """Return the share of a source of so many tokens that is held out.

        The standard library always holds its part out, so that its runs are the same with validation on or off.
        """
        validation = self.config.validation
        if self.recipe.source.path == STDLIB:
            return validation.fraction or STDLIB_FRACTION
        if self.separate or validation_sources(self.config):
            return 0.0
        default = min(DEFAULT_FRACTION, DEFAULT_HELD_OUT_TOKENS / max(1, tokens))
        return validation.fraction or (default if validation.enable else 0.0)

    def checked_stream(self, taken: Sequence[tuple[Shard, int]]) -> Stream:
        _check_vocabulary(taken, self.recipe.vocab_size)
        stream, source = Stream(taken), self.recipe.source
        for key, is_set in (("data.document_masking", self.config.data.document_masking), ("dedup", source.dedup)):
            if is_set and not self.ends_known(stream):
                raise ConfigError(f"{key} needs to know where {self.name}'s documents end; give the source eos_id")
        return stream

    def split(self, stream: Stream, held: np.ndarray, checks_fields: bool = True) -> Split:
        """Clean a stream, of which validation takes the ranges `held`. It may refuse a field that no record has."""
        split = Split(complement(held, stream.tokens), held, [])
        if self.recipe.source.where or self.recipe.source.dedup or self.protected:
            from torchtitan_like.data.cleaning.clean import cleaned

            return cleaned(self, stream, split, checks_fields)
        return split

    def samples(self, stream: Stream, ranges: np.ndarray, keep_partial: bool = False) -> Samples:
        seq_len = self.config.training.seq_len
        if self.recipe.with_images:
            from torchtitan_like.data.images.samples import ImageSamples

            documents = stream.documents()
            documents, are_chats = documents[ends_within(documents, ranges)], self.has_answers(stream)
            return ImageSamples(stream, documents, seq_len, are_chats, self.config.data.document_masking)
        if not self.has_answers(stream):
            return PackedSamples(stream, ranges, seq_len, keep_partial)
        from torchtitan_like.data.ordering.examples import example_samples

        return example_samples(self, stream, ranges)

    def remarks(self, stream: Stream, split: Split, samples: int) -> list[str]:
        """Say what the user should know of a stream that gave so many samples. Losing too many examples is refused."""
        has_findings = self.unread or self.undivided(stream) or any(p.skipped or p.findings for p in stream.parts)
        if not (has_findings or self.has_answers(stream) or self.recipe.with_images):
            return list(split.remarks)
        from torchtitan_like.data.remarks import remarks_on

        return remarks_on(self, stream, split, samples)

    def undivided(self, stream: Stream) -> list[Part]:
        """Return the files that are one document each, if they are very long or the source has hardly any others."""
        has_few = sum(part.documents for part in stream.parts) <= 3
        least = self.config.training.seq_len if has_few else LONG_DOCUMENT_TOKENS
        single = [part for part in stream.parts if part.documents == 1 and part.tokens > least]
        return [] if self.recipe.source.format == "text" else single

    @property
    def max_left_out(self) -> float:
        """The share of the examples that may be lost."""
        data = self.config.data
        is_default = data.on_error == "stop" and data.max_left_out == Data().max_left_out
        return 0 if data.pairs and is_default else data.max_left_out  # Long pairs are often won by the longer answer.

    def open(self, taken: Sequence[tuple[Shard, int]]) -> OpenSource:
        """Divide the prepared files between training and validation."""
        stream = self.checked_stream(taken)
        fraction = self.fraction(stream.tokens)
        choice: Choice
        if not fraction:
            held, choice = np.array([[0, stream.tokens]]) if self.separate else NO_RANGES, "all"
        elif self.ends_known(stream):
            held, choice = held_out(stream, fraction)
        else:
            held, choice = tail(stream, fraction), "end"
        return self.cut(stream, self.split(stream, held), fraction, choice)

    def open_whole(self) -> OpenSource:
        """Prepare what the cache lacks of the files, and open them."""
        return self.open(_prepared(self))

    def open_cached(self) -> OpenSource | None:
        """Open as much of the source as is prepared already."""
        return self.open(taken) if (taken := _prepared(self, only_cached=True)) else None

    def cut(self, stream: Stream, split: Split, fraction: float, choice: Choice) -> OpenSource:
        """Cut both parts of a stream into samples."""
        training = self.samples(stream, split.training)
        validation = self.samples(stream, split.validation, keep_partial=True)
        remarks = self.remarks(stream, split, len(training) + len(validation))
        if fraction:
            what = f"{len(split.validation):,} of its documents, chosen by hash"
            if choice == "end":
                why = "it has few documents" if self.ends_known(stream) else "no eos_id says where its documents end"
                what = f"its end, as {why}"
            remarks.append(f"{self.name}: validation holds out {what} ({validation.tokens:,} tokens)")
        return OpenSource(self, stream, split, training, validation, fraction, choice, remarks)


def edition_of(config: JobConfig, saved: SavedStep | None) -> int:
    """Return the edition of the rules by which a run's files become tokens. A run keeps the one that it began with."""
    return int((saved and saved.kept.get("edition")) or stored_run_of(config).record.rules)


def opener_class(edition: int) -> type[Opener]:
    if edition == RULES:
        return Opener
    from torchtitan_like.data.migration.opening import OPENERS

    return OPENERS[edition]


@cached_in_spares
def open_source(
    name: str,
    source: Source,
    encoder: Encoder | None,
    config: JobConfig,
    edition: int,
    separate: bool = False,
    protected: ProtectedText | None = None,
) -> OpenSource:
    """Prepare all of a training source, or with `separate` of a validation set."""
    return opener_class(edition)(name, source, encoder, config, separate, protected).open_whole()


def _check_vocabulary(taken: Sequence[tuple[Shard, int]], vocab_size: int | None) -> None:
    for shard, number in taken:
        if vocab_size and shard.max_id >= vocab_size:
            raise ConfigError(
                f"{shard.parts[number].path} holds the token id {shard.max_id:,}, past the vocabulary of "
                f"{vocab_size:,}; set model.tokenizer to the one that made it, or model.args.vocab_size"
            )
