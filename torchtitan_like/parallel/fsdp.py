"""FSDP2, HSDP and pure replication, which is HSDP with one rank in each shard group."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from torchtitan_like.config import JobConfig
from torchtitan_like.model.info import ModelInfo, mixtures_of
from torchtitan_like.parallel.rules import expert_shard_dim, reshards
from torchtitan_like.runtime.device import kind_of
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.torch_private import ddp_group, shard_on_mesh


def apply_fsdp(model: nn.Module, dims: ParallelDims, config: JobConfig) -> None:
    """One group for each block, and one for the rest, so that tied weights and the chunked loss share a group."""
    options: dict[str, Any] = {
        "mesh": _mesh(dims, "fsdp"),
        "shard_placement_fn": _expert_placements(model, dims) if mixtures_of(model) else None,
        # Casting inputs would round the rotary angles and the loss's weights.
        "mp_policy": MixedPrecisionPolicy(dims.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
    }
    if config.training.enable_cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=kind_of(dims.device).is_accelerator)
    policy, reshard = config.parallelism.fsdp_reshard_after_forward, reshards(config.parallelism, dims.pp)

    blocks = list(ModelInfo(model).all_blocks.values())
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for block in blocks:
        if all(uses[parameter] == 1 for parameter in block.parameters()):  # Shared weights stay with the root.
            # The last block's backward pass comes next, and would only gather it again.
            next_up = policy == "default" and block is blocks[-1]
            fully_shard(block, reshard_after_forward=reshard and not next_up, **options)
    fully_shard(model, reshard_after_forward=policy == "always", **options)


def _mesh(dims: ParallelDims, axis: str) -> DeviceMesh:
    return dims.get_mesh(["dp_replicate", axis] if dims.dp_replicate > 1 else axis)


def _expert_placements(model: nn.Module, dims: ParallelDims) -> Callable[[nn.Parameter], Any]:
    """Under expert parallel, other ranks share a group of experts than share the rest of their block."""
    stacks = {weight for mixture in mixtures_of(model) for weight in mixture.experts.parameters()}
    axis = "fsdp" if dims.ep in (1, dims.tp) else "efsdp"  # At the tensor degree, the two are the same ranks.
    on_mesh, ranks = shard_on_mesh(_mesh(dims, axis)) if axis == "efsdp" else None, dims.size(axis)

    def place(parameter: nn.Parameter) -> Any:
        if parameter not in stacks:
            return None
        shard = Shard(expert_shard_dim(len(parameter) // dims.ep, parameter.shape[1], ranks))
        return on_mesh(shard) if on_mesh else shard

    return place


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
