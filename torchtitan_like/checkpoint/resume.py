"""Choosing the checkpoint that a run goes on from, and setting aside those that lie after it."""

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torchtitan_like.checkpoint import catalog, retention
from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.checkpoint.reader import SavedCheckpoint, first_good, open_together, with_warnings
from torchtitan_like.checkpoint.rollbacks import Rollbacks
from torchtitan_like.checkpoint.stored_run import initial_candidates, readable_states
from torchtitan_like.console import Dispensable, notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location

if TYPE_CHECKING:
    from torchtitan_like.checkpoint.memory import MemoryCopies


@dataclass
class Choice:
    saved: SavedCheckpoint | None = None
    to_set_aside: dict[str, str] = field(default_factory=dict)
    """The folders to set aside once the checkpoint has loaded, each with the reason."""
    on_disk: SavedState | None = None
    """The state of `saved`. If that is a copy in memory, this is the state of the newest checkpoint on the disk."""


def _survey(root: Location, load_step: int, rollbacks: Rollbacks) -> tuple[list[str], dict[str, str]]:
    """Return the names of the folders to try, in order, and of those to set aside, each with the reason."""
    states = {folder: folder.state() for folder in catalog.step_folders(root)}
    to_set_aside = {folder.location.name: "unfinished" for folder, state in states.items() if state == "saving"}
    steps = {folder.step: folder.location for folder, state in states.items() if state == "committed"}
    if rollbacks.rollbacks:  # A kill may have cut the latest rollback short.
        undone = itertools.takewhile(lambda saved: rollbacks.undoes(saved[1]), retention.saved_states(root))
        to_set_aside |= {location.name: "rewound" for location, _ in undone}
    diverged = retention.diverged_checkpoints(root)
    if load_step >= 0:
        later = [location for step, location in steps.items() if step > load_step]
        newest = next(readable_states([location for location in later if location not in diverged]), None)
        if newest and newest.setting("checkpoint", "load_step") == load_step:
            notice(f"The run went back to step {load_step} in an earlier launch, and goes on from where that got to.")
        elif load_step in steps:
            return [steps[load_step].name], to_set_aside | {location.name: "rewound" for location in later}
        else:
            listed = ", ".join(map(str, sorted(steps))) or "none"
            raise ConfigError(
                f"checkpoint.load_step = {load_step}: {root} has no such step; its steps are: {listed}. "
                f"For a step of another run, give its step-{load_step} folder as checkpoint.initial_load_path"
            )
    for location, health in diverged.items():
        notice(f"Passing over {location.name}, where the run had diverged: {health.why}.")
        to_set_aside[location.name] = "diverged"
    return [location.name for location in steps.values() if location.name not in to_set_aside], to_set_aside


def choose_own(
    root: Location,
    load_step: int,
    ranks: Ranks,
    rollbacks: Rollbacks | None = None,
    memory: "MemoryCopies | None" = None,
) -> Choice:
    """Choose the newest sound state of this run, on the disk or in memory. All ranks call this together."""
    rollbacks = rollbacks or Rollbacks()
    names, to_set_aside = ranks.first(lambda: _survey(root, load_step, rollbacks))
    if memory:
        on_disk = ranks.first(lambda: next(readable_states([root / name for name in names]), None))

        def is_wanted(run: SavedState) -> bool:
            went_back = load_step in (-1, run.setting("checkpoint", "load_step"))
            is_sound = run.health.verdict != "diverged" and not rollbacks.undoes(run)
            return went_back and is_sound and run.step >= (on_disk.step if on_disk else 0)

        if copy := memory.newest(is_wanted):
            return Choice(copy, to_set_aside, on_disk)
    if not names:
        return Choice(None, to_set_aside)
    saved, damaged = first_good([root / name for name in names], lambda location: open_together(location, ranks))
    return Choice(saved, to_set_aside | {location.name: "damaged" for location in damaged}, saved.run)


def choose_initial(path: str, ranks: Ranks) -> SavedCheckpoint:
    locations = ranks.first(lambda: initial_candidates(path))  # Not as text, which would lose a URL's host.
    saved = first_good(locations, lambda location: open_together(location, ranks))[0]
    ranks.first(lambda: with_warnings(saved, path).step)
    return saved


def set_aside_all(
    root: Location, to_set_aside: dict[str, str], metrics: Location | None, goes_back: bool = False
) -> None:
    """Set folders aside, on rank 0. Going back also cuts the metrics short, so they are copied first."""
    if (goes_back or {"rewound", "diverged"} & {*to_set_aside.values()}) and metrics and metrics.size():
        with Dispensable("Copying the metrics so far"):
            copy = catalog.unused_name(metrics.parent, "metrics-rewound", ".jsonl")
            copy.write(metrics.read())
            notice(f"The metrics so far are kept as {copy}.")
    for name, why in reversed(to_set_aside.items()):  # The newest last, since after a kill it must still tell why.
        notice(f"Set the {why} checkpoint {name} aside as {catalog.set_aside(root / name, why)}.")
