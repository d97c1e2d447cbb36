"""Finds the data parallelism of a split model, which may be a spec's own, and makes it sum."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from torchtitan_like.runtime.torch_private import ddp_group


def is_own_group(output: nn.Module | None) -> bool:
    """Whether `apply_fsdp` has sharded this output layer by itself. It then stays gathered for all of the loss."""
    return hasattr(output, "is_own_fsdp_group")


def fsdp_modules(parts: Iterable[nn.Module]) -> list[FSDPModule]:
    return [module for part in parts for module in part.modules() if isinstance(module, FSDPModule)]


def sum_gradients(parts: list[nn.Module]) -> None:
    """Make every kind of data parallelism sum, whoever applied it: the loss is already divided by the global count."""
    for module in fsdp_modules(parts):
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)  # Without this, the line above asks gloo for an op it lacks.
    for part in parts:
        if register := getattr(part, "register_comm_hook", None):  # `DistributedDataParallel`, or `replicate`.
            register(part, _sum_bucket)


def _sum_bucket(part: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    work = dist.all_reduce(bucket.buffer(), group=ddp_group(part), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])
