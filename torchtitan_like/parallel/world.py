"""Joining the other processes of a job, and agreeing with them outside the step."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from torchtitan_like.config import JobConfig
from torchtitan_like.hardware import claim_device


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))


def join(config: JobConfig) -> torch.device:
    """Claim this rank's device and join the process group, unless the caller has, or there is nobody to join."""
    device = claim_device(config.training.device)
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if size() > 1:
            dist.init_process_group(backend, timeout=timedelta(seconds=config.comm.init_timeout_seconds))
        elif config.training.enable_cpu_offload:  # Offloading is FSDP's work, and FSDP needs a group.
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def wait_for_all() -> None:
    """A barrier that waits as long as the slowest rank takes."""
    if size() > 1:
        group = dist.new_group(backend="gloo", timeout=timedelta(days=30))
        dist.barrier(group)
        dist.destroy_process_group(group)
