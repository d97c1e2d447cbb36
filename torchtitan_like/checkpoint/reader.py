"""Reading a checkpoint into any layout."""

import functools
import itertools
import os
import tempfile
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchtitan_like.checkpoint import catalog, keys, retention, tokenizer_copy
from torchtitan_like.checkpoint.codec import decode
from torchtitan_like.checkpoint.manifest import DTYPES, DamagedError, Extent, Grid, file_name, read_manifest
from torchtitan_like.checkpoint.tensor_file import OpenFile, check_file
from torchtitan_like.config import JobConfig, config_from_dict
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.model.names import local, offsets_of
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location

Found = TypeVar("Found")
Slices = tuple[slice, ...]


class SavedCheckpoint:
    """A read-only view of one checkpoint, whatever layout saved it. `open_checkpoint` gives a verified one."""

    def __init__(self, location: Location, root: Location | None = None) -> None:
        """`root` is the run's checkpoint folder, if the checkpoint is not in it."""
        self.location, root = location, root or location.parent
        self.manifest = read_manifest(location)
        self.run = self.manifest.run
        self.step, self.tokens = self.run.step, self.run.tokens
        self._folders = [(location, self.manifest)]
        if frozen := self.run.frozen:
            try:
                manifest = read_manifest(root / frozen.folder)
            except DamagedError as error:
                raise DamagedError(f"it needs the folder {frozen.folder} beside it, whose {error}") from None
            if manifest.checksum != frozen.checksum:
                raise DamagedError(f"{frozen.folder} holds other weights than those it was saved with")
            self._folders.append((root / frozen.folder, manifest))
        self.index: dict[str, tuple[Location, torch.dtype, Grid]] = {
            key: (folder, DTYPES[entry.dtype], manifest.grids[entry.grid])
            for folder, manifest in self._folders
            for key, entry in manifest.tensors.items()
        }

    @property
    def frozen_step(self) -> int:
        return self._folders[-1][1].run.step

    def check_sizes(self) -> None:
        """Check that every file is there with its full size, without reading any."""
        for folder, manifest in self._folders:
            found = folder.files()
            for record in manifest.files:
                if found.get(record.name, (None,))[0] != record.size:
                    raise DamagedError(f"{folder.name}/{record.name} is missing or short")

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the files against their checksums."""
        for folder, manifest in self._folders:
            for record in manifest.files[rank::ranks]:
                check_file(folder, record)

    @property
    def config(self) -> JobConfig:
        """The run's resolved config. Reading it imports nothing that it names."""
        return config_from_dict(self.run.config, run_code=False)

    @property
    def model_args(self) -> dict[str, Any]:
        return decode(self.run.model_args)

    @property
    def weight_names(self) -> list[str]:
        return self.names_under(keys.WEIGHTS)

    def read_weight(self, name: str) -> Tensor:
        return self.read(keys.WEIGHTS + name)

    def callback_tensor_names(self, callback: str) -> list[str]:
        """The keys of the tensors in a callback's state; those of nested dicts are joined by `/`."""
        return self.names_under(keys.callback_prefix(callback))

    def read_callback_tensor(self, callback: str, name: str) -> Tensor:
        return self.read(keys.callback_prefix(callback) + name)

    @functools.cached_property
    def tokenizer_folder(self) -> Path | None:
        """The run's tokenizer as local Hugging Face files. A copy from a store lasts as long as this object."""
        source = self.location.parent / catalog.TOKENIZER
        tokenizer_copy.verify(source)
        names = source.names()
        if source.is_local or not names:
            return Path(source.path) if names else None
        self._download = tempfile.TemporaryDirectory()
        for name in names:
            Path(self._download.name, name).write_bytes((source / name).read())
        return Path(self._download.name)

    def names_under(self, prefix: str) -> list[str]:
        return [key.removeprefix(prefix) for key in self.index if key.startswith(prefix)]

    def shape(self, key: str) -> Extent:
        return self.index[key][2].shape

    def dtype(self, key: str) -> torch.dtype:
        return self.index[key][1]

    def read(self, key: str) -> Tensor:
        """One whole tensor, on the CPU."""
        if key not in self.index:
            raise ConfigError(f"{self.location} has no tensor {key}")
        tensor = torch.empty(self.shape(key), dtype=self.dtype(key), device="cpu")
        self.load({key: tensor})
        return tensor

    @torch.no_grad()
    def load(self, targets: dict[str, Tensor]) -> None:
        """Fill tensors in place. A DTensor reads only what overlaps its shard, and no rank waits for another."""
        by_file, offsets = defaultdict(list), offsets_of(targets)
        for key, target in targets.items():
            folder, _, grid = self.index[key]
            if tuple(target.shape) != grid.shape:
                raise ValueError(f"{key} has the shape {list(grid.shape)}, and its target {list(target.shape)}")
            part = local(target.detach())
            for rank, sizes, in_block, in_part in _overlaps(grid, offsets[key], tuple(part.shape)):
                by_file[folder / file_name(rank)].append((key, part[in_part], sizes, in_block))
        for source, requests in by_file.items():
            source.with_retries(functools.partial(self._fill_from, source, requests))

    def _fill_from(self, source: Location, requests: list[tuple[str, Tensor, Extent, Slices]]) -> None:
        with source.reading() as file:
            stored = OpenFile(file, str(source))
            for key, part, sizes, in_block in requests:
                first, count = (in_block[0].start, in_block[0].stop - in_block[0].start) if sizes else (0, 1)
                rows = stored.read_rows(key, self.dtype(key), sizes, first, count)
                part.copy_(rows[(slice(None), *in_block[1:])] if sizes else rows)


def _overlaps(grid: Grid, offsets: Extent, sizes: Extent) -> Iterator[tuple[int, Extent, Slices, Slices]]:
    """For each block that overlaps a part, yield its rank, its sizes, and the overlap's slices in both."""
    if not all(sizes):
        return
    met = [
        range(bisect_right(cuts, start) - 1, bisect_left(cuts, start + size))
        for cuts, start, size in zip(grid.cuts, offsets, sizes, strict=True)
    ]
    for place in itertools.product(*met):
        number, block, in_block, in_part = 0, [], [], []
        for index, cuts, start, size in zip(place, grid.cuts, offsets, sizes, strict=True):
            low, high = max(cuts[index], start), min(cuts[index + 1], start + size)
            number = number * (len(cuts) - 1) + index
            block.append(cuts[index + 1] - cuts[index])
            in_block.append(slice(low - cuts[index], high - cuts[index]))
            in_part.append(slice(low - start, high - start))
        yield grid.ranks[number], tuple(block), tuple(in_block), tuple(in_part)


def first_good(candidates: list[Location], open_one: Callable[[Location], Found]) -> tuple[Found, list[Location]]:
    """Return the first candidate that opens, and the damaged ones before it. A notice names each of those."""
    faults = []
    for index, location in enumerate(candidates):
        try:
            found = open_one(location)
        except DamagedError as error:
            faults.append(f"{location} is damaged: {error}")
        else:
            for fault in faults:
                notice(fault)
            return found, candidates[:index]
    raise RunError(
        "\n".join(["there is no good checkpoint to load.", *faults])
        + "\nNothing was changed. Restore the files from a copy, or start another run in a new job.dump_folder."
    )


def checkpoints_at(place: str | os.PathLike[str]) -> list[Location]:
    """List the checkpoint at `place`, or those of the run there, newest first and without diverged ones."""
    root, one = catalog.locate(place)
    found = [one] if one else [folder for folder in catalog.step_folders(root) if folder.state() == "committed"]
    if not found:
        raise ConfigError(f"{os.fspath(place)} has no checkpoint; looked for step-N folders in {root}")
    diverged = {} if one else retention.diverged_checkpoints(root)
    return [folder.location for folder in found if folder.location not in diverged] or [found[0].location]


def open_together(location: Location, ranks: Ranks) -> SavedCheckpoint:
    """Open and verify a checkpoint on all ranks together. Each file is checked by one rank."""
    opened: list[SavedCheckpoint] = []

    def check() -> None:
        opened.append(SavedCheckpoint(location))
        opened[0].verify(ranks.rank, ranks.size)

    ranks.gather(check)
    return opened[0]


def open_verified(location: Location) -> SavedCheckpoint:
    checkpoint = SavedCheckpoint(location)
    checkpoint.verify()
    return checkpoint


def open_checkpoint(place: str | os.PathLike[str]) -> SavedCheckpoint:
    """Verify and open a checkpoint, or the newest good one of a run, by path or URL. Nothing is changed."""
    return with_warnings(first_good(checkpoints_at(place), open_verified)[0], place)


def with_warnings(saved: SavedCheckpoint, place: str | os.PathLike[str]) -> SavedCheckpoint:
    """Say so if the run had diverged at the checkpoint that `place` gave, or at later ones that were passed over."""
    root, one = catalog.locate(place)
    if saved.run.health.verdict == "diverged":
        notice(f"The run had diverged when it saved {saved.location}: {saved.run.health.why}.")
    elif diverged := {} if one else retention.diverged_checkpoints(root):
        location, health = next(iter(diverged.items()))
        notice(f"Taking {saved.location.name}, since the run had diverged by {location.name}: {health.why}.")
    return saved
