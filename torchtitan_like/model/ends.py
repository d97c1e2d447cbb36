"""A model's `forward` passes the hidden state from `embed` through the blocks to `head`. This controls both ends."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.contract import offered
from torchtitan_like.model.info import ModelInfo, accepts, required_inputs, without
from torchtitan_like.model.ported import is_cut_by_name
from torchtitan_like.nn import Ends
from torchtitan_like.nn.sequence import SequenceSplit

Inputs = dict[str, Tensor]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Enter = Callable[[Callable[[], Tensor]], Tensor]
Leave = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]


@contextmanager
def shadowing(owner: nn.Module, **attributes: Any) -> Iterator[None]:
    """Within it, the given values hide some of a module's methods or class attributes."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)


@contextmanager
def through(model: nn.Module, ends: Ends, enters: bool) -> Iterator[dict[str, Ends]]:
    """Leads a call of `forward` through `ends`, and yields the keyword arguments that the call needs for that.

    If `forward` takes none, `head` leads there meanwhile, and with `enters` so does `embed`.
    """
    if accepts(model, "ends"):
        yield {"ends": ends}
        return
    embed, head = offered(model, "embed"), offered(model, "head")

    def leave(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return ends.leave(lambda each: head(each, *args, **kwargs), hidden)

    with shadowing(model, head=leave, **({"embed": partial(ends.enter, embed)} if enters else {})):
        yield {}


def has_ends(model: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Whether the call of `forward` with these arguments is within `through`."""
    return "ends" in kwargs or "head" in vars(model)


def must_return_head(model: nn.Module) -> str:
    call = "ends.leave(self.head, hidden)" if accepts(model, "ends") else "self.head(hidden)"
    return f"{type(model).__name__}.forward must return {call} as it is; move the rest into head"


def tensor_split_of(model: nn.Module) -> SequenceSplit:
    """Returns how tensor parallel slices the sequence between this model's blocks."""
    inner = getattr(model, "_orig_mod", model)  # A spec may have compiled all of a stage.
    return vars(inner).get("tensor_split") or SequenceSplit()


def with_own_weights(inputs: dict[str, Any], split: SequenceSplit) -> dict[str, Any]:
    """The `sample_weights` are for the blocks, so they are sliced as the hidden state is."""
    weights = inputs.get("sample_weights")
    return inputs if weights is None else inputs | {"sample_weights": split.own(weights)}


@dataclass
class _GivenEnds(Ends):
    on_enter: Enter | None
    on_leave: Leave

    def enter(self, embed: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return self.on_enter(partial(embed, *args, **kwargs)) if self.on_enter else embed(*args, **kwargs)

    def leave(self, head: Callable[[Tensor], Tensor], hidden: Tensor, context: Any = None) -> Tensor:
        return self.on_leave(head, hidden)


def call(model: nn.Module, inputs: Inputs, enter: Enter | None = None, leave: Leave | None = None) -> Any:
    """Makes one pass, in which `enter(embed)` and `leave(head, hidden)` may take the place of the ends."""
    with ExitStack() as stack:
        ends = stack.enter_context(through(model, _GivenEnds(enter, leave), enter is not None)) if leave else {}
        return model(inputs["input"], **{name: x for name, x in inputs.items() if name != "input"}, **ends)


def made_up_inputs(info: ModelInfo, tokens: Tensor) -> Inputs:
    """Returns random values for all that `forward` needs. An undeclared input gets an id for each token."""
    inputs = dict.fromkeys(required_inputs(info.model), tokens % 2) | {"input": tokens}
    if "positions" in inputs:
        inputs["positions"] = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    for name, (shape, dtype) in info.extra_inputs.items():
        inputs[name] = torch.rand(len(tokens), *shape, device=tokens.device).to(dtype)
    return inputs


def token_shape(model: nn.Module) -> tuple[int, ...]:
    """Returns the shape of one token's hidden state: its width, after the number of residual streams if several."""
    if is_cut_by_name(model):
        return model.get_parameter("tok_embeddings.weight").shape[-1:]
    return _on_meta(without(model, ModelInfo(model).blocks), None, lambda head, hidden: hidden).shape[2:]


def check_forward(model: nn.Module, width: int | Sequence[int]) -> None:
    """Every pipeline stage runs `forward`, so what it does to the hidden state itself would be done in each.

    `width` is a token's size between two blocks, or its shape if it has several streams.
    """
    if is_cut_by_name(model):  # It has no ends to stop at, and so is left to the probe.
        return
    info = ModelInfo(model)
    part = without(model, {*info.blocks, *info.first_stage, *info.last_stage})
    shape = [width] if isinstance(width, int) else width
    states, to_come = [torch.empty(1, 2, *shape, device="meta", requires_grad=True)], iter([*info.blocks, "head"])

    def receive(name: str, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        others = [value for other in (*args, *kwargs.values()) for value in _members(other)]
        gets_more = any(getattr(other, "requires_grad", False) for other in others)
        if gets_more or hidden is not states[-1] or name not in to_come:  # `in` uses up the names so far.
            raise ConfigError(
                f"pipeline parallel needs {info.name}.forward to hand the hidden state on untouched, to each block "
                f"once and in order, but {name} gets more or something else; move that work into embed, a block or head"
            )
        states.append(hidden.clone())
        return states[-1]

    for name in info.blocks:
        vars(part.get_submodule(name))["forward"] = partial(receive, name)
    with torch.enable_grad():
        _on_meta(part, lambda embed: states[0], lambda head, hidden: receive("head", hidden))


def _on_meta(part: nn.Module, enter: Enter | None, leave: Leave) -> Tensor:
    tokens = torch.zeros(1, 2, dtype=torch.long, device="meta")
    try:
        return call(part, made_up_inputs(ModelInfo(part), tokens), enter, leave)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"pipeline parallel needs {type(part).__name__}.forward to run on the meta device, where other stages' "
            f"blocks only return their first argument, but it raises {type(error).__name__}: {error!s:.200}"
        ) from error


def _members(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value, *getattr(value, "__dict__", {}).values()]


def input_name(module: nn.Module) -> str:
    """The hidden state is a module's first argument, by position or by this name. It is also its first result."""
    return list(inspect.signature(type(module).forward).parameters)[1]


def map_input(
    change: Callable[[Tensor], Tensor], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """`name` is the module's `input_name`."""
    return ((change(args[0]), *args[1:]), kwargs) if args else (args, kwargs | {name: change(kwargs[name])})


def first_output(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def map_output(change: Callable[[Tensor], Tensor], output: Any) -> Any:
    return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])
