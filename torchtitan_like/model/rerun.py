"""Checks that each block does the same when it runs again after the later ones, as recomputation needs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torchtitan_like.model.ends import shadowing
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.model.names import local
from torchtitan_like.model.probe_model import differ


@dataclass
class _Call:
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor] = field(default_factory=list)
    saved: list[torch.Size] = field(default_factory=list)
    """The shapes of what it kept for the backward pass."""

    def keep(self, tensor: Tensor) -> None:
        self.saved.append(tensor.shape)

    def repeats(self, other: "_Call") -> bool:
        return self.saved == other.saved and not any(map(differ, self.results, other.results))


@contextmanager
def rerunning(model: nn.Module, with_gradients: bool, across_passes: bool) -> Iterator[list[str]]:
    """After each pass, the blocks run again, last first. The list that it yields gets those that then differ.

    In a pipeline, other microbatches pass before the rerun. With `across_passes`, it takes in the earlier ones too.
    """
    blocks, calls, faults = ModelInfo(model).all_blocks, list[_Call](), list[str]()

    def record(name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = _Call(name, args, kwargs)
        with torch.set_grad_enabled(with_gradients), torch.autograd.graph.saved_tensors_hooks(call.keep, _never):
            if args and isinstance(args[0], Tensor) and args[0].is_floating_point():  # The block may change it.
                args = (args[0].detach().requires_grad_(with_gradients).clone(), *args[1:])
            result = forward(*args, **kwargs)
        call.results = [local(x.detach()).clone() for x in tree_leaves(result) if isinstance(x, Tensor) and x.numel()]
        calls.append(call)
        return result

    def run_again(*_: Any) -> None:
        for call in reversed(calls[:]):
            try:
                blocks[call.name](*call.args, **call.kwargs)
                is_same = calls.pop().repeats(call)
            except (AttributeError, LookupError, TypeError, RuntimeError):  # What it looks for has gone or changed.
                is_same = False
            if not is_same:
                faults.append(f"{call.name} ({type(blocks[call.name]).__name__})")
        if not across_passes:
            calls.clear()

    with ExitStack() as stack:
        for name, block in blocks.items():
            stack.enter_context(shadowing(block, forward=partial(record, name, block.forward)))
        stack.enter_context(model.register_forward_hook(run_again, prepend=True))
        yield faults


def _never(_: Any) -> Tensor:
    raise RuntimeError("a rerun has no backward pass")
