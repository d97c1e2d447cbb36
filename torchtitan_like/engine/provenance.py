"""Where each launch of a run came from: its commit and diff, packages, command line and hardware.

`git.project` and `git.package` describe the project, and this package if that is another checkout; under a snapshot, as
they were when it was taken. The `diff` of each names a patch beside the record, for `git apply`. A patch that was cut
at 4 Mi characters, or had a secret replaced, no longer applies exactly. `hardware` is rank 0's.
"""

import json
import os
import platform
import re
import socket
import sys
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import tomli
import torch

from torchtitan_like.callback import Callback, TrainState
from torchtitan_like.config import JobConfig
from torchtitan_like.config.load import toml_without_secrets
from torchtitan_like.config.trust import RUNNING_FROM
from torchtitan_like.console import Dispensable, notice
from torchtitan_like.redact import redact_command
from torchtitan_like.runtime.cache import restrict_like
from torchtitan_like.runtime.device import kind_of
from torchtitan_like.runtime.git import repositories
from torchtitan_like.version import __version__

VERSION = 2  # Version 1 has the same fields, and is of a release that kept no record of the run.
_FOLDER = "provenance"


def require_pinned(config: JobConfig) -> None:
    """Refuse `job.snapshot` in a process that has imported live code. Otherwise point `job.imports` at the copy."""
    if config.job.snapshot:
        from torchtitan_like.snapshot.run import import_from_copy

        import_from_copy(config)
        return
    for key in ("snapshot_root", "snapshot_folder", "snapshot_id"):
        if getattr(config.job, key) is not None:
            notice(f"job.{key} has no effect without --job.snapshot; this run uses the live code.")


class Provenance(Callback):
    """Writes `provenance/launch-N.json`, and beside it the config, and any uncommitted changes as a patch."""

    def on_train_start(self, trainer: TrainState) -> None:
        if trainer.parallel_dims.rank == 0 and trainer.step < trainer.config.training.steps:
            with Dispensable("Recording the launch"):
                self._write(trainer)

    def _write(self, trainer: TrainState) -> None:
        folder = Path(trainer.config.job.dump_folder, _FOLDER)
        folder.mkdir(parents=True, exist_ok=True)
        launch = f"launch-{max(_numbers(folder), default=0) + 1}"
        (folder / f"{launch}.toml").write_text(toml_without_secrets(trainer.stored_config), encoding="utf-8")
        snapshot = None
        if RUNNING_FROM in os.environ:
            from torchtitan_like.snapshot import Snapshot

            snapshot = Snapshot.current()
        git = snapshot.manifest["git"] if snapshot else repositories(Path.cwd())  # As it was when it was copied.
        for name, state in git.items():
            diff, state["diff"] = state["diff"], f"{launch}.{name}.diff" if state["diff"] else None
            if diff:
                (patch := folder / state["diff"]).touch()
                changed = re.findall(r"(?m)^\+\+\+ b/(.*?)\t?$", diff)
                restrict_like(patch, [Path(state["repository"], name) for name in changed])
                patch.write_bytes(os.fsencode(diff))
        record = {
            "version": VERSION,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "first_step": trainer.step + 1,
            "command": redact_command(sys.orig_argv),
            "working_directory": str(Path.cwd()),
            "snapshot": snapshot and snapshot.location,
            "git": git,
            "python": platform.python_version(),
            "packages": {**_packages(), "torchtitan_like": __version__},
            "hardware": _hardware(trainer),
        }
        (folder / f"{launch}.json").write_text(json.dumps(record, indent=1) + "\n")


def earlier_configs(dump_folder: str) -> dict[int, dict[str, Any]]:
    """Return the config of each launch but the latest, by the last of its steps that was not taken again."""
    folder, found, next_first = Path(dump_folder, _FOLDER), dict[int, dict[str, Any]](), None
    for number in sorted(_numbers(folder), reverse=True):
        with suppress(OSError, ValueError, LookupError, TypeError):  # A kill or a full disk can leave half a record.
            first = int(json.loads((folder / f"launch-{number}.json").read_bytes())["first_step"])
            if next_first is None or first < next_first:
                until, next_first = next_first, first
                if until is not None:
                    found[until - 1] = tomli.loads((folder / f"launch-{number}.toml").read_text("utf-8"))
    return found


def _numbers(folder: Path) -> set[int]:
    return {int(found[1]) for path in folder.glob("*") if (found := re.match(r"launch-(\d+)\.", path.name))}


@cache
def _packages() -> dict[str, str]:
    """List the packages by their metadata folders' names. `importlib.metadata` would parse a file for each."""
    versions: dict[str, str] = {}
    for entry in sys.path:
        for path in (*Path(entry).glob("*-*.dist-info"), *Path(entry).glob("*-*.egg-info")):
            name, version, *_ = path.stem.split("-")
            versions.setdefault(name.lower(), version)
    return dict(sorted(versions.items()))


def _hardware(trainer: TrainState) -> dict[str, Any]:
    gpus = torch.cuda.device_count() if kind_of(trainer.device).is_accelerator else 0
    return {
        "host": socket.gethostname(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": torch.cpu.get_capabilities().get("cpu_name"),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": [torch.cuda.get_device_name(index) for index in range(gpus)],
        "cuda": torch.version.cuda,
        "ranks": trainer.parallel_dims.world_size,
    }
