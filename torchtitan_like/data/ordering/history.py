"""Describing what decided the batches of the steps already taken, for a checkpoint."""

import os
from fractions import Fraction
from typing import Any

from torchtitan_like.data.cache import digest
from torchtitan_like.data.corpus import Corpus
from torchtitan_like.data.opening import OpenSource
from torchtitan_like.data.ordering.stream import Stream

_MAX_ENTRIES = 256


def describe_past(corpus: Corpus, steps: int) -> dict[str, Any]:
    """Return JSON values. A source that has had no weight yet is no part of the past."""
    training = corpus.config.training
    phases = [(step, weights) for step, weights in corpus.phases if step <= steps]
    used = sorted({source for _, weights in phases for source, weight in enumerate(weights) if weight})
    sizes = [(1, training.batch_size_at(1)), *((c.step, c.global_batch_size) for c in training.batch_size_schedule)]
    lengths = [f"{seq_len} from step {step}" for step, seq_len in training.seq_lens if step <= steps]
    settings = {
        "training.seq_len": ", ".join(lengths) if len(lengths) > 1 else training.seq_len,
        "training.seed": training.seed,
        "data.shuffle": corpus.config.data.shuffle,
        "training.global_batch_size": ", ".join(f"{size} from step {step}" for step, size in sizes if step <= steps),
        "data.skip_steps": [
            b for b in sorted(set(corpus.config.data.skip_steps)) if b < corpus.steps.batch_number(steps)
        ],
        "the sources' shares": ", ".join(f"{_shares(weights, used)} from step {step}" for step, weights in phases),
    }
    if corpus.streamed.keys() & set(used):
        settings["data.stream_window"] = corpus.config.data.stream_window
    sources = {str(source): describe_source(corpus, source, steps) for source in used}
    return {"settings": settings if steps else {}, "sources": sources}


def describe_source(corpus: Corpus, source: int, steps: int) -> dict[str, Any]:
    """It fetches nothing. A loader's state adds the `record` of the source's order."""
    opened = corpus.opened[source]
    described: dict[str, Any] = {
        "name": corpus.names[source],
        "fingerprint": opened.fingerprint,
        "max_tokens": corpus.sources[corpus.names[source]].max_tokens,
        "fraction": opened.fraction,
        "cleaning": opened.opener.cleaning(),
        "seq_len": corpus.config.training.seq_len,
        "key": corpus.key(source),
        "legs": [list(segment) for segment in corpus.segments(source, steps)],
    }
    if isinstance(opened, OpenSource):
        described |= {"tokens": opened.tokens, "samples": len(opened.training), "files": _files(opened.stream)}
        described["left_out"] = opened.left_out
    return described


def _shares(weights: list[float], used: list[int]) -> str:
    exact = [Fraction(str(weights[source])) for source in used]
    return " : ".join(str(weight / sum(exact)) for weight in exact)


def _files(stream: Stream) -> list[list[str]]:
    """List the name of each file and a hash of its tokens. Of very many, runs of neighbours share an entry."""
    parts = [part for part in stream.parts if part.tokens]
    size = files_per_entry(len(parts))
    runs = [parts[start : start + size] for start in range(0, len(parts), size)]
    return [[os.path.basename(run[0].path), digest([(p.tokens, p.checksum) for p in run])[:8]] for run in runs]


def files_per_entry(files: int) -> int:
    return 2 ** max(0, (files - 1) // _MAX_ENTRIES).bit_length()
