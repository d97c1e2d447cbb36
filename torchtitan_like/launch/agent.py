"""torchrun's elastic agent, with our rules for ranks that fail or are told to stop.

The rendezvous, the numbering of ranks and the restart loop are torch's. Its stock agent would also kill ranks 30 s
into a save, restart after a config error, leave ranks behind when it is killed, and bury the error under a summary.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.elastic.agent.server import RunResult, SimpleElasticAgent, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.rendezvous import RendezvousHandler

from torchtitan_like.config.faults import LAUNCHER_REPORTS, STOP_SIGNALS
from torchtitan_like.faults.failure import Failure
from torchtitan_like.faults.signals import StopSignals, signal_name
from torchtitan_like.runtime.parent import ending_with_parent
from torchtitan_like.runtime.world import attempt_store

LOOPBACK = "127.0.0.1"


class Restarts:
    """The job's allowance of restarts, on this host."""

    def __init__(self, allowed: int, speaks: bool) -> None:
        self.allowed, self.speaks, self.used = allowed, speaks, 0
        self.is_due = False  # One is spent, and its ranks have yet to start.

    def spend_on(self, failure: Failure) -> None:
        """Raise the failure, unless a restart may mend it."""
        if failure.final or self.used == self.allowed:
            raise failure.as_error()
        self.used, self.is_due = self.used + 1, True
        if self.speaks:
            print(f"{failure.message}\nrestart {self.used} of {self.allowed}", file=sys.stderr, flush=True)


class Agent(SimpleElasticAgent):
    """`run` returns when the ranks have all exited with 0, and otherwise raises the job's first failure."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        nproc: int,
        rendezvous: RendezvousHandler,
        restarts: Restarts,
    ) -> None:
        super().__init__(WorkerSpec("trainer", nproc, rendezvous, entrypoint=command[0], max_restarts=sys.maxsize))
        self.command, self.environment, self.restarts = command, environment, restarts
        self.ranks: dict[int, subprocess.Popen[bytes]] = {}
        self.signals = StopSignals()
        self.store: dist.Store = dist.HashStore()  # Each attempt opens its own.

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, int]:
        shared = {**self.environment, **self._open_store(worker_group), LAUNCHER_REPORTS: "1"}
        self.restarts.is_due = False
        self.signals.install()  # Not earlier: with no ranks to save, a signal may simply end the launcher.
        for worker in worker_group.workers:
            variables = {
                "RANK": worker.global_rank,
                "LOCAL_RANK": worker.local_rank,
                "GROUP_RANK": worker_group.group_rank,
                "WORLD_SIZE": worker.world_size,
                "LOCAL_WORLD_SIZE": len(worker_group.workers),
                "GROUP_WORLD_SIZE": worker_group.group_world_size,
                "TORCHELASTIC_RUN_ID": worker_group.spec.rdzv_handler.get_run_id(),
                "TORCHELASTIC_MAX_RESTARTS": self.restarts.allowed,
            }
            self.ranks[worker.global_rank] = subprocess.Popen(
                self.command,
                env=shared | {name: str(value) for name, value in variables.items()},
                start_new_session=True,
                preexec_fn=ending_with_parent(signal.SIGKILL),
            )
        return {worker.local_rank: self.ranks[worker.global_rank].pid for worker in worker_group.workers}

    def _open_store(self, group: WorkerGroup) -> dict[str, str]:
        """A new store for each attempt, kept by the first host, and the variables that lead ranks to it."""
        assert group.store is not None and group.master_addr is not None
        if group.group_rank == 0:
            listener = socket.create_server((LOOPBACK, 0)) if group.master_addr == LOOPBACK else None
            port, descriptor = (listener.getsockname()[1], listener.detach()) if listener else (0, None)
            store = dist.TCPStore(group.master_addr, port, is_master=True, master_listen_fd=descriptor)
            group.store.set("attempt", f"{store.port} {self.restarts.used}")
        port, attempt = map(int, group.store.get("attempt").split())
        if group.group_rank != 0:
            store = dist.TCPStore(group.master_addr, port, timeout=timedelta(seconds=60))
        self.store = attempt_store(store, attempt)
        return {
            "MASTER_ADDR": group.master_addr,
            "MASTER_PORT": str(port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RESTART_COUNT": str(attempt),
        }

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        if not self.signals.received:
            return self._look_at_ranks(worker_group)
        for process in self.ranks.values():
            process.send_signal(self.signals.received)
        # torch's loop would kill the ranks in their save, for a host that asks to join or a rendezvous that is lost.
        while (result := self._look_at_ranks(worker_group)).state == WorkerState.HEALTHY:
            time.sleep(worker_group.spec.monitor_interval)
        return result

    def _look_at_ranks(self, worker_group: WorkerGroup) -> RunResult:
        statuses = {rank: process.poll() for rank, process in self.ranks.items()}
        if all(status == 0 for status in statuses.values()):
            self._shutdown()
            return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(statuses))
        if not (failure := self._failure(statuses)):
            return RunResult(WorkerState.HEALTHY)
        self._shutdown()
        if worker_group.group_rank == 0 and worker_group.group_world_size != 1:
            time.sleep(1)  # The other hosts read the failure from our store.
        self.restarts.spend_on(failure._replace(final=True) if self.signals.received else failure)
        return RunResult(WorkerState.FAILED)

    def _failure(self, statuses: Mapping[int, int | None]) -> Failure | None:
        """The job's first failure, on any host."""
        ended = sorted((status, rank) for rank, status in statuses.items() if status)
        seen_here = _exit_failure(*ended[0]) if ended else None
        try:
            if seen_here:
                seen_here.claim(self.store)
            return Failure.first(self.store)
        except dist.DistError:
            return seen_here or Failure("the job's first host is gone")

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        self._shutdown()
        if self.signals.received:  # Told to stop just as another host asked to join.
            raise _exit_failure(-self.signals.received, min(w.global_rank for w in worker_group.workers)).as_error()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGKILL, timeout: int = 30) -> None:
        """Always by SIGKILL: the job is broken, so no step can be finished, and a checkpoint survives any kill."""
        for process in self.ranks.values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # With its data workers and compilers.
        while self.ranks:
            with suppress(subprocess.TimeoutExpired):
                self.ranks.popitem()[1].wait(timeout)
        self.signals.restore()


def _exit_failure(status: int, rank: int) -> Failure:
    """What is known of a rank that ended without a word."""
    if status > 0:
        return Failure(f"rank {rank} exited with status {status}", status=2 if status == 2 else 1, final=status == 2)
    if -status in STOP_SIGNALS:
        return Failure(f"{signal_name(-status)} ended rank {rank} with no new checkpoint", final=True)
    hint = ", which is also how the kernel ends a process that runs out of memory" if -status == signal.SIGKILL else ""
    return Failure(f"rank {rank} was killed by {signal_name(-status)}{hint}")
