"""A copy of a model that runs on a CPU in a moment, however large the model is.

It has the model's own code and shapes, but runs only two blocks of each kind. A large weight is a view in which each
row is the one before shifted by an element, so it takes no memory, and a product with it reads only a few of its rows.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from torchtitan_like.model.info import ModelInfo, brief

_SMALL, _TOO_LARGE = 2**16, 2**26  # Elements of a weight that is kept whole, and of one that must never be.
_ROWS = 16
_CALL = 20_000  # Calling an operator takes about as long as computing so many elements.
_aten = torch.ops.aten
_PRODUCTS = {_aten.mm: 1, _aten.bmm: 1, _aten.addmm: 2, _aten.baddbmm: 2}  # With the place of the right operand.
_LOOK_UPS = (_aten.embedding, _aten.index, _aten.index_select)


def zeros_for_buffers(blueprint: nn.Module) -> dict[int, Tensor]:
    """Returns `stand_ins` for a blueprint's buffers and tensor attributes, for a pass whose values do not matter."""
    attributes = [x for module in blueprint.modules() for x in vars(module).values() if isinstance(x, Tensor)]
    return {id(x): torch.zeros_like(x, device="cpu") for x in (*blueprint.buffers(), *attributes) if x.is_meta}


def cheap_copy(model: nn.Module, stand_ins: dict[int, Tensor] | None = None) -> tuple[nn.Module, dict[str, bool]]:
    """Returns the copy, and whether each of its blocks runs. No weight is zero, so no path is switched off.

    The first pass decides that: a block is skipped once two of its kind have been called with the same arguments.
    `stand_ins` replace other tensors, by their `id`.
    """
    info, values = ModelInfo(model), dict[int, Any](stand_ins or {})
    kinds, made, seen = info.kinds_to_probe(), Counter[str](), Counter[Any]()
    for name, kind in kinds.items():
        made[kind] += 1
        for own, first in zip(info.blocks[name].parameters(), info.blocks[kind].parameters(), strict=True):
            values[id(own)] = values[id(first)] if made[kind] > 2 else random_like(own)
    values |= {id(parameter): random_like(parameter) for parameter in model.parameters() if id(parameter) not in values}
    values |= {id(buffer): buffer.to("cpu", copy=True) for buffer in model.buffers() if id(buffer) not in values}
    cheap, runs = copy.deepcopy(model, values), dict[str, bool]()

    def run_or_skip(name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if name in runs:
            return forward(*args, **kwargs) if runs[name] else args[0]
        manner = kinds[name], brief([args[1:], kwargs])
        runs[name] = seen[manner] < 2
        output = run_or_skip(name, forward, *args, **kwargs)
        seen[manner] += bool(args) and isinstance(output, Tensor) and output.shape == args[0].shape
        return output

    for name, block in ModelInfo(cheap).blocks.items():
        vars(block)["forward"] = partial(run_or_skip, name, block.forward)
    return cheap, runs


def random_like(like: Tensor) -> nn.Parameter:
    if not like.is_floating_point():
        values = torch.zeros((), dtype=like.dtype).expand(like.shape)
    elif like.ndim < 2:
        values = torch.empty(like.shape).uniform_(0.5, 1)
    elif like.numel() <= _SMALL:
        values = torch.randn(like.shape) / math.sqrt(max(1, like.shape[-1]))
    else:
        values = (torch.randn(sum(like.shape)) / math.sqrt(like.shape[-1])).as_strided(like.shape, [1] * like.ndim)
    return nn.Parameter(values, requires_grad=False)


def _is_view_of_few(value: Any, least: int = _SMALL) -> bool:
    return isinstance(value, Tensor) and value.numel() > least and value.nbytes > 8 * value.untyped_storage().nbytes()


class FewRows(TorchDispatchMode):
    """A cheap copy runs under this mode. Every feature of a token still reaches the result, but no other token does."""

    work = 0
    """Roughly, the elements that it has computed."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), kwargs or {}
        if func.overloadpacket is _aten.bernoulli_:  # Dropout keeps all, so that two passes can be compared.
            return args[0].fill_(1)
        if func.overloadpacket is _aten._grouped_mm and _is_view_of_few(args[1]):  # One expert stands for all.
            func, args, kwargs = _aten.mm.default, [args[0], args[1][0]], {}
        place = _PRODUCTS.get(func.overloadpacket)
        if place and _is_view_of_few(args[place]) and (inner := args[place].shape[-2]) > _ROWS:
            left = torch.nn.functional.pad(args[place - 1], (0, -inner % _ROWS))
            args[place - 1 : place + 1] = left.unflatten(-1, (-1, _ROWS)).sum(-2), args[place][..., :_ROWS, :].clone()
        reads_all = not func.is_view and func.overloadpacket not in _LOOK_UPS
        if reads_all and any(_is_view_of_few(value, _TOO_LARGE) for value in args):
            raise MemoryError(f"{func} needs a whole large weight")
        result = func(*args, **kwargs)
        self.work += _CALL + (result.numel() if isinstance(result, Tensor) and not func.is_view else 0)
        if "scaled_dot_product" in func.__name__:
            self.work += args[0].shape[:-1].numel() * args[1].shape[-2]
        return result
