"""The parameters in which a block's residual branches end, found by running the twin."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchtitan_like.model.thin import FewRows
from torchtitan_like.model.twin import Twin, differ


def branch_ends(twin: Twin) -> set[str]:
    """By their names within a block. A factor on them is a factor on all that the block adds to the hidden state."""
    calls: dict[str, tuple[Any, Any]] = {}

    def keep(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        calls[name] = (args[0].clone(), *args[1:]), kwargs

    with ExitStack() as hooks:
        for name in filter(twin.runs.get, twin.info.blocks):
            hooks.enter_context(twin.info.blocks[name].register_forward_pre_hook(partial(keep, name), with_kwargs=True))
        twin.run(twin.inputs)
    with FewRows():
        return {end for name, call in calls.items() for end in _ends(name, twin.info.blocks[name], *call)}


def _ends(name: str, block: nn.Module, args: Any, kwargs: Any) -> Iterator[str]:
    """With all parameters at zero a block adds nothing. Give them back in the order of use, as long as that lasts."""
    hidden, parameters = args[0], dict(block.named_parameters())

    def run(scaled: Collection[str], factor: float) -> Tensor:
        changed = {key: _times(parameters[key], factor) for key in scaled}
        output = torch.func.functional_call(block, changed, (hidden.clone(), *args[1:]), kwargs)
        return output[0] if isinstance(output, tuple) else output

    with _FirstUses({id(parameter): key for key, parameter in parameters.items()}) as uses:
        run((), 1)
    zeroed = set(uses.order)
    if differ(run(zeroed, 0), hidden):
        raise ValueError(f"{name} does not only add to the hidden state, as a pre-norm block does")
    for key in uses.order:
        zeroed -= set() if differ(run(zeroed - {key}, 0), hidden) else {key}
    some, half = (run(zeroed, factor) - hidden for factor in (0.02, 0.01))
    if not (some - 2 * half).norm() < 0.2 * some.norm():
        raise ValueError(f"what {name} adds to the hidden state is not proportional to {', '.join(sorted(zeroed))}")
    yield from zeroed


def _times(weight: Tensor, factor: float) -> Tensor:
    """A twin's large weight stays a view of a few numbers."""
    stored = weight.as_strided([weight.untyped_storage().nbytes() // weight.itemsize], [1], 0)
    return (stored * factor).to(weight.dtype).as_strided(weight.shape, weight.stride(), weight.storage_offset())


class _FirstUses(TorchFunctionMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names, self.order = names, dict[str, None]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for value in (*args, *(kwargs or {}).values()) if isinstance(result, Tensor) else ():
            if id(value) in self.names:
                self.order.setdefault(self.names[id(value)])
        return result
