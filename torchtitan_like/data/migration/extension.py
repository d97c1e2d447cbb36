"""More files for a released run on a remote source, once it is extended past those that it took.

The releases took only the files that a run needed at its start, and then repeated them. Such a run keeps the batches
of all the steps that it had when it was migrated, and of its first pass through those files. After that it goes through
further lots of files, each twice as large as the one before. Only when it has had them all does it repeat any.
"""

import bisect
import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torchtitan_like.console import notice
from torchtitan_like.data.opening import OpenSource
from torchtitan_like.data.ordering.passes import Segment, SourceOrder, merged_segments
from torchtitan_like.data.ordering.stream import Samples
from torchtitan_like.errors import ConfigError
from torchtitan_like.seeding import derive_seed


class _Stretch(NamedTuple):
    """The source's samples from `first` up to `stop` come from one lot of files."""

    lot: OpenSource
    order: SourceOrder
    first: int
    stop: int


class ExtendedOrder:
    """It stands in for `SourceOrder`. A run asks for `epochs` at its start, which prepares all that it needs."""

    exhausted: Sequence[tuple[int, int]] = ()

    def __init__(
        self,
        source: OpenSource,
        key: int,
        segments: Sequence[Segment],
        validated: Sequence[OpenSource],
        was: dict[str, Any],
    ) -> None:
        self._source, self._key, self._segments = source, key, merged_segments(segments)
        self._validated, self._recorded, self._planned = validated, was.get("lots", []), was.get("planned", 0)
        self._lots = [source]
        self._stretches: list[_Stretch] = []
        self._coming = self._generate()

    def at(self, count: int) -> tuple[Samples, int]:
        stretch = self._until(count + 1)[-1]
        return stretch.order.at(count - stretch.first)

    def epochs(self, count: int) -> float:
        """Count them over the files that the run takes."""
        stretches = self._until(count)
        tokens = sum(each.order.epochs(min(count, each.stop) - each.first) * each.lot.tokens for each in stretches)
        return tokens / sum(lot.tokens for lot in self._lots_in(stretches))

    def record(self, count: int) -> dict[str, Any]:
        seq_len = self._source.opener.config.training.seq_len
        later = self._lots_in(self._until(count))[1:]
        lots = [{"seq_len": seq_len, "fingerprint": lot.fingerprint, "left_out": lot.left_out} for lot in later]
        return {"planned": self._planned, "lots": lots}

    def _lots_in(self, stretches: Sequence[_Stretch]) -> list[OpenSource]:
        return [lot for lot in self._lots if any(each.lot is lot for each in stretches)]

    def _until(self, count: int) -> list[_Stretch]:
        """Return the stretches that hold the first `count` samples."""
        while not self._stretches or self._stretches[-1].stop < count:
            self._stretches.append(next(self._coming))
        return self._stretches[: bisect.bisect_left(self._stretches, count, key=lambda each: each.stop) + 1]

    def _generate(self) -> Iterator[_Stretch]:
        source = self._source
        order = SourceOrder(source.opener.name, source.training, self._key, self._segments)
        has_all_files = len(source.stream.parts) == len(source.opener.files)
        first = 2**62 if has_all_files else max(order.exhausted[0][0], self._planned)
        yield _Stretch(source, order, 0, first)
        for number, lot in enumerate(itertools.chain(self._later_lots(), itertools.cycle(self._lots))):
            key = derive_seed(self._key, "lot", number)
            order = SourceOrder(source.opener.name, lot.training, key, _after(self._segments, first))
            stop = first + max(1, order.exhausted[0][0])
            yield _Stretch(lot, order, first, stop)
            first = stop

    def _later_lots(self) -> Iterator[OpenSource]:
        lot, longest = self._source, max(segment.seq_len for segment in self._segments)
        while True:
            opener, taken = copy.copy(lot.opener), {file.shard.files[file.number] for file in lot.stream.all_files}
            opener.files = [file for file in opener.files if file not in taken]
            if not opener.files:
                return
            limit = {"max_tokens": 2 * (opener.recipe.source.max_tokens or 0)}
            opener.recipe = replace(opener.recipe, source=opener.recipe.source.model_copy(update=limit))
            lot = opener.open_whole()
            if not len(lot.training.at_length(longest)):
                continue
            recorded = self._recorded[len(self._lots) - 1 :][:1]
            lot = OpenSource.leaving_out(lot, self._validated, recorded)
            if recorded and not lot.continues(recorded[0]):
                raise ConfigError(f"the files of {opener.name} have changed; put them back, or start a new run")
            notice(f"{opener.name}: the run outlasts the files that it has, and takes {len(lot.stream.parts):,} more.")
            self._lots.append(lot)
            yield lot


def _after(segments: Sequence[Segment], count: int) -> list[Segment]:
    """Return the segments without their first `count` samples. The last has no end."""
    rest = []
    for segment in segments:
        rest.append(segment._replace(samples=max(0, segment.samples - count)))
        count = max(0, count - segment.samples)
    return rest
