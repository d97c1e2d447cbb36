"""A split model's tensors under the names that they have in the unsplit model."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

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


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its storage."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. For a sharded one, a collective among the ranks of its stage."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
