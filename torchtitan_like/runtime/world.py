"""Joining the other processes of a job, and agreeing with them outside the step."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from torchtitan_like.config import JobConfig
from torchtitan_like.runtime.device import claim_device, kind_of

_patient_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # By the default group that each belongs to.


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))


def launcher_store(seconds: float) -> dist.Store | None:
    """A new connection to the store that torchrun keeps for the job, if it keeps one."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, port, timeout=timedelta(seconds=seconds))
    return attempt_store(store, os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))


def attempt_store(store: dist.Store, attempt: int | str) -> dist.Store:
    """torchrun's store outlives a restart, so new ranks would read the addresses of dead ones."""
    return dist.PrefixStore(f"attempt-{attempt}", store)


def join(config: JobConfig) -> torch.device:
    """Claim this rank's device and join the process group, unless the caller has, or there is nobody to join."""
    device = claim_device(config.training.device)
    if not dist.is_initialized():
        backend = kind_of(device).backend
        if size() > 1:
            seconds = config.comm.init_timeout_seconds
            store, timeout = launcher_store(seconds), timedelta(seconds=seconds)
            dist.init_process_group(backend, store=store, rank=rank(), world_size=size(), timeout=timeout)
        elif config.training.enable_cpu_offload:  # Offloading is FSDP's work, and FSDP needs a group.
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def wait_for_all() -> None:
    """A barrier that waits as long as the slowest rank takes. Only the first needs the launcher's store."""
    if size() > 1:
        if dist.group.WORLD not in _patient_groups:
            _patient_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timedelta(days=30))
        dist.barrier(_patient_groups[dist.group.WORLD])


@contextmanager
def left_afterwards() -> Iterator[None]:
    """Close a process group that the block joins, once every rank has come through it without an error."""
    was_joined = dist.is_initialized()
    yield
    if dist.is_initialized() and not was_joined:
        wait_for_all()
        _patient_groups.clear()
        dist.destroy_process_group()
