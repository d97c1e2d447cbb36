"""`tune`: the sweep runner for a Python function."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from torchtitan_like.config import config_from_dict
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, require_extra
from torchtitan_like.redact import redact
from torchtitan_like.snapshot import snapshot_of_run
from torchtitan_like.snapshot.files import is_installed
from torchtitan_like.tools.sweep.process import share_machine, visible_gpus
from torchtitan_like.tools.sweep.results import Outcome, SweepResult, write_csv
from torchtitan_like.tools.sweep.settings import Search, validate
from torchtitan_like.tools.sweep.space import parse_dimension


def tune(
    objective: Callable[[dict[str, Any]], float],
    space: Mapping[str, Any],
    trials: int | None = None,
    parallel: int = 1,
    folder: str | os.PathLike[str] | None = None,
    *,
    self_contained: bool = False,
    snapshot: bool = True,
    **settings: Any,
) -> SweepResult:
    """Find the parameters for which `objective(params)` is least, calling it in a new process for each trial.

    `space` gives each parameter a list of choices or a range, as in `{"lr": {"low": 1e-4, "high": 0.1, "log": True}}`.
    `settings` are those of a sweep file: sampler, seed, direction, storage, name and devices. A second call with the
    same `folder` continues the search. A mistake in the objective or the space raises `ConfigError` before any trial.
    """
    for module in ("optuna", "cloudpickle", "pyflakes"):
        require_extra(module, "sweep", "tune")
    from torchtitan_like.tools.sweep import shipping

    folder = f"outputs/tune-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}" if folder is None else folder
    search = validate(Search, {"folder": os.fspath(folder), "trials": trials, "parallel": parallel, **settings})
    if search.pruner != "none":
        raise ConfigError("a function returns one number, so there is no curve for a pruner to judge")
    if not isinstance(space, Mapping) or not all(isinstance(name, str) for name in space):
        raise ConfigError("the space must be a dict from each parameter's name to its values")
    dimensions = {name: parse_dimension(name, given) for name, given in space.items()}
    gpus = visible_gpus()
    shares = share_machine(search, 1, gpus if search.devices or len(gpus) >= search.parallel else [])
    shipment = shipping.pack(objective, self_contained)

    from torchtitan_like.tools.sweep.runner import Sweeper
    from torchtitan_like.tools.sweep.study import Study

    study = Study(search, dimensions, {"objective": shipment["fingerprint"]})
    if study.earlier() is None:
        shipping.rehearse(shipment)
    else:
        notice(f"Continuing the search in {search.folder}.")
    environment, worker = _environment(study.folder, snapshot, shipping.WORKER)
    study.open({})
    with tempfile.TemporaryDirectory() as private_folder:
        work = Calls(worker, Path(private_folder))
        work.objective.write_text(json.dumps(shipment))
        result = Sweeper(study, work, [{**environment, **share} for share in shares]).run()
    write_csv(result, work.metric)
    return result


def _environment(folder: Path, snapshot: bool, worker: Path) -> tuple[dict[str, str], Path]:
    """Trials import what this process would, and from a copy wherever that is somebody's work in progress."""
    search_path = list(dict.fromkeys(map(os.path.abspath, sys.path)))
    if not snapshot:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot create the folder {folder}: {error.strerror}") from None
        return {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}, worker
    own = [Path(entry).resolve() for entry in search_path if os.path.isdir(entry) and not is_installed(entry)]
    try:
        copy = snapshot_of_run(config_from_dict({"job": {"dump_folder": str(folder)}}), own)
    except ConfigError as error:
        raise ConfigError(f"{error}\nTo run without a copy of the code, pass snapshot=False.") from None
    return copy.environment(search_path), copy.copy_of(worker) or worker


@dataclass
class Calls:
    """Trials that each call the objective once."""

    worker: Path
    private_folder: Path
    """For what goes to and from a trial, which may hold secrets. It is removed when the search ends."""
    metric: str = "value"

    @property
    def objective(self) -> Path:
        return self.private_folder / "objective.json"

    def command(self, params: dict[str, Any], folder: Path) -> list[str]:
        (folder / "params.json").write_text(json.dumps(redact(params)))
        private = self.private_folder / folder.name
        private.mkdir(exist_ok=True)
        (private / "result.json").unlink(missing_ok=True)
        (private / "params.json").write_text(json.dumps(params))
        return [sys.executable, "-P", str(self.worker), str(self.objective), str(private)]

    def curve(self, folder: Path) -> dict[int, float]:
        return {}

    def is_ending(self, folder: Path, step: int) -> bool:
        return True

    def outcome(self, folder: Path, failure: str | None) -> Outcome:
        file = self.private_folder / folder.name / "result.json"
        if failure or not file.exists():
            return Outcome("failed", reason=failure or "the objective ended its process without returning")
        result = json.loads(file.read_bytes())
        return Outcome("complete" if "value" in result else "failed", **result)
