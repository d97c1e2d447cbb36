"""Training's every use of torch's private interfaces. With a new torch, check this folder and tools/plan/fake.py.

This file has those of tensors, modules and meshes.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from torchtitan_like.runtime.device import kind_of


def view_mesh(mesh: DeviceMesh, sizes: dict[str, int]) -> DeviceMesh:
    """The ranks of a flat mesh as named axes. Views of one mesh can be combined in one DTensor."""
    return mesh._unflatten(0, tuple(sizes.values()), tuple(sizes))


def unwrapped(tensor: Tensor) -> Tensor:
    """Without the wrapper through which FSDP gathers a weight in another type."""
    return getattr(tensor, "_tensor", tensor) if hasattr(tensor, "fsdp_pre_all_gather") else tensor


def shard_offsets(shape: torch.Size, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> tuple[int, ...]:
    return tuple(compute_local_shape_and_global_offset(shape, mesh, placements)[1])


def stored_parameter(module: nn.Module, name: str) -> Tensor | None:
    """What a module holds under a parameter's name, past any property of its class."""
    return module._parameters[name]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table in which a module keeps them. Writing to it calls no hook."""
    return module._parameters


def is_whole_backward_pass() -> bool:
    """False within `torch.autograd.grad`, and within a `backward` that was given `inputs`."""
    return torch.autograd._is_checkpoint_valid()


def foreach_norm(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(tensors))


def foreach_scale(tensors: list[Tensor], factor: Tensor | float) -> None:
    torch._foreach_mul_(tensors, factor)


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Of this rank's part, with no operator called. A sparse tensor has none."""
    return getattr(tensor, "_local_tensor", tensor).untyped_storage() if tensor.layout == torch.strided else None


def ddp_group(module: nn.Module) -> Any:
    """The ranks of a `DistributedDataParallel`, or of the one that `replicate` builds at the first forward pass."""
    from torch.distributed._composable.replicate import replicate

    return getattr(replicate.state(module), "_ddp", module).process_group


def record_gpu_allocations(on: bool) -> None:
    torch.cuda.memory._record_memory_history("all" if on else None, max_entries=100_000)


def dump_gpu_allocations(path: str) -> None:
    torch.cuda.memory._dump_snapshot(path)


def flight_record(device: torch.device, as_json: bool) -> bytes:
    """The collectives that torch has recorded on this rank: those under way as JSON, or all as `torchfrtrace` reads."""
    name = "_dump_nccl_trace" if kind_of(device).is_accelerator else "_dump_fr_trace"
    c10d = torch._C._distributed_c10d
    return getattr(c10d, f"{name}_json")(onlyActive=True) if as_json else getattr(c10d, name)()


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def has_gradient_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def forget_weak_references(model: nn.Module) -> None:
    """torch's recurrent layers keep some to their weights, which `swap_tensors` then refuses."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module._flat_weight_refs = [None] * len(module._flat_weight_refs)


def without_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def is_real(tensor: Tensor) -> bool:
    """False for the tensors of a dry run, which have shapes but no values."""
    return not (tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor))
