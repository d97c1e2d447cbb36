"""The one pass over ready-made tokens, on all cores: their documents, their largest id and their checksums."""

import multiprocessing
import signal
import sys
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from torchtitan_like.data.preparing.blocks import sums_of
from torchtitan_like.data.preparing.convert import map_ahead
from torchtitan_like.runtime.cores import usable_cores
from torchtitan_like.runtime.parent import ending_with_parent

WORTH_A_POOL = 2**24
"""Bytes."""


class Chunk(NamedTuple):
    path: str
    dtype: str
    offset: int
    length: int
    ends: np.ndarray | None
    """Those of the format's own index, counted from the chunk's start. Without one, `marker` divides the documents."""
    marker: int | None
    marks_start: bool
    is_first: bool
    is_last: bool


class Scanned(NamedTuple):
    length: int
    least: int
    most: int
    ends: np.ndarray
    hashes: list[int]
    """The CRC-32 of each stretch between ends, with those before the first and after the last."""
    checksum: int
    sums: bytes


def scan(chunk: Chunk) -> Scanned:
    tokens = np.fromfile(chunk.path, chunk.dtype, chunk.length, offset=chunk.offset)
    if (ends := chunk.ends) is None:
        ends = np.flatnonzero(tokens == chunk.marker if chunk.marker is not None else []) + (not chunk.marks_start)
        ends = ends[ends > 0] if chunk.is_first else ends
        ends = np.union1d(ends, [len(tokens)]) if chunk.is_last else ends
    data, bounds = tokens.view("u1").data, [0, *(ends * tokens.itemsize).tolist(), tokens.nbytes]
    hashes = [zlib.crc32(data[start:stop]) for start, stop in pairwise(bounds)]
    least, most = int(tokens.min(initial=0)), int(tokens.max(initial=0))
    return Scanned(len(tokens), least, most, ends, hashes, zlib.crc32(data), sums_of(data, tokens.itemsize))


class Scanner:
    """Processes, since a checksum of each document holds the interpreter's lock. They serve all files of a source."""

    def __init__(self, total_bytes: int = 0) -> None:
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        self._workers = min(usable_cores(), 2 * total_bytes // WORTH_A_POOL) if can_fork else 1
        self._pool: ProcessPoolExecutor | None = None

    def map(self, chunks: Iterable[Chunk]) -> Iterator[Scanned]:
        if self._workers < 2:
            yield from map(scan, chunks)
            return
        self._pool = self._pool or ProcessPoolExecutor(
            self._workers, multiprocessing.get_context("fork"), ending_with_parent(signal.SIGKILL)
        )
        yield from map_ahead(self._pool, scan, chunks, 2 * self._workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def crc_of_both(first: int, second: int, second_bytes: int) -> int:
    """Return the CRC-32 of two texts joined, given that of each.

    A CRC is a remainder of polynomials, so the first is multiplied by x to the power of the second text's bits.
    """
    return (first and _times(first, _x_to_the(8 * second_bytes))) ^ second


def _times(a: int, b: int) -> int:
    """Multiply modulo CRC-32's polynomial. The highest bit stands for x^0."""
    product = 0
    for bit in range(31, -1, -1):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ 0xEDB88320 * (b & 1)
    return product


@lru_cache(maxsize=4096)
def _x_to_the(power: int) -> int:
    if power < 32:
        return 1 << 31 - power
    half = _x_to_the(power // 2)
    return _times(_times(half, half), _x_to_the(power % 2))
