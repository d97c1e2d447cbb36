"""Which window has each sample of a streamed source."""

import bisect
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from torchtitan_like.data.ordering.order import visit
from torchtitan_like.data.ordering.passes import Segment, merged_segments
from torchtitan_like.data.ordering.stream import Samples
from torchtitan_like.errors import ConfigError

if TYPE_CHECKING:
    from torchtitan_like.data.streaming.source import StreamedSource

MAX_EMPTY_WINDOWS = 16
MAX_EMPTY_BYTES = 2**26


class Cut(NamedTuple):
    """A window's samples of one length, without the text that `earlier` segments took from it."""

    window: int
    seq_len: int
    earlier: tuple[Segment, ...]


class Visit(NamedTuple):
    """The source's samples from `first` up to `stop` come from this cut."""

    cut: Cut
    seed: int | None
    first: int
    stop: int


class StreamOrder:
    """It is `SourceOrder` for a streamed source. The last segment has no end."""

    exhausted: Sequence[tuple[int, int]] = ()

    def __init__(self, source: "StreamedSource", segments: Sequence[Segment]) -> None:
        self.source, self._segments = source, merged_segments(segments)
        self._visits: list[Visit] = []
        self._coming = self._generate()

    def at(self, count: int) -> tuple[Samples, int]:
        """Return the samples among which the one after `count` others is, and its number there."""
        cut, seed, first, _ = self.visit_of(count)
        samples = self.source.samples(cut)
        return samples, visit(count - first, len(samples), 0, self.source.seed_of(cut, seed))

    def visit_of(self, count: int) -> Visit:
        """Return the visit that has a sample. It fetches each window before it whose size is not on record."""
        while not self._visits or self._visits[-1].stop <= count:
            try:
                self._visits.append(next(self._coming))
            except BaseException:  # A generator that has raised is finished, and the caller may try again.
                self._visits, self._coming = [], self._generate()
                raise
        return self._visits[bisect.bisect_right(self._visits, count, key=lambda each: each.stop)]

    def reach(self, first: int, stop: int) -> None:
        """Fetch the windows of the samples from `first` up to `stop`, and keep them from being evicted."""
        if first < stop:
            self.source.in_use[0] = self.visit_of(first).cut.window
            self.source.in_use[1] = self.visit_of(stop - 1).cut.window

    def prepare(self, count: int) -> int:
        """Fetch the windows that the run has not passed, up to that of `count` samples, and return their tokens."""
        self.visit_of(max(0, count - 1))
        cuts = [each.cut for each in self._visits if each.cut.window >= self.source.in_use[0]]
        return sum(self.source.size(cut) * cut.seq_len for cut in cuts)

    def record(self, count: int) -> dict[str, Any]:
        """Return what a checkpoint keeps after `count` samples, which is the same however far a rank has read ahead."""
        if count:
            self.visit_of(count - 1)
        return {"stream": self.source.record([each.cut for each in self._visits if each.first < count])}

    def epochs(self, count: int) -> float:
        """Estimate how often the first `count` samples go through the source."""
        ends = [*accumulate(segment.samples for segment in self._segments[:-1]), count]
        starts = [0, *ends[:-1]]
        tokens = sum(
            segment.seq_len * max(0, min(end, count) - start)
            for segment, start, end in zip(self._segments, starts, ends, strict=True)
        )
        return tokens / max(1, self.source.tokens)

    def _generate(self) -> Iterator[Visit]:
        window, first, empty = 0, 0, list[int]()
        earlier: tuple[Segment, ...] = ()
        for number, (seq_len, seed, count) in enumerate(self._segments, 1):
            end = first + count if number < len(self._segments) else 2**62
            begin = first
            while first < end:
                cut = Cut(window, seq_len, earlier)
                size = self.source.size(cut)
                empty = [] if size else [*empty, window]
                if len(empty) > MAX_EMPTY_WINDOWS:
                    self._check_empty(empty, seq_len, has_had_samples=first > begin)
                taken = min(size, end - first)
                yield Visit(cut, seed, first, first + taken)
                first += taken
                if first < end:
                    window, earlier = window + 1, ()
                else:  # The next segment goes on with what this one leaves of the window.
                    earlier = (*earlier, Segment(seq_len, seed, taken))

    def _check_empty(self, empty: Sequence[int], seq_len: int, has_had_samples: bool) -> None:
        """Refuse a source whose windows keep having no sample.

        Cleaning may empty any number of files in a row, so a source that has had samples gets two more epochs.
        """
        windows = self.source.windows
        sizes = [windows.sizes[group] for window in empty for group in windows[window].groups]
        if len(sizes) > 2 * len(windows.groups) or (not has_had_samples and sum(sizes) > MAX_EMPTY_BYTES):
            problem = (
                f"{self.source.name} has no sample of {seq_len + 1:,} tokens in {len(empty):,} windows; "
                "add data, lower training.seq_len, or raise data.stream_window"
            )
            raise ConfigError(". ".join([problem, *self.source.latest.split.remarks]))
