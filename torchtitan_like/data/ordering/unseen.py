"""The text of a source that a run has not seen, cut into new samples after a change of length or seed."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from torchtitan_like.data.ordering.passes import Pass
from torchtitan_like.data.ordering.stream import PackedSamples, Samples
from torchtitan_like.data.preparing.remembered import remembered

REGION_SAMPLES = 2**14
"""What is unseen is worked out for so many samples of the first length at a time, and only counts are kept."""
MANY_REGIONS = 32
"""The counts of more are kept in the cache."""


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
