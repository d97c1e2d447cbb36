"""torchrun's elastic agent, with our rules for ranks that fail or are told to stop.

The rendezvous, the numbering of ranks and the restart loop are torch's. Its stock agent would also kill ranks 30 s
into a save, restart after a config error, leave ranks behind when it is killed, and bury the error under a summary.
"""

import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server import RunResult, SimpleElasticAgent, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.rendezvous import RendezvousHandler

from torchtitan_like.config.faults import LAUNCHER_REPORTS, STOP_SIGNALS, STOPPED_BY_SIGNAL
from torchtitan_like.launch.draining import go_on_or_stop, only_makes_room, parting_message
from torchtitan_like.launch.other_hosts import OtherHosts
from torchtitan_like.launch.processes import Processes, RankProcess, wait_for_an_end
from torchtitan_like.launch.settings import Launch
from torchtitan_like.runtime.failure import Failure
from torchtitan_like.runtime.signals import StopSignals, signal_name
from torchtitan_like.runtime.world import attempt_store

LOOPBACK = "127.0.0.1"
_ATTEMPT = "TORCHELASTIC_RESTART_COUNT"


class Restarts:
    """Counts the job's restarts on this host, up to the number allowed."""

    def __init__(self, allowed: int, speaks: bool) -> None:
        self.allowed, self.speaks, self.used = allowed, speaks, 0
        self.is_due = False  # One is spent, and its ranks have yet to start.

    def spend_on(self, failure: Failure) -> None:
        """Use up a restart for this failure, or raise the failure if no restart can mend it."""
        if failure.final or self.used == self.allowed:
            raise failure.as_error()
        self.used, self.is_due = self.used + 1, True
        if self.speaks:
            print(f"{failure.message}\nrestart {self.used} of {self.allowed}", file=sys.stderr, flush=True)


class Agent(SimpleElasticAgent):
    """`run` returns when the ranks have all exited with 0, and otherwise raises `Stopped` or the first failure."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        nproc: int,
        rendezvous: RendezvousHandler,
        restarts: Restarts,
        processes: Processes | None = None,
        launch: Launch | None = None,
    ) -> None:
        options: dict[str, Any] = {"entrypoint": command[0], "max_restarts": sys.maxsize, "monitor_interval": 1e-3}
        super().__init__(WorkerSpec("trainer", nproc, rendezvous, **options))
        self.processes, self.restarts = processes or Processes(command, environment), restarts
        self.launch = launch or Launch()
        self.ranks: dict[int, RankProcess] = {}
        self.signals = StopSignals()
        self.store: dist.Store = dist.HashStore()  # Each attempt opens its own.
        self._others: OtherHosts | None = None
        self._makes_room = False  # Whether the ranks were told to save and stop because a host wants to join.

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, int]:
        store_variables, attempt = self._open_store(worker_group)
        self.restarts.is_due = self._makes_room = False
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
                _ATTEMPT: attempt,
                LAUNCHER_REPORTS: 1,
            }
            self.ranks[worker.global_rank] = self.processes.start(
                {k: str(v) for k, v in variables.items()}, store_variables
            )
        return {worker.local_rank: self.ranks[worker.global_rank].pid for worker in worker_group.workers}

    def _open_store(self, group: WorkerGroup) -> tuple[dict[str, str], int]:
        """Open a new store on the first host. Return the variables that lead ranks to it, and the attempt's number."""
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
        if group.group_world_size != 1:
            self._others = OtherHosts(self.store, group.group_rank or 0, group.group_world_size or 1)
        place = {"MASTER_ADDR": group.master_addr, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        return place, attempt

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        if not self.signals.received:
            return self._look_at_ranks(worker_group)
        return self._save_and_stop(worker_group, self.signals.received)

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        """torch's loop restarts healthy ranks when a host asks to join. Those that have trained save first."""
        has_stepped = any(process.reported.get("has_stepped") for process in self.ranks.values())
        if worker_group.state == WorkerState.HEALTHY and has_stepped:
            self._makes_room = True
            self._save_and_stop(worker_group, signal.SIGTERM)
        super()._restart_workers(worker_group)

    def _save_and_stop(self, worker_group: WorkerGroup, number: int) -> RunResult:
        for process in self.ranks.values():
            process.send_signal(number)
        # torch's loop would kill the ranks in their save, for a host that asks to join or a rendezvous that is lost.
        while (result := self._look_at_ranks(worker_group)).state == WorkerState.HEALTHY:
            time.sleep(worker_group.spec.monitor_interval)
        return result

    def _look_at_ranks(self, worker_group: WorkerGroup) -> RunResult:
        statuses = {rank: process.poll() for rank, process in self.ranks.items()}
        if self._makes_room:  # A rank that is past its loop, and so has saved, no longer catches the signal.
            statuses |= {rank: STOPPED_BY_SIGNAL for rank, status in statuses.items() if status == -signal.SIGTERM}
        if all(status == 0 for status in statuses.values()):
            if self._others:
                self._others.say_goodbye()
            self._shutdown()
            return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(statuses))
        if all(status in (0, STOPPED_BY_SIGNAL) for status in statuses.values()):
            return self._after_stop(worker_group)
        if not (failure := self._failure(statuses)):
            self._get_ready()
            wait_for_an_end(self.ranks.values(), 0.2)
            return RunResult(WorkerState.HEALTHY)
        self._shutdown()
        if worker_group.group_rank == 0 and worker_group.group_world_size != 1:
            time.sleep(1)  # The other hosts read the failure from our store.
        self.restarts.spend_on(failure._replace(final=True) if self.signals.received else failure)
        return RunResult(WorkerState.FAILED)

    def _after_stop(self, worker_group: WorkerGroup) -> RunResult:
        """Decide what follows a stop by a signal. An elastic job goes on if only some hosts were told to leave."""
        message = parting_message(self.launch, self.signals.received, self._makes_room)
        messages = self._others.exchange(message) if self._others else []
        self._shutdown()
        if not only_makes_room(messages or [message]):
            go_on_or_stop(self.launch, messages, worker_group.group_rank or 0)
        return RunResult(WorkerState.FAILED)  # So that torch's loop meets the others again. It costs no restart.

    def _get_ready(self) -> None:
        """Prepare for a restart. Spares start after the first step, when all that they need is in the caches."""
        may_restart = self.restarts.used < self.restarts.allowed and not self.signals.received
        for rank in self.ranks.values():
            self.processes.lock_memory(rank)
            if may_restart and rank.reported.get("has_stepped"):
                self.processes.prepare_for({**rank.variables, _ATTEMPT: str(int(rank.variables[_ATTEMPT]) + 1)})

    def _failure(self, statuses: Mapping[int, int | None]) -> Failure | None:
        """Return the job's first failure on any host, if there is one."""
        ended = sorted(
            (status, rank) for rank, status in statuses.items() if status not in (None, 0, STOPPED_BY_SIGNAL)
        )
        stopped = [rank for rank, process in self.ranks.items() if statuses[rank] is None and process.has_stopped()]
        seen_here, timeout = _exit_failure(*ended[0]) if ended else None, max(p.timeout for p in self.ranks.values())
        if stopped and not seen_here:
            seen_here = Failure(
                f"rank {stopped[0]} on {socket.gethostname()} has stopped: it was idle and sent no heartbeat for "
                f"{timeout:g} s (comm.heartbeat_seconds)"
            )
        if self._others:
            return self._others.first_failure(seen_here, 3 * timeout)
        if seen_here:
            seen_here.claim(self.store)
        return Failure.first(self.store)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        self._shutdown()
        if self.signals.received:  # Told to stop just as another host asked to join.
            raise _exit_failure(-self.signals.received, min(w.global_rank for w in worker_group.workers)).as_error()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGKILL, timeout: int = 30) -> None:
        """Kill the ranks with SIGKILL. A broken job cannot finish a step, and a checkpoint survives any kill."""
        for process in self.ranks.values():
            process.kill()
        while self.ranks:
            process = self.ranks.popitem()[1]
            process.close(timeout)
            self.processes.lock_memory(process)
        if self._others:
            self._others.close()
            self._others = None
        self.signals.restore()


def _exit_failure(status: int, rank: int) -> Failure:
    """Describe the failure of a rank that ended without reporting one."""
    if status > 0:
        return Failure(f"rank {rank} exited with status {status}", status=2 if status == 2 else 1, final=status == 2)
    if -status in STOP_SIGNALS:
        return Failure(f"{signal_name(-status)} ended rank {rank} with no new checkpoint", final=True)
    hint = ", which is also how the kernel ends a process that runs out of memory" if -status == signal.SIGKILL else ""
    return Failure(f"rank {rank} was killed by {signal_name(-status)}{hint}")
