"""A run's way through one source. Where the length or the seed changes, it goes on through what it has not seen."""

import bisect
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from torchtitan_like.data.ordering.order import visit, visited
from torchtitan_like.data.ordering.stream import Samples
from torchtitan_like.errors import ConfigError
from torchtitan_like.seeding import derive_seed


class Segment(NamedTuple):
    """So many samples of one length, in the order of one seed, or without one in that of the files."""

    seq_len: int
    seed: int | None
    samples: int


class Pass(NamedTuple):
    """One shuffled pass over some samples, which supplies `taken` of them from the source's position `first` on."""

    samples: Any
    key: int
    seed: int | None
    first: int
    taken: int

    def has(self, numbers: np.ndarray) -> np.ndarray:
        return visited(numbers, self.taken, len(self.samples), self.key, self.seed)


def merged_segments(segments: Sequence[Segment]) -> list[Segment]:
    """Drop the empty segments and join like neighbours. The last stays, since the run may go on in it."""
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
            fresh, self._sizes[seq_len] = whole, len(whole)
            if self.passes:
                from torchtitan_like.data.ordering.unseen import unseen

                fresh = unseen(whole, self.passes)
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
        """Return the samples among which the one after `count` others is, and its number there."""
        samples, key, seed, first, _ = self.passes[bisect.bisect_right(self._firsts, count) - 1]
        return samples, visit(count - first, len(samples), key, seed)

    def record(self, count: int) -> dict[str, Any]:
        """Return what a checkpoint must keep of the order after `count` samples, besides the segments."""
        return {}

    def epochs(self, count: int) -> float:
        """Return how often the first `count` samples go through the source."""
        begun = (each for each in self.passes if each.first < count)
        return sum(min(each.taken, count - each.first) / self._sizes[each.samples.seq_len] for each in begun)
