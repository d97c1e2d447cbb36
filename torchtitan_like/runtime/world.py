"""Joining the other processes of a job, and agreeing with them outside the step."""

import ipaddress
import os
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import psutil
import torch
import torch.distributed as dist

from torchtitan_like.config import JobConfig
from torchtitan_like.config.faults import LAUNCHER_REPORTS
from torchtitan_like.runtime import heartbeat, spare
from torchtitan_like.runtime.device import claim_device, kind_of

_barrier_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # By the default group that each belongs to.


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE") or 1)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))


def has_several_hosts() -> bool:
    """Tell whether the job may span hosts. Without LOCAL_WORLD_SIZE, any job of several ranks may."""
    return size() > int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def may_restart() -> bool:
    """Tell whether the job may go on after this process fails. Our launcher also restarts for its own reasons."""
    used, allowed = (os.environ.get(f"TORCHELASTIC_{name}") for name in ("RESTART_COUNT", "MAX_RESTARTS"))
    return LAUNCHER_REPORTS in os.environ or (int(used) < int(allowed) if used and allowed else size() > 1)


def launcher_store(seconds: float) -> dist.Store | None:
    """Open a new connection to the store that torchrun keeps for the job, if it keeps one."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, port, timeout=timedelta(seconds=seconds))
    return attempt_store(store, os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))


def attempt_store(store: dist.Store, attempt: int | str) -> dist.Store:
    """Give an attempt its own keys. torchrun's store outlives a restart, and holds dead ranks' addresses."""
    return dist.PrefixStore(f"attempt-{attempt}", store)


def join(config: JobConfig) -> torch.device:
    """Claim this rank's device and join the process group, unless the caller has, or there is nobody to join."""
    spare.wait_for_turn()  # Before the device, whose memory a spare must leave to the rank.
    heartbeat.start(config.comm.heartbeat_seconds)
    device = claim_device(config.training.device)
    if not dist.is_initialized():
        backend = kind_of(device).backend
        if config.comm.trace_buf_size is not None:
            os.environ["TORCH_FR_BUFFER_SIZE"] = str(config.comm.trace_buf_size)
        if size() > 1:
            seconds = config.comm.init_timeout_seconds
            store, timeout = launcher_store(seconds), timedelta(seconds=seconds)
            if has_several_hosts():
                _prepare_network(store)
            dist.init_process_group(backend, store=store, rank=rank(), world_size=size(), timeout=timeout)
        elif config.training.needs_fsdp() or kind_of(device).is_accelerator:  # FSDP needs a group, even to cast.
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def _prepare_network(store: dist.Store | None) -> None:
    """Make gloo connect lazily, and through the interface that leads to the other hosts."""
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    allow_many_connections()
    own = _address_towards(os.environ.get("MASTER_ADDR", "localhost"))
    if store is not None:  # On the first host its own name often means loopback, so it asks what the name means afar.
        if rank() == size() - 1:
            store.set("first host", own[1] if own else "")
        if own is None or ipaddress.ip_address(own[0]).is_loopback:
            own = _address_towards(store.get("first host").decode() or "localhost")
    for name, addresses in psutil.net_if_addrs().items():
        if own and any(each.address.partition("%")[0] == own[0] for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _address_towards(host: str) -> tuple[str, str] | None:
    """Return our address and the host's on the route to it. Connecting a datagram socket sends nothing."""
    with suppress(OSError):
        for family, kind, *_, address in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0], probe.getpeername()[0]
    return None


def allow_many_connections() -> None:
    """Raise the limit on open files, since the first host's store has a connection to every rank."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def wait_for_all() -> None:
    """Wait for all ranks, however long the slowest takes. Only the first call needs the launcher's store."""
    if size() > 1:
        if dist.group.WORLD not in _barrier_groups:
            _barrier_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timedelta(days=30))
        dist.barrier(_barrier_groups[dist.group.WORLD])


@contextmanager
def left_afterwards() -> Iterator[None]:
    """Close a process group that the block joins, once every rank has come through it without an error."""
    was_joined = dist.is_initialized()
    yield
    if dist.is_initialized() and not was_joined:
        wait_for_all()
        _barrier_groups.clear()
        dist.destroy_process_group()
