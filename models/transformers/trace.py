"""What each module of a model got and gave in one pass, and what that says about the model's parts."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from torchtitan_like.model.ends import first_output
from torchtitan_like.models.transformers.cuts import Cuts


@dataclass
class ModuleCall:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None
    times: int = 1

    @property
    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]


@dataclass
class ModuleTrace:
    calls: dict[str, ModuleCall] = field(default_factory=dict)
    """The first of each module, in the order in which they began."""
    result: Any = None

    def inside(self, name: str) -> list[str]:
        return [other for other in self.calls if other.startswith(f"{name}.")]


def trace(model: nn.Module, run: Callable[[], Any]) -> ModuleTrace:
    """Tensors are copied, since a model may go on to change them in place."""
    seen = ModuleTrace()

    def kept(value: Any) -> Any:
        is_sequence = isinstance(value, tuple | list)
        return value.clone() if isinstance(value, Tensor) else tuple(map(kept, value)) if is_sequence else value

    def begin(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if name in seen.calls:
            seen.calls[name].times += 1
        else:
            seen.calls[name] = ModuleCall(kept(args), {key: kept(value) for key, value in kwargs.items()})

    def end(name: str, _: nn.Module, args: Any, output: Any) -> None:
        if seen.calls[name].output is None:
            seen.calls[name].output = kept(output)

    with ExitStack() as hooks:
        for name, module in list(model.named_modules())[1:]:
            hooks.enter_context(module.register_forward_pre_hook(partial(begin, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(end, name)))
        seen.result = run()
    return seen


def outermost(names: Iterable[str]) -> list[str]:
    names = list(names)
    return [name for name in names if not any(name.startswith(f"{other}.") for other in names)]


def beside(model: nn.Module, body: str) -> list[str]:
    """The largest modules with weights that neither hold `body` nor lie in it."""
    levels = body.split(".")
    parents = [".".join(levels[:depth]) for depth in range(len(levels))]
    children = ((parent, *child) for parent in parents for child in model.get_submodule(parent).named_children())
    names = (f"{parent}.{key}".lstrip(".") for parent, key, child in children if list(child.parameters()))
    return [name for name in names if not f"{body}.".startswith(f"{name}.")]


def cuts_at_blocks(blank: nn.Module, seen: ModuleTrace, shape: tuple[int, ...]) -> Cuts:
    """Around the list whose members do the most work. `shape` is that of the tokens."""
    lists = (name for name, module in blank.named_modules() if isinstance(module, nn.ModuleList))
    body = max(lists, key=lambda name: len(seen.inside(name)))
    order = {name: index for index, name in enumerate(seen.calls)}
    members = {int(name.rpartition(".")[2]): seen.calls[name] for name in outermost(seen.inside(body))}
    for call in members.values():
        if call.times > 1 or first_output(call.output).shape[:2] != shape:
            raise NotImplementedError("its blocks are not called once each, on [batch, seq, dim]")
    start, others = order[seen.inside(body)[0]], beside(blank, body)
    before = {name: tuple(seen.calls[name].output.shape[-1:]) for name in others if order.get(name, start) < start}
    after = tuple(name for name in others if name not in before and (name in order or seen.inside(name)))
    results = {number: _hollow(call.output) for number, call in members.items()}
    return Cuts(blank, body, results, before, after, tuple(first_output(members[min(members)].output).shape[2:]))


def cuts_at_body(blank: nn.Module, seen: ModuleTrace, shape: tuple[int, ...]) -> Cuts:
    """Around the one module that does all before the head."""
    body = max(outermost(seen.calls), key=lambda name: len(seen.inside(name)))
    if first_output(seen.calls[body].output).shape[:2] != shape:
        raise NotImplementedError("its hidden state is not [batch, seq, dim]")
    return Cuts(blank, body, {0: _hollow(seen.calls[body].output)})


def _hollow(output: Any) -> Any:
    empty = first_output(output).new_empty(0)
    if isinstance(output, dict):
        return type(output)(**{next(iter(output)): empty})
    return empty if isinstance(output, Tensor) else [None] * len(output)
