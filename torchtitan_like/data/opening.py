"""Opening one source for a run: prepared, checked against the model, and split into training and held-out parts."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torchtitan_like.cache import cache_root
from torchtitan_like.config import JobConfig
from torchtitan_like.config.data import Source
from torchtitan_like.data.convert import Recipe
from torchtitan_like.data.files import STDLIB, DataFile
from torchtitan_like.data.prepare import prepare
from torchtitan_like.data.sources import validation_sources
from torchtitan_like.data.stream import PackedSamples, Samples, Stream, complement, held_out
from torchtitan_like.data.tokenizer import Encoder
from torchtitan_like.errors import ConfigError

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
    vocab_size = config.model.args.get("vocab_size") or (encoder.vocab_size if encoder else None)
    recipe = Recipe(source, encoder, vocab_size, config.data.on_error == "skip", separate)
    cache = Path(config.data.cache_folder or cache_root()).absolute() / "tokens"
    files = prepare(name, recipe, cache, config.training.seed if config.data.shuffle and not separate else None)
    stream = Stream(files)
    for shard, number in files:
        if vocab_size and shard.max_id >= vocab_size:
            raise ConfigError(
                f"{shard.parts[number].path} holds the token id {shard.max_id:,}, past the vocabulary of "
                f"{vocab_size:,}; set model.tokenizer to the one that made it, or model.args.vocab_size"
            )
    ready_made = [shard for shard, number in files if recipe.holds_tokens(DataFile(shard.parts[number].path, 0, ""))]
    decodable = encoder is not None and stream.max_id < encoder.vocab_size
    if source.eos_id is not None and not ready_made and not separate:
        raise ConfigError(f"{name} has an eos_id, which is for ready-made tokens; its text gets the tokenizer's EOS")
    unmarked = not decodable and source.eos_id is None and not all(shard.indexed for shard in ready_made)
    if config.data.document_masking and unmarked:
        raise ConfigError(f"data.document_masking needs to know where {name}'s documents end; give the source eos_id")

    fraction = _fraction(source, stream, config, separate)
    bounds, remarks = np.array([[0, stream.tokens * separate]]), _skips(name, stream)
    if fraction:
        bounds, whole = held_out(stream, fraction)
        what = f"{len(bounds):,} of its documents, chosen by hash" if whole else "its end, as it has few documents"
        remarks.append(f"{name}: validation holds out {what} ({np.diff(bounds).sum():,} tokens)")
    seq_len = config.training.seq_len
    training = PackedSamples(stream, complement(bounds, stream.tokens), seq_len, keep_partial=False)
    validation = PackedSamples(stream, bounds, seq_len, keep_partial=True)
    return OpenSource(training, validation, decodable, fraction, tuple(remarks))


def _fraction(source: Source, stream: Stream, config: JobConfig, separate: bool) -> float:
    """The standard library always holds its part out, so that its runs are the same with validation on or off."""
    if source.path == STDLIB:
        return config.validation.fraction or STDLIB_FRACTION
    if separate or validation_sources(config):
        return 0.0
    default = min(DEFAULT_FRACTION, DEFAULT_HELD_OUT_TOKENS / max(1, stream.tokens))
    return config.validation.fraction or default * config.validation.enable


def _skips(name: str, stream: Stream) -> list[str]:
    skipped = sum(part.skipped for part in stream.parts)
    examples = [example for part in stream.parts for example in part.examples][:5]
    return ["\n  ".join([f"{name}: skipped {skipped:,} broken record{'s' * (skipped > 1)}", *examples])] * bool(skipped)
