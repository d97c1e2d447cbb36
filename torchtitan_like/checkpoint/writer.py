"""Writing one checkpoint: each rank writes its own file, then rank 0 commits them all with the manifest."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.tensor import DTensor

from torchtitan_like.checkpoint import catalog
from torchtitan_like.checkpoint.manifest import (
    DTYPE_NAMES,
    MANIFEST,
    Entry,
    Extent,
    File,
    Grid,
    Manifest,
    Run,
    file_name,
)
from torchtitan_like.checkpoint.tensor_file import write_file
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.model.names import local
from torchtitan_like.runtime.device import kind_of
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location, StoreError


class Slab(NamedTuple):
    """Where a rank's part lies in the whole tensor."""

    dtype: str
    shape: Extent
    offsets: Extent
    sizes: Extent


class Staged(NamedTuple):
    """One rank's parts of the tensors."""

    stage: int
    blocks: dict[str, Slab]
    data: dict[str, Tensor]


class Stager:
    """Takes snapshots. It keeps its host buffers, because fresh memory costs a page fault every 4 KB."""

    def __init__(self, stage: int, pin: bool) -> None:
        self._stage, self._pin = stage, pin
        self._buffers: dict[str, Tensor] = {}
        self._offsets: dict[Any, Extent] = {}

    def view(self, tensors: Mapping[str, Tensor]) -> Staged:
        """A snapshot that is good until training goes on."""
        with torch.no_grad():
            data = {key: local(tensor).detach() for key, tensor in tensors.items()}
        blocks = {}
        for key, tensor in tensors.items():
            if tensor.dtype not in DTYPE_NAMES:
                raise ConfigError(f"{key} has the type {tensor.dtype}, which safetensors cannot hold")
            place = self._offsets_of(tensor) if isinstance(tensor, DTensor) else (0,) * tensor.ndim
            blocks[key] = Slab(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), place, tuple(data[key].shape))
        return Staged(self._stage, blocks, data)

    def copy(self, tensors: dict[str, Tensor]) -> Staged:
        """A snapshot in host memory that is good until the next one."""
        snapshot, spare, self._buffers = self.view(tensors), self._buffers, {}
        for key, part in snapshot.data.items():
            buffer = spare.pop(key, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (part.shape, part.dtype):
                buffer = torch.empty(
                    part.shape,
                    dtype=part.dtype,
                    device="cpu",
                    pin_memory=self._pin and kind_of(part.device).is_accelerator,
                )
            self._buffers[key] = buffer.copy_(part, non_blocking=self._pin)
        if any(kind_of(part.device).is_accelerator for part in snapshot.data.values()):
            torch.cuda.synchronize()
        return snapshot._replace(data=self._buffers)

    def release(self) -> None:
        self._buffers = {}

    def _offsets_of(self, tensor: DTensor) -> Extent:
        sharding = (tensor.shape, tensor.placements, tensor.device_mesh)
        if sharding not in self._offsets:  # For a strided shard, torch lists every index to find the first.
            items = create_default_local_save_plan({"": tensor}, is_coordinator=False).items
            self._offsets[sharding] = tuple(items[0].index.offset or ()) if items else ()
        return self._offsets[sharding]


class Plan(NamedTuple):
    keys_by_rank: list[list[str]]
    grids: list[Grid]
    tensors: dict[str, Entry]


def make_plan(offers: list[tuple[int, dict[str, Slab]]]) -> Plan:
    """Give each block one writer, from each rank's (stage, blocks). Replicas take turns.

    The work is linear in the number of ranks. torch's own global plan compares a tensor's blocks in pairs.
    """
    holders: dict[str, dict[Slab, list[int]]] = defaultdict(lambda: defaultdict(list))
    stage_of: dict[str, int] = {}
    for rank, (stage, blocks) in enumerate(offers):
        for key, block in blocks.items():
            if stage_of.setdefault(key, stage) == stage:  # A tied weight is on two stages, perhaps cut differently.
                holders[key][block].append(rank)

    plan = Plan([[] for _ in offers], [], {})
    known: dict[str, int] = {}
    for turn, (key, ranks_of) in enumerate(holders.items()):
        grid = _grid(key, {block: ranks[turn % len(ranks)] for block, ranks in ranks_of.items()})
        index = known.setdefault(grid.model_dump_json(), len(known))
        if index == len(plan.grids):
            plan.grids.append(grid)
        plan.tensors[key] = Entry(dtype=next(iter(ranks_of)).dtype, grid=index)
        for rank in grid.ranks:
            plan.keys_by_rank[rank].append(key)
    return plan


def _grid(key: str, writers: dict[Slab, int]) -> Grid:
    first = next(iter(writers))
    blocks = sorted(block for block in writers if all(block.sizes))
    cuts = [sorted({0, length, *(block.offsets[dim] for block in blocks)}) for dim, length in enumerate(first.shape)]
    spans = [tuple((start, start + size) for start, size in zip(b.offsets, b.sizes, strict=True)) for b in blocks]
    expected = itertools.product(*map(itertools.pairwise, cuts))
    if any(block[:2] != first[:2] for block in writers) or any(
        a != b for a, b in itertools.zip_longest(spans, expected)
    ):
        raise RunError(f"the ranks' parts of {key} do not make one tensor; a tensor that differs by rank is a DTensor")
    return Grid(cuts=cuts, ranks=[writers[block] for block in blocks])


class Writer:
    """Every rank calls it alike. It keeps its plan, so that rank 0 lays out the blocks once, not at each save."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._planned: dict[str, Slab] | None = None
        self._plan = Plan([], [], {})  # Only rank 0 has it.
        self._my_keys: list[str] = []

    def write(self, folder: Location, snapshot: Staged, run: Run) -> str:
        """Returns the manifest's checksum. A failure is raised on every rank, and takes its own files away."""
        ranks = self.ranks
        if ranks.anywhere([snapshot.blocks != self._planned])[0]:
            offers = ranks.gather(lambda: (snapshot.stage, snapshot.blocks))
            ranks.first(lambda: self._replan(offers))
            self._my_keys, self._planned = ranks.scatter(self._plan.keys_by_rank), snapshot.blocks
        mine = {key: snapshot.data[key] for key in self._my_keys}
        ranks.first(lambda: _begin(folder))
        try:
            files = ranks.gather(lambda: write_file(folder / file_name(ranks.rank), mine) if mine else None)
            return ranks.first(lambda: self._commit(folder, run, [file for file in files if file]))
        except StoreError:
            if ranks.rank == 0:
                with suppress(StoreError):
                    catalog.delete(folder)
            raise

    def _replan(self, offers: list[tuple[int, dict[str, Slab]]]) -> None:
        self._plan = make_plan(offers)

    def _commit(self, folder: Location, run: Run, files: list[File]) -> str:
        manifest = Manifest(run=run, files=files, grids=self._plan.grids, tensors=self._plan.tensors)
        folder.sync_folder()
        (folder / MANIFEST).write(manifest.to_bytes())
        folder.parent.sync_folder()
        with suppress(StoreError):  # Beside a manifest, the marker means nothing.
            (folder / catalog.SAVING).remove()
        return manifest.checksum


def _begin(folder: Location) -> None:
    if folder.names():
        catalog.set_aside(folder, "replaced")
    with (folder / catalog.SAVING).writing():
        folder.sync_folder()
