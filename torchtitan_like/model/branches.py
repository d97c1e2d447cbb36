"""Finds the parameters in which a block's residual branches end, by running the probe model."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchtitan_like.model.cheap_copy import FewRows
from torchtitan_like.model.probe_model import ProbeModel, differ
from torchtitan_like.model.probes import Probes


def probe_branch_ends(probes: Probes) -> tuple[set[str], str]:
    """Returns the model's `branch_ends`, or an empty set and the reason why they cannot be found."""
    ends: set[str] = set()
    holds, detail = probes.verdict(lambda probed: None if ends else ends.update(branch_ends(probed)))
    return ends if holds else set(), detail


def branch_ends(probed: ProbeModel) -> set[str]:
    """Returns their names within a block. Scaling them scales all that the block adds to the hidden state."""
    calls: dict[str, tuple[Any, Any]] = {}

    def keep(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        calls[name] = (args[0].clone(), *args[1:]), kwargs

    with ExitStack() as hooks:
        for name in filter(probed.runs.get, probed.info.blocks):
            hooks.enter_context(
                probed.info.blocks[name].register_forward_pre_hook(partial(keep, name), with_kwargs=True)
            )
        probed.run(probed.inputs)
    with FewRows():
        return {end for name, call in calls.items() for end in _ends(name, probed.info.blocks[name], *call)}


def _ends(name: str, block: nn.Module, args: Any, kwargs: Any) -> Iterator[str]:
    """With all parameters at zero a block adds nothing. Each is restored in turn, if the block still adds nothing."""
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
        if not differ(run(zeroed - {key}, 0), hidden):
            zeroed.remove(key)
    some, half = (run(zeroed, factor) - hidden for factor in (0.02, 0.01))
    if not (some - 2 * half).norm() < 0.2 * some.norm():
        raise ValueError(f"what {name} adds to the hidden state is not proportional to {', '.join(sorted(zeroed))}")
    yield from zeroed


def _times(weight: Tensor, factor: float) -> Tensor:
    """A probe model's large weight stays a view of a few numbers."""
    stored = weight.as_strided([weight.untyped_storage().nbytes() // weight.itemsize], [1], 0)
    return (stored * factor).to(weight.dtype).as_strided(weight.shape, weight.stride(), weight.storage_offset())


class _FirstUses(TorchFunctionMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names, self.order = names, dict[str, None]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for value in (*args, *(kwargs or {}).values()):
            if isinstance(result, Tensor) and id(value) in self.names:
                self.order.setdefault(self.names[id(value)])
        return result
