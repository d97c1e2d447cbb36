"""Which source each sample comes from, where several have a weight."""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction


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
        self._latest_block: tuple[int, list[tuple[int, int]], list[int]] = (-1, [], [])

    def at(self, index: int) -> tuple[int, int]:
        """Return the source of a sample, and how many of that source's came before it."""
        if len(self._weights) == 1:
            return next(iter(self._weights)), index
        number, place = divmod(index, self._block_size)
        return (self._latest_block[1] if self._latest_block[0] == number else self._block(number)[0])[place]

    def counts(self, samples: int) -> list[int]:
        """Return how many of the first `samples` each source has."""
        turns, before = self._block(samples // self._block_size)
        counts = list(before)
        for source, _ in turns[: samples % self._block_size]:
            counts[source] += 1
        return counts

    def _block(self, number: int) -> tuple[list[tuple[int, int]], list[int]]:
        if self._latest_block[0] != number:
            first = number * self._block_size
            start = max(0, first - self._memory)
            counts = self._rounded_shares(start)
            self._run(counts, start, first)
            before = list(counts)
            self._latest_block = (number, self._run(counts, first, first + self._block_size), before)
        return self._latest_block[1:]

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
