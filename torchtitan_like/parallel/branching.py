"""For models whose way through their weights depends on the data, as where a block leaves out idle experts.

Ranks match their collectives by order alone. If one had a gradient for `a` and another for `b`, they would add the two.
"""

import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from torchtitan_like.errors import RunError
from torchtitan_like.model.names import local
from torchtitan_like.parallel.data_parallel import fsdp_modules
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.torch_private import is_real
from torchtitan_like.runtime.torch_private.fsdp import before_fsdp_gathers, before_fsdp_reduces

_AXES = ("loss", "tp")
"""The ranks along these hold the same part of the model."""


class SameOrder:
    """Ends the run unless all ranks with the same part of the model have noted the same names in one order."""

    def __init__(self, dims: ParallelDims, fault: str) -> None:
        self._dims, self._fault = dims, fault
        self._checksum = 0
        self._values: list[int] = []

    def note(self, name: str) -> None:
        self._checksum = zlib.crc32(name.encode(), self._checksum)

    def check(self, flags: Sequence[bool] = ()) -> Tensor:
        """All ranks call this together. It returns which of the `flags` any rank has set, from the same collective.

        Most steps are like the one before. Only a rank whose step is not waits for the device, which is enough.
        """
        values, self._checksum = [self._checksum, -self._checksum, *flags], 0
        has_changed, self._values = values != self._values, values
        if has_changed:
            self._on_device = torch.tensor(values, dtype=torch.long, device=self._dims.device)
        highest = self._dims.all_reduce(self._on_device.clone(), *_AXES, op=dist.ReduceOp.MAX)
        if has_changed and is_real(highest) and highest[:2].tolist() != values[:2]:
            self._fail()
        return highest[2:]

    def _fail(self) -> None:
        raise RunError(self._fault)


class UnusedWeights:
    """A rank that has not used a weight adds zeros to its gradient.

    A weight that no rank has used in a step gets no gradient, so the optimizer leaves it alone, as in one process.
    """

    def __init__(self, parts: list[nn.Module], parameters: Mapping[str, nn.Parameter], dims: ParallelDims) -> None:
        self._parameters = list(parameters.values())
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        self._used_under_fsdp: dict[Tensor, bool] = {}
        self._calls = SameOrder(
            dims,
            "the ranks have called different blocks of the model, and FSDP would mix up their weights. Call every "
            "block in every pass, use its output, and branch inside it",
        )
        modules: list[Any] = fsdp_modules(parts)
        for number, module in enumerate(modules):
            is_trained_block = module not in parts and any(each.requires_grad for each in module.parameters())
            before_fsdp_gathers(module, partial(self._note_call, f"block {number}", is_trained_block))
            before_fsdp_reduces(module, self._note_use, _zero_gradient)

    def finish(self) -> None:
        """All ranks call this after the backward passes. Only one that has left a weight out waits for the answer."""
        own = [self._used_under_fsdp.get(each, each.grad is not None) for each in self._parameters]
        self._used_under_fsdp.clear()
        anywhere = self._calls.check(own)
        if all(own):
            return
        for parameter, is_used_here, is_used in zip(self._parameters, own, anywhere.tolist(), strict=True):
            if not is_used:
                parameter.grad = None
            elif not is_used_here and parameter.grad is None:
                parameter.grad = _zero_gradient(parameter)

    def _note_call(self, name: str, is_trained_block: bool, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Above frozen layers, the backward pass would reach a block only on the ranks that use its trained weights."""
        self._calls.note(name)
        hidden = args[0] if args and is_trained_block and torch.is_grad_enabled() else None
        if isinstance(hidden, Tensor) and hidden.is_floating_point() and not hidden.requires_grad:
            return hidden.detach().requires_grad_(), *args[1:]
        return args

    def _note_use(self, parameter: Tensor, has_gradient: bool) -> None:
        self._calls.note(self._names.get(parameter, ""))
        self._used_under_fsdp[parameter] = has_gradient or self._used_under_fsdp.get(parameter, False)


def _zero_gradient(weight: Tensor) -> Tensor:
    """Under tensor parallel it is a partial sum, like the gradient that a rank has if it has used the weight."""
    if not isinstance(weight, DTensor) or weight.device_mesh.mesh_dim_names != ("tp",):
        return torch.zeros_like(weight, dtype=weight.grad_dtype)
    placements = [Partial() if placement.is_replicate() else placement for placement in weight.placements]
    zeros = torch.zeros_like(local(weight.detach()), dtype=weight.grad_dtype)
    return DTensor.from_local(zeros, weight.device_mesh, placements, shape=weight.shape, stride=weight.stride())
