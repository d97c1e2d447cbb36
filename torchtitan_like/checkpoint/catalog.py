"""A run's checkpoint folder: which steps it holds, what is set aside, and what retention deletes.

A step's folder is a checkpoint once it has a manifest. Without one, an empty marker file tells a save or a deletion
that was cut short from a checkpoint that has lost its manifest. So the marker comes first, and goes last.
"""

import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from torchtitan_like.checkpoint.manifest import DCP_METADATA, MANIFEST
from torchtitan_like.checkpoint.migrate import stored_config
from torchtitan_like.checkpoint.record import RUN_CONFIG, RunRecord
from torchtitan_like.config.checkpoint import Checkpoint
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.store import Location

SAVING, DELETING = "saving", "deleting"
TOKENIZER = "tokenizer"
HISTORY = "history"
UNSENT = "unsent-checkpoint"  # In the dump folder.
MEMORY_TOKEN = ".memory"  # It names the copies in memory that belong to this run.
ASIDE = "aside-"
_OUR_FILE = re.compile(r"rank-[0-9]+\.safetensors|\.?manifest\.json(\.draft)?|saving|deleting")
_STEP = re.compile(r"step-(0|[1-9][0-9]{0,17})")


@dataclass(frozen=True)
class StepFolder:
    step: int
    location: Location

    def state(self) -> Literal["committed", "saving", "deleting", "deleted"]:
        """Tell the folder's state from its file names. Only checksums can say whether a `committed` one is intact."""
        names = self.location.names()
        if MANIFEST in names:
            return "committed"
        if DELETING in names:
            return "deleting"
        if not names and not self.location.is_local:  # Some stores go on listing a folder that has been emptied.
            return "deleted"
        return "saving" if SAVING in names or not names else "committed"


def checkpoint_root(dump_folder: str, folder: str) -> Location:
    return Location.at(folder if "://" in folder else os.path.join(dump_folder, folder))


def step_folders(root: Location) -> list[StepFolder]:
    """List the `step-N` folders, newest first."""
    found = [StepFolder(int(match[1]), root / match[0]) for match in map(_STEP.fullmatch, root.names()) if match]
    return sorted(found, key=lambda folder: -folder.step)


def stored_setting(run: Location, section: str, key: str) -> object:
    table = stored_config(run).get(section)
    return table.get(key) if isinstance(table, dict) else None


def locate(place: str | os.PathLike[str]) -> tuple[Location, StepFolder | None]:
    """Find the checkpoint folder for a path that a user gave, and also the checkpoint if the path names one."""
    location = Location.at(place)
    names, match = location.names(), _STEP.fullmatch(location.name)
    if not names:
        raise ConfigError(
            f"{location} is not a folder, or is empty; give a run's dump folder or one of its checkpoints"
        )
    if MANIFEST in names or (match and RUN_CONFIG not in names and not step_folders(location)):
        return location.parent, StepFolder(int(match[1]) if match else -1, location)
    if step_folders(location):
        return location, None
    folder = str(stored_setting(location, "checkpoint", "folder") or Checkpoint().folder)
    root = Location.at(folder) if "://" in folder or os.path.isabs(folder) else location / folder
    ours, theirs = RunRecord.read(location), None if root.is_inside(location) else RunRecord.read(root)
    if ours and theirs and ours.id != theirs.id:
        raise ConfigError(f"{location} has no checkpoint: its checkpoint.folder, {root}, now holds another run")
    return root, None


def torchtitan_checkpoint(place: str) -> Location | None:
    """Return the torchtitan checkpoint at `place`, or the newest one of the torchtitan run there."""
    given = Location.at(place)
    if (given / DCP_METADATA).size():
        return given
    folders = step_folders(given) or step_folders(given / Checkpoint().folder)
    whole = (each.location for each in folders if {MANIFEST, DCP_METADATA} & {*each.location.names()})
    newest = next(whole, None)
    return newest if newest and (newest / DCP_METADATA).size() else None


def unused_name(folder: Location, name: str, suffix: str = "") -> Location:
    taken = set(folder.names())
    candidates = (f"{name}{f'-{number}' if number > 1 else ''}{suffix}" for number in itertools.count(1))
    return folder / next(candidate for candidate in candidates if candidate not in taken)


def set_aside(folder: Location, why: str) -> Location:
    """Rename a step's folder so that neither resuming nor retention sees it. It still opens by its new path."""
    target = unused_name(folder.parent, f"{ASIDE}{folder.name}-{why}")
    if folder.is_local:
        folder.move(target)
    else:
        # All are copied before any is removed, so that a kill leaves one whole folder.
        for name in filter(_OUR_FILE.fullmatch, folder.names()):
            (folder / name).copy(target / name)
        delete(folder)
    return target


def delete(folder: Location) -> None:
    """Delete the files that a save wrote. If the user has added files, the folder stays with them and its marker."""
    if MANIFEST in folder.names():
        (folder / MANIFEST).move(folder / DELETING)  # A rename needs no free space.
    names = folder.names()
    ours = sorted(filter(_OUR_FILE.fullmatch, names), key=lambda name: name in (SAVING, DELETING))
    for name in ours:
        if len(ours) == len(names) or name not in (SAVING, DELETING):
            (folder / name).remove()
    if len(ours) == len(names):
        folder.remove_empty_folder()


def invalidate_memory_copies(root: Location) -> None:
    """Make sure that no copy in memory so far is resumed from. This needs no free space on the disk."""
    if (root / MEMORY_TOKEN).size() is not None:
        (root / MEMORY_TOKEN).remove()


def expired(steps: Iterable[int], keep_latest_k: int, keep_every: int | None) -> list[int]:
    older = sorted(steps)[:-keep_latest_k] if keep_latest_k else []
    return [step for step in older if not (keep_every and step % keep_every == 0)]


def to_retire(root: Location, settings: Checkpoint) -> list[Location]:
    """List the folders that retention deletes now, including deletions that were cut short."""
    own = [folder for folder in step_folders(root) if not (root.is_local and os.path.islink(folder.location.path))]
    folders = {folder.step: (folder.location, folder.location.names()) for folder in own}
    complete = [step for step, (_, names) in folders.items() if MANIFEST in names]
    unfinished = [step for step, (_, names) in folders.items() if DELETING in names and MANIFEST not in names]
    return [folders[step][0] for step in [*unfinished, *expired(complete, settings.keep_latest_k, settings.keep_every)]]
