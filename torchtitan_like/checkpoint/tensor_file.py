"""Safetensors files as streams. The library needs a local path or the whole file in memory; a store gives neither."""

import errno
import hashlib
import json
import math
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.checkpoint.manifest import DTYPE_NAMES, DamagedError, Extent, File
from torchtitan_like.runtime.store import Location, StoreError

_PIECE = 16 * 2**20
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's bytes. They are its own memory if it is contiguous and on the CPU."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data  # A length of 1 may have any stride.


def header_of(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Return the header of a file that holds these tensors in this order. Meta tensors will do."""
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for key, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[key] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def lay_out(tensors: dict[str, Tensor]) -> tuple[bytes, list[Tensor]]:
    """Return a file's header, and the tensors in the order in which they follow it."""
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))  # Keeps every tensor aligned.
    return header_of(ordered), list(ordered.values())


def write_file(target: Location, tensors: dict[str, Tensor]) -> File:
    return target.with_retries(lambda: _write_file(target, tensors))


def _write_file(target: Location, tensors: dict[str, Tensor]) -> File:
    text, ordered = lay_out(tensors)
    digest = hashlib.sha256(text)
    with target.writing() as file:
        file.write(text)
        for tensor in ordered:
            data = raw_bytes(tensor)
            for start in range(0, len(data), _PIECE):
                digest.update(data[start : start + _PIECE])
                file.write(data[start : start + _PIECE])
    return File(name=target.name, size=len(text) + sum(each.nbytes for each in ordered), sha256=digest.hexdigest())


def check_file(folder: Location, record: File) -> None:
    """Raise `DamagedError` unless the file matches its record. An unreachable store raises `StoreError` instead."""
    source = folder / record.name
    label = f"{folder.name}/{record.name}"
    size = source.size()
    if size != record.size:
        raise DamagedError(f"{label} " + ("is missing" if size is None else f"has {size} of {record.size} bytes"))
    try:
        checksum = source.with_retries(lambda: _checksum(source))
    except StoreError as error:
        if source.is_local and getattr(error.__cause__, "errno", None) == errno.EIO:
            raise DamagedError(f"{label} cannot be read from the disk") from None
        raise
    if checksum != record.sha256:
        raise DamagedError(f"{label} does not match its checksum")


def _checksum(source: Location) -> str:
    digest = hashlib.sha256()
    with source.reading() as file:
        while piece := file.read(_PIECE):
            digest.update(piece)
    return digest.hexdigest()


class OpenFile:
    def __init__(self, file: Any, label: str) -> None:
        self._file, self._label = file, label
        length = int.from_bytes(file.read(8), "little")
        self._data_start = 8 + length
        try:
            self._header = json.loads(file.read(length)) if length <= _MAX_HEADER_BYTES else None
        except (ValueError, RecursionError):
            self._header = None

    def read_rows(self, key: str, dtype: torch.dtype, shape: Extent, first: int, count: int) -> Tensor:
        """Read some rows of a stored block, or a scalar."""
        match self._header.get(key) if isinstance(self._header, dict) else None:
            case {"dtype": name, "shape": list(found), "data_offsets": [int(start), _]} if (
                name == DTYPE_NAMES[dtype] and tuple(found) == shape and 0 <= start < 2**60
            ):
                rows = torch.empty((count, *shape[1:]) if shape else (), dtype=dtype, device="cpu")
                self._file.seek(self._data_start + start + first * math.prod(shape[1:]) * dtype.itemsize)
                if self._file.readinto(raw_bytes(rows)) == rows.nbytes:
                    return rows
        raise DamagedError(f"{self._label} does not hold {key} as the manifest describes it")
