"""What runs have logged, and their groups: the runs that differ only by seed. For `compare` and `plot`."""

from __future__ import annotations

import json
import math
import os
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan_like.checkpoint import retention
from torchtitan_like.checkpoint.catalog import RUN_CONFIG, locate, stored_config
from torchtitan_like.checkpoint.rollbacks import Rollbacks
from torchtitan_like.config import JobConfig, config_from_dict, to_dict
from torchtitan_like.data.sources import source_names
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.metrics.records import FILE_NAME, each_record
from torchtitan_like.runtime.store import Location

SEED = "training.seed"
_BOOKKEEPING = ("job", "metrics", "profiling", "comm", "checkpoint", "data.cache_folder", "training.max_minutes", SEED)
_DECIDING = ("job.imports", "checkpoint.initial_load_", "checkpoint.exclude_from_loading")


@dataclass
class RunLog:
    folder: Path
    columns: dict[str, array[float]]
    """For each figure, its steps and values in turn. A long run's records would take ten times the memory."""
    fingerprints: dict[int, str]
    settings: dict[str, Any]
    """By dotted key. Empty if the folder has no config."""
    divergence: str = ""
    """What its newest checkpoint records, if the run had diverged there."""

    def series(self, key: str) -> dict[int, float]:
        """A figure by step. A null, which stands for one that was not finite, is NaN."""
        if key != "time":
            column = self.columns.get(key, array("d"))
            return dict(zip(map(int, column[::2]), column[1::2], strict=True))
        means = self.series("step_seconds")  # Since the line before; for the first, which in a branch is late, of one.
        steps = np.diff([min(means, default=1) - 1, *means])
        return dict(zip(means, np.cumsum(steps * [*means.values()]).tolist(), strict=True))

    def last(self, key: str) -> float | None:
        series = self.series(key)
        return series[max(series)] if series else None

    def at(self, key: str, steps: Sequence[int]) -> np.ndarray:
        """A total such as tokens. A validation line has only its step, so this comes from the steps around it."""
        if not (known := self.series(key)):
            raise ConfigError(f"{self.folder} has logged no {key}")
        return np.interp(steps, [0, *known], [0, *known.values()])


@dataclass
class Group:
    name: str
    runs: list[RunLog]
    settings: dict[str, Any]
    """Those in which the groups differ."""


def _number(value: object) -> float:
    return float(value) if isinstance(value, int | float) else math.nan


def read_groups(places: Sequence[str | Path], ignore: Sequence[str] = ()) -> list[Group]:
    """In the order of their first runs. A seed that a group already has begins another one."""
    runs = [_read(folder) for folder in dict.fromkeys(folder for place in places for folder in _folders(Path(place)))]
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    for key in ignore:
        if not any(_is_under(known, [key]) for known in keys):
            raise ConfigError(f"--ignore {key}: no run has that setting{did_you_mean(key, keys)}")
    keys = [key for key in keys if key.startswith(_DECIDING) or not _is_under(key, _BOOKKEEPING)]
    keys = [key for key in keys if not _is_under(key, ignore)]
    keys = [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]

    groups: list[Group] = []
    for run in runs:
        own, seed = {key: run.settings.get(key) for key in keys}, run.settings.get(SEED)
        alike = (group for group in groups if group.settings == own)
        if group := next(
            (each for each in alike if all(seed != other.settings.get(SEED) for other in each.runs)), None
        ):
            group.runs.append(run)
        else:
            groups.append(Group("", [run], own))
    for group, name in zip(groups, _names(groups), strict=True):
        group.name = name
    return groups


def require_metric(groups: list[Group], metric: str) -> None:
    runs = [run for group in groups for run in group.runs]
    if not any(run.series(metric) for run in runs):
        known = list(dict.fromkeys(key for run in runs for key in run.columns))
        hint = did_you_mean(metric, known) or f"; they have {', '.join(known[:40])}"
        raise ConfigError(f"--metric {metric}: no run has logged it{hint}")


def _is_under(key: str, tables: Sequence[str]) -> bool:
    return f"{key}.".startswith(tuple(f"{table}." for table in tables))


def _names(groups: list[Group]) -> list[str]:
    """Descriptions, which a sweep gives its arms; or else what differs, if that is short; or else folders."""
    shared = os.path.commonpath([group.runs[0].folder.parent for group in groups])
    described = [str(group.runs[0].settings.get("job.description") or "") for group in groups]
    differing = [
        ", ".join(f"{_short(key)} = {shown(value)}" for key, value in group.settings.items()) for group in groups
    ]
    is_apt = all(len(name) <= 40 for name in differing) and any(len(group.runs) > 1 for group in groups)
    is_apt |= all(map(is_weight, groups[0].settings))
    for names in (described, differing if is_apt else [""]):
        if all(names) and len(set(names)) == len(groups):
            return names
    return [str(group.runs[0].folder.relative_to(shared)) for group in groups]


def is_weight(key: str) -> bool:
    return key.startswith("data.sources.")


def _short(key: str) -> str:
    return key.removeprefix("data.sources.").removesuffix(".weight") if is_weight(key) else key.rpartition(".")[2]


def shown(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _folders(place: Path) -> list[Path]:
    """From a dump folder, its metrics file or one of its checkpoints; or a sweep's folder, for all of its trials."""
    path = Path(os.path.abspath(place.expanduser()))
    above = list(path.parents)[:2] if path.name == FILE_NAME or path.name.startswith("step-") else []
    for folder in [path, *above] if path.exists() else []:
        if (folder / FILE_NAME).is_file():
            return [folder]
    if trials := sorted(file.parent for file in path.glob(f"trials/*/{FILE_NAME}") if file.stat().st_size):
        return trials
    if (path / RUN_CONFIG).is_file():
        raise ConfigError(f"{place} has no {FILE_NAME}, having taken no step itself; measure an average with `eval`")
    raise ConfigError(f"{place} has no {FILE_NAME}; give a run's job.dump_folder, or a sweep's folder")


def _read(folder: Path) -> RunLog:
    columns: dict[str, array[float]] = {}
    fingerprints = {}
    try:
        for record in each_record(folder):
            for key, value in record.items():
                columns.setdefault(key, array("d")).extend((record["step"], _number(value)))
            if "fingerprint" in record:
                fingerprints[record["step"]] = record["fingerprint"]
    except OSError as error:
        raise ConfigError(f"{folder / FILE_NAME} cannot be read: {error.strerror}") from None
    if "loss" not in columns:
        raise ConfigError(f"{folder / FILE_NAME} has no logged step (JSON Lines in UTF-8, with step and loss)")
    if not (tables := stored_config(Location.at(folder))):
        return RunLog(folder, columns, fingerprints, {})
    try:  # Through the schema, so that a key that an earlier release lacked has its default.
        config = config_from_dict(tables, run_code=False)
    except ConfigError as error:
        raise ConfigError(f"{folder / RUN_CONFIG}: {error}") from None
    spoilt = []
    if "://" not in config.checkpoint.folder:  # Reading logs needs no network.
        root = locate(folder)[0]
        spoilt = list(retention.diverged_checkpoints(root).values())
        config.data.skip_steps = sorted({*config.data.skip_steps} - Rollbacks.read(root).batches)  # A seed's own luck.
    return RunLog(folder, columns, fingerprints, _settings(config), spoilt[0].why if spoilt else "")


def _settings(config: JobConfig) -> dict[str, Any]:
    """Each source's weight is a setting of its own, such as `data.sources.web.weight`."""
    settings = dict(_leaves(to_dict(config)))
    for name, source in zip(source_names(config.data.sources), settings.get("data.sources", ()), strict=True):
        settings[f"data.sources.{name}.weight"] = source.pop("weight", None)
    return settings


def _leaves(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and (value or prefix == "plugins."):  # An empty table there switches a plugin on.
            yield from _leaves(value, f"{prefix}{key}.") if value else [(prefix + key, value)]
        elif value not in ({}, []):
            yield prefix + key, value
