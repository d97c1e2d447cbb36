"""Choosing the checkpoint that a run goes on from, and clearing the way ahead of it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from torchtitan_like.checkpoint import catalog
from torchtitan_like.checkpoint.manifest import DamagedError, Run, read_manifest
from torchtitan_like.checkpoint.reader import SavedCheckpoint, checkpoints_at, first_good
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location


@dataclass
class Choice:
    saved: SavedCheckpoint | None = None
    in_the_way: dict[str, str] = field(default_factory=dict)
    """The folders to set aside once the checkpoint has loaded, each with the reason."""


def readable_runs(locations: list[Location]) -> Iterator[Run]:
    for location in locations:
        with suppress(DamagedError):
            yield read_manifest(location).run


def resumed_run(config: JobConfig) -> Run | None:
    """The record in the newest readable manifest of this run, or of the run that it branches from. No collective."""
    settings = config.checkpoint
    folders = catalog.step_folders(catalog.checkpoint_root(config.job.dump_folder, settings.folder))
    run = next(readable_runs([folder.location for folder in folders]), None)
    if run is None and settings.initial_load_path and not settings.initial_load_model_only:
        return next(readable_runs(_initial_candidates(settings.initial_load_path)), None)
    return run


def _initial_candidates(path: str) -> list[Location]:
    try:
        return checkpoints_at(path)
    except ConfigError as error:
        raise ConfigError(
            f"checkpoint.initial_load_path: {error} (for a Hugging Face model, set checkpoint.initial_load_in_hf)"
        ) from None


def _open_together(location: Location, ranks: Ranks) -> SavedCheckpoint:
    """Each file is checked by one rank."""
    opened: list[SavedCheckpoint] = []

    def check() -> None:
        opened.append(SavedCheckpoint(location))
        opened[0].verify(ranks.rank, ranks.size)

    ranks.gather(check)
    return opened[0]


def _survey(root: Location, load_step: int) -> tuple[list[str], dict[str, str]]:
    """The names of the folders to try, in order, and of those to set aside."""
    states = {folder: folder.state() for folder in catalog.step_folders(root)}
    in_the_way = {folder.location.name: "unfinished" for folder, state in states.items() if state == "saving"}
    steps = {folder.step: folder.location for folder, state in states.items() if state == "committed"}
    if load_step >= 0:
        later = [location for step, location in steps.items() if step > load_step]
        newest = next(readable_runs(later), None)
        if newest and newest.setting("checkpoint", "load_step") == load_step:
            notice(f"The run went back to step {load_step} in an earlier launch, and goes on from where that got to.")
        elif load_step in steps:
            return [steps[load_step].name], in_the_way | {location.name: "rewound" for location in later}
        else:
            held = ", ".join(map(str, sorted(steps))) or "none"
            raise ConfigError(
                f"checkpoint.load_step = {load_step}: {root} has no such step; its steps are: {held}. "
                f"For a step of another run, give its step-{load_step} folder as checkpoint.initial_load_path"
            )
    return [location.name for location in steps.values()], in_the_way


def choose_own(root: Location, load_step: int, ranks: Ranks) -> Choice:
    names, in_the_way = ranks.first(lambda: _survey(root, load_step))
    if not names:
        return Choice(None, in_the_way)
    saved, damaged = first_good([root / name for name in names], lambda location: _open_together(location, ranks))
    return Choice(saved, in_the_way | {location.name: "damaged" for location in damaged})


def choose_initial(path: str, ranks: Ranks) -> SavedCheckpoint:
    locations = ranks.first(lambda: _initial_candidates(path))  # Not as text, which would lose a URL's host.
    return first_good(locations, lambda location: _open_together(location, ranks))[0]


def clear_the_way(root: Location, in_the_way: dict[str, str], metrics: Location) -> None:
    """On rank 0. Going back cuts the metrics short too, so a copy of them is kept first."""
    if "rewound" in in_the_way.values() and metrics.size():
        copy = catalog.unused_name(metrics.parent, "metrics-rewound", ".jsonl")
        copy.write(metrics.read())
        notice(f"The metrics so far are kept as {copy}.")
    for name, why in in_the_way.items():
        notice(f"Set the {why} checkpoint {name} aside as {catalog.set_aside(root / name, why)}.")
