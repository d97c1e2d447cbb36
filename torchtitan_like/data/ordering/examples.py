"""Samples of whole fine-tuning examples, and the report of those that cannot be used."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from torchtitan_like.data.encoding.tokenizer import digest
from torchtitan_like.data.ordering.stream import Origin, Sample, Stream, joined
from torchtitan_like.data.preparing.findings import report
from torchtitan_like.errors import ConfigError


def pack(lengths: list[int], capacity: int) -> list[list[int]]:
    """Longest first, each into the fullest sample that still has room for it (best-fit decreasing)."""
    samples: list[list[int]] = []
    by_room: defaultdict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # The keys of `by_room` that have a sample, sorted.
    for example in sorted(range(len(lengths)), key=lambda example: -lengths[example]):
        place = bisect.bisect_left(rooms, lengths[example])
        if place == len(rooms):
            sample, room = len(samples), capacity
            samples.append([])
        else:
            room = rooms[place]
            sample = by_room[room].pop()
            if not by_room[room]:
                del rooms[place]
        samples[sample].append(example)
        room -= lengths[example]
        if not by_room[room]:
            bisect.insort(rooms, room)
        by_room[room].append(sample)
    return sorted(map(sorted, samples))


class ExampleSamples:
    """No example is cut. Several share a sample only when document masking keeps them from seeing each other."""

    def __init__(self, stream: Stream, bounds: np.ndarray, seq_len: int, packed: bool) -> None:
        self.stream, self.seq_len, self._packed, self._offered = stream, seq_len, packed, bounds
        self._bounds = bounds = bounds[np.diff(bounds)[:, 0] <= seq_len + 1]
        lengths = np.diff(bounds)[:, 0].tolist()
        self._samples = pack(lengths, seq_len + 1) if packed else [[example] for example in range(len(lengths))]
        self.tokens: int = sum(lengths)
        self.fingerprint = digest(stream.fingerprint, bounds.tobytes(), len(self._samples))

    def __len__(self) -> int:
        return len(self._samples)

    def at_length(self, seq_len: int, without: Sequence[int] = ()) -> "ExampleSamples":
        """Packed anew, but for the examples that begin at these places."""
        return ExampleSamples(self.stream, self._offered[~np.isin(self._offered[:, 0], without)], seq_len, self._packed)

    def places(self, chosen: np.ndarray) -> list[int]:
        """Where the examples of the chosen samples begin."""
        return self._bounds[
            [example for index in np.flatnonzero(chosen) for example in self._samples[index]], 0
        ].tolist()

    def sample(self, index: int, with_starts: bool) -> Sample:
        bounds = self._bounds[self._samples[index]].tolist()
        tokens = joined([self.stream.read(start, stop) for start, stop in bounds])
        trained = np.concatenate([self.stream.read(start, stop, "trained") for start, stop in bounds])
        starts = np.cumsum([stop - start for start, stop in bounds])[:-1].tolist()
        trained[[0, *starts]] = False  # Nothing of its own example comes before it.
        return Sample(tokens, starts, trained)

    def origins(self, index: int) -> list[Origin]:
        firsts, starts = self._bounds[self._samples[index], 0], [0, *self.sample(index, True).starts]
        return [Origin(start, *self.stream.place(first)) for start, first in zip(starts, firsts, strict=True)]


def split_examples(
    name: str, stream: Stream, held: np.ndarray, seq_len: int, packed: bool
) -> tuple[ExampleSamples, ExampleSamples, list[str]]:
    """The samples for training, those of the examples that end within `held`, and what to tell the user."""
    bounds = stream.documents()
    lengths = np.diff(bounds)[:, 0]
    fits, is_held = lengths <= seq_len + 1, held.ravel().searchsorted(bounds[:, 1]) % 2 == 1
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
    training, validation = (ExampleSamples(stream, bounds[is_held == side], seq_len, packed) for side in (0, 1))
    samples = len(training) + len(validation)
    filled = f"{lengths[fits].sum() / (samples * (seq_len + 1)):.0%} full"
    advice = "" if packed else "; data.document_masking = true would pack them"
    summary = f"{name}: {fits.sum():,} examples in {samples:,} samples, {filled}{advice}"
    return training, validation, ["\n  ".join([summary, *problems])]
