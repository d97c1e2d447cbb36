"""How `forward` passes the hidden state along, seen on the meta device with no block in the model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import ModelInfo, without


def hidden_width(model: nn.Module) -> int:
    """The last dimension of what `embed` gives."""
    return _run(without(model, ModelInfo(model).blocks), head=lambda hidden: hidden).shape[-1]


def check_forward(model: nn.Module, width: int) -> None:
    """Every pipeline stage runs `forward`, so what it does to the hidden state itself would be done in each."""
    info = ModelInfo(model)
    part = without(model, {*info.blocks, *info.first_stage, *info.last_stage})
    states = [torch.empty(1, 2, width, device="meta", requires_grad=True)]

    def receive(name: str, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        others = [value for other in (*args, *kwargs.values()) for value in _members(other)]
        if hidden is not states[-1] or any(getattr(other, "requires_grad", False) for other in others):
            raise ConfigError(
                f"pipeline parallel needs {info.name}.forward to hand the hidden state on untouched and "
                f"once, but {name} gets more or something else; move that work into embed, a block or head"
            )
        states.append(hidden.clone())
        return states[-1]

    for name in info.blocks:
        vars(part.get_submodule(name))["forward"] = partial(receive, name)
    with torch.enable_grad():
        _run(part, embed=lambda *args, **kwargs: states[0], head=partial(receive, "head"))


def _run(copy: nn.Module, **methods: Callable[..., Tensor]) -> Tensor:
    vars(copy).update(methods)
    extra = ModelInfo(copy).extra_inputs
    inputs = {name: torch.zeros(1, *shape, dtype=dtype, device="meta") for name, (shape, dtype) in extra.items()}
    return copy(torch.zeros(1, 2, dtype=torch.long, device="meta"), **inputs)


def _members(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value, *getattr(value, "__dict__", {}).values()]
