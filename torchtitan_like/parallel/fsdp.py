"""FSDP2, HSDP and pure replication, which is HSDP with one rank in each shard group."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard

from torchtitan_like.config import JobConfig
from torchtitan_like.model.contract import offered
from torchtitan_like.model.info import ModelInfo, find_module, mixtures_of
from torchtitan_like.parallel.casts import float32_weights
from torchtitan_like.parallel.data_parallel import fsdp_modules
from torchtitan_like.parallel.rules import expert_shard_dim, keeps_casts, reshards
from torchtitan_like.runtime.device import kind_of
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.torch_private.fsdp import (
    gather_in_float32,
    precision_policy,
    shard_on_mesh,
    shards_on_two_meshes,
)


def apply_fsdp(model: nn.Module, dims: ParallelDims, config: JobConfig) -> None:
    """Makes one FSDP group of each block, and one of the rest, so that tied weights share a group."""
    options: dict[str, Any] = {
        "mesh": _mesh(dims, "fsdp"),
        "shard_placement_fn": _expert_placements(model, dims) if mixtures_of(model) else None,
        "mp_policy": precision_policy(dims.compute_dtype, float32_weights(model)),
    }
    if config.training.enable_cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=kind_of(dims.device).is_accelerator)
    policy = config.parallelism.fsdp_reshard_after_forward
    reshard = reshards(config.parallelism, dims.pp) and not keeps_casts(dims, config)

    info, groups = ModelInfo(model), []
    # Each rank runs an image encoder as often as it has images, so that cannot have collectives of its own.
    blocks = [block for name, block in info.all_blocks.items() if not info.encodes_images(name)]
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    shared = {module for module in model.modules() if any(uses[parameter] > 1 for parameter in module.parameters())}
    for block in blocks:
        # The last block's backward pass comes next, and would only gather it again.
        own: Any = options | {"reshard_after_forward": reshard and not (policy == "default" and block is blocks[-1])}
        apart = _experts_apart(block, dims)
        for experts in apart:
            fully_shard(experts, **own | {"mesh": _mesh(dims, "efsdp")})
        if block not in shared:  # Shared weights stay with the root.
            groups.append([fully_shard(block, **own), *apart])

    output = find_module(model, info.sharding.output) if info.sharding and info.has_head else None
    # `training.exact` hooks each group, which would cut the compiled head in two, and only in some layouts.
    hides_traffic = dims.kind.is_accelerator and dims.size("fsdp") > 1 and dims.pp == 1 and not dims.exact
    if hides_traffic and output is not None and output not in shared:
        # With the root, it would be gathered before the first block and reduced after it, beside no other work.
        fully_shard(output, reshard_after_forward=policy == "always", **options)
        vars(output)["is_own_fsdp_group"] = True
    fully_shard(model, reshard_after_forward=policy == "always", **options)
    gather_in_float32(fsdp_modules([model]), float32_weights(model))
    if dims.ep > 1:
        _prefetch(groups)


def wrap_gathered_weights(model: nn.Module, dims: ParallelDims) -> None:
    """FSDP gathers a wrapped weight only in even shards."""
    for module in (module for block in ModelInfo(model).all_blocks.values() for module in block.modules()):
        weight: Any = getattr(module, "weight", None)
        if (wrap := offered(module, "gathered_as")) and len(weight) % (dims.size("fsdp") * dims.tp) == 0:
            module.weight = nn.Parameter(wrap(weight.detach()), weight.requires_grad)


def _prefetch(groups: list[list[Any]]) -> None:
    """The host waits for the device in each block, so it cannot run ahead and start the next gather by itself."""
    for earlier, later in itertools.pairwise(groups):
        earlier[0].set_modules_to_forward_prefetch(later)
        if len(earlier) + len(later) > 2:  # By itself, FSDP looks only one group back.
            later[0].set_modules_to_backward_prefetch(earlier)


def _experts_apart(block: nn.Module, dims: ParallelDims) -> list[Any]:
    """Where torch cannot shard one group over two meshes, experts are groups of their own."""
    needed = _expert_axis(dims) == "efsdp" and not shards_on_two_meshes()
    return [mixture.experts for mixture in mixtures_of(block)] if needed else []


def _expert_axis(dims: ParallelDims) -> str:
    return "fsdp" if dims.ep in (1, dims.tp) else "efsdp"  # At the tensor degree, the two are the same ranks.


def _mesh(dims: ParallelDims, axis: str) -> DeviceMesh:
    return dims.get_mesh(["dp_replicate", axis] if dims.dp_replicate > 1 else axis)


def _expert_placements(model: nn.Module, dims: ParallelDims) -> Callable[[nn.Parameter], Any]:
    """Under expert parallel, other ranks share a group of experts than share the rest of their block."""
    stacks = {weight for mixture in mixtures_of(model) for weight in mixture.experts.parameters()}
    axis = _expert_axis(dims)
    on_mesh = shard_on_mesh(_mesh(dims, axis)) if axis == "efsdp" and shards_on_two_meshes() else None

    def place(parameter: nn.Parameter) -> Any:
        if parameter not in stacks:
            return None
        shard = Shard(expert_shard_dim(len(parameter) // dims.ep, parameter.shape[1], dims.size(axis)))
        return on_mesh(shard) if on_mesh else shard

    return place
