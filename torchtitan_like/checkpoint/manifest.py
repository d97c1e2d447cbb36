"""`manifest.json`: what a checkpoint holds, in which files, with which checksums. It is written last.

Beside the fields of `Manifest` it has `format_version`, and `checksum`: the SHA-256 of those fields as compact JSON
with sorted keys. `keys.py` gives the names of the tensors. A folder without a manifest holds an empty file, `saving`
or `deleting`, while that is under way; with neither, it is damaged.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, model_validator

from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.runtime.store import Location

FORMAT_VERSION = 2  # Version 1 has no `run.record`.
MANIFEST = "manifest.json"
DCP_METADATA = ".metadata"  # In its place, a checkpoint of torchtitan has this.
MAX_MANIFEST_BYTES = 256 * 2**20
HEALTH_KEY = "Checkpointer"  # The callback whose state is the `SavedHealth`.

DTYPES = {  # By their names in safetensors.
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Extent = tuple[int, ...]


class DamagedError(RunError):
    """The files are not what was written."""


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, protected_namespaces=())


class File(_Record):
    name: Annotated[str, Field(pattern=r"^rank-[0-9]{1,9}\.safetensors$")]  # So it cannot lead out of the folder.
    size: NonNegativeInt
    sha256: str


class Grid(_Record):
    """How a tensor is cut into blocks. Tensors that are cut alike share one grid, which keeps the manifest small."""

    cuts: Annotated[list[list[int]], Field(max_length=16)]
    """For each dimension, the borders of the blocks, from 0 to its length."""
    ranks: list[NonNegativeInt]
    """Whose file holds each block, in row-major order."""

    @model_validator(mode="after")
    def _covers_once(self) -> Self:
        if any(cuts[:1] != [0] or cuts != sorted(set(cuts)) for cuts in self.cuts):
            raise ValueError("cuts must rise from 0")
        if math.prod(len(cuts) - 1 for cuts in self.cuts) != len(self.ranks):
            raise ValueError("each block needs one file")
        if math.prod(length or 1 for length in self.shape) >= 2**56:
            raise ValueError("no tensor is that large")
        return self

    @property
    def shape(self) -> Extent:
        return tuple(cuts[-1] for cuts in self.cuts)

    def blocks(self) -> Iterator[tuple[Extent, Extent, int]]:
        """Yield each block's offsets, its sizes, and the rank whose file holds it."""
        for spans, rank in zip(itertools.product(*map(itertools.pairwise, self.cuts)), self.ranks, strict=True):
            yield tuple(start for start, _ in spans), tuple(end - start for start, end in spans), rank


class Entry(_Record):
    dtype: str
    grid: NonNegativeInt


class Frozen(_Record):
    """Refers to the folder beside a checkpoint that holds its untrained weights."""

    folder: Annotated[str, Field(pattern=r"^frozen-[0-9a-f]{8}$")]
    checksum: str


class SavedHealth(_Record):
    """How the run was doing at a checkpoint. One that was saved without this counts as healthy."""

    verdict: Literal["healthy", "doubtful", "diverged"] = "healthy"
    since: int = 0
    why: str = ""
    best_step: int | None = None
    """Under `checkpoint.keep_best`, the saved step with the lowest `val_loss` so far."""
    best_loss: float | None = None


class SavedState(_Record):
    """All of a run's state at one checkpoint that is not a tensor. The manifest has it under `run`."""

    step: NonNegativeInt
    tokens: NonNegativeInt = 0
    config: dict[str, Any] = {}
    model_args: dict[str, Any] = {}
    tokenizer: str | None = None
    """The tokenizer's fingerprint."""
    precision: Literal["float32", "bfloat16"] | None = None
    """What the run computed in, which a setting of `auto` does not tell."""
    weights_only: bool = False
    lr_scheduler: Any = None
    dataloader: Any = None
    dataloader_ranks: NonNegativeInt = 0
    """The number of data ranks, when each has a loader state of its own."""
    callbacks: dict[str, Any] = {}
    frozen: Frozen | None = None
    record: dict[str, Any] | None = None
    """The run's record, which `record_of` reads."""

    @property
    def health(self) -> SavedHealth:
        return SavedHealth.model_validate(self.callbacks.get(HEALTH_KEY, {}))

    def setting(self, section: str, key: str) -> Any:
        table = self.config.get(section)
        return table.get(key) if isinstance(table, dict) else None


class Manifest(_Record):
    run: SavedState
    files: list[File]
    grids: list[Grid]
    tensors: dict[str, Entry]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        names = {file.name for file in self.files}
        writers = set[int]().union(*(grid.ranks for grid in self.grids))
        if len(names) < len(self.files) or not names.issuperset(map(file_name, writers)):
            raise ValueError("a file is listed twice or not at all")
        if any(entry.dtype not in DTYPES or entry.grid >= len(self.grids) for entry in self.tensors.values()):
            raise ValueError("a tensor has an unknown type or grid")
        needed = sum(math.prod(self.grids[e.grid].shape) * DTYPES[e.dtype].itemsize for e in self.tensors.values())
        if needed > self.size:
            raise ValueError("the tensors are larger than the files")
        _ = self.run.health
        return self

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def checksum(self) -> str:
        return _checksum(self._body())

    def to_bytes(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, "checksum": self.checksum, **self._body()}).encode()

    def _body(self) -> dict[str, Any]:
        """Leave out the unset keys that version 1 lacks, so that its checksums still match."""
        lacking = {key for key in ("precision", "record") if getattr(self.run, key) is None}
        return self.model_dump(exclude={"run": lacking})


def file_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def parse_manifest(data: bytes, source: str = MANIFEST) -> Manifest:
    try:
        body = json.loads(data)
        version = body.pop("format_version", None) if isinstance(body, dict) else None
        if type(version) is not int or version < 1:
            raise DamagedError(f"{MANIFEST} has no format version")
        if version <= FORMAT_VERSION:
            if body.pop("checksum", None) != _checksum(body):
                raise DamagedError(f"{MANIFEST} does not match its checksum")
            return Manifest.model_validate(body)
    except ValidationError as error:
        fault = error.errors()[0]
        raise DamagedError(f"{MANIFEST} is invalid at {list(fault['loc'])!s:.200}: {fault['msg']}") from None
    except (ValueError, RecursionError):
        raise DamagedError(f"{MANIFEST} is not valid JSON") from None
    raise ConfigError(f"{source} has format version {version}, and this release reads {FORMAT_VERSION}; upgrade it")


def read_manifest(folder: Location) -> Manifest:
    file = folder / MANIFEST
    size = file.size()
    if size is None and (folder / DCP_METADATA).size():
        raise ConfigError(
            f"{folder} is torchtitan's checkpoint. To go on from it, train in another job.dump_folder with "
            f"--checkpoint.initial_load_path {folder} --checkpoint.initial_load_model_only false"
        )
    if size is None:
        raise DamagedError(f"{MANIFEST} is missing")
    if size > MAX_MANIFEST_BYTES:
        raise DamagedError(f"{MANIFEST} is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
    return parse_manifest(file.read(), str(file))
