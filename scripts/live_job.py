"""A job under the real launcher, watched from outside, for the chaos test and the benchmark of recovery."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import tomli_w

from torchtitan_like.config.faults import STOPPED_BY_SIGNAL
from torchtitan_like.config.overrides import set_key
from torchtitan_like.errors import RunError

CHECKOUT = Path(__file__).resolve().parents[1]
TINY = {
    "model.args": {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "ffn_dim": 48},
    "training.seq_len": 16,
    "training.global_batch_size": 6,
    "training.device": "cpu",
    "training.mixed_precision_param": "float32",
    "compile.enable": False,
    "metrics.log_freq": 1,
}
GLANCE = 0.05  # Seconds between two looks at the job.
ENDLESS = {"training.steps": 10**6}  # Such a job is ended by SIGTERM.


def write_corpus(path: Path) -> None:
    if not path.exists():
        path.write_text(" ".join(str(number**2) for number in range(100_000)))


class Note(NamedTuple):
    rank: int
    pid: int
    step: int
    time: float


class LiveJob:
    """The run `folder/name`. What its launchers print goes to `name.log`, and its ranks' notes to `name.steps`."""

    def __init__(self, folder: Path, name: str, settings: Mapping[str, Any]) -> None:
        self.run, corpus = folder / name, folder / "corpus.txt"
        self.config, self.log, self._notes = (folder / f"{name}.{kind}" for kind in ("toml", "log", "steps"))
        write_corpus(corpus)
        places = {"job.dump_folder": str(self.run), "training.dataset_path": str(corpus)}
        witness = {"job.imports": [str(CHECKOUT / "scripts/witness.py")], "plugins.witness": True}
        raw: dict[str, Any] = {}
        for key, value in {**TINY, **places, **witness, **settings}.items():
            set_key(raw, key, value)
        self.config.write_text(tomli_w.dumps(raw))
        self._notes.touch()
        self.notes: list[Note] = []
        self._read = self._notes.stat().st_size

    @contextmanager
    def launched(self, *flags: object, prefix: Sequence[str] = (), **variables: object) -> Iterator[psutil.Popen]:
        command = [sys.executable, "-m", "torchtitan_like", "train", self.config, "--from-environment", *flags]
        variables = {"PYTHONPATH": CHECKOUT, "MAX_RESTARTS": 10**6, **variables}
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        with self.log.open("a") as log:
            options = {"env": environment, "cwd": CHECKOUT, "stdout": log, "stderr": subprocess.STDOUT}
            launcher = psutil.Popen([*prefix, *map(str, command)], **options)
        try:
            yield launcher
        finally:
            with suppress(psutil.NoSuchProcess):
                launcher.kill()
            launcher.wait()

    def refresh(self) -> list[Note]:
        with self._notes.open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        self.notes += [Note(**json.loads(line)) for line in lines]
        return self.notes

    def wait_for(self, launcher: psutil.Popen, is_it: Callable[[Note], bool], seconds: float = 1800) -> Note:
        """The first note from now on that fits. Only waking time counts, so the job may be suspended."""
        seen = len(self.notes)
        for _ in range(int(seconds / GLANCE)):
            fresh, seen = self.refresh()[seen:], len(self.notes)
            if found := next(filter(is_it, fresh), None):
                return found
            if launcher.poll() is not None:
                break
            time.sleep(GLANCE)
        raise RunError(f"the job has ended or hangs; see {self.log}")

    def latest(self) -> dict[int, Note]:
        """Each rank's last note."""
        return {note.rank: note for note in self.refresh()[-100:]}

    def steps_redone(self, old: Container[int]) -> int:
        """By the ranks that have taken the place of these processes."""
        last = max((index for index, note in enumerate(self.notes) if note.pid in old), default=None)
        return 0 if last is None else self.notes[last].step - self.notes[last + 1].step + 1

    def stop(self, launcher: psutil.Popen) -> None:
        launcher.terminate()
        if launcher.wait() not in (0, STOPPED_BY_SIGNAL):
            raise RunError(f"the job did not stop in good order; see {self.log}")
        self.refresh()


def logged_steps(run: Path) -> list[tuple[int, float, str]]:
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(record["step"], record["loss"], record["fingerprint"]) for record in records if "loss" in record]
