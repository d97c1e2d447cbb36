"""Which sample comes when, as functions of numbers: nothing here grows with the corpus or with the run's length."""

import bisect
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from torchtitan_like.config.training import Training
from torchtitan_like.seeding import derive_seed

if TYPE_CHECKING:
    from torchtitan_like.data.ordering.mix import Mix

SMALLEST_SHARE = 1e-6
_MASK = 2**64 - 1


@lru_cache(maxsize=1024)
def _network(size: int, key: int) -> tuple[int, int, list[tuple[int, int]]]:
    """Return the bits and the mask of an index's low half, and each round's key and mask."""
    bits = max(4, (size - 1).bit_length())
    masks = [2 ** (bits - bits // 2) - 1, 2 ** (bits // 2) - 1]
    return bits // 2, masks[1], [(derive_seed(key, round), masks[round % 2]) for round in range(6)]


def permute(index: int, size: int, key: int) -> int:
    """Return the value at `index` of the permutation of `range(size)` that `key` chooses.

    A Feistel network permutes a range whose size is a power of two; applying it again until the value is below
    `size` permutes any range.
    """
    low_bits, low_mask, rounds = _network(size, key)
    while True:
        high, low = index >> low_bits, index & low_mask
        for round_key, mask in rounds:  # Each adds a hash of one half to the other, and swaps the two.
            value = (low + round_key) * 0xBF58476D1CE4E5B9 & _MASK
            high, low = low, high + ((value ^ value >> 29) * 0x94D049BB133111EB >> 32) & mask
        index = high << low_bits | low
        if index < size:
            return index


def unpermute(values: np.ndarray, size: int, key: int) -> np.ndarray:
    """Return the indices at which `permute` gives these values."""
    low_bits, low_mask, rounds = _network(size, key)
    indices, outside = values.astype(np.uint64), np.arange(len(values))
    while len(outside):
        high, low = indices[outside] >> low_bits, indices[outside] & low_mask
        for round_key, mask in reversed(rounds):
            value = (high + round_key) * 0xBF58476D1CE4E5B9
            high, low = low - ((value ^ value >> 29) * 0x94D049BB133111EB >> 32) & mask, high
        indices[outside] = high << low_bits | low
        outside = outside[indices[outside] >= size]
    return indices.astype(np.int64)


class Steps:
    """Which samples each step takes, given the batch sizes and the batches that are jumped over.

    The order begins `after` some step, as a branch's does.
    """

    def __init__(self, training: Training, skip_steps: Sequence[int], after: int = 0) -> None:
        self._training = training
        self.jumps = [batch - earlier for earlier, batch in enumerate(sorted(set(skip_steps)))]
        """For each skipped batch, the step that would have taken it."""
        self._jumped = [0]
        for step in self.jumps:
            self._jumped.append(self._jumped[-1] + training.batch_size_at(step))
        self._first = 0
        self._first = self.end(after)

    def batch_number(self, step: int) -> int:
        """Return the step that takes this step's batch in a run without skips."""
        return step + bisect.bisect_right(self.jumps, step)

    def end(self, step: int) -> int:
        """Return the position in the order after `step` steps."""
        return self._training.samples_after(step) + self._jumped[self.batch_number(step) - step] - self._first

    def samples(self, step: int) -> range:
        end = self.end(step)
        return range(end - self._training.batch_size_at(step), end)


class _OneSource:
    """The `Mix` of a run that has a single source."""

    def at(self, index: int) -> tuple[int, int]:
        return 0, index

    def counts(self, samples: int) -> list[int]:
        return [samples]


def _mix(weights: Sequence[float]) -> "Mix | _OneSource":
    if len(weights) == 1:
        return _OneSource()
    from torchtitan_like.data.ordering.mix import Mix

    return Mix(weights)


class Order:
    """Sample i of the run, as a source and a place in it. `phases` holds (first sample, weights), from sample 0."""

    def __init__(self, phases: Sequence[tuple[int, Sequence[float]]]) -> None:
        self._starts = [start for start, _ in phases]
        self._mixes = [_mix(weights) for _, weights in phases]
        self._before = [[0] * len(phases[0][1])]
        for phase, start in enumerate(self._starts[1:]):
            self._before.append(self._counts_in(phase, start))

    def at(self, index: int) -> tuple[int, int]:
        """Return the source of a sample, and how many of that source's came before it."""
        phase = bisect.bisect_right(self._starts, index) - 1
        source, count = self._mixes[phase].at(index - self._starts[phase])
        return source, self._before[phase][source] + count

    def counts(self, samples: int) -> list[int]:
        """Return how many of the first `samples` each source has."""
        return self._counts_in(bisect.bisect_right(self._starts, samples) - 1, samples)

    def _counts_in(self, phase: int, samples: int) -> list[int]:
        added = self._mixes[phase].counts(samples - self._starts[phase])
        return [before + more for before, more in zip(self._before[phase], added, strict=True)]


@lru_cache(maxsize=1024)
def _epoch_key(seed: int, source: int, epoch: int) -> int:
    return derive_seed(seed, "order", source, epoch)


def visit(count: int, size: int, source: int, seed: int | None) -> int:
    """Return which of a source's `size` samples follows `count` earlier ones. Without a seed they come in order."""
    epoch, place = divmod(count, size)
    return place if seed is None else permute(place, size, _epoch_key(seed, source, epoch))


def visited(numbers: np.ndarray, count: int, size: int, source: int, seed: int | None) -> np.ndarray:
    """Tell for each of these samples whether it is among the first `count` that `visit` gives."""
    is_in_order = seed is None or count >= size
    return (numbers if is_in_order else unpermute(numbers, size, _epoch_key(seed, source, 0))) < count
