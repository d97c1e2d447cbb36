"""Which sample comes when, as functions of numbers: nothing here grows with the corpus or with the run's length."""

import bisect
import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np

from torchtitan_like.config.training import Training
from torchtitan_like.seeding import derive_seed

SMALLEST_SHARE = 1e-6
_MASK = 2**64 - 1


@lru_cache(maxsize=1024)
def _network(size: int, key: int) -> tuple[int, int, list[tuple[int, int]]]:
    """The bits and the mask of an index's low half, and for each round its key and the mask of the half it changes."""
    bits = max(4, (size - 1).bit_length())
    masks = [2 ** (bits - bits // 2) - 1, 2 ** (bits // 2) - 1]
    return bits // 2, masks[1], [(derive_seed(key, round), masks[round % 2]) for round in range(6)]


def permute(index: int, size: int, key: int) -> int:
    """The value at `index` of the permutation of `range(size)` that `key` chooses.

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
    """The indices at which `permute` gives these values."""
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


class Mix:
    """An endless order of sources, in which every source's count stays less than one sample from its exact share.

    This is Tijdeman's rule for the chairman assignment problem: each sample of a source has an earliest and a latest
    turn, and among those that may go, the most urgent does. The rule forgets where it started within two turns of the
    rarest source, so any stretch is found by starting shortly before it.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        fractions = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(fraction.denominator for fraction in fractions))
        self._weights = {source: int(fraction * scale) for source, fraction in enumerate(fractions) if fraction}
        self._sources, self._total = len(weights), sum(self._weights.values())
        self._memory = 2 * self._total // min(self._weights.values()) + 2
        self._block_size = max(512, self._memory)
        self._kept: tuple[int, list[tuple[int, int]], list[int]] = (-1, [], [])

    def at(self, index: int) -> tuple[int, int]:
        """The source of a sample, and how many of that source's came before it."""
        if len(self._weights) == 1:
            return next(iter(self._weights)), index
        number, place = divmod(index, self._block_size)
        return (self._kept[1] if self._kept[0] == number else self._block(number)[0])[place]

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` each source has."""
        turns, before = self._block(samples // self._block_size)
        counts = list(before)
        for source, _ in turns[: samples % self._block_size]:
            counts[source] += 1
        return counts

    def _block(self, number: int) -> tuple[list[tuple[int, int]], list[int]]:
        if self._kept[0] != number:
            first = number * self._block_size
            start = max(0, first - self._memory)
            counts = self._rounded_shares(start)
            self._run(counts, start, first)
            before = list(counts)
            self._kept = (number, self._run(counts, first, first + self._block_size), before)
        return self._kept[1:]

    def _rounded_shares(self, samples: int) -> list[int]:
        counts = [samples * self._weights.get(source, 0) // self._total for source in range(self._sources)]
        by_remainder = sorted(self._weights, key=lambda source: -(samples * self._weights[source] % self._total))
        for source in by_remainder[: samples - sum(counts)]:
            counts[source] += 1
        return counts

    def _run(self, counts: list[int], start: int, stop: int) -> list[tuple[int, int]]:
        parts = max(2, 2 * len(self._weights) - 2)  # A count stays within 1 - 1/parts of its share.

        def window(source: int) -> tuple[int, int, int]:
            count, weight = counts[source] * parts, self._weights[source] * parts
            return -(-(count + 1) * self._total // weight), (count + parts - 1) * self._total // weight, source

        waiting, turns = sorted(map(window, self._weights)), []
        ready: list[tuple[int, ...]] = []
        for turn in range(start + 1, stop + 1):
            while waiting and waiting[0][0] <= turn:
                heapq.heappush(ready, heapq.heappop(waiting)[1:])
            _, source = heapq.heappop(ready)
            turns.append((source, counts[source]))
            counts[source] += 1
            heapq.heappush(waiting, window(source))
        return turns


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
        """The step that takes this step's batch in a run without skips."""
        return step + bisect.bisect_right(self.jumps, step)

    def end(self, step: int) -> int:
        """The position in the order after `step` steps."""
        return self._training.samples_after(step) + self._jumped[self.batch_number(step) - step] - self._first

    def samples(self, step: int) -> range:
        end = self.end(step)
        return range(end - self._training.batch_size_at(step), end)


class Order:
    """Sample i of the run, as a source and a place in it. `phases` holds (first sample, weights), from sample 0."""

    def __init__(self, phases: Sequence[tuple[int, Sequence[float]]]) -> None:
        self._starts = [start for start, _ in phases]
        self._mixes = [Mix(weights) for _, weights in phases]
        self._before = [[0] * len(phases[0][1])]
        for phase, start in enumerate(self._starts[1:]):
            self._before.append(self._counts_in(phase, start))

    def at(self, index: int) -> tuple[int, int]:
        """The source of a sample, and how many of that source's came before it."""
        phase = bisect.bisect_right(self._starts, index) - 1
        source, count = self._mixes[phase].at(index - self._starts[phase])
        return source, self._before[phase][source] + count

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` each source has."""
        return self._counts_in(bisect.bisect_right(self._starts, samples) - 1, samples)

    def _counts_in(self, phase: int, samples: int) -> list[int]:
        added = self._mixes[phase].counts(samples - self._starts[phase])
        return [before + more for before, more in zip(self._before[phase], added, strict=True)]


@lru_cache(maxsize=1024)
def _epoch_key(seed: int, source: int, epoch: int) -> int:
    return derive_seed(seed, "order", source, epoch)


def visit(count: int, size: int, source: int, seed: int | None) -> int:
    """Which of a source's `size` samples follows `count` earlier ones. Without a seed they come in order."""
    epoch, place = divmod(count, size)
    return place if seed is None else permute(place, size, _epoch_key(seed, source, epoch))


def visited(numbers: np.ndarray, count: int, size: int, source: int, seed: int | None) -> np.ndarray:
    """For each of these samples, whether it is among the first `count` that `visit` gives."""
    is_in_order = seed is None or count >= size
    return (numbers if is_in_order else unpermute(numbers, size, _epoch_key(seed, source, 0))) < count
