"""A run's way through one source. Where the length or the seed changes, it goes on through what it has not seen."""

import bisect
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from torchtitan_like.data.ordering.order import visit, visited
from torchtitan_like.data.ordering.stream import PackedSamples, Samples
from torchtitan_like.errors import ConfigError
from torchtitan_like.seeding import derive_seed

REGION_SAMPLES = 2**14
"""What is unseen is worked out for so many samples of the first length at a time, and only counts are kept."""
MANY_REGIONS = 32
"""The counts of more are kept in the cache."""


class Segment(NamedTuple):
    """So many samples of one length, in the order of one seed, or without one in that of the files."""

    seq_len: int
    seed: int | None
    samples: int


class Pass(NamedTuple):
    """The first `taken` of one order over some samples, after `first` of the source's."""

    samples: Any
    key: int
    seed: int | None
    first: int
    taken: int

    def has(self, numbers: np.ndarray) -> np.ndarray:
        return visited(numbers, self.taken, len(self.samples), self.key, self.seed)


def merged_segments(segments: Sequence[Segment]) -> list[Segment]:
    """Without the empty ones, and with like neighbours as one. The last stays, since the run may go on in it."""
    kept = [segment for segment in segments[:-1] if segment.samples] + list(segments[-1:])
    return [
        Segment(*kind, sum(segment.samples for segment in alike))
        for kind, alike in groupby(kept, lambda segment: (segment.seq_len, segment.seed))
    ]


class SourceOrder:
    """The last segment has no end. `key` sets the source's order apart from the others'."""

    def __init__(self, name: str, samples: Samples, key: int, segments: Sequence[Segment]) -> None:
        self.passes: list[Pass] = []
        self.exhausted: list[tuple[int, int]] = []
        """After how many samples there was no unseen one of some length left, and that length."""
        self._sizes: dict[int, int] = {}
        first, segments = 0, merged_segments(segments)
        for number, (seq_len, seed, count) in enumerate(segments, 1):
            whole, count = samples.at_length(seq_len), count if number < len(segments) else 2**62
            fresh, self._sizes[seq_len] = unseen(whole, self.passes), len(whole)
            if len(fresh) < count:
                self.exhausted.append((first + len(fresh), seq_len))
            own = min(count, len(fresh)) if self.passes else count  # The first goes on into further epochs itself.
            for cut, taken in ((fresh, own), (whole, count - own)):
                if taken and not len(cut):
                    raise ConfigError(f"{name} has no sample of {seq_len:,} tokens; add data, or change that seq_len")
                if taken:
                    own_seed = derive_seed(seed, "pass", len(self.passes)) if self.passes and seed is not None else seed
                    self.passes.append(Pass(cut, key, own_seed, first, taken))
                    first += taken
        self._firsts = [each.first for each in self.passes]

    def at(self, count: int) -> tuple[Samples, int]:
        """The sample that follows `count` earlier ones: among which it is, and its number there."""
        samples, key, seed, first, _ = self.passes[bisect.bisect_right(self._firsts, count) - 1]
        return samples, visit(count - first, len(samples), key, seed)

    def epochs(self, count: int) -> float:
        """How often the first `count` samples go through the source."""
        begun = (each for each in self.passes if each.first < count)
        return sum(min(each.taken, count - each.first) / self._sizes[each.samples.seq_len] for each in begun)


def unseen(whole: Any, passes: Sequence[Pass]) -> Samples:
    """Return samples of the same length as `whole`, made of the text that no pass has taken."""
    if not passes:
        return whole
    if isinstance(whole, PackedSamples):
        return UnseenSamples(whole, list(passes))
    seen = [place for each in passes for place in each.samples.places(each.has(np.arange(len(each.samples))))]
    return whole.at_length(whole.seq_len, without=seen)


class UnseenSamples(PackedSamples):
    """Each stretch between the samples that earlier passes took, cut from its start into as many as it holds."""

    def __init__(self, whole: PackedSamples, passes: list[Pass]) -> None:
        vars(self).update(vars(whole))
        self._passes, self._region = passes, REGION_SAMPLES * passes[0].samples.seq_len
        self._starts_in = lru_cache(maxsize=128)(self._cut)
        regions = range(-(-(self.tokens - 1) // self._region))

        def count() -> dict[str, np.ndarray]:
            return {"counts": np.array([len(self._starts_in(region)) for region in regions], np.int64)}

        if len(regions) > MANY_REGIONS:
            from torchtitan_like.data.preparing.remembered import remembered

            taken = [(len(each.samples), each.samples.seq_len, *each[1:]) for each in passes]
            key = ("unseen", self.tokens, self.seq_len, self._region, taken)
            counts = remembered(self.stream.files[0].shard.folder, key, count)["counts"]
        else:
            counts = count()["counts"]
        self._before = np.cumsum([0, *counts])
        self._samples = int(self._before[-1])

    def start_of(self, index: int) -> int:
        region = int(self._before.searchsorted(index, "right")) - 1
        return int(self._starts_in(region)[index - self._before[region]])

    def _cut(self, region: int) -> np.ndarray:
        low, high = region * self._region, min((region + 1) * self._region, self.tokens - 1)
        seen = [np.array([[low, low], [high, high]])]
        for each in self._passes:
            samples, length = each.samples, each.samples.seq_len
            if isinstance(samples, UnseenSamples):
                starts = samples._starts_in(region)
                numbers = samples._before[region] + np.arange(len(starts))
            else:
                numbers = np.arange(low // length, min(-(-high // length), len(samples)))
                starts = numbers * length
            seen.append(starts[each.has(numbers), None] + np.array([0, length]))
        begins, ends = np.sort(np.concatenate(seen).clip(low, high), 0).T  # Sorted apart, they leave the same gaps.
        counts = (begins[1:] - ends[:-1]).clip(min=0) // self.seq_len
        return (
            np.repeat(ends[:-1] - (counts.cumsum() - counts) * self.seq_len, counts)
            + np.arange(counts.sum()) * self.seq_len
        )
