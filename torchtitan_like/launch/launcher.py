"""Starting this host's ranks, and meeting the other hosts."""

import importlib.util
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import closing, suppress

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousParameters,
    RendezvousTimeoutError,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from torchtitan_like.config.faults import STOPPED_BY_SIGNAL
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.launch.agent import LOOPBACK, Agent, Restarts
from torchtitan_like.launch.draining import Stopped
from torchtitan_like.launch.processes import Processes
from torchtitan_like.launch.settings import TRAIN_MODULE, Launch, variable_set
from torchtitan_like.runtime.cores import THREADS_CHOSEN, usable_cores
from torchtitan_like.runtime.device import device_type
from torchtitan_like.runtime.failure import Failure
from torchtitan_like.runtime.torch_private.collectives import stop_heartbeats
from torchtitan_like.runtime.world import allow_many_connections


def launch_ranks(launch: Launch, arguments: Sequence[str], device: str = "auto") -> int:
    """Run this host's ranks of a complete launch to their end and give the exit status, or raise the first failure."""
    nproc = launch.nproc or 1
    command = [sys.executable, "-u", *_program(launch.train_file), *arguments]
    environment = {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // nproc)),
        THREADS_CHOSEN: "1",
        **({"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)} if _on_loopback(launch) else {}),
        **os.environ,
    }
    allow_many_connections()
    restarts = Restarts(launch.max_restarts, launch.speaks)
    is_ours = launch.train_file == TRAIN_MODULE
    # CUDA does not survive a fork, so there every rank and spare is a new interpreter.
    forks = is_ours and sys.platform == "linux" and device_type(device) == "cpu"
    processes = Processes(command, environment, spares=is_ours, forks=forks)
    # Without this variable torch keeps the first attempt's master address, even when that host has gone.
    with variable_set("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1"), closing(processes):
        while not isinstance(outcome := _run_agent(launch, processes, nproc, restarts), int):
            if outcome:
                launch = outcome
                continue
            if not restarts.is_due:  # One lost host fails the ranks and then the rendezvous, and counts once.
                restarts.spend_on(Failure(f"no answer from RDZV_ENDPOINT {_endpoint(launch)}; does its launcher run?"))
            restarts.is_due = False
    return outcome


def _run_agent(launch: Launch, processes: Processes, nproc: int, restarts: Restarts) -> int | Launch | None:
    """Run one agent.

    Return the exit status, or the launch that the job goes on with, or None if the rendezvous is lost.
    """
    try:
        rendezvous, closes = _meet(launch), True
        try:
            Agent(processes.command, processes.environment, nproc, rendezvous, restarts, processes, launch).run()
        except Stopped as stop:
            closes = not stop.job_goes_on  # Closing the rendezvous would end the job for the others too.
            if not (closes or stop.moved):
                stop_heartbeats(rendezvous)
            return stop.moved or STOPPED_BY_SIGNAL
        finally:
            if closes:
                rendezvous.shutdown()
    except (RendezvousConnectionError, dist.DistError):
        return None
    except RendezvousTimeoutError:
        raise RunError(
            f"fewer than {launch.hosts[0]} hosts came to {_endpoint(launch)} in time; start run_train.sh on each, "
            "with the same NNODES, RDZV_ENDPOINT and RDZV_ID"
        ) from None
    except RendezvousClosedError:
        raise RunError(f"the job at {_endpoint(launch)} has ended on its other hosts") from None
    return 0


def _meet(launch: Launch) -> RendezvousHandler:
    if (place := launch.rendezvous) is None:  # A lone host needs no port to meet itself.
        store = dist.HashStore()
        backend = C10dRendezvousBackend(store, "local")
        return DynamicRendezvousHandler.from_backend("local", store, backend, 1, 1, LOOPBACK)
    least, most = launch.hosts[0], launch.hosts[-1]
    if launch.speaks:
        count = least if least == most else f"{least} to {most}"
        print(f"waiting for {count} hosts at {_endpoint(launch)}", file=sys.stderr, flush=True)
    address = place.local_address or (LOOPBACK if _on_loopback(launch) else None)
    return get_rendezvous_handler(
        RendezvousParameters("c10d", _endpoint(launch), place.run_id, least, most, address, **place.options)
    )


def _endpoint(launch: Launch) -> str:
    host, port = (launch.rendezvous.host, launch.rendezvous.port) if launch.rendezvous else (LOOPBACK, 0)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _on_loopback(launch: Launch) -> bool:
    place = launch.rendezvous
    return place is None or (place.local_address or place.host) in ("localhost", LOOPBACK)


def _program(train_file: str) -> list[str]:
    if train_file.lower().endswith(".py"):
        if os.path.isfile(path := os.path.abspath(os.path.expanduser(train_file))):
            return [path]
    else:
        with suppress(ImportError, ValueError):
            if importlib.util.find_spec(train_file):
                return ["-m", train_file]
    raise ConfigError(f"TRAIN_FILE={train_file} is neither a .py file nor a module that can be imported")
