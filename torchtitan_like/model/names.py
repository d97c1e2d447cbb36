"""A split model's tensors under the names that they have in the unsplit model."""

from collections.abc import Iterable, Mapping
from functools import cache

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.torch_private import shard_offsets, unwrapped

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def plain_name(name: str) -> str:
    """A name without the levels that torch's compile and checkpoint wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def named_parameters(parts: Iterable[nn.Module]) -> dict[str, nn.Parameter]:
    """This rank's parameters. Tied ones appear once, under their first name, on each stage that has them."""
    return {plain_name(name): parameter for part in parts for name, parameter in part.named_parameters()}


def named_weights(parts: Iterable[nn.Module]) -> dict[str, Tensor]:
    """What a checkpoint holds of the model: `named_parameters` and the persistent buffers."""
    parts = list(parts)
    weights: dict[str, Tensor] = dict(named_parameters(parts))
    for part in parts:
        persistent = {plain_name(name) for name in part.state_dict()}
        weights |= {plain_name(name): buffer for name, buffer in part.named_buffers() if plain_name(name) in persistent}
    return weights


def set_tensor(model: nn.Module, name: str, tensor: Tensor | None) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def first_names(model: nn.Module) -> dict[str, str]:
    """For every name of a parameter or buffer, the first name of the same tensor."""
    first: dict[Tensor, str] = {}
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: first.setdefault(tensor, name) for name, tensor in named}


def offsets_of(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """Returns where this rank's part of a tensor begins in the whole."""
    find, offsets = cache(shard_offsets), {}  # For a strided shard, torch lists every index to find the first.
    for key, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            offsets[key] = (0,) * tensor.ndim
        elif any(placement.is_partial() for placement in tensor.placements):
            raise ConfigError(f"{key} is a partial sum; redistribute it before it is saved")
        else:
            offsets[key] = find(tensor.shape, tensor.device_mesh, tensor.placements)
    return offsets


def is_first_copy(tensor: Tensor, dims: ParallelDims) -> bool:
    """Several ranks of a pipeline stage may hold the same part of a tensor. This is true on one of them."""
    first_rank = dims.index("pp") * (dims.world_size // dims.pp)
    if not isinstance(tensor, DTensor):
        return dims.rank == first_rank
    mesh = tensor.device_mesh
    is_copy = any(p.is_replicate() and at for p, at in zip(tensor.placements, mesh.get_coordinate() or (), strict=True))
    return not is_copy and int(mesh.mesh.min()) == first_rank


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its storage."""
    return unwrapped(tensor.to_local() if isinstance(tensor, DTensor) else tensor)


def whole(tensor: Tensor) -> Tensor:
    """Returns all of a tensor. For a sharded one, all ranks of its stage must call it together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
