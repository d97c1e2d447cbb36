"""Running a study's trials side by side until it has them all, beside any other runner of the same study."""

import contextlib
import math
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.tools.sweep.process import TrialProcess, lock_trial
from torchtitan_like.tools.sweep.results import Outcome, SweepResult, show
from torchtitan_like.tools.sweep.study import Study

POLL_SECONDS = 0.05
CURVE_SECONDS = 0.5
HEARTBEAT_SECONDS = 20
SILENCE_SECONDS = 120
"""A trial on another machine counts as abandoned when its runner has been silent for so long."""


class Work(Protocol):
    """What a trial is: a training run, or a call of a function."""

    metric: str

    def command(self, params: dict[str, Any], folder: Path) -> list[str]:
        """What runs the trial, or continues it. A `ConfigError` fails it without a process."""

    def curve(self, folder: Path) -> dict[int, float]:
        """The metric so far, by step."""

    def is_ending(self, folder: Path, step: int) -> bool:
        """Whether stopping after this step would save nothing."""

    def outcome(self, folder: Path, failure: str | None) -> Outcome:
        """How a trial ended. `failure` says why its process did, if not with status 0."""


@dataclass
class _Running:
    number: int
    lock: IO[bytes]
    process: TrialProcess
    verdict: Outcome | None = None
    """Decided while the process runs, which is then told to stop."""
    last_curve: float = 0
    last_heartbeat: float = 0


class Sweeper:
    """Runs a study's trials. `environments` has one entry for each trial that may run at a time."""

    def __init__(self, study: Study, work: Work, environments: list[dict[str, str]]) -> None:
        self.study, self.work, self.environments = study, work, environments
        self.owner = {"place": f"{socket.gethostname()}:{study.folder}", "runner": uuid.uuid4().hex}
        self.running: dict[int, _Running] = {}  # By slot.
        self.is_stopping = False

    def run(self) -> SweepResult:
        with self._stopping_trials_at_exit():
            is_waiting = False
            while not self.is_stopping:
                for slot in set(range(len(self.environments))) - set(self.running):
                    if not self._start_next(slot):
                        break
                if not self.running and self.study.is_full():
                    if not (others := self.study.unfinished()):
                        return self.study.result()
                    if not is_waiting:
                        notice(f"Waiting for trials that other processes hold: {[trial.number for trial in others]}.")
                    is_waiting = True
                self._wait()
        raise RunError("the sweep was stopped; the same command continues it")

    def _wait(self) -> None:
        """Watch the running trials until one ends, or for a second, after which an idle slot looks for work again."""
        count, until = len(self.running), time.monotonic() + 1
        while len(self.running) == count and time.monotonic() < until and not self.is_stopping:
            time.sleep(POLL_SECONDS)
            for slot, trial in list(self.running.items()):
                if self._has_ended(trial):
                    self.running.pop(slot).lock.close()

    def _start_next(self, slot: int) -> bool:
        """Fill a slot with an abandoned trial, or else a new one. False when there is neither."""
        for number in self._candidates():
            if (lock := self._claim(number)) is None:
                continue
            params, folder = self.study.params(number), self.study.folder_of(number)
            try:
                command = self.work.command(params, folder)
            except ConfigError as error:
                with lock:
                    self._finish(number, Outcome("failed", reason=str(error)))
                continue
            process = TrialProcess(command, self.environments[slot], folder, lock)
            self.running[slot] = _Running(number, lock, process, last_heartbeat=time.monotonic())
            notice(f"Trial {number} started: {self._listed(number)}")
            return True
        return False

    def _candidates(self) -> Iterator[int]:
        mine = {trial.number for trial in self.running.values()}
        for trial in self.study.unfinished():
            if trial.number not in mine and self._is_free(trial.user_attrs.get("owner")):
                yield trial.number
        while (number := self.study.add()) is not None:
            yield number

    def _is_free(self, owner: dict[str, Any] | None) -> bool:
        """Tell whether a trial may be taken. On this machine its lock decides, and on another its owner's silence."""
        return owner is None or owner["place"] == self.owner["place"] or time.time() - owner["at"] > SILENCE_SECONDS

    def _claim(self, number: int) -> IO[bytes] | None:
        lock = lock_trial(self.study.folder_of(number))
        if lock is None:
            return None
        if self._is_free(self.study.get(number).user_attrs.get("owner")) and self.study.set_owner(number, self.owner):
            return lock
        lock.close()
        return None

    def _has_ended(self, trial: _Running) -> bool:
        now, status = time.monotonic(), trial.process.status()
        if self.is_stopping:  # A scheduler signals the trials too, and that is no failure of theirs.
            return False
        if status is None and now < trial.last_curve + CURVE_SECONDS:
            return False
        trial.last_curve = now
        stored = self.study.get(trial.number)
        if stored.state.is_finished() or (stored.user_attrs["owner"] or {}).get("runner") != self.owner["runner"]:
            notice(f"Trial {trial.number} was taken over by another machine.")
            trial.process.kill()
            return True
        if now > trial.last_heartbeat + HEARTBEAT_SECONDS:
            self.study.set_owner(trial.number, self.owner)
            trial.last_heartbeat = now
        if trial.verdict is None:
            trial.verdict = self._judge(trial.number, is_running=status is None)
            if trial.verdict:
                trial.process.stop()
        if status is not None:
            failure = trial.process.failure() if status else None
            outcome = trial.verdict or self.work.outcome(self.study.folder_of(trial.number), failure)
            self._finish(trial.number, outcome)
        return status is not None

    def _judge(self, number: int, is_running: bool) -> Outcome | None:
        """Return the reason to stop a trial, if its curve gives one."""
        folder, metric = self.study.folder_of(number), self.work.metric
        curve = self.work.curve(folder)
        is_poor = self.study.report(number, {step: value for step, value in curve.items() if math.isfinite(value)})
        step = max(curve, default=None)
        if step is not None and not math.isfinite(curve[step]):
            return Outcome("failed", reason=f"diverged: {metric} is not finite at step {step}")
        if step is not None and is_poor and is_running and not self.work.is_ending(folder, step):
            return Outcome("pruned", reason=f"{metric} was behind the other trials at step {step}")
        return None

    def _finish(self, number: int, outcome: Outcome) -> None:
        self.study.finish(number, outcome)
        summary = outcome.reason or f"{self.work.metric} = {show(outcome.value)}"
        notice(f"Trial {number} {outcome.state} ({self._listed(number)}): {summary}")

    def _listed(self, number: int) -> str:
        return ", ".join(f"{name} = {show(value)}" for name, value in self.study.shown_params(number).items())

    @contextlib.contextmanager
    def _stopping_trials_at_exit(self) -> Iterator[None]:
        """On SIGTERM, Ctrl-C or an error, running trials save and stay unfinished. A second Ctrl-C kills them."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_stopping", True))
                stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
            try:
                yield
            finally:
                for trial in self.running.values():
                    stack.callback(trial.lock.close)
                    stack.callback(trial.process.kill)
                    trial.process.stop()
                for trial in self.running.values():
                    while trial.process.status() is None:
                        time.sleep(POLL_SECONDS)
                    self.study.set_owner(trial.number, None)
