"""FSDP2, HSDP and pure replication, which is HSDP with one rank in each shard group."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard

from torchtitan_like.config import JobConfig
from torchtitan_like.parallel.dims import ParallelDims
from torchtitan_like.parallel.structure import blocks_of
from torchtitan_like.torch_private import ddp_group


def uses_fsdp(dims: ParallelDims, config: JobConfig) -> bool:
    return dims.size("loss") > 1 or config.training.enable_cpu_offload


def apply_fsdp(model: nn.Module, dims: ParallelDims, config: JobConfig) -> None:
    """One group for each block, and one for the rest, so that tied weights and the chunked loss share a group."""
    options: dict[str, Any] = {
        "mesh": dims.get_mesh(["dp_replicate", "fsdp"] if dims.dp_replicate > 1 else "fsdp"),
        # Casting inputs would round the rotary angles and the loss's weights.
        "mp_policy": MixedPrecisionPolicy(dims.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
    }
    if config.training.enable_cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=dims.device.type == "cuda")
    policy = config.parallelism.fsdp_reshard_after_forward
    reshard = policy == "always" or (policy == "default" and dims.pp == 1)

    blocks = list(blocks_of(model).values())
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for block in blocks:
        if all(uses[parameter] == 1 for parameter in block.parameters()):  # Shared weights stay with the root.
            # The last block's backward pass comes next, and would only gather it again.
            next_up = policy == "default" and block is blocks[-1]
            fully_shard(block, reshard_after_forward=reshard and not next_up, **options)
    fully_shard(model, reshard_after_forward=policy == "always", **options)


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
