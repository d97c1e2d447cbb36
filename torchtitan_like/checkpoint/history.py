"""A run's logs, kept beside checkpoints that lie outside its dump folder, so that they outlast the machine."""

from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from torchtitan_like.checkpoint.catalog import HISTORY
from torchtitan_like.config import JobConfig
from torchtitan_like.runtime.cache import restrict_like
from torchtitan_like.runtime.store import Location

_FILES = {  # By their folder.
    "": ("metrics.jsonl", "metrics-rewound*.jsonl", "bad_steps.jsonl", "plugins.json"),
    "provenance": ("launch-*",),
    "tb": ("events.out.tfevents.*",),
    "wandb": ("run-id",),
}


class History:
    """Copies the logs between the dump folder and the checkpoint folder. Only rank 0 has one."""

    def __init__(self, config: JobConfig, root: Location) -> None:
        dump_folder, own_names = Location.at(config.job.dump_folder), {"tb": config.metrics.save_tb_folder}
        self._folders = {name: (dump_folder / own_names.get(name, name), root / HISTORY / name) for name in _FILES}
        self._folders[""] = dump_folder, root / HISTORY
        self._stored: dict[str, tuple[int, str]] = {}

    def store(self) -> None:
        """Copy what has changed since the last call."""
        for name, (here, there) in self._folders.items():
            for file, stamp in _matching(here, _FILES[name]):
                if self._stored.get((here / file).path) != stamp:
                    _copy(here / file, there / file)
                    self._stored[(here / file).path] = stamp

    def fetch(self) -> None:
        for name, (here, there) in self._folders.items():
            for file, _ in _matching(there, _FILES[name]):
                _copy(there / file, here / file)


def _matching(folder: Location, patterns: tuple[str, ...]) -> Iterator[tuple[str, tuple[int, str]]]:
    return ((name, stamp) for name, stamp in folder.files().items() if any(fnmatch(name, each) for each in patterns))


def _copy(source: Location, target: Location) -> None:
    target.write(source.read())
    if source.is_local and target.is_local:
        restrict_like(Path(target.path), [source.path])
