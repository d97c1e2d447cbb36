"""`sweep`: the runner with a training run as each trial."""

import math
import sys
from pathlib import Path
from typing import Any

import tomli_w

from torchtitan_like.config import JobConfig, config_from_dict, load_config, to_dict, to_toml
from torchtitan_like.config.load import find_config, read_toml
from torchtitan_like.console import notice
from torchtitan_like.snapshot import snapshot_of_run
from torchtitan_like.tools.sweep.checks import HIGHER_IS_BETTER, RISING_SCORES, check_sweep, parse_space
from torchtitan_like.tools.sweep.ladder import Ladder
from torchtitan_like.tools.sweep.process import share_machine, visible_gpus
from torchtitan_like.tools.sweep.results import Outcome, SweepResult, write_csv, write_plot, write_whole
from torchtitan_like.tools.sweep.runner import Sweeper
from torchtitan_like.tools.sweep.settings import ARM, SEED, SweepFile
from torchtitan_like.tools.sweep.study import Study


class Sweep:
    """Building one checks it. A sweep that has begun keeps its config and code, whatever became of the originals."""

    def __init__(self, settings: SweepFile) -> None:
        rises = settings.metric.partition("/")[0] in (*HIGHER_IS_BETTER, *RISING_SCORES)
        if rises and "direction" not in settings.model_fields_set:
            settings = settings.model_copy(update={"direction": "maximize"})
        self.settings, self.space = settings, parse_space(settings)
        identity = settings.model_dump(include={"metric", "set"}) | {"config": Path(settings.config).stem}
        identity |= {"arms": [*settings.arms.items()] or None, "seeds": settings.seeds if settings.seeds > 1 else None}
        self.study = Study(settings, self.space, identity, _repeats(settings, 0))
        earlier = self.study.earlier()
        self.is_new = earlier is None
        self.frozen = earlier or {
            "sample": to_dict(check_sweep(settings, self.space)),
            "config": read_toml(find_config(settings.config)),
            "id": str(self.study.folder),
        }
        self.study.repeats = _repeats(settings, self.frozen["sample"]["training"]["seed"])
        self.ladder = None if settings.predict is None else Ladder(settings, self.space, self.frozen["config"])
        on_cpu = self.frozen["sample"]["training"]["device"] == "cpu" and "training.device" not in self.space
        self.shares = share_machine(settings, settings.nproc, [] if on_cpu else visible_gpus())

    def run(self) -> SweepResult:
        """Run the trials that are left, then write trials.csv, sweep.png and best.toml."""
        settings, folder = self.settings, self.study.folder
        if not self.is_new:
            notice(f"Continuing the sweep in {settings.folder}, with the config of its first launch.")
        environment, code = self._pin_code()
        write_whole(folder / "base.toml", tomli_w.dumps(self.frozen["config"]).encode())
        self.study.open(self.frozen)
        work = Runs(settings, folder / "base.toml", code)
        result = Sweeper(self.study, work, [{**environment, **share} for share in self.shares]).run()
        write_csv(result, settings.metric)
        if best := result.best_trial:
            # Named after the trial, so that a later, better one does not resume this one's run.
            config = load_config(work.base, settings.overrides(best.params))
            config = settings.housed(config, folder / f"best-{best.folder.name}")
            write_whole(folder / "best.toml", to_toml(config).encode())
            write_plot(result, settings.metric, self.space)
        return result

    def _pin_code(self) -> tuple[dict[str, str], dict[str, Any]]:
        """The environment that runs the sweep's copy of the code, and the settings by which a trial finds it."""
        config = config_from_dict(self.frozen["sample"])
        job = config.job
        job.dump_folder = str(self.study.folder)
        job.snapshot_folder = job.snapshot_folder or str(self.study.folder / "code")
        job.snapshot_id = job.snapshot_id or self.frozen["id"]
        job.snapshot_reuse |= not self.is_new  # Another machine may have taken it.
        code = {"job.snapshot_folder": job.snapshot_folder, "job.snapshot_id": job.snapshot_id}
        return snapshot_of_run(config).environment(), {**code, "job.snapshot": True, "job.snapshot_reuse": True}


def _repeats(settings: SweepFile, first_seed: int) -> list[dict[str, Any]]:
    seeds = [{SEED: first_seed + number} for number in range(settings.seeds)] if settings.seeds > 1 else [{}]
    return [({ARM: name} if name is not None else {}) | seed for name in settings.arms or [None] for seed in seeds]


class Runs:
    """Trials that each run `train`, and report through their metrics.jsonl."""

    def __init__(self, settings: SweepFile, base: Path, code: dict[str, Any]) -> None:
        self.settings, self.metric, self.base, self.code = settings, settings.metric, base, code
        self._read: dict[Path, tuple[int, list[dict[str, Any]]]] = {}  # A running trial's file size and records.

    def command(self, params: dict[str, Any], folder: Path) -> list[str]:
        config = self.settings.housed(load_config(self.base, self.settings.overrides(params) | self.code), folder)
        # The sweep's copy of the code may be of an earlier release, which lacks some of today's keys.
        write_whole(folder / "trial.toml", tomli_w.dumps(to_dict(config, defaults=False)).encode())
        ranks = ["--nproc", str(self.settings.nproc)] if self.settings.nproc > 1 else []
        return [sys.executable, "-m", "torchtitan_like", "train", str(folder / "trial.toml"), *ranks]

    def curve(self, folder: Path) -> dict[int, float]:
        figures = {record["step"]: record[self.metric] for record in self._records(folder) if self.metric in record}
        return {step: float(value) if isinstance(value, int | float) else math.nan for step, value in figures.items()}

    def is_ending(self, folder: Path, step: int) -> bool:
        return step >= _resolved(folder).training.steps

    def outcome(self, folder: Path, failure: str | None) -> Outcome:
        curve, losses = self.curve(folder), [record for record in self._records(folder) if "loss" in record]
        self._read.pop(folder, None)
        if losses and losses[-1]["loss"] is None:
            return Outcome("failed", reason=f"diverged: the loss is not finite at step {losses[-1]['step']}")
        if failure:
            return Outcome("failed", reason=f"diverged; {failure}" if "non-finite" in failure else failure)
        if not curve:
            return Outcome("failed", reason=f"the run logged no {self.metric}")
        training, last = _resolved(folder).training, max(record["step"] for record in losses or [{"step": 0}])
        if last < training.steps and training.max_minutes is None:
            return Outcome("failed", reason=f"it was stopped from outside, near step {last} of {training.steps}")
        return Outcome("complete", curve[max(curve)])

    def _records(self, folder: Path) -> list[dict[str, Any]]:
        from torchtitan_like.metrics.records import FILE_NAME, read_records

        size = (folder / FILE_NAME).stat().st_size if (folder / FILE_NAME).exists() else 0
        if folder not in self._read or self._read[folder][0] != size:
            self._read[folder] = (size, read_records(folder) if size else [])
        return self._read[folder][1]


def _resolved(folder: Path) -> JobConfig:
    """The config as the trial settled it, with a length in tokens turned into steps."""
    return config_from_dict(read_toml(folder / "config.toml"))
