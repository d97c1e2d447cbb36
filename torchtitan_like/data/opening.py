"""Opening one source for a run: prepared, checked against the model, and split into training and held-out parts."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torchtitan_like.config import JobConfig
from torchtitan_like.config.data import Source
from torchtitan_like.data.chat import holds_chats
from torchtitan_like.data.convert import Recipe
from torchtitan_like.data.examples import split_examples
from torchtitan_like.data.files import STDLIB, DataFile, is_remote, list_files
from torchtitan_like.data.prepare import prepare
from torchtitan_like.data.sources import validation_sources
from torchtitan_like.data.store import Shard
from torchtitan_like.data.stream import PackedSamples, Samples, Stream, complement, held_out, tail
from torchtitan_like.data.tokenizer import Encoder
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.cache import cache_root

DEFAULT_FRACTION = 0.01
DEFAULT_HELD_OUT_TOKENS = 10**7
STDLIB_FRACTION = 0.03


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


def open_source(
    name: str, source: Source, encoder: Encoder | None, config: JobConfig, separate: bool = False
) -> OpenSource:
    """A training source, or with `separate` a validation set."""
    files, skip_errors = list_files(source, for_validation=separate), config.data.on_error == "skip"
    if source.format == "auto" and holds_chats(files[0], source.text_field, skip_errors):
        source = source.model_copy(update={"format": "chat"})
    vocab_size = config.model.args.get("vocab_size") or (encoder.vocab_size if encoder else None)
    recipe = Recipe(source, encoder, vocab_size, skip_errors)
    if not separate or config.validation.sources:  # A set given by its path only borrows these settings.
        recipe.check_text_field(files)
        if source.eos_id is not None and not any(map(recipe.holds_tokens, files)):
            raise ConfigError(f"{name} has an eos_id, which is for ready-made tokens; text gets the tokenizer's EOS")
    # Before preparing, so that a mistyped validation path is refused without the wait.
    remarks = _also_validated(name, files, config) if not separate and source.path != STDLIB else []
    cache = Path(config.data.cache_folder or cache_root()).absolute() / "tokens"
    taken = prepare(name, files, recipe, cache, config.training.seed if config.data.shuffle and not separate else None)
    _check_vocabulary(taken, vocab_size)
    stream = Stream(taken)
    decodable = encoder is not None and stream.max_id < encoder.vocab_size
    ends_known = decodable or source.eos_id is not None or all(shard.indexed for shard, _ in taken)
    if config.data.document_masking and not ends_known:
        raise ConfigError(f"data.document_masking needs to know where {name}'s documents end; give the source eos_id")

    fraction = _fraction(source, stream, config, separate)
    held, whole = np.array([[0, stream.tokens * separate]]), True
    if fraction:
        held, whole = held_out(stream, fraction) if ends_known else (tail(stream, fraction), False)
    remarks, seq_len = remarks + _skips(name, stream), config.training.seq_len
    by_eos = recipe.holds_tokens(files[0]) and not any(shard.indexed for shard, _ in taken)
    if config.data.document_masking and by_eos and all(part.documents <= 1 for part in stream.parts):
        remarks.append(
            f"{name}: no id {recipe.eos_id} divides its files, so each is masked as one document; see eos_id"
        )
    training: Samples
    validation: Samples
    if source.format == "chat":
        training, validation, report = split_examples(name, stream, held, seq_len, config.data.document_masking)
        remarks += report
    else:
        training = PackedSamples(stream, complement(held, stream.tokens), seq_len, keep_partial=False)
        validation = PackedSamples(stream, held, seq_len, keep_partial=True)
    if fraction:
        why = "it has few documents" if ends_known else "no eos_id says where its documents end"
        what = f"{len(held):,} of its documents, chosen by hash" if whole else f"its end, as {why}"
        remarks.append(f"{name}: validation holds out {what} ({validation.tokens:,} tokens)")
    return OpenSource(training, validation, decodable, fraction, tuple(remarks))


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


def _also_validated(name: str, files: list[DataFile], config: JobConfig) -> list[str]:
    sets = validation_sources(config).values() if config.validation.enable else []
    local = [file for each in sets if not is_remote(each.path) for file in list_files(each, for_validation=True)]
    validated = {os.path.realpath(file.path) for file in local}
    both = [file.path for file in files if validated and os.path.realpath(file.path) in validated]
    return [f"{name} includes {path}, which validation reads too, so val_loss will be too low" for path in both[:1]]


def _skips(name: str, stream: Stream) -> list[str]:
    skipped = sum(part.skipped for part in stream.parts)
    examples = [example for part in stream.parts for example in part.examples][:5]
    return ["\n  ".join([f"{name}: skipped {skipped:,} broken record{'s' * (skipped > 1)}", *examples])] * bool(skipped)
