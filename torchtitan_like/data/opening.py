"""Opening one source for a run: prepared, checked against the model, and split into training and held-out parts."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchtitan_like.checkpoint.past import past_of
from torchtitan_like.config import JobConfig
from torchtitan_like.config.data import Source
from torchtitan_like.data.encoding.tokenizer import Encoder
from torchtitan_like.data.listing.files import STDLIB, DataFile, format_by_name, is_remote, list_files
from torchtitan_like.data.ordering.passes import Segment, SourceOrder
from torchtitan_like.data.ordering.stream import (
    NO_RANGES,
    PackedSamples,
    Samples,
    Stream,
    complement,
    ends_within,
    held_out,
    tail,
)
from torchtitan_like.data.preparing import findings
from torchtitan_like.data.preparing.prepare import prepare
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.preparing.store import Shard
from torchtitan_like.data.reading.records import list_fields
from torchtitan_like.data.sources import validation_sources
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.cache import cache_root
from torchtitan_like.runtime.spare import cached_in_spares

if TYPE_CHECKING:
    from torchtitan_like.data.cleaning.quotes import ProtectedText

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

    opener: "Opener"
    stream: Stream
    split: Split
    training: Samples
    validation: Samples
    """The held-out part; for a separate validation set, all of it."""
    fraction: float
    """The share that is held out."""
    held: np.ndarray
    """Its ranges, before cleaning."""
    holds_documents: bool
    """Whether those are whole documents, and not the end of the text."""
    remarks: list[str]

    def continues(self, was: dict[str, Any]) -> bool:
        """Whether it has the tokens of a source that a checkpoint describes."""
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
    def held_out(self) -> "OpenSource | None":
        """The files from which validation takes a part: here all, and of a streamed source only a few."""
        return self if self.fraction else None

    @cached_property
    def held_hashes(self) -> np.ndarray:
        """The hash of each document that is held out."""
        files, starts = self.stream.files, self.held[:, 0]
        return np.concatenate([file.column("hashes")[np.isin(file.documents()[:, 0], starts)] for file in files])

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


def cache_folder(config: JobConfig) -> Path:
    return Path(config.data.cache_folder or cache_root()).absolute()


def _plan(
    source: Source,
    encoder: Encoder | None,
    config: JobConfig,
    separate: bool,
    by_first_rules: bool,
    offline: bool = False,
) -> tuple[list[DataFile], Recipe, list[str]]:
    """The files, how they are read, and the fields of the first record that this leaves unread."""
    record = past_of(config).record
    files = list_files(source, separate, cache_folder(config), by_first_rules, offline, record.rules)
    if source.parse_special_tokens is None:
        source = source.model_copy(update={"parse_special_tokens": config.data.parse_special_tokens})
    vocab_size = config.model.args.get("vocab_size") or (encoder.vocab_size if encoder else None)
    rules = 1 if by_first_rules else record.rules
    recipe = Recipe(source, encoder, vocab_size, config.data.on_error == "skip", rules, record.date, config.data.pairs)
    unread = recipe.look_at(files[0])
    if (encoder and encoder.images) or source.image_field or source.image_folder or source.fetch_images:
        from torchtitan_like.data.images.sources import reads_images

        recipe.with_images = reads_images(recipe, files)
    return files, recipe, unread


def _prepared(
    name: str, files: list[DataFile], recipe: Recipe, config: JobConfig, separate: bool, only_cached: bool = False
) -> list[tuple[Shard, int]]:
    seed = config.training.seed if config.data.shuffle and not separate else None
    return prepare(name, files, recipe, cache_folder(config) / "tokens", seed, only_cached)


def cached_stream(source: Source, encoder: Encoder | None, config: JobConfig, by_first_rules: bool) -> Stream | None:
    """As much of a training source as is prepared already."""
    with suppress(ConfigError):
        files, recipe, _ = _plan(source, encoder, config, False, by_first_rules, offline=True)
        return Stream(taken) if (taken := _prepared("", files, recipe, config, False, only_cached=True)) else None
    return None


class Opener:
    """The steps from a source's prepared files to its samples. A streamed source takes them for each window."""

    def __init__(
        self,
        name: str,
        source: Source,
        encoder: Encoder | None,
        config: JobConfig,
        separate: bool = False,
        by_first_rules: bool = False,
        protected: "ProtectedText | None" = None,
    ) -> None:
        """`separate` marks a validation set. Training documents that quote the `protected` text are dropped."""
        self.name, self.config, self.separate, self.protected = name, config, separate, protected
        self.files, self.recipe, unread = _plan(source, encoder, config, separate, by_first_rules)
        if not separate or config.validation.sources:  # A set given by its path only borrows these settings.
            _check_settings(name, source, self.files, self.recipe)
        if config.data.pairs and config.data.decontaminate:
            raise ConfigError("data.decontaminate drops single documents, which would break up pairs; remove it")
        self._remarks = _unread(name, self.files[0], self.recipe, unread)
        if not separate and source.path != STDLIB:  # It refuses a mistyped validation path before the long wait.
            self._remarks += _also_validated(name, self.files, config, by_first_rules)

    def cleaning(self) -> dict[str, Any]:
        """Return the settings that drop or change documents, as a checkpoint keeps them. None stands for off."""
        own = self.recipe.source.model_dump(include={"where", "dedup", "fim_rate"})
        own[PROTECTED] = self.protected and self.protected.fingerprint
        return {key: value or None for key, value in own.items()}

    def is_decodable(self, stream: Stream) -> bool:
        """Whether the run's tokenizer has every id. Ready-made tokens may come from another."""
        return self.recipe.encoder is not None and stream.max_id < self.recipe.encoder.vocab_size

    def ends_known(self, stream: Stream) -> bool:
        return self.is_decodable(stream) or self.recipe.source.eos_id is not None or stream.indexed

    def has_answers(self, stream: Stream) -> bool:
        """Whether its documents are fine-tuning examples, which are never cut."""
        is_masked = stream.masked or any(part.untrainable for part in stream.parts)
        return self.recipe.kind == "chat" or (self.recipe.kind == "ids" and is_masked)

    def fraction(self, tokens: int) -> float:
        """The standard library always holds its part out, so that its runs are the same with validation on or off."""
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
        from torchtitan_like.data.ordering.examples import ExampleSamples, PairSamples

        examples = self._examples(stream)
        examples = examples[ends_within(examples, ranges)]
        if self.recipe.pairs:
            return PairSamples(stream, examples, seq_len)
        return ExampleSamples(stream, examples, seq_len, self.config.data.document_masking)

    def _examples(self, stream: Stream) -> np.ndarray:
        """Return where each example lies in the stream. A pair is one, of two documents."""
        documents = stream.documents()
        return documents.reshape(-1, 4)[:, [0, 3]] if self.recipe.pairs else documents

    def remarks(self, stream: Stream, split: Split, samples: int) -> list[str]:
        """Say what the user should know of a stream that gave so many samples. Losing too many examples is refused."""
        name, recipe, config = self.name, self.recipe, self.config
        remarks = skip_remarks(name, stream) + split.remarks
        if recipe.with_images and not self.has_answers(stream):
            from torchtitan_like.data.images.samples import report_documents

            remarks.append(report_documents(name, stream, split, samples, config))
        elif self.has_answers(stream):
            from torchtitan_like.data.ordering.examples import report_examples, require_most_examples

            examples = self._examples(stream)
            examples = examples[ends_within(examples, split.training) | ends_within(examples, split.validation)]
            if recipe.rules > 2:
                require_most_examples(name, stream, examples, config)
            remarks.append(report_examples(name, stream, examples, samples, config))
        else:
            by_eos = recipe.holds_tokens(self.files[0]) and not stream.indexed
            table = "validation" if self.separate else "data"
            remarks += _undivided(name, stream, recipe, by_eos, config.training.seq_len, table)
        remarks += findings.report(name, stream.parts) + self._remarks
        if recipe.by_first_rules:
            remarks += _read_otherwise(name, self.files, recipe, config, self.separate)
        return remarks

    def open(self, taken: Sequence[tuple[Shard, int]]) -> OpenSource:
        """Divide the prepared files between training and validation."""
        stream = self.checked_stream(taken)
        fraction, ends_known = self.fraction(stream.tokens), self.ends_known(stream)
        held, are_whole = np.array([[0, stream.tokens]]) if self.separate else NO_RANGES, True
        if fraction:
            held, are_whole = held_out(stream, fraction) if ends_known else (tail(stream, fraction), False)
        split = self.split(stream, held)
        training = self.samples(stream, split.training)
        validation = self.samples(stream, split.validation, keep_partial=True)
        remarks = self.remarks(stream, split, len(training) + len(validation))
        if fraction:
            why = "it has few documents" if ends_known else "no eos_id says where its documents end"
            what = f"{len(split.validation):,} of its documents, chosen by hash" if are_whole else f"its end, as {why}"
            remarks.append(f"{self.name}: validation holds out {what} ({validation.tokens:,} tokens)")
        return OpenSource(self, stream, split, training, validation, fraction, held, are_whole, remarks)


@cached_in_spares
def open_source(
    name: str,
    source: Source,
    encoder: Encoder | None,
    config: JobConfig,
    separate: bool = False,
    by_first_rules: bool = False,
    protected: "ProtectedText | None" = None,
) -> OpenSource:
    """Prepare all of a training source, or with `separate` of a validation set."""
    opener = Opener(name, source, encoder, config, separate, by_first_rules, protected)
    return opener.open(_prepared(name, opener.files, opener.recipe, config, separate))


def _check_settings(name: str, source: Source, files: list[DataFile], recipe: Recipe) -> None:
    recipe.check_text_field(files)
    if recipe.pairs and (source.dedup or source.format == "ids" or any(map(recipe.holds_tokens, files))):
        raise ConfigError(f"data.pairs takes records of text, without dedup; change the source {name}")
    if source.where:
        from torchtitan_like.data.cleaning.where import condition_of

        condition_of(source.where)
    if source.fim_rate:
        from torchtitan_like.data.cleaning.fim import check_source

        check_source(name, files, recipe)
    if source.may_drop and recipe.kind != "chat":
        raise ConfigError(f"{name} has may_drop, which is for chats and other examples; remove it")
    if source.eos_id is not None and not any(map(recipe.holds_tokens, files)):
        raise ConfigError(f"{name} has an eos_id, which is for ready-made tokens in files of their own; remove it")
    if source.parse_special_tokens and (recipe.kind == "ids" or all(map(recipe.holds_tokens, files))):
        raise ConfigError(f"{name} has parse_special_tokens, which is for text, and holds token ids; remove it")
    if recipe.source.parse_special_tokens and recipe.encoder and not recipe.encoder.special_tokens:
        raise ConfigError("parse_special_tokens needs a tokenizer from model.tokenizer; this spec brings its own")


def _undivided(name: str, stream: Stream, recipe: Recipe, by_eos: bool, seq_len: int, table: str) -> list[str]:
    """Files that are one document each, if they are very long or the source has hardly any others."""
    least = seq_len if sum(part.documents for part in stream.parts) <= 3 else LONG_DOCUMENT_TOKENS
    single = [part for part in stream.parts if part.documents == 1 and part.tokens > least]
    if not single or recipe.source.format == "text":
        return []
    if by_eos:
        fix = f"no id {recipe.eos_id} divides its files, so set the source's eos_id to the one that ends a document"
    elif recipe.kind == "text" and format_by_name(single[0].path) in ("text", None):
        fix = f'in [[{table}.sources]], format = "lines" makes each line one, '
        fix += 'and format = "text" says that this is meant'
    else:
        fix = "each record is one"
    files = f"{len(single):,} of its files {'is' if len(single) == 1 else 'are'}"
    return [f"{name}: {files} one document, the first {single[0].path} ({single[0].tokens:,} tokens); {fix}"]


def _unread(name: str, file: DataFile, recipe: Recipe, unread: list[str]) -> list[str]:
    read, other = "the chat" if recipe.kind == "chat" else "'text'", "ids" if unread == ["input_ids"] else "chat"
    fix = f'format = "{other}" in [[data.sources]] reads that instead'
    return [f"{name}: {read} is read, and not {list_fields(unread)} beside it in {file.path}; {fix}"] * bool(unread)


def _read_otherwise(name: str, files: list[DataFile], recipe: Recipe, config: JobConfig, separate: bool) -> list[str]:
    """For a run of release 0.1.0, how a new run would differ."""
    try:
        now, today, _ = _plan(recipe.source, recipe.encoder, config, separate, by_first_rules=False, offline=True)
        if odd := sorted({file.path for file in files} ^ {file.path for file in now}):
            difference = f"would take other files ({odd[0]}, for one)"
        elif now != files or any(today.identity(file) != recipe.identity(file) for file in files):
            difference = f"may read its {'chats' if recipe.kind == 'chat' else 'files'} differently"
        else:
            return []
    except ConfigError as error:
        difference = f"would stop ({error})"
    return [f"{name} is read as release 0.1.0 did, so that this run keeps its batches; a new run {difference}"]


def _check_vocabulary(taken: Sequence[tuple[Shard, int]], vocab_size: int | None) -> None:
    for shard, number in taken:
        if vocab_size and shard.max_id >= vocab_size:
            raise ConfigError(
                f"{shard.parts[number].path} holds the token id {shard.max_id:,}, past the vocabulary of "
                f"{vocab_size:,}; set model.tokenizer to the one that made it, or model.args.vocab_size"
            )


def _also_validated(name: str, files: list[DataFile], config: JobConfig, by_first_rules: bool) -> list[str]:
    sets = validation_sources(config).values() if config.validation.enable else []
    listed = partial(list_files, for_validation=True, by_first_rules=by_first_rules, rules=past_of(config).record.rules)
    local = [file for each in sets if not is_remote(each.path) for file in listed(each)]
    validated = {os.path.realpath(file.path) for file in local}
    both = [file.path for file in files if validated and os.path.realpath(file.path) in validated]
    return [f"{name} includes {path}, which validation reads too, so val_loss will be too low" for path in both[:1]]


def skip_remarks(name: str, stream: Stream) -> list[str]:
    skipped = sum(part.skipped for part in stream.parts)
    examples = [example for part in stream.parts for example in part.examples][:5]
    return ["\n  ".join([f"{name}: skipped {skipped:,} broken record{'s' * (skipped > 1)}", *examples])] * bool(skipped)
