"""Writing one checkpoint: each rank writes its own file, then rank 0 commits them all with the manifest."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan_like.checkpoint import catalog
from torchtitan_like.checkpoint.manifest import (
    DTYPE_NAMES,
    MANIFEST,
    Entry,
    Extent,
    File,
    Grid,
    Manifest,
    SavedState,
    file_name,
)
from torchtitan_like.checkpoint.tensor_file import write_file
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.model.names import local, offsets_of
from torchtitan_like.runtime.device import kind_of
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location, StoreError

# Replicas take turns to write. But on a resume each opens the files of all that did, so few do, and one alone for
# tensors of so few elements as an optimizer's count of steps.
_WRITING_REPLICAS, _SMALL = 8, 256


class Block(NamedTuple):
    """Where a rank's part lies in the whole tensor."""

    dtype: str
    shape: Extent
    offsets: Extent
    sizes: Extent


class Staged(NamedTuple):
    """One rank's parts of the tensors."""

    stage: int
    blocks: dict[str, Block]
    data: dict[str, Tensor]


class Stager:
    """Stages tensors for saving. It reuses its host buffers, because fresh memory costs a page fault every 4 KB."""

    def __init__(self, stage: int, pin: bool) -> None:
        self._stage, self._pin = stage, pin
        self._buffers: dict[str, Tensor] = {}

    def view(self, tensors: Mapping[str, Tensor]) -> Staged:
        """Stage the live tensors, which are valid only until training goes on."""
        with torch.no_grad():
            data = {key: local(tensor).detach() for key, tensor in tensors.items()}
        blocks, offsets = {}, offsets_of(tensors)
        for key, tensor in tensors.items():
            if tensor.dtype not in DTYPE_NAMES:
                raise ConfigError(f"{key} has the type {tensor.dtype}, which safetensors cannot hold")
            blocks[key] = Block(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), offsets[key], tuple(data[key].shape))
        return Staged(self._stage, blocks, data)

    def copy(self, tensors: dict[str, Tensor]) -> Staged:
        """Stage copies in host memory, which are valid until the next call."""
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


class Plan(NamedTuple):
    keys_by_rank: list[list[str]]
    grids: list[Grid]
    tensors: dict[str, Entry]


Offers = dict[tuple[int, tuple[str, ...]], dict[Block, list[int]]]
"""For a stage and the keys that are cut alike on some ranks: the ranks that hold each block of those tensors."""


def offer(rank: int, stage: int, blocks: dict[str, Block]) -> Offers:
    """Describe this rank's blocks.

    Thousands of tensors are cut in a few ways, so those that are cut alike are grouped.
    """
    alike = defaultdict(list)
    for key, block in blocks.items():
        alike[block].append(key)
    return {(stage, tuple(keys)): {block: [rank]} for block, keys in alike.items()}


def merge_offers(offers: Offers, later: Offers) -> Offers:
    for keys, holders in later.items():
        for block, ranks in holders.items():
            offers.setdefault(keys, {}).setdefault(block, []).extend(ranks)
    return offers


def plan_writing(offers: Offers, size: int) -> Plan:
    """Give each block one writer. The work is linear in the number of ranks."""
    plan, known, keys_of, turn = Plan([], [], {}), dict[str, int](), defaultdict[int, list[str]](list), 0
    for keys, holders in _cut_alike(offers):
        first = next(iter(holders))
        turns = min(_WRITING_REPLICAS, max(map(len, holders.values()))) if math.prod(first.shape) > _SMALL else 1
        for start in range(min(turns, len(keys))):
            share = (turn + start) % turns
            grid = _grid(keys[0], {block: ranks[share * len(ranks) // turns] for block, ranks in holders.items()})
            index = known.setdefault(grid.model_dump_json(), len(known))
            if index == len(plan.grids):
                plan.grids.append(grid)
            plan.tensors.update(dict.fromkeys(keys[start::turns], Entry(dtype=first.dtype, grid=index)))
            keys_of[index] += keys[start::turns]
        turn += len(keys)
    return plan._replace(keys_by_rank=_keys_by_rank(plan.grids, keys_of, size))


def _cut_alike(offers: Offers) -> Iterator[tuple[list[str], dict[Block, list[int]]]]:
    """Yield each set of tensors that all ranks cut alike, with the ranks that hold each block."""
    groups, stage_of, groups_of, alike = list(offers.values()), dict[str, int](), defaultdict(list), defaultdict(list)
    for number, (stage, keys) in enumerate(offers):
        for key in keys:
            if stage_of.setdefault(key, stage) == stage:  # A tied weight is on two stages, perhaps cut differently.
                groups_of[key].append(number)
    for key, numbers in groups_of.items():
        alike[tuple(numbers)].append(key)
    for cut, names in alike.items():
        holders: dict[Block, list[int]] = defaultdict(list)
        for block, ranks in (item for number in cut for item in groups[number].items()):
            holders[block] += ranks
        yield names, holders


def _keys_by_rank(grids: list[Grid], keys_of: dict[int, list[str]], size: int) -> list[list[str]]:
    """List the keys that each rank writes. Ranks with the same keys share one list, which is then sent once."""
    indices: list[list[int]] = [[] for _ in range(size)]
    for index, grid in enumerate(grids):
        for rank in grid.ranks:
            indices[rank].append(index)
    lists = {own: [key for index in own for key in keys_of[index]] for own in set(map(tuple, indices))}
    return [lists[tuple(own)] for own in indices]


def _grid(key: str, writers: dict[Block, int]) -> Grid:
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
    """Writes checkpoints on all ranks together. It reuses its plan, so rank 0 lays out the blocks only once."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._planned: dict[str, Block] | None = None
        self._plan = Plan([], [], {})  # Only rank 0 has it.
        self._my_keys: list[str] = []

    def share(self, snapshot: Staged) -> dict[str, Tensor]:
        """Return the blocks that this rank writes."""
        ranks = self.ranks
        if ranks.anywhere([snapshot.blocks != self._planned])[0]:
            offers = ranks.reduce(lambda: offer(ranks.rank, snapshot.stage, snapshot.blocks), merge_offers)
            ranks.first(lambda: self._replan(offers))
            self._my_keys, self._planned = ranks.scatter(self._plan.keys_by_rank), snapshot.blocks
        return {key: snapshot.data[key] for key in self._my_keys}

    def manifest(self, run: SavedState, files: list[File]) -> Manifest:
        """Build the manifest. Only rank 0 has the plan for it."""
        return Manifest(run=run, files=files, grids=self._plan.grids, tensors=self._plan.tensors)

    def write(self, folder: Location, snapshot: Staged, run: SavedState) -> str:
        """Write a checkpoint, and return its manifest's checksum.

        A failure removes its files and is raised on all ranks.
        """
        ranks, mine = self.ranks, self.share(snapshot)
        ranks.first(lambda: _begin(folder))
        try:
            files = ranks.gather(lambda: write_file(folder / file_name(ranks.rank), mine) if mine else None)
            return ranks.first(lambda: self._commit(folder, run, [file for file in files if file]))
        except StoreError:
            if ranks.rank == 0:
                with suppress(StoreError):
                    catalog.delete(folder)
            raise

    def _replan(self, offers: Offers) -> None:
        self._plan = plan_writing(offers, self.ranks.size)

    def _commit(self, folder: Location, run: SavedState, files: list[File]) -> str:
        manifest = self.manifest(run, files)
        folder.sync_folder()
        (folder / MANIFEST).write(manifest.to_bytes())
        folder.parent.sync_folder()
        with suppress(StoreError):  # Beside a manifest, the marker means nothing.
            (folder / catalog.SAVING).remove()
        return manifest.checksum


def _begin(folder: Location) -> None:
    if catalog.SAVING in folder.names() and MANIFEST not in folder.names():  # An attempt that an outage cut short.
        catalog.delete(folder)
    if folder.names():
        catalog.set_aside(folder, "replaced")
    with (folder / catalog.SAVING).writing():
        folder.sync_folder()
