"""delta.cpp as a torch operator."""

from typing import Any

import torch
from torch import Tensor

from torchtitan_like.kernels.library import by_rows, call, shared_gradient
from torchtitan_like.nn.delta import CHUNK


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor) -> Tensor:
    """From a zero state. The arguments are those of `nn.delta_rule`."""
    if not (q.shape == k.shape and k.shape[:2] == v.shape[:2] and v.shape[2] % k.shape[2] == 0):
        raise ValueError(f"queries {list(q.shape)}, keys {list(k.shape)} and values {list(v.shape)} do not fit")
    gates = torch.stack([x.float().expand(v.shape[:3]) for x in (log_decay, strength)], dim=-1)
    return _forward(q.to(v.dtype), k.to(v.dtype), v, gates)[0]


def _forward_outputs(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return v.new_empty(v.shape), v.new_empty(v.shape), v.new_empty(*v.shape[:3], CHUNK)


def _backward_outputs(q: Tensor, k: Tensor, gates: Tensor, residuals: Tensor, *_: Any) -> tuple[Tensor, ...]:
    by_head = *residuals.shape[:3], k.shape[3]
    return (
        q.new_empty(by_head),
        k.new_empty(by_head),
        residuals.new_empty(residuals.shape),
        gates.new_empty(gates.shape),
    )


@torch.library.custom_op("torchtitan_like::delta_rule", mutates_args=(), device_types="cpu")
def _forward(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs; and for the backward pass, the residuals and the inverse of each chunk's system."""
    call("delta_rule", *(outputs := _forward_outputs(q, k, v, gates)), *map(by_rows, (q, k, v, gates)))
    return outputs


@torch.library.custom_op("torchtitan_like::delta_rule_backward", mutates_args=(), device_types="cpu")
def _gradients_by_head(
    q: Tensor, k: Tensor, gates: Tensor, residuals: Tensor, inverses: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    outputs: Any = _backward_outputs(q, k, gates, residuals)
    call("delta_rule_backward", *outputs, *map(by_rows, (q, k, gates, residuals, inverses, gradient)))
    return outputs


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    q, k, _, gates = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(q, k, gates, *output[1:])


def _backward(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor, ...]:
    q, *others = ctx.saved_tensors
    for_q, for_k, *rest = _gradients_by_head(q, *others, gradient)
    return shared_gradient(for_q, q), shared_gradient(for_k, q), *rest


_forward.register_fake(_forward_outputs)
_gradients_by_head.register_fake(_backward_outputs)
_forward.register_autograd(_backward, setup_context=_save)
