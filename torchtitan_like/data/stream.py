"""A source as one long run of tokens over its shards, its held-out part, and the samples cut from either."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from torchtitan_like.data.store import Shard
from torchtitan_like.data.tokenizer import digest


class Sample(NamedTuple):
    tokens: np.ndarray
    """Up to seq_len + 1 ids: the inputs, and shifted by one the labels. A shorter sample is padded."""
    starts: Sequence[int] = ()
    """Where a document begins, apart from the first. Filled in only when asked for."""
    trained: np.ndarray | None = None
    """For each token, whether it counts as a label. None: all do."""


class Origin(NamedTuple):
    """Where the tokens of a sample from `start` on came from."""

    start: int
    path: str
    line: int


class Samples(Protocol):
    """What the order and the loader need of a source, whichever way it packs its documents."""

    @property
    def tokens(self) -> int: ...
    @property
    def fingerprint(self) -> str: ...
    def __len__(self) -> int: ...
    def sample(self, index: int, with_starts: bool) -> Sample: ...
    def origins(self, index: int) -> list[Origin]: ...


class Stream:
    """The tokens of the given (shard, number of a part), one file after another."""

    def __init__(self, files: Sequence[tuple[Shard, int]]) -> None:
        firsts: dict[int, np.ndarray] = {}  # Each part's first token and first document in its shard.
        for shard, _ in files:
            if id(shard) not in firsts:
                firsts[id(shard)] = np.cumsum([(0, 0), *((part.tokens, part.documents) for part in shard.parts)], 0)
        self.parts = [shard.parts[number] for shard, number in files]
        self._files: list[tuple[Shard, int, int]] = []
        for shard, number in files:
            token, document = firsts[id(shard)][number].tolist()
            self._files.append((shard, token, document))
        self._starts = [0, *np.cumsum([part.tokens for part in self.parts]).tolist()]
        self.tokens: int = self._starts[-1]
        self.max_id = max(shard.max_id for shard, _ in files)
        self.fingerprint = digest([(part.tokens, part.checksum) for part in self.parts if part.tokens])

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, Shard, int, int]]:
        """(file, shard, start, stop) for the stretches of shards that hold these tokens."""
        while start < stop:
            file = bisect.bisect_right(self._starts, start) - 1
            shard, first, _ = self._files[file]
            end, shift = min(stop, self._starts[file + 1]), first - self._starts[file]
            yield file, shard, start + shift, end + shift
            start = end

    def documents(self) -> np.ndarray:
        """[start, stop] of every document."""
        ends = [
            shard.column("ends")[first : first + part.documents] - first_token + start
            for (shard, first_token, first), part, start in zip(self._files, self.parts, self._starts, strict=False)
        ]
        bounds = np.concatenate([[0], *ends])
        return np.stack([bounds[:-1], bounds[1:]], 1)

    def place(self, position: int) -> tuple[str, int]:
        """The file and line of the document that holds a token."""
        file, shard, start, _ = next(self.spans(position, position + 1))
        return self.parts[file].path, int(shard.column("lines")[shard.column("ends").searchsorted(start, "right")])

    def lowest_hashes(self, below: int) -> tuple[np.ndarray, np.ndarray]:
        """[start, stop] of the documents that hash below a bound, and of the one document that hashes lowest."""
        chosen, lowest = [np.empty((0, 2), np.int64)], (2**32, np.empty((0, 2), np.int64))
        for (shard, first_token, first), part, start in zip(self._files, self.parts, self._starts, strict=False):
            if part.documents:
                # CRC-32 is linear, so similar documents would otherwise be held out in patterns.
                hashes = shard.column("hashes")[first : first + part.documents] * np.uint32(0x9E3779B1)
                ends, least = shard.column("ends"), int(hashes.min())
                if least < max(below, lowest[0]):
                    picked = first + np.flatnonzero(hashes < max(below, least + 1))
                    bounds = (
                        np.stack([np.where(picked > 0, ends[picked - 1], 0), ends[picked]], 1) - first_token + start
                    )
                    chosen += [bounds] * (least < below)
                    if least <= lowest[0]:
                        lowest = (least, bounds)
        return np.concatenate(chosen), lowest[1]


def held_out(stream: Stream, fraction: float) -> tuple[np.ndarray, bool]:
    """[start, stop] of what validation takes from a stream, and whether those are whole documents."""
    chosen, lowest = stream.lowest_hashes(int(fraction * 2**32))
    for bounds, most in ((chosen, (1 + fraction) / 2), (lowest, max(0.1, 2 * fraction))):
        if 1 < np.diff(bounds).sum() <= most * stream.tokens:
            return bounds, True
    return tail(stream, fraction), False  # The documents are too few.


def tail(stream: Stream, fraction: float) -> np.ndarray:
    tokens = max(int(fraction * stream.tokens), min(256, stream.tokens // 10))
    return np.array([[stream.tokens - tokens, stream.tokens]])


def complement(bounds: np.ndarray, tokens: int) -> np.ndarray:
    return np.concatenate([[0], bounds.ravel(), [tokens]]).astype(np.int64).reshape(-1, 2)


class PackedSamples:
    """Stretches of a stream, joined and cut into samples without padding.

    Neighbours share one token, which is the last label of one and the first input of the next.
    """

    def __init__(self, stream: Stream, bounds: np.ndarray, seq_len: int, keep_partial: bool) -> None:
        bounds = bounds[bounds[:, 1] > bounds[:, 0]]
        self.stream, self.seq_len = stream, seq_len
        self._firsts, self._starts = bounds[:, 0].copy(), np.append(0, np.cumsum(np.diff(bounds)))
        self.tokens = int(self._starts[-1])
        self._samples = max(0, self.tokens - 1 + (seq_len - 1) * keep_partial) // seq_len
        self.fingerprint = digest(stream.fingerprint, bounds.tobytes())

    def __len__(self) -> int:
        return self._samples

    def _spans(self, index: int) -> Iterator[tuple[int, Shard, int, int]]:
        start = index * self.seq_len
        stop = min(start + self.seq_len + 1, self.tokens)
        while start < stop:
            stretch = self._starts.searchsorted(start, "right") - 1
            end = min(stop, self._starts.item(stretch + 1))
            shift = self._firsts.item(stretch) - self._starts.item(stretch)
            yield from self.stream.spans(start + shift, end + shift)
            start = end

    def sample(self, index: int, with_starts: bool) -> Sample:
        arrays = [shard.tokens()[start:stop] for _, shard, start, stop in self._spans(index)]
        tokens = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, dtype=np.int64, casting="unsafe")
        return Sample(tokens, [start for start, *_ in self._documents(index)][1:] if with_starts else ())

    def origins(self, index: int) -> list[Origin]:
        return [
            Origin(start, self.stream.parts[file].path, int(shard.column("lines")[document]))
            for start, file, shard, document in self._documents(index)
        ]

    def _documents(self, index: int) -> Iterator[tuple[int, int, Shard, int]]:
        """(start in the sample, file, shard, number in the shard) for each document of a sample."""
        position = 0
        for file, shard, start, stop in self._spans(index):
            ends = shard.column("ends")
            first, last = ends.searchsorted([start, stop - 1], "right").tolist()
            for document, begin in enumerate([start, *ends[first:last].tolist()], first):
                yield position + begin - start, file, shard, document
            position += stop - start
