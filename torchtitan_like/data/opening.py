"""Opening one source for a run: prepared, checked against the model, and split into training and held-out parts."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from torchtitan_like.checkpoint.past import past_of
from torchtitan_like.config import JobConfig
from torchtitan_like.config.data import Source
from torchtitan_like.data.encoding.tokenizer import Encoder
from torchtitan_like.data.listing.files import STDLIB, DataFile, format_by_name, is_remote, list_files
from torchtitan_like.data.ordering.examples import split_examples
from torchtitan_like.data.ordering.stream import PackedSamples, Samples, Stream, complement, held_out, tail
from torchtitan_like.data.preparing import findings
from torchtitan_like.data.preparing.prepare import prepare
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.preparing.store import Shard
from torchtitan_like.data.reading.records import list_fields
from torchtitan_like.data.sources import validation_sources
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.cache import cache_root
from torchtitan_like.runtime.spare import cached_in_spares

DEFAULT_FRACTION = 0.01
DEFAULT_HELD_OUT_TOKENS = 10**7
STDLIB_FRACTION = 0.03
LONG_DOCUMENT_TOKENS = 2**21
"""More than any book has."""


@dataclass
class OpenSource:
    training: Samples
    validation: Samples
    """The held-out part; for a separate validation set, all of it."""
    decodable: bool
    """Whether the run's tokenizer has every id. Ready-made tokens may come from another."""
    fraction: float = 0.0
    """The share that is held out."""
    remarks: tuple[str, ...] = ()
    stream: Stream | None = None

    @property
    def lost_bytes(self) -> float:
        """For each token that can be scored, the bytes of text that the tokenizer normalised away."""
        stream = self.stream
        return sum(part.lost_bytes for part in stream.parts) / max(1, stream.tokens - 1) if stream else 0.0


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
    recipe = Recipe(source, encoder, vocab_size, config.data.on_error == "skip", rules, record.date)
    return files, recipe, recipe.look_at(files[0])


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


@cached_in_spares
def open_source(
    name: str,
    source: Source,
    encoder: Encoder | None,
    config: JobConfig,
    separate: bool = False,
    by_first_rules: bool = False,
) -> OpenSource:
    """A training source, or with `separate` a validation set."""
    files, recipe, unread = _plan(source, encoder, config, separate, by_first_rules)
    if not separate or config.validation.sources:  # A set given by its path only borrows these settings.
        _check_settings(name, source, files, recipe)
    # Before preparing, so that a mistyped validation path is refused without the wait.
    remarks = _also_validated(name, files, config, by_first_rules) if not separate and source.path != STDLIB else []
    taken = _prepared(name, files, recipe, config, separate)
    _check_vocabulary(taken, recipe.vocab_size)
    stream = Stream(taken)
    decodable = encoder is not None and stream.max_id < encoder.vocab_size
    indexed = all(shard.indexed for shard, _ in taken)
    ends_known = decodable or source.eos_id is not None or indexed
    if config.data.document_masking and not ends_known:
        raise ConfigError(f"data.document_masking needs to know where {name}'s documents end; give the source eos_id")

    fraction = _fraction(source, stream, config, separate)
    held, whole = np.array([[0, stream.tokens * separate]]), True
    if fraction:
        held, whole = held_out(stream, fraction) if ends_known else (tail(stream, fraction), False)
    remarks, seq_len = remarks + _skips(name, stream), config.training.seq_len
    training: Samples
    validation: Samples
    if recipe.kind == "chat" or (recipe.kind == "ids" and _has_answers(stream)):
        if recipe.rules > 2:
            _require_most_examples(name, stream, config)
        training, validation, report = split_examples(name, stream, held, seq_len, config.data.document_masking)
        remarks += report
    else:
        training = PackedSamples(stream, complement(held, stream.tokens), seq_len, keep_partial=False)
        validation = PackedSamples(stream, held, seq_len, keep_partial=True)
        by_eos, table = recipe.holds_tokens(files[0]) and not indexed, "validation" if separate else "data"
        remarks += _undivided(name, stream, recipe, by_eos, seq_len, table)
    remarks += findings.report(name, stream.parts) + _unread(name, files[0], recipe, unread)
    if by_first_rules:
        remarks += _read_otherwise(name, files, recipe, config, separate)
    if fraction:
        why = "it has few documents" if ends_known else "no eos_id says where its documents end"
        what = f"{len(held):,} of its documents, chosen by hash" if whole else f"its end, as {why}"
        remarks.append(f"{name}: validation holds out {what} ({validation.tokens:,} tokens)")
    return OpenSource(training, validation, decodable, fraction, tuple(remarks), stream)


def _check_settings(name: str, source: Source, files: list[DataFile], recipe: Recipe) -> None:
    recipe.check_text_field(files)
    if source.may_drop and recipe.kind != "chat":
        raise ConfigError(f"{name} has may_drop, which is for chats and other examples; remove it")
    if source.eos_id is not None and not any(map(recipe.holds_tokens, files)):
        raise ConfigError(f"{name} has an eos_id, which is for ready-made tokens in files of their own; remove it")
    if source.parse_special_tokens and (recipe.kind == "ids" or all(map(recipe.holds_tokens, files))):
        raise ConfigError(f"{name} has parse_special_tokens, which is for text, and holds token ids; remove it")
    if recipe.source.parse_special_tokens and recipe.encoder and not recipe.encoder.special_tokens:
        raise ConfigError("parse_special_tokens needs a tokenizer from model.tokenizer; this spec brings its own")


def _require_most_examples(name: str, stream: Stream, config: JobConfig) -> None:
    lengths, longest = np.diff(stream.documents())[:, 0], max(config.training.lengths)
    lost = sum(each[0] for part in stream.parts for kind, each in part.findings.items() if kind.startswith("lost"))
    too_long, total = int((lengths > longest + 1).sum()), len(lengths) + lost
    if too_long + lost <= config.data.max_left_out * total:
        return
    reasons = [line.removeprefix(f"{name}: ") for line in findings.report(name, stream.parts) if "left out" in line]
    if too_long:
        multiple = 2 * config.parallelism.context_parallel_degree * config.parallelism.tensor_parallel_degree
        enough = math.ceil((lengths.max() - 1) / multiple) * multiple
        key = "training.seq_len" if longest == config.training.seq_len else "a later stage's seq_len"
        path, line = stream.place(stream.documents()[lengths > longest + 1][0, 0])
        reasons.append(
            f"{too_long:,} are longer than {longest:,} tokens, the first at {path}, line {line}; "
            f"{key} = {enough} would hold them all"
        )
    share = math.ceil(100 * (too_long + lost) / total) / 100
    way_out = f". If losing them is meant, set data.max_left_out = {share}" if too_long + lost < total else ""
    raise ConfigError(f"{name} would lose {too_long + lost:,} of its {total:,} examples: {'. '.join(reasons)}{way_out}")


def _has_answers(stream: Stream) -> bool:
    return stream.masked or any(part.untrainable for part in stream.parts)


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


def _check_vocabulary(taken: list[tuple[Shard, int]], vocab_size: int | None) -> None:
    for shard, number in taken:
        if vocab_size and shard.max_id >= vocab_size:
            raise ConfigError(
                f"{shard.parts[number].path} holds the token id {shard.max_id:,}, past the vocabulary of "
                f"{vocab_size:,}; set model.tokenizer to the one that made it, or model.args.vocab_size"
            )


def _fraction(source: Source, stream: Stream, config: JobConfig, separate: bool) -> float:
    """The standard library always holds its part out, so that its runs are the same with validation on or off."""
    if source.path == STDLIB:
        return config.validation.fraction or STDLIB_FRACTION
    if separate or validation_sources(config):
        return 0.0
    default = min(DEFAULT_FRACTION, DEFAULT_HELD_OUT_TOKENS / max(1, stream.tokens))
    return config.validation.fraction or default * config.validation.enable


def _also_validated(name: str, files: list[DataFile], config: JobConfig, by_first_rules: bool) -> list[str]:
    sets = validation_sources(config).values() if config.validation.enable else []
    listed = partial(list_files, for_validation=True, by_first_rules=by_first_rules, rules=past_of(config).record.rules)
    local = [file for each in sets if not is_remote(each.path) for file in listed(each)]
    validated = {os.path.realpath(file.path) for file in local}
    both = [file.path for file in files if validated and os.path.realpath(file.path) in validated]
    return [f"{name} includes {path}, which validation reads too, so val_loss will be too low" for path in both[:1]]


def _skips(name: str, stream: Stream) -> list[str]:
    skipped = sum(part.skipped for part in stream.parts)
    examples = [example for part in stream.parts for example in part.examples][:5]
    return ["\n  ".join([f"{name}: skipped {skipped:,} broken record{'s' * (skipped > 1)}", *examples])] * bool(skipped)
