"""How a live job shows itself in its folders, and takes requests from them. Imports no torch.

While a job has a folder, it rewrites `.live.json` there every few seconds. That is all the lock that a URL can have.
`status.json` has the same fields, as they were when the latest launch began to train, and again when it ended.
"""

import os
import secrets
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import psutil
from pydantic import BaseModel, Field, ValidationError

from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.retry import RetryBudget, is_transient
from torchtitan_like.runtime.store import Location, StoreError

LIVE, STATUS, REQUESTS = ".live.json", "status.json", ".requests"
KINDS = ("save", "validate", "stop")
BEAT_SECONDS = 2.0
_GLANCE_SECONDS = 0.1  # Between two looks for requests on a disk. A store is asked once for each beat.
_MISSED_BEATS = 7
_LONG_DEAD_SECONDS = 600  # More than any two clocks differ by.


class RankProcessId(BaseModel):
    rank: int
    host: str
    pid: int


def _machine() -> str:
    """Return a name that is equal for processes that see each other's ids. Containers may share a host name."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()


class Status(BaseModel):
    version: Literal[1] = 1
    state: Literal["running", "finished", "stopped", "failed"] = "running"
    reason: str | None = None
    step: int = 0
    steps: int | None = None
    steps_per_second: float | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None
    health: str | None = None
    last_checkpoint: int | None = None
    ranks: list[RankProcessId] = []
    accepts: list[str] = []
    """The requests that the job can honour."""
    time: float = 0.0
    launch: str = Field(default_factory=lambda: secrets.token_hex(6))
    machine: str = Field(default_factory=_machine)
    """That of rank 0."""
    folder: str = ""
    """Where the job wrote this, since a copy of a live job's folder has no job."""

    def holder(self) -> str:
        return f"process {self.ranks[0].pid} on {self.ranks[0].host}" if self.ranks else "starting"


def read_status(file: Location) -> Status | None:
    for _ in range(5):  # A store without an atomic rename, such as FTP, shows a file while it is being written.
        try:
            status = None if file.size() is None else Status.model_validate_json(file.read())
            return status if status and "launch" in status.model_fields_set else None  # Or else it is a user's file.
        except ValidationError:
            time.sleep(0.1)
        except StoreError as error:
            if not isinstance(error.__cause__, FileNotFoundError):  # Or else the job has removed it just now.
                raise
    return None


def live_job(folder: Location) -> Status | None:
    """Return the job that is using a folder. One on another machine counts as alive if its file keeps changing."""
    first = read_status(folder / LIVE)
    if first is None or not first.ranks:
        return None
    if first.machine == _machine() and first.ranks[0].pid != os.getpid():
        if not _is_alive(first):
            return None
        if first.folder == _spelling(folder):
            return first
    deadline = time.monotonic() + (_MISSED_BEATS * BEAT_SECONDS if time.time() - first.time < _LONG_DEAD_SECONDS else 0)
    while time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 4)
        if (now := read_status(folder / LIVE)) != first:
            return now
    return None


def _is_alive(job: Status) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(job.ranks[0].pid)
        is_the_same = process.create_time() < job.time + 2  # Ids are used again.
        return is_the_same and process.status() != psutil.STATUS_ZOMBIE
    return False


def _spelling(folder: Location) -> str:
    return os.path.realpath(folder.path) if folder.is_local else folder.path


def request(folder: Location, job: Status, kind: str) -> None:
    """Leave a request for a job. It names the launch, so that a later launch does not obey it."""
    (folder / REQUESTS / f"{kind}-{job.launch}").write(b"")


class StatusWriter:
    """Writes rank 0's status and collects requests. Each folder has a thread, so a slow one delays nothing else."""

    def __init__(self, folders: list[Location], status: Status) -> None:
        self.folders, self.status = folders, status
        self._progress: deque[tuple[float, int, int]] = deque(maxlen=100)
        self._requests: deque[str] = deque()
        self._closed, self._has_begun = threading.Event(), False
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        for folder in self.folders:
            try:
                self._write(folder / LIVE)
            except StoreError as error:
                if folder.is_remote:
                    raise (StoreError if is_transient(error) else ConfigError)(f"checkpoint.folder: {error}") from None
            if folder.is_remote:
                time.sleep(BEAT_SECONDS / 4)  # Of two jobs that found it free at once, the later writer keeps it.
                if other := self._other_job(folder / LIVE):
                    raise in_use(folder, "checkpoint.folder", other)
            self._threads.append(threading.Thread(target=self._beat, args=(folder,), name="beacon", daemon=True))
            self._threads[-1].start()

    def begin(self) -> None:
        """Note that the launch has begun to train. From now on, its end is recorded as the run's state."""
        self._has_begun = True
        for folder in self.folders:
            with suppress(StoreError):
                self._write(folder / STATUS)

    def note_step(self, step: int, tokens: int, **fields: Any) -> None:
        if self._progress and step <= self._progress[-1][1]:  # A rollback.
            self._progress.clear()
        self._progress.append((time.monotonic(), step, tokens))
        vars(self.status).update(fields, step=step)

    def take_requests(self) -> set[str]:
        return {self._requests.popleft() for _ in range(len(self._requests))}

    def close(self) -> None:
        self._closed.set()
        while self._threads:
            if (thread := self._threads.pop()) is not threading.current_thread():
                thread.join(_MISSED_BEATS * BEAT_SECONDS)

    def _beat(self, folder: Location) -> None:
        beaten = time.monotonic()
        with RetryBudget(0).applied():
            while not self._closed.wait(BEAT_SECONDS if folder.is_remote else _GLANCE_SECONDS):
                with suppress(StoreError):
                    self._collect_requests(folder)
                    if time.monotonic() - beaten >= BEAT_SECONDS:
                        beaten = time.monotonic()
                        if other := self._other_job(folder / LIVE):
                            notice(f"Another job has taken {folder} ({other.holder()}).")
                            return
                        self._write(folder / LIVE)
            with suppress(StoreError):
                if self._has_begun and not self._other_job(folder / STATUS):
                    self._write(folder / STATUS)
            with suppress(StoreError):
                if not self._other_job(folder / LIVE):
                    (folder / LIVE).remove()

    def _other_job(self, file: Location) -> Status | None:
        """Return another job that has written this file. That can happen only in a store, since a disk has a lock."""
        found = read_status(file) if file.is_remote else None
        return found if found and found.launch != self.status.launch else None

    def _collect_requests(self, folder: Location) -> None:
        for name in (folder / REQUESTS).names():
            kind, _, launch = name.partition("-")
            if kind in KINDS and launch == self.status.launch:
                (folder / REQUESTS / name).remove()
                self._requests.append(kind)

    def _write(self, file: Location) -> None:
        status = self.status.model_copy(update={"time": time.time(), "folder": _spelling(file.parent)})
        progress = list(self._progress)
        if len(progress) > 1:
            seconds, steps, tokens = (last - first for first, last in zip(progress[0], progress[-1], strict=True))
            status.steps_per_second, status.tokens_per_second = steps / seconds, tokens / seconds
            status.seconds_left = ((status.steps or 0) - status.step) * seconds / steps
        file.write(status.model_dump_json().encode() + b"\n")


def in_use(folder: Location, key: str, job: Status | None) -> ConfigError:
    holder = f" ({job.holder()})" if job else ""
    return ConfigError(
        f"{key}: {folder} is in use by a live job{holder}; wait for it, stop it, or choose another {key}"
    )
