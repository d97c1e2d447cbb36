"""Turning a model's dropout off while it stays in training mode, and finding any that is left."""

from typing import Any

import torch
from torch import nn

from torchtitan_like.model.cheap_copy import FewRows
from torchtitan_like.model.ends import call
from torchtitan_like.model.probe_model import ProbeModel


def stop_dropout(module: nn.Module) -> bool:
    """Zero a dropout layer's rate, and any rate that a module keeps for a functional call, as attention does."""
    is_layer = "drop" in type(module).__name__.lower()
    rates = [
        name
        for name, value in vars(module).items()
        if ("drop" in name.lower() or (is_layer and name == "p")) and isinstance(value, float) and 0 < value < 1
    ]
    vars(module).update(dict.fromkeys(rates, 0.0))
    return bool(rates)


def random_part(probed: ProbeModel) -> str | None:
    """Returns the model's name if a pass in training mode draws random numbers."""
    with _NotingDropout() as mode:
        call(probed.model, probed.inputs)
    # A probe model goes into evaluation mode if it draws anything but dropout's masks.
    return probed.info.name if mode.has_dropped or not probed.model.training else None


class _NotingDropout(FewRows):
    has_dropped = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_dropped |= func.overloadpacket is torch.ops.aten.bernoulli_
        return super().__torch_dispatch__(func, types, args, kwargs)
