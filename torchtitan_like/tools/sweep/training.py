"""`sweep`: the runner with a training run as each trial."""

import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import tomli_w

from torchtitan_like.config import JobConfig, config_from_dict, load_config, to_dict
from torchtitan_like.config.load import find_config, read_toml, toml_without_secrets
from torchtitan_like.config.torchtitan import look_up
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import HIDDEN, redact, with_secrets
from torchtitan_like.runtime.cache import write_atomically
from torchtitan_like.snapshot import snapshot_of_run
from torchtitan_like.tools.sweep.checks import HIGHER_IS_BETTER, RISING_REWARDS, RISING_SCORES, check_sweep, parse_space
from torchtitan_like.tools.sweep.ladder import Ladder
from torchtitan_like.tools.sweep.process import share_machine, visible_gpus
from torchtitan_like.tools.sweep.results import Outcome, SweepResult, write_csv, write_plot
from torchtitan_like.tools.sweep.runner import Sweeper
from torchtitan_like.tools.sweep.settings import ARM, SEED, SweepFile
from torchtitan_like.tools.sweep.study import Study


class Sweep:
    """Building one checks it. A sweep that has begun keeps its config and code, whatever became of the originals."""

    def __init__(self, settings: SweepFile) -> None:
        rises = settings.metric.partition("/")[0] in (*HIGHER_IS_BETTER, *RISING_SCORES)
        rises |= settings.metric.removeprefix("val_").startswith(RISING_REWARDS)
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
        self.base = self._base_with_secrets()
        self.study.repeats = _repeats(settings, self.frozen["sample"]["training"]["seed"])
        self.ladder = None if settings.predict is None else Ladder(settings, self.space, self.base)
        on_cpu = self.frozen["sample"]["training"]["device"] == "cpu" and "training.device" not in self.space
        self.shares = share_machine(settings, settings.nproc, [] if on_cpu else visible_gpus())

    def run(self) -> SweepResult:
        """Run the trials that are left, then write trials.csv, sweep.png and best.toml."""
        settings, folder = self.settings, self.study.folder
        if not self.is_new:
            notice(f"Continuing the sweep in {settings.folder}, with the config of its first launch.")
        environment, code = self._pin_code()
        write_atomically(folder / "base.toml", tomli_w.dumps(redact(self.base)).encode())
        self.study.open(self.frozen)
        with tempfile.TemporaryDirectory() as private_folder:
            work = Runs(settings, self.base, code, Path(private_folder))
            result = Sweeper(self.study, work, [{**environment, **share} for share in self.shares]).run()
        write_csv(result, settings.metric)
        if best := result.best_trial:
            # Named after the trial, so that a later, better one does not resume this one's run.
            config = load_config(self.base, settings.overrides(best.params))
            config = settings.housed(config, folder / f"best-{best.folder.name}")
            write_atomically(folder / "best.toml", toml_without_secrets(config).encode())
            write_plot(result, settings.metric, self.study.shown_space)
        return result

    def _base_with_secrets(self) -> dict[str, Any]:
        """Return the config of the first launch. The study hides its secrets, so they come from the user's file."""
        tables = self.frozen["config"]
        if self.is_new or HIDDEN not in str(tables):
            return tables
        live = read_toml(find_config(self.settings.config))
        tables = with_secrets(tables, live)
        if str(tables).count(HIDDEN) > str(live).count(HIDDEN):
            raise ConfigError(
                f"{self.settings.config} has lost a secret that the sweep began with and did not store; put it "
                f"back where {self.study.folder / 'base.toml'} has {HIDDEN}"
            )
        return tables

    def _pin_code(self) -> tuple[dict[str, str], dict[str, Any]]:
        """The environment that runs the sweep's copy of the code, and the settings by which a trial finds it."""
        config = config_from_dict(self.frozen["sample"])
        job = config.job
        job.dump_folder = str(self.study.folder)
        given = self.settings.set.get("job.snapshot_folder") or look_up(self.base, "job.snapshot_folder")
        job.snapshot_folder = with_secrets(job.snapshot_folder, given) or str(self.study.folder / "code")
        job.snapshot_id = job.snapshot_id or self.frozen["id"]
        job.snapshot_reuse |= not self.is_new  # Another machine may have taken it.
        code = {"job.snapshot_folder": job.snapshot_folder, "job.snapshot_id": job.snapshot_id}
        return snapshot_of_run(config).environment(), {**code, "job.snapshot": True, "job.snapshot_reuse": True}


def _repeats(settings: SweepFile, first_seed: int) -> list[dict[str, Any]]:
    seeds = [{SEED: first_seed + number} for number in range(settings.seeds)] if settings.seeds > 1 else [{}]
    return [({ARM: name} if name is not None else {}) | seed for name in settings.arms or [None] for seed in seeds]


class Runs:
    """Trials that each run `train`, and report through their metrics.jsonl."""

    def __init__(self, settings: SweepFile, base: dict[str, Any], code: dict[str, Any], private_folder: Path) -> None:
        self.settings, self.metric, self.base, self.code = settings, settings.metric, base, code
        self.private_folder = private_folder  # Only this user can read it, and it goes when the sweep ends.
        self._read: dict[Path, tuple[int, list[dict[str, Any]]]] = {}  # A running trial's file size and records.

    def command(self, params: dict[str, Any], folder: Path) -> list[str]:
        config = self.settings.housed(load_config(self.base, self.settings.overrides(params) | self.code), folder)
        # The sweep's copy of the code may be of an earlier release, which lacks some of today's keys.
        tables, file = to_dict(config, defaults=False), folder / "trial.toml"
        write_atomically(file, tomli_w.dumps(redact(tables)).encode())
        if redact(tables) != tables:
            file = self.private_folder / f"trial-{folder.name}.toml"
            file.write_bytes(tomli_w.dumps(tables).encode())
        ranks = ["--nproc", str(self.settings.nproc)] if self.settings.nproc > 1 else []
        return [sys.executable, "-m", "torchtitan_like", "train", str(file), *ranks]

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
