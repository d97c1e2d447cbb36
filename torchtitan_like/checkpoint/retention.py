"""Retention: which checkpoints stay beside the newest few, because the run may have to go back to them."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress

from torchtitan_like.checkpoint import catalog
from torchtitan_like.checkpoint.manifest import DamagedError, SavedHealth, SavedState, read_manifest
from torchtitan_like.config.checkpoint import Checkpoint
from torchtitan_like.console import notice
from torchtitan_like.runtime.store import Location, StoreError


def saved_states(root: Location) -> Iterator[tuple[Location, SavedState]]:
    """Yield the checkpoints, newest first. A manifest is read only when it is reached."""
    for folder in catalog.step_folders(root):
        with suppress(DamagedError):
            yield folder.location, read_manifest(folder.location).run


def newest_state(root: Location) -> SavedState | None:
    return next((run for _, run in saved_states(root)), None)


def healthy_steps(root: Location) -> Iterator[int]:
    runs = (run for _, run in saved_states(root))
    return (run.step for run in runs if run.health.verdict == "healthy" and not run.weights_only)


def diverged_checkpoints(root: Location, since: float = float("inf")) -> dict[Location, SavedHealth]:
    """Find the newest checkpoints that had diverged, or were doubtful in trouble that began at `since`."""
    found = {}
    for location, run in saved_states(root):
        health = run.health
        if health.verdict == "diverged":
            since = min(since, health.since)
        elif health.verdict == "healthy" or run.step < since:
            break
        found[location] = health
    return found


def retire(root: Location, settings: Checkpoint, newest: SavedState, rollback_step: int | None) -> None:
    """Delete old checkpoints, on rank 0 after a save. A healthy one at or before `rollback_step` stays."""
    folders = []
    try:
        health, protected = newest.health, {newest.health.best_step}
        if health.verdict != "healthy":
            diverged = diverged_checkpoints(root)
            sound = next((run.step for location, run in saved_states(root) if location not in diverged), None)
            protected |= {sound, next(healthy_steps(root), None)}
        if rollback_step is not None:
            healthy = sorted(healthy_steps(root))
            target = max(0, bisect_right(healthy, rollback_step) - 1)
            protected.update(healthy[target : target + 2])  # The second is the next to take its place.
        names = {f"step-{step}" for step in protected}
        folders = [folder for folder in catalog.to_retire(root, settings) if folder.name not in names]
    except StoreError as error:
        notice(f"Old checkpoints stay for now: {error}.")
    for folder in folders:
        try:
            catalog.delete(folder)
        except StoreError as error:
            notice(f"{folder.name} stays for now: {error}.")
