"""A source as one long run of tokens over its shards, its held-out part, and the samples cut from either."""

from __future__ import annotations

import bisect
import copy
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from torchtitan_like.data.cache import digest
from torchtitan_like.data.preparing.store import Part, Shard

HASH_FACTOR = 0x9E3779B1
"""Hashes are multiplied by it. CRC-32 is linear, so similar documents would otherwise be held out in patterns."""
NO_RANGES = np.empty((0, 2), np.int64)
Choice = Literal["all", "hash", "one document", "end"]
"""How the part of a stream that validation takes was chosen."""


class Sample(NamedTuple):
    tokens: np.ndarray
    """Up to seq_len + 1 ids: the inputs, and shifted by one the labels. A shorter sample is padded."""
    starts: Sequence[int] = ()
    """Where a document begins, apart from the first. Filled in only when asked for."""
    trained: np.ndarray | None = None
    """For each token, whether it counts as a label. None: all do."""
    images: Sequence[Any] = ()
    """Each `PlacedImage` that the tokens stand for, not yet read."""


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
    def at_length(self, seq_len: int) -> Samples: ...
    def sample(self, index: int, with_starts: bool) -> Sample: ...
    def origins(self, index: int) -> list[Origin]: ...
    def ranges(self, index: int) -> list[tuple[int, int]]:
        """Return where a sample's tokens lie in the stream."""


class StoredFile(NamedTuple):
    """One of the user's files, as it lies in a shard and in a stream."""

    shard: Shard
    number: int
    first_token: int
    first_document: int
    start: int
    """Its first token's place in the stream. The two before count in the shard."""

    @property
    def part(self) -> Part:
        return self.shard.parts[self.number]

    def column(self, name: str) -> np.ndarray:
        """Return `ends`, `hashes` or `lines` for each of its documents."""
        return self.shard.read(name, self.first_document, self.first_document + self.part.documents)

    def documents(self) -> np.ndarray:
        """Return [start, stop] in the stream for each of its documents."""
        edges = np.append(self.first_token, self.column("ends")) - self.first_token + self.start
        return np.stack([edges[:-1], edges[1:]], 1)


class Stream:
    """The tokens of the given (shard, number of a part), one file after another."""

    def __init__(self, files: Sequence[tuple[Shard, int]]) -> None:
        firsts: dict[int, list[list[int]]] = {}  # Each part's first token and first document in its shard.
        for shard, _ in files:
            if id(shard) not in firsts:
                sizes = [(part.tokens, part.documents) for part in shard.parts]
                firsts[id(shard)] = np.cumsum([(0, 0), *sizes], 0).tolist()
        self.parts = [shard.parts[number] for shard, number in files]
        self._starts = [0, *np.cumsum([part.tokens for part in self.parts]).tolist()]
        self.all_files = [
            StoredFile(shard, number, firsts[id(shard)][number][0], firsts[id(shard)][number][1], start)
            for (shard, number), start in zip(files, self._starts, strict=False)
        ]
        self.files = [file for file in self.all_files if file.part.documents]
        """Those that are not empty."""
        self.tokens: int = self._starts[-1]
        self.max_id = max(shard.max_id for shard, _ in files)
        self.masked = any(shard.masked for shard, _ in files)
        self.indexed = all(shard.indexed for shard, _ in files)
        self.fingerprint = digest([(part.tokens, part.checksum) for part in self.parts if part.tokens])

    def spans(self, start: int, stop: int) -> list[tuple[int, Shard, int, int]]:
        """Return (file, shard, start, stop) for the stretches of shards that hold these tokens."""
        if start >= stop:
            return []
        file = bisect.bisect_right(self._starts, start) - 1
        spans: list[tuple[int, Shard, int, int]] = []
        while True:
            shard, _, first, _, _ = self.all_files[file]
            end, shift = self._starts[file + 1], first - self._starts[file]
            if stop <= end:
                return [*spans, (file, shard, start + shift, stop + shift)]
            if start < end:
                spans.append((file, shard, start + shift, end + shift))
            start, file = end, file + 1

    def documents(self) -> np.ndarray:
        """Return [start, stop] of every document."""
        return np.concatenate([NO_RANGES, *(file.documents() for file in self.files)])

    def place(self, position: int) -> tuple[str, int]:
        """Return the file and line of the document that holds a token."""
        file, shard, start, _ = self.spans(position, position + 1)[0]
        document, _ = shard.documents_at(start, start + 1)
        return self.parts[file].path, shard.read("lines", document, document + 1).item()

    def document_at(self, position: int) -> tuple[StoredFile, int, int]:
        """Return the file, the start and the stop of the document that holds a token."""
        number, shard, start, _ = self.spans(position, position + 1)[0]
        document, _ = shard.documents_at(start, start + 1)
        first, stop = [0, *shard.read("ends", max(0, document - 1), document + 1).tolist()][-2:]
        return self.all_files[number], first + position - start, stop + position - start

    def read(self, start: int, stop: int, name: str = "tokens") -> np.ndarray:
        return joined([_stretch(shard, name, first, last) for _, shard, first, last in self.spans(start, stop)])

    def lowest_hashes(self, below: int) -> tuple[np.ndarray, np.ndarray]:
        """Return [start, stop] of the documents that hash below a bound, and of the one that hashes lowest."""
        chosen, lowest = [NO_RANGES], (2**32, NO_RANGES)
        for file in self.files:
            hashes = file.column("hashes") * np.uint32(HASH_FACTOR)
            if (least := int(hashes.min())) < max(below, lowest[0]):
                bounds = file.documents()[hashes < max(below, least + 1)]
                if least < below:
                    chosen.append(bounds)
                if least <= lowest[0]:
                    lowest = (least, bounds)
        return np.concatenate(chosen), lowest[1]


def _stretch(shard: Shard, name: str, start: int, stop: int) -> np.ndarray:
    return shard.read(name, start, stop) if name in shard.arrays else np.ones(stop - start, bool)


def joined(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate stretches, whose files may hold their ids in different types."""
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate(arrays, dtype=bool if arrays[0].dtype == bool else np.int64, casting="unsafe")


def held_out(stream: Stream, fraction: float) -> tuple[np.ndarray, Choice]:
    """Return [start, stop] of what validation takes from a stream, and how it was chosen."""
    chosen, lowest = stream.lowest_hashes(int(fraction * 2**32))
    if 1 < np.diff(chosen).sum() <= (1 + fraction) / 2 * stream.tokens:
        return chosen, "hash"
    if 1 < np.diff(lowest).sum() <= max(0.1, 2 * fraction) * stream.tokens:
        return lowest, "one document"
    return tail(stream, fraction), "end"  # The documents are too few.


def tail(stream: Stream, fraction: float) -> np.ndarray:
    tokens = max(int(fraction * stream.tokens), min(256, stream.tokens // 10))
    return np.array([[stream.tokens - tokens, stream.tokens]])


def complement(bounds: np.ndarray, tokens: int) -> np.ndarray:
    return np.concatenate([[0], bounds.ravel(), [tokens]]).astype(np.int64).reshape(-1, 2)


def subtract(ranges: np.ndarray, removed: np.ndarray, tokens: int) -> np.ndarray:
    """Return what is left of sorted ranges, each [start, stop], without others that may overlap. None are joined."""
    if not len(removed):
        return ranges
    starts, stops = np.sort(np.concatenate([complement(ranges, tokens), removed]), 0).T  # This keeps the gaps.
    gaps = np.stack([stops[:-1], starts[1:]], 1)
    return gaps[gaps[:, 1] > gaps[:, 0]]


def ends_within(documents: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Return for each document whether its last token lies in one of the sorted ranges."""
    return ranges.ravel().searchsorted(documents[:, 1]) % 2 == 1


class PackedSamples:
    """Stretches of a stream, joined and cut into samples without padding.

    Neighbours share one token, which is the last label of one and the first input of the next.
    """

    def __init__(self, stream: Stream, bounds: np.ndarray, seq_len: int, keep_partial: bool) -> None:
        bounds = bounds[bounds[:, 1] > bounds[:, 0]]
        self.stream, self.seq_len = stream, seq_len
        self._firsts = array("q", bounds[:, 0].astype(np.int64).tobytes())
        self._starts = array("q", np.append(0, np.cumsum(np.diff(bounds))).astype(np.int64).tobytes())
        self.tokens = self._starts[-1]
        labels = max(0, self.tokens - 1)
        self._samples = -(-labels // seq_len) if keep_partial else labels // seq_len

    @cached_property
    def fingerprint(self) -> str:
        firsts = np.array(self._firsts, np.int64)
        return digest(self.stream.fingerprint, np.stack([firsts, firsts + np.diff(self._starts)], 1).tobytes())

    def __len__(self) -> int:
        return self._samples

    def at_length(self, seq_len: int) -> PackedSamples:
        """Cut the same text anew, into whole samples."""
        other = copy.copy(self)
        other.seq_len, other._samples = seq_len, max(0, self.tokens - 1) // seq_len
        return other

    def start_of(self, index: int) -> int:
        return index * self.seq_len

    def _spans(self, index: int) -> list[tuple[int, Shard, int, int]]:
        return [span for start, stop in self.ranges(index) for span in self.stream.spans(start, stop)]

    def ranges(self, index: int) -> list[tuple[int, int]]:
        start, ranges = self.start_of(index), []
        stop = min(start + self.seq_len + 1, self.tokens)
        while start < stop:
            stretch = bisect.bisect_right(self._starts, start) - 1
            end, shift = min(stop, self._starts[stretch + 1]), self._firsts[stretch] - self._starts[stretch]
            ranges.append((start + shift, end + shift))
            start = end
        return ranges

    def sample(self, index: int, with_starts: bool) -> Sample:
        spans = self._spans(index)
        _, shard, start, stop = spans[0]
        tokens = shard.read("tokens", start, stop)
        if len(spans) > 1:
            tokens = joined([tokens, *(shard.read("tokens", start, stop) for _, shard, start, stop in spans[1:])])
        if not (with_starts or self.stream.masked):
            return Sample(tokens)
        starts, position = [], 0
        for _, shard, start, stop in spans if with_starts else ():
            starts += [position + begin - start for begin in (start, *shard.documents_at(start, stop)[1])]
            position += stop - start
        if not self.stream.masked:
            return Sample(tokens, starts[1:])
        return Sample(tokens, starts[1:], joined([_stretch(shard, "trained", *span) for _, shard, *span in spans]))

    def origins(self, index: int) -> list[Origin]:
        origins, position = [], 0
        for file, shard, start, stop in self._spans(index):
            first, begins = shard.documents_at(start, stop)
            lines = shard.read("lines", first, first + len(begins) + 1).tolist()
            path = self.stream.parts[file].path
            origins += [Origin(position + at - start, path, n) for at, n in zip((start, *begins), lines, strict=True)]
            position += stop - start
        return origins
