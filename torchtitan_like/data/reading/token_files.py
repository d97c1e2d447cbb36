"""Where the ids are in the token files of Megatron, datatrove, OLMo and llm.c, in `.npy`, and among bare integers."""

import gzip
import math
import os
import struct
import tokenize
import warnings
import zlib
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from torchtitan_like.data.listing.file_names import extension, plain_name
from torchtitan_like.data.listing.layouts import index_of
from torchtitan_like.errors import ConfigError

_NPY_MAGIC = b"\x93NUMPY"
_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # By magic number and version.
_LLMC_OTHERS = {20240326: "model", 20240803: "model", 20240328: "tokenizer", 20240522: "multiple-choice"}
_LLAMA3_BOS = 128000
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, sequences, entries of the document index.
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class TokenLayout(NamedTuple):
    dtype: str
    offset: int
    """Bytes before the first id."""
    count: int  # type: ignore[assignment]
    ends: np.ndarray | None = None
    """Where each document ends, if the format records it."""
    bos_id: int | None = None
    """What starts each document, if the format has that in place of an EOS."""


def read_layout(path: str, index: str | None, format: str, vocab_size: int | None, name: str) -> TokenLayout:
    """Check a token file's header against its size. `name` is what messages call the file."""
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        head = file.read(12)
        if head.startswith(_NPY_MAGIC):
            layout = _npy(file, name)
        elif index is not None and extension(name) == ".bin":
            layout = _megatron(index, name[:-4] + ".idx")
        elif index is not None:
            layout = _by_its_ends(index, size, format, name)
        elif kind := _LLMC_OTHERS.get(int.from_bytes(head[:4], "little") if format == "auto" else 0):
            raise ConfigError(f"{name} is llm.c's {kind} file, and no shard of tokens; name the shards with a glob")
        elif len(head) == 12 and struct.unpack("<i", head[:4])[0] in (magic for magic, _ in _LLMC_TYPES):
            layout = _llmc(head, name)
        else:
            layout = _bare(head + file.read(4084), size, format, vocab_size, name)
    if format != "auto" and np.dtype(layout.dtype) != np.dtype(format):
        raise ConfigError(f'{name} says that it holds {np.dtype(layout.dtype)}; remove format = "{format}"')
    expected = layout.offset + layout.count * np.dtype(layout.dtype).itemsize
    if layout.count < 0 or size != expected:
        raise ConfigError(f"{name} is truncated or damaged: it has {size:,} bytes, where its header means {expected:,}")
    return layout


def _bare(head: bytes, size: int, format: str, vocab_size: int | None, name: str) -> TokenLayout:
    fix = 'set format = "uint16" or "uint32" in its [[data.sources]] entry'
    if format == "auto" and name.lower().endswith(".npy"):
        raise ConfigError(f"{name} has no .npy header; if it holds bare token ids, {fix}")
    if format == "auto" and (vocab_size or 0) > 2**16:
        raise ConfigError(f"{name} has no header, and uint16 cannot hold a vocabulary of {vocab_size:,}; {fix}")
    if format == "auto" and len(head) >= 64 and any(head) and not any(head[2::4] + head[3::4]):
        raise ConfigError(f"{name} has no header, and as uint16 every second id would be 0; {fix}")
    dtype = np.dtype("<u4" if format == "uint32" else "<u2")
    if size % dtype.itemsize:
        raise ConfigError(f"{name} is truncated, or holds no {dtype} tokens: it has {size:,} bytes")
    return TokenLayout(dtype.str, 0, size // dtype.itemsize)


def _by_its_ends(index: str, size: int, format: str, name: str) -> TokenLayout:
    """datatrove and OLMo write bare ids, and beside them where each document ends, which also tells the ids' width."""
    try:
        if extension(name) == ".ds":
            ends = np.frombuffer(Path(index).read_bytes(), "<i8")
        else:
            with gzip.open(index, "rb") as rows:
                ends = np.fromiter((int(row.split(b",")[1]) for row in rows if row.strip()), np.int64)
    except (OSError, EOFError, ValueError, IndexError, OverflowError, zlib.error):
        ends = np.array([-1])
    last = int(ends[-1]) if len(ends) else 0
    width = np.dtype(format).itemsize if format != "auto" else size // last if last > 0 else 2
    # OLMo's index leaves out what follows the last EOS.
    fits = width in (1, 2, 4, 8) and size % width == 0 and (last * width == size or 0 < size - last * width < last)
    if not fits or (extension(name) == ".ds" and last * width != size) or (np.diff(ends, prepend=0) < 0).any():
        raise ConfigError(f"{name} does not fit {index_of(plain_name(name))}: one of the two is truncated or damaged")
    ends = np.unique(np.append(ends, size // width))
    return TokenLayout(f"<u{width}", 0, size // width, ends[ends > 0])


def read_mask_offset(path: str, count: int, name: str) -> int:
    """Return the size of a mask file's header. One flag for each of `count` tokens must follow it."""
    with open(path, "rb") as file:
        head = file.read(10)
    offset = 10 + int.from_bytes(head[8:], "little") if head.startswith(_NPY_MAGIC) else 0
    if os.path.getsize(path) != offset + count:
        raise ConfigError(f"{name} does not have one byte for each of the {count:,} tokens, to say which are trained")
    return offset


def _llmc(head: bytes, name: str) -> TokenLayout:
    magic, version, count = struct.unpack("<3i", head)
    if (magic, version) not in _LLMC_TYPES:
        raise ConfigError(f"{name} is an llm.c shard of version {version}; only versions 1 and 7 can be read")
    return TokenLayout(
        _LLMC_TYPES[magic, version], _LLMC_HEADER_BYTES, count, None, _LLAMA3_BOS if version == 7 else None
    )


def _npy(file: IO[bytes], name: str) -> TokenLayout:
    """Read the header alone, so that an array of objects is never unpickled."""
    readers = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
    file.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, fortran_order, dtype = readers[np.lib.format.read_magic(file)](file)
    except (ValueError, LookupError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError):
        raise ConfigError(f"{name} has a damaged .npy header") from None
    if dtype.kind not in "iu" or (fortran_order and len(shape) > 1) or min(shape, default=0) < 0:
        raise ConfigError(f"{name} holds {dtype} of shape {shape}; save token ids as integers, in row order")
    return TokenLayout(dtype.str, file.tell(), math.prod(shape))


def _megatron(path: str, name: str) -> TokenLayout:
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\xff")
    magic, version, type_code, sequences, entries = _MEGATRON_HEADER.unpack(header)
    if magic != b"MMIDIDX\0\0" or version != 1 or type_code not in _MEGATRON_TYPES:
        raise ConfigError(f"{name} is not a Megatron index of version 1 with integer tokens")
    if size < len(header) + 12 * sequences + 8 * entries:
        raise ConfigError(f"{name} is truncated: it has {size:,} bytes for {sequences:,} sequences")
    dtype, table = np.dtype(_MEGATRON_TYPES[type_code]), np.memmap(path, "u1", "r")
    lengths = np.frombuffer(table, "<i4", sequences, len(header))
    pointers = np.frombuffer(table, "<i8", sequences, len(header) + 4 * sequences)
    documents = np.frombuffer(table, "<i8", entries, len(header) + 12 * sequences)  # Each one's first sequence.
    bounds = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    in_order = (lengths >= 0).all() and np.array_equal(pointers, bounds[:-1] * dtype.itemsize)
    if not in_order or ((documents < 0) | (documents > sequences)).any():
        raise ConfigError(f"{name} is damaged: its sequences do not follow one another")
    ends = np.unique(np.append(bounds[documents], bounds[-1]))
    return TokenLayout(dtype.str, 0, int(bounds[-1]), ends[ends > 0])
