"""Arrays in files, with a checksum for each block, so that whatever is read is known to be what was prepared."""

import mmap
import os
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

BLOCK = 2048
"""Elements. A read takes whole blocks, so they are about as long as a sample."""
SUM_BYTES = 8
_AT_ONCE = BLOCK * 2**8


class Damaged(Exception):
    pass


class Array(NamedTuple):
    path: Path
    dtype: str
    offset: int
    length: int

    @property
    def sum_bytes(self) -> int:
        return -(-self.length // BLOCK) * SUM_BYTES


def sums_of(data: bytes | memoryview, itemsize: int) -> bytes:
    view, size = memoryview(data), BLOCK * itemsize
    return b"".join([xxh3_64_digest(view[start : start + size]) for start in range(0, len(view), size)])


class OpenArray:
    """It is read, not mapped: a mapped file can change after its check, and one that is cut ends the process."""

    def __init__(self, array: Array, sums: bytes | mmap.mmap | None = None, first_sum: int = 0) -> None:
        self.array, self._sums, self._first_sum = array, sums, first_sum
        self._dtype = np.dtype(array.dtype)
        self._block_bytes, self._offset = BLOCK * self._dtype.itemsize, array.offset
        self._descriptor = os.open(array.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    @cached_property
    def mapped(self) -> np.ndarray:
        """The whole array, mapped into memory and not checked."""
        path, dtype, offset, length = self.array
        return np.asarray(np.memmap(path, dtype, "r", offset, (length,))) if length else np.empty(0, dtype)

    def read(self, start: int, stop: int) -> np.ndarray:
        if stop - start > _AT_ONCE:  # Checked in pieces, and then not held in memory.
            for first in range(start, stop, _AT_ONCE):
                self.read(first, min(stop, first + _AT_ONCE))
            return self.mapped[start:stop]
        first, last, block = start // BLOCK, -(-stop // BLOCK), self._block_bytes
        data = os.pread(self._descriptor, (last - first) * block, self._offset + first * block)
        if self._sums is not None:  # A short read has other sums too.
            sums, at = b"", self._first_sum
            for offset in range(0, len(data), block):
                sums += xxh3_64_digest(data[offset : offset + block])
            if sums != self._sums[at + first * SUM_BYTES : at + last * SUM_BYTES]:
                raise Damaged
        return np.frombuffer(data, self._dtype, stop - start, start % BLOCK * self._dtype.itemsize)

    def pieces(self) -> Iterator[np.ndarray]:
        starts = range(0, self.array.length, _AT_ONCE)
        return map(self.read, starts, [*starts[1:], self.array.length])
