"""One trial's process, and the share of the machine that it gets."""

import contextlib
import fcntl
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path
from typing import IO

import psutil

from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.cores import THREADS_CHOSEN, usable_cores
from torchtitan_like.runtime.parent import ending_with_parent
from torchtitan_like.tools.sweep.settings import Search

GRACE_SECONDS = 120
"""How long a trial that was told to stop may take to save."""
LOG = "log.txt"


def lock_trial(folder: Path) -> IO[bytes] | None:
    """Take the trial's lock if it is free. Its process inherits the lock, which lasts until both have ended."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = (folder / ".trial.lock").open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


class TrialProcess:
    def __init__(self, command: list[str], environment: dict[str, str], folder: Path, lock: IO[bytes]) -> None:
        self._log, self._deadline = folder / LOG, float("inf")
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,  # Ctrl-C reaches the sweep alone, which then stops each trial once.
                preexec_fn=ending_with_parent(signal.SIGTERM),  # The trials of a killed sweep save and stop.
            )

    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        if time.monotonic() > self._deadline:
            self.kill()
        return self._process.poll()

    def stop(self) -> None:
        self._process.terminate()
        self._deadline = time.monotonic() + GRACE_SECONDS

    def kill(self) -> None:
        if self._process.poll() is None:
            # torchrun puts each rank in a session of its own, which a signal to the group would miss.
            trial = psutil.Process(self._process.pid)
            for process in (*trial.children(recursive=True), trial):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()

    def failure(self) -> str:
        """Why the process ended badly, in one line."""
        status = self._process.returncode
        if status < 0:
            names = {member.value: member.name for member in signal.Signals}
            hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
            return f"killed by {names.get(-status, f'signal {-status}')}{hint}"
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - 2**16))
            text = log.read().decode(errors="replace")
        errors = re.findall(r"^error: (.*)", text, re.M) or re.findall(r"^[\w.]*(?:Error|Exception)\b.*", text, re.M)
        last = (errors or text.strip().splitlines() or ["no output"])[-1]
        return f"exit status {status}: {last.strip()[:400]}"


def visible_gpus() -> list[str]:
    """List the GPUs as CUDA_VISIBLE_DEVICES names them. Asking torch would cost seconds."""
    if shutil.which("nvidia-smi") is None:
        return []
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.replace(" ", "").split(",") if name not in ("", "-1")]
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return re.findall(r"^GPU (\d+)", listing, re.M)


def share_machine(search: Search, nproc: int, gpus: list[str]) -> list[dict[str, str]]:
    """Return the variables that give each parallel trial its own GPUs and its share of the cores."""
    if search.devices is not None:
        if max(search.devices) >= len(gpus):
            raise ConfigError(f"devices names GPU {max(search.devices)}, but trials can use {len(gpus)} GPUs here")
        gpus = [gpus[index] for index in search.devices]
    if 0 < len(gpus) < search.parallel * nproc:
        raise ConfigError(
            f"parallel = {search.parallel} trials of {nproc} processes need {search.parallel * nproc} GPUs, and there "
            f"are {len(gpus)}; lower parallel, or let trials share one with devices = [0, 0]"
        )
    threads = max(1, usable_cores() // (search.parallel * nproc))
    shared = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)), THREADS_CHOSEN: "1"}
    own = [",".join(gpus[slot * nproc : (slot + 1) * nproc]) for slot in range(search.parallel)]
    return [{**shared, "CUDA_VISIBLE_DEVICES": names} if names else shared for names in own]
