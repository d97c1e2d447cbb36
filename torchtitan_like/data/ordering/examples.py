"""Samples of whole fine-tuning examples, and the report of those that cannot be used."""

import bisect
import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from torchtitan_like.config import JobConfig
from torchtitan_like.data.cache import digest
from torchtitan_like.data.opening import Opener, Split
from torchtitan_like.data.ordering.stream import Origin, Sample, Stream, ends_within, joined
from torchtitan_like.data.remarks import report
from torchtitan_like.errors import ConfigError


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Return each example's sample. The longest go first, each into the fullest sample that still has room for it."""
    samples, count = array("q"), 0
    by_room: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))
    rooms: list[int] = []  # The keys of `by_room` that have a sample, sorted.
    order = np.argsort(-lengths, kind="stable")
    for length in lengths[order].data:
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            sample, room, count = count, capacity, count + 1
        else:
            room = rooms[place]
            sample = by_room[room].pop()
            if not by_room[room]:
                del rooms[place]
        samples.append(sample)
        room -= length
        if not by_room[room]:
            bisect.insort(rooms, room)
        by_room[room].append(sample)
    sample_of = np.empty(len(lengths), np.int64)
    sample_of[order] = samples
    first_examples = np.unique(sample_of, return_index=True)[1]
    return first_examples.argsort().argsort()[sample_of]  # Samples are numbered in the order of their first examples.


class ExampleSamples:
    """No example is cut. Several share a sample only when document masking keeps them from seeing each other."""

    def __init__(self, stream: Stream, bounds: np.ndarray, seq_len: int, packed: bool) -> None:
        self.stream, self.seq_len, self._packed, self._offered = stream, seq_len, packed, bounds
        self._bounds = bounds = bounds[np.diff(bounds)[:, 0] <= seq_len + 1]
        lengths = np.diff(bounds)[:, 0]
        self._sample_of = pack(lengths, seq_len + 1) if packed else np.arange(len(lengths))
        self._examples = self._sample_of.argsort(kind="stable")
        self._firsts = np.append(0, np.bincount(self._sample_of).cumsum())
        """Where each sample's examples begin in `_examples`."""
        self.tokens = int(lengths.sum())

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.stream.fingerprint, self._bounds.tobytes(), len(self))

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def at_length(self, seq_len: int, without: Sequence[int] = ()) -> "ExampleSamples":
        """Pack them anew, without the examples that begin at these places."""
        return ExampleSamples(self.stream, self._offered[~np.isin(self._offered[:, 0], without)], seq_len, self._packed)

    def places(self, chosen: np.ndarray) -> list[int]:
        """Return where the examples of the chosen samples begin."""
        return self._bounds[chosen[self._sample_of], 0].tolist()

    def _bounds_of(self, index: int) -> np.ndarray:
        return self._bounds[self._examples[self._firsts[index] : self._firsts[index + 1]]]

    def ranges(self, index: int) -> list[tuple[int, int]]:
        return [(start, stop) for start, stop in self._bounds_of(index).tolist()]

    def sample(self, index: int, with_starts: bool) -> Sample:
        bounds = self.ranges(index)
        tokens = joined([self.stream.read(start, stop) for start, stop in bounds])
        trained = np.concatenate([self.stream.read(start, stop, "trained") for start, stop in bounds])
        starts = np.cumsum([stop - start for start, stop in bounds])[:-1].tolist()
        trained[[0, *starts]] = False  # Nothing of its own example comes before it.
        return Sample(tokens, starts, trained)

    def origins(self, index: int) -> list[Origin]:
        firsts, starts = self._bounds_of(index)[:, 0], [0, *self.sample(index, True).starts]
        return [Origin(start, *self.stream.place(first)) for start, first in zip(starts, firsts, strict=True)]


class PairSamples(ExampleSamples):
    """Each sample is one pair: the chosen example as its first document, and the rejected one as its second."""

    def __init__(self, stream: Stream, bounds: np.ndarray, seq_len: int) -> None:
        super().__init__(stream, bounds, seq_len, packed=False)
        chosen = stream.documents()[::2]
        self._middles = chosen[chosen[:, 0].searchsorted(self._bounds[:, 0]), 1] - self._bounds[:, 0]

    def at_length(self, seq_len: int, without: Sequence[int] = ()) -> "PairSamples":
        return PairSamples(self.stream, self._offered[~np.isin(self._offered[:, 0], without)], seq_len)

    def sample(self, index: int, with_starts: bool) -> Sample:
        return super().sample(index, with_starts)._replace(starts=[int(self._middles[index])])

    def origins(self, index: int) -> list[Origin]:
        place = self.stream.place(self._bounds[index, 0])
        return [Origin(0, *place), Origin(int(self._middles[index]), *place)]


def example_samples(opener: Opener, stream: Stream, ranges: np.ndarray) -> ExampleSamples:
    """Make samples of the examples that lie in some ranges of a stream."""
    examples, config = _examples(opener, stream), opener.config
    examples = examples[ends_within(examples, ranges)]
    if opener.recipe.pairs:
        return PairSamples(stream, examples, config.training.seq_len)
    return ExampleSamples(stream, examples, config.training.seq_len, config.data.document_masking)


def _examples(opener: Opener, stream: Stream) -> np.ndarray:
    """Return where each example lies in the stream. A pair is one, of two documents."""
    documents = stream.documents()
    return documents.reshape(-1, 4)[:, [0, 3]] if opener.recipe.pairs else documents


def example_remark(opener: Opener, stream: Stream, split: Split, samples: int) -> str:
    """Report on the examples that cleaning has left. Losing too many of them is refused."""
    examples = _examples(opener, stream)
    examples = examples[ends_within(examples, split.training) | ends_within(examples, split.validation)]
    require_most_examples(opener.name, stream, examples, opener.config, opener.max_left_out)
    return report_examples(opener.name, stream, examples, samples, opener.config)


def report_examples(name: str, stream: Stream, bounds: np.ndarray, samples: int, config: JobConfig) -> str:
    """Say how the examples fill so many samples, and which cannot be used."""
    lengths, seq_len = np.diff(bounds)[:, 0], config.training.seq_len
    fits = lengths <= seq_len + 1
    problems = []
    if not fits.all():
        path, line = stream.place(bounds[~fits][0, 0])
        problems.append(
            f"left out {(~fits).sum():,} that are longer than training.seq_len = {seq_len:,}, "
            f"the first at {path}, line {line}; seq_len = {lengths.max() - 1} would hold them all"
        )
    if untrainable := [part for part in stream.parts if part.untrainable]:
        problems.append(
            f"left out {sum(part.untrainable for part in untrainable):,} with no answer to learn, "
            f"the first at {untrainable[0].path}, line {untrainable[0].first_untrainable}"
        )
    if not fits.any():
        raise ConfigError("; ".join([f"{name} has no example to train on", *problems, *report(name, stream.parts)]))
    filled = f"{lengths[fits].sum() / (samples * (seq_len + 1)):.0%} full"
    advice = "" if config.data.document_masking else "; data.document_masking = true would pack them"
    summary = f"{name}: {fits.sum():,} examples in {samples:,} samples, {filled}{advice}"
    return "\n  ".join([summary, *problems])


def require_most_examples(name: str, stream: Stream, bounds: np.ndarray, config: JobConfig, allowed: float) -> None:
    lengths, longest = np.diff(bounds)[:, 0], max(config.training.lengths)
    lost = sum(each[0] for part in stream.parts for kind, each in part.findings.items() if kind.startswith("lost"))
    too_long, total = int((lengths > longest + 1).sum()), len(lengths) + lost
    if too_long + lost <= allowed * total:
        return
    reasons = [line.removeprefix(f"{name}: ") for line in report(name, stream.parts) if "left out" in line]
    if too_long:
        multiple = 2 * config.parallelism.context_parallel_degree * config.parallelism.tensor_parallel_degree
        enough = math.ceil((lengths.max() - 1) / multiple) * multiple
        key = "training.seq_len" if longest == config.training.seq_len else "a later stage's seq_len"
        path, line = stream.place(bounds[lengths > longest + 1][0, 0])
        reasons.append(
            f"{too_long:,} are longer than {longest:,} tokens, the first at {path}, line {line}; "
            f"{key} = {enough} would hold them all"
        )
    share = math.ceil(100 * (too_long + lost) / total) / 100
    way_out = f". If losing them is meant, set data.max_left_out = {share}" if too_long + lost < total else ""
    if config.data.pairs:
        way_out = ". A sample holds both sides of a pair, each with the prompt" + way_out
    raise ConfigError(f"{name} would lose {too_long + lost:,} of its {total:,} examples: {'. '.join(reasons)}{way_out}")
