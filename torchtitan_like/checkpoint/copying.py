"""Copying a checkpoint to another folder or store."""

import os
from contextlib import suppress
from itertools import starmap
from pathlib import Path

from torchtitan_like.checkpoint import catalog
from torchtitan_like.checkpoint.manifest import MANIFEST
from torchtitan_like.checkpoint.reader import SavedCheckpoint
from torchtitan_like.runtime.cache import restrict_like
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location


def copy_checkpoint(saved: SavedCheckpoint, root: Location, ranks: Ranks) -> None:
    """Copy a checkpoint with its frozen weights and its tokenizer. All ranks call this together."""
    source, target = saved.location, root / f"step-{saved.step}"
    if ranks.first(lambda: (target / MANIFEST).size()):
        return
    ranks.first(lambda: _make_as_private(root, source))
    pairs = [(source / file.name, target / file.name) for file in saved.manifest.files]
    for name in (catalog.TOKENIZER, *([saved.run.frozen.folder] if saved.run.frozen else [])):
        folder = source.parent / name
        pairs += [(folder / file, root / name / file) for file in folder.names() if (folder / file).size() is not None]
    ranks.gather(lambda: list(starmap(_link_or_copy, pairs[ranks.rank :: ranks.size])))
    ranks.first(lambda: (target / MANIFEST).write((source / MANIFEST).read()))


def _make_as_private(root: Location, source: Location) -> None:
    root.make_folder()
    if root.is_local:
        restrict_like(Path(root.path), [str(source / MANIFEST)])


def _link_or_copy(source: Location, target: Location) -> None:
    """A run replaces its files and never writes into them, so a hard link is as good as a copy."""
    target.remove()
    if source.is_local and target.is_local:
        target.parent.make_folder()
        with suppress(OSError):
            return os.link(source.path, target.path)
    return source.copy(target)
