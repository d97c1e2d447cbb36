"""This host's processes: ranks, the spares that wait to take their place, and what they leave in memory."""

import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil

from torchtitan_like.config.faults import Comm
from torchtitan_like.launch.forks import ForkServer
from torchtitan_like.runtime import folder_locks, heartbeat, spare
from torchtitan_like.runtime.parent import ending_with_parent

_BUSY = {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP, psutil.STATUS_TRACING_STOP}


class Silence:
    """Measures how long a process has been silent. Time in which the launcher itself was suspended does not count."""

    def __init__(self) -> None:
        self.seconds, self._looked_at = 0.0, time.monotonic()

    def note(self, was_heard: bool, counts: bool = True) -> float:
        before, self._looked_at = self._looked_at, time.monotonic()
        if was_heard:
            self.seconds = 0.0
        elif counts:
            self.seconds += min(0.5, self._looked_at - before)
        return self.seconds


class RankProcess:
    def __init__(self, process: psutil.Process, connection: socket.socket, variables: Mapping[str, str]) -> None:
        self.process, self.pid, self.variables, self._connection = process, process.pid, variables, connection
        self.reported: dict[str, Any] = {}
        self._unread, self._silence = b"", Silence()

    @property
    def timeout(self) -> float:
        return self.reported.get("timeout") or Comm().heartbeat_seconds

    def poll(self) -> int | None:
        with suppress(psutil.TimeoutExpired):
            return int(self.process.wait(0) or 0)
        return None

    def fileno(self) -> int:
        return self._connection.fileno()

    def send_signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.send_signal(number)

    def take_turn(self, variables: Mapping[str, str]) -> None:
        with suppress(OSError):  # If it has just died, `poll` will tell.
            self._connection.sendall(json.dumps(variables).encode() + b"\n")

    def listen(self) -> bool:
        """Read what the rank has sent, and tell whether there was anything."""
        heard = b""
        with suppress(OSError):
            while piece := self._connection.recv(2**16, socket.MSG_DONTWAIT):
                heard += piece
        *lines, self._unread = (self._unread + heard).split(b"\n")
        for line in filter(None, lines):
            self.reported |= json.loads(line)
        return bool(heard)

    def has_stopped(self) -> bool:
        """Tell whether the rank is silent and idle.

        A rank also misses beats while it computes with the interpreter's lock, or waits for a core or its disk. The
        system shows those states, and they are left to the watchdog. So is an idle rank before its first step, since
        a driver or a library may sleep with that lock while it loads.
        """
        was_heard, states = self.listen(), set()
        with suppress(psutil.Error):
            states.add(self.process.status())
            if not was_heard and self._silence.seconds > self.timeout / 5 and sys.platform == "linux":
                states |= {psutil.Process(thread.id).status() for thread in self.process.threads()}
        beats = "has_stepped" in self.reported and "is_leaving" not in self.reported
        counts = psutil.STATUS_STOPPED in states or (beats and bool(states) and not states & _BUSY)
        return self._silence.note(was_heard or not (beats or counts), counts) > self.timeout

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # With its data workers and compilers.

    def close(self, timeout: float = 30) -> None:
        with suppress(psutil.TimeoutExpired):
            self.process.wait(timeout)
        self.listen()
        self._connection.close()


def wait_for_an_end(ranks: Iterable[RankProcess], seconds: float) -> None:
    """Wait until a rank ends, for `seconds` at most. Its connection hangs up just before, so no polling is needed."""
    live, lines = {rank.fileno(): rank for rank in ranks if rank.poll() is None}, select.poll()
    for descriptor in live:
        lines.register(descriptor, select.POLLHUP)
    for descriptor, _ in lines.poll(1000 * seconds if live else 0)[:1]:
        with suppress(psutil.TimeoutExpired):
            live[descriptor].process.wait(seconds)


class Processes:
    """Starts ranks and spares for the launcher. Only the built-in trainer can wait as a spare, or serve forks."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], spares: bool = False, forks: bool = False
    ) -> None:
        self.command, self.environment, self._has_spares = command, environment, spares
        self._server = ForkServer(command, environment) if forks else None
        self._spares: dict[str, RankProcess] = {}
        self._memory: dict[str, int] = {}

    def start(self, variables: Mapping[str, str], store_variables: Mapping[str, str]) -> RankProcess:
        """Start a rank: the spare that has these very variables, or else a new process."""
        if waiting := self._spares.pop(variables["LOCAL_RANK"], None):
            if waiting.variables == variables and waiting.poll() is None:
                waiting.take_turn(store_variables)
                return waiting
            waiting.kill()
            waiting.close()
        return self._new(variables, store_variables)

    def prepare_for(self, variables: Mapping[str, str]) -> None:
        if self._has_spares and variables["LOCAL_RANK"] not in self._spares:
            self._spares[variables["LOCAL_RANK"]] = self._new(variables, {spare.VARIABLE: "1"})

    def lock_memory(self, rank: RankProcess) -> None:
        """Lock the folder of the rank's copies in memory, so that no other job removes it between two attempts."""
        if (folder := rank.reported.get("memory")) and folder not in self._memory:
            with suppress(OSError):
                self._memory[folder] = folder_locks.lock(folder)

    def close(self) -> None:
        for waiting in self._spares.values():
            waiting.kill()
            waiting.close()
        if self._server:
            self._server.close()
        for folder, descriptor in self._memory.items():
            os.close(descriptor)
            folder_locks.remove_if_unlocked(folder)

    def _new(self, variables: Mapping[str, str], others: Mapping[str, str]) -> RankProcess:
        if self._server and self._server.process.poll() is not None:
            self._server.close()
            self._server = ForkServer(self.command, self.environment)
        if self._server and (forked := self._server.fork({**variables, **others})):
            return RankProcess(psutil.Process(forked[0]), forked[1], variables)
        ours, theirs = socket.socketpair()
        with theirs:
            process = psutil.Popen(
                self.command,
                env={**self.environment, **variables, **others, heartbeat.CONNECTION: heartbeat.describe(theirs)},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                preexec_fn=ending_with_parent(signal.SIGKILL),
            )
            return RankProcess(process, ours, variables)
