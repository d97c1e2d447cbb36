"""What decided the batches of the steps already taken, and the refusal of a resume that would change them."""

import os
from fractions import Fraction
from typing import Any

from torchtitan_like.data.corpus import Corpus
from torchtitan_like.data.encoding.tokenizer import digest
from torchtitan_like.data.opening import OpenSource
from torchtitan_like.data.ordering.stream import Stream
from torchtitan_like.errors import ConfigError

_FIXES = {
    "training.seq_len": "change it for later steps in training.seq_len_schedule",
    "training.global_batch_size": "change it for later steps in training.batch_size_schedule",
    "the sources' shares": "change them for later steps in data.weight_schedule",
    "data.skip_steps": "skip only batches that are still to come",
}
_MAX_ENTRIES = 256
_NEW_RUN = "start a new run in another job.dump_folder (from this one, with checkpoint.initial_load_path)"


def describe_past(corpus: Corpus, steps: int) -> dict[str, Any]:
    """JSON values only. A source that has had no weight yet is no part of the past."""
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
    """It fetches nothing. A loader's state adds `stream` to that of a streamed source."""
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
    return described


def _shares(weights: list[float], used: list[int]) -> str:
    exact = [Fraction(str(weights[source])) for source in used]
    return " : ".join(str(weight / sum(exact)) for weight in exact)


def check_past(saved: dict[str, Any], corpus: Corpus, steps: int) -> None:
    for change, fix in past_changes(saved, corpus, steps):
        raise ConfigError(f"resuming would rewrite the data of steps 1 to {steps}: {change}. Put it back, or {fix}")


def past_changes(saved: dict[str, Any], corpus: Corpus, steps: int) -> list[tuple[str, str]]:
    """Each with its fix. Data counts by its tokens, so it may move or be renamed."""
    now = describe_past(corpus, steps)
    changes = [
        (f"{key} was {value} and is now {now['settings'].get(key)}", _FIXES.get(key, _NEW_RUN))
        for key, value in saved["settings"].items()
        if now["settings"].get(key) != value
    ]
    of_sources = [
        change
        for number, was in saved["sources"].items()
        if number in now["sources"] and (change := source_change(was, corpus, int(number)))
    ]
    if saved["sources"].keys() != now["sources"].keys():
        before, after = (", ".join(source["name"] for source in past["sources"].values()) for past in (saved, now))
        fix = "add a source at the end of data.sources with weight 0, and raise that in data.weight_schedule"
        of_sources.append((f"the sources were {before} and are now {after}", fix))
    # A changed seed or length also changes what the sources give, and changed sources their shares: name the cause.
    return [change for change in changes if not change[0].startswith("the sources'")] + of_sources + changes


def source_change(was: dict[str, Any], corpus: Corpus, source: int) -> tuple[str, str] | None:
    """Say how a source differs from one that a checkpoint describes, and what to do about it."""
    opened = corpus.opened[source]
    if not isinstance(opened, OpenSource):
        difference = opened.difference(was)
        return (difference, _NEW_RUN) if difference else None
    if "stream" in was:
        return f"{was['name']} was streamed and would now be prepared whole", _NEW_RUN
    if was["fingerprint"] == opened.fingerprint:
        return None
    now, stream = describe_source(corpus, source, 0), opened.stream
    for key, value in now["cleaning"].items():
        if (before := was.get("cleaning", {}).get(key)) != value:
            return f"{key} of {was['name']} was {before!r} and is now {value!r}", _NEW_RUN
    if was["max_tokens"] != now["max_tokens"]:
        return f"max_tokens of {was['name']} was {was['max_tokens']} and is now {now['max_tokens']}", _NEW_RUN
    if was["fraction"] != now["fraction"]:
        change = f"validation.fraction held out {was['fraction']:g} of {was['name']} and would now {now['fraction']:g}"
        return change, "validate on a separate validation.dataset_path" if not was["fraction"] else _NEW_RUN
    if was["tokens"] == now["tokens"] and was.get("samples") != now["samples"]:
        return f"data.document_masking has changed, which packs the chats of {was['name']} another way", _NEW_RUN
    sizes = f"{was['tokens']:,} tokens then, {now['tokens']:,} now"
    return f"the files or the tokenizer of {was['name']} have changed ({_culprit(was, now, stream)}; {sizes})", _NEW_RUN


def _files(stream: Stream) -> list[list[str]]:
    """The name of each file and a hash of its tokens. Of very many, runs of neighbours share an entry."""
    parts = [part for part in stream.parts if part.tokens]
    size = _run_length(len(parts))
    runs = [parts[start : start + size] for start in range(0, len(parts), size)]
    return [[os.path.basename(run[0].path), digest([(p.tokens, p.checksum) for p in run])[:8]] for run in runs]


def _run_length(files: int) -> int:
    return 2 ** max(0, (files - 1) // _MAX_ENTRIES).bit_length()


def _culprit(was: dict[str, Any], now: dict[str, Any], stream: Stream) -> str:
    paths = [part.path for part in stream.parts if part.tokens]
    before, after, size = was.get("files", []), now["files"], _run_length(len(paths))
    if before:
        first = next((n for n, pair in enumerate(zip(before, after, strict=False)) if pair[0][1] != pair[1][1]), None)
        first = min(len(before), len(after)) if first is None else first
        if first == len(after) or (size == 1 and len(after) < len(before)):
            return f"{before[first][0]} is gone" if first < len(before) else "the held-out part differs"
        paths = paths[first * size : (first + 1) * size]
        if size == 1:
            return f"{paths[0]} {'is new' if len(after) > len(before) else 'differs'}"
    newest = max(paths, key=lambda path: os.stat(path).st_ctime_ns if os.path.exists(path) else 0, default="none")
    return f"look at {newest} and the files beside it"
