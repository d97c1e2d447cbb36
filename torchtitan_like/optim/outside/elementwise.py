"""Whether an optimizer treats each element of a parameter alone, so that it can step a rank's shard.

That is read from the operators that it calls. Comparing results would miss a clip that seldom binds.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchtitan_like.errors import RunError
from torchtitan_like.optim.outside.classes import Group
from torchtitan_like.optim.outside.instance import Instance

_COPIES = {"copy", "clone", "detach", "alias", "_to_copy", "zero", "fill"}
_COPIES |= {"empty_like", "zeros_like", "ones_like", "full_like", "_has_compatible_shallow_copy_type"}
_STEPS = 7


class OnlyElementwise(TorchDispatchMode):
    """Records the calls, and stops at one that mixes a tensor's elements, as an optimizer may do only late in a run."""

    def __init__(self, optimizer_name: str) -> None:
        super().__init__()
        self.optimizer_name, self.calls = optimizer_name, list[Any]()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tree_leaves((args, kwargs))
        if any(isinstance(x, Tensor) and x.ndim for x in given) and not _is_elementwise(operator):
            raise RunError(
                f"{self.optimizer_name} has begun to call {operator}, which a shard cannot serve; "
                "resume with --optimizer.whole_tensors"
            )
        if operator.namespace != "profiler":
            self.calls.append((operator, [x for x in given if not isinstance(x, Tensor)]))
        return operator(*args, **(kwargs or {}))


def is_elementwise(group: Group, shape: Sequence[int]) -> bool:
    """It must also make the same calls for a tiny tensor, since some optimizers choose their rule by the shape."""
    try:
        return _calls(group, shape) == _calls(group, [2] * len(shape))
    except Exception:  # Meta tensors also fail whatever reads a value.
        return False


def _calls(group: Group, shape: Sequence[int]) -> list[Any]:
    weights, gradients = ({"weight": torch.empty(shape, device="meta")} for _ in range(2))
    with OnlyElementwise(group["name"]) as watch:
        instance = Instance([group | {"param_names": ["weight"]}], weights)
    instance.watch = lambda: watch
    for _ in range(_STEPS):
        instance.step(weights, gradients, seed=0)
    if any(tensor.shape not in ((), tuple(shape)) for tensor in instance.pack().tensors.values()):
        raise ValueError("its state is not shaped like the parameter")
    return watch.calls


@cache
def _is_elementwise(operator: Any) -> bool:
    if torch.Tag.pointwise in operator.tags:
        return True
    name = operator.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")
    if name in _COPIES:
        return True
    plain = getattr(torch.ops.aten, name, None)  # In-place and foreach operators may lack the tag.
    has_pointwise = plain and any(torch.Tag.pointwise in getattr(plain, each).tags for each in plain.overloads())
    return bool(has_pointwise) and name not in ("max", "min")
