"""Reading a checkpoint of `torch.distributed.checkpoint` (DCP) without running code from it.

Its `.metadata` is a pickle that says which file holds each chunk of each tensor, and a chunk is what `torch.save`
writes. torch's own reader would unpickle whatever the metadata names.
"""

import io
import math
import pickle
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtitan_like.checkpoint.manifest import DCP_METADATA, Extent
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.store import Location, StoreError

_MAX_METADATA_BYTES = 2**31
_RECORDS = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "BytesStorageMetadata"),
        *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
}


class _MetadataUnpickler(pickle.Unpickler):
    """Imports nothing. Each class that it allows is replaced by one that only stores its fields."""

    def find_class(self, module: str, name: str) -> Any:
        if name in _RECORDS.get(module, ()):
            return type(name, (), {"__init__": lambda *_: None, "__setstate__": _keep_fields})
        if module == "torch" and name == "Size":
            return tuple
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return name
        raise pickle.UnpicklingError(f"it names {module:.80}.{name:.80}, which is no part of the format")


def _keep_fields(record: Any, state: Any) -> None:
    vars(record).update(state if isinstance(state, dict) else {})


class _Chunk(NamedTuple):
    offsets: Extent
    sizes: Extent
    file: str
    start: int
    length: int


class DcpCheckpoint:
    def __init__(self, folder: Location) -> None:
        self.folder, file = folder, folder / DCP_METADATA
        self.shapes: dict[str, Extent] = {}
        """Of the tensors. The other entries are plain values."""
        self._chunks: dict[str, list[_Chunk]] = defaultdict(list)
        if (file.size() or 0) > _MAX_METADATA_BYTES:
            raise ConfigError(f"{file} is larger than the limit of 2 GiB")
        content = file.read()
        try:
            self._index(_MetadataUnpickler(io.BytesIO(content)).load())
        except Exception as error:  # A damaged pickle can raise anything.
            raise ConfigError(f"{file} is not read: {error!s:.200}") from None

    def __contains__(self, key: str) -> bool:
        return key in self._chunks

    def value(self, key: str) -> Any:
        """Read a plain value, or the whole of a small tensor."""
        if key in self.shapes:
            return self.read(key, (0,) * len(self.shapes[key]), self.shapes[key])
        return self._load(key, self._chunks[key][0])

    def read(self, key: str, offsets: Extent, sizes: Extent) -> Tensor:
        """Read a box of a tensor in float32, from the chunks that overlap it."""
        box, filled = torch.empty(sizes, device="cpu"), 0
        for chunk in self._chunks[key]:
            lows = list(map(max, offsets, chunk.offsets))
            highs = [min(a + m, b + n) for a, m, b, n in zip(offsets, sizes, chunk.offsets, chunk.sizes, strict=True)]
            if all(low < high for low, high in zip(lows, highs, strict=True)):
                stored = self._load(key, chunk)
                if not isinstance(stored, Tensor) or stored.shape != chunk.sizes:
                    raise ConfigError(f"{self.folder / chunk.file} does not hold {key} as the metadata describes it")
                box[_slices(lows, highs, offsets)] = stored[_slices(lows, highs, chunk.offsets)]
                filled += math.prod(high - low for low, high in zip(lows, highs, strict=True))
        if filled != box.numel():
            raise ConfigError(f"the chunks of {key} in {self.folder} do not make one tensor")
        return box

    def _index(self, metadata: Any) -> None:
        sizes: dict[tuple[str, Extent], Extent] = {}
        for key, entry in metadata.state_dict_metadata.items():
            if hasattr(entry, "chunks"):
                self.shapes[str(key)] = tuple(map(int, entry.size))
                sizes |= {(key, chunk.offsets): tuple(map(int, chunk.sizes)) for chunk in entry.chunks}
        for index, place in metadata.storage_data.items():
            if "/" in place.relative_path or getattr(place, "transform_descriptors", None):
                raise ValueError(f"{place.relative_path} is compressed, or lies in another folder")
            offsets = tuple(map(int, index.offset)) if index.fqn in self.shapes else ()
            own = sizes[index.fqn, offsets] if index.fqn in self.shapes else ()
            chunk = _Chunk(offsets, own, place.relative_path, int(place.offset), int(place.length))
            self._chunks[str(index.fqn)].append(chunk)

    def _load(self, key: str, chunk: _Chunk) -> Any:
        file = self.folder / chunk.file

        def fetch() -> bytes:
            with file.reading() as opened:
                opened.seek(chunk.start)
                return opened.read(chunk.length)

        try:
            return torch.load(io.BytesIO(file.with_retries(fetch)), map_location="cpu", weights_only=True)
        except StoreError:
            if file.size() is not None:
                raise
            raise ConfigError(f"{file} is missing; copy the whole checkpoint") from None
        except Exception:
            raise ConfigError(f"{key} in {file} is damaged, or holds more than tensors and plain values") from None


def _slices(lows: list[int], highs: list[int], origin: Extent) -> tuple[slice, ...]:
    return tuple(slice(low - start, high - start) for low, high, start in zip(lows, highs, origin, strict=True))
