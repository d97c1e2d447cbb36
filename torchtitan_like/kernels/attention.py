"""attention.cpp as a torch operator."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.kernels.library import DTYPES, by_rows, call, shared_gradient
from torchtitan_like.nn.attend import Mask
from torchtitan_like.nn.kernels import CPUKernels

_ENDLESS = 2**40


@dataclass
class OwnAttend:
    """Like `Attend`. The mask's keys begin at 0."""

    mask: Mask

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        mask, scale = self.mask, q.shape[3] ** -0.5 if scale is None else scale
        if not (v.dtype in DTYPES and scale > 0 and self._fits(q, k, v)):
            return CPUKernels().attention(mask, q.device)(q, k, v, scale, sinks)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else v.dtype
        most = (mask.window or _ENDLESS) - 1
        reach = [mask.queries.start, 0 if mask.causal else -most, most]
        ids = None if mask.document_ids is None else mask.document_ids.long().expand(len(q), -1)
        sinks = None if sinks is None else sinks.float().expand(q.shape[2])
        return attention(q.to(dtype), k.to(dtype), v.to(dtype), ids, sinks, reach, float(scale))[0]

    def _fits(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        """The kernel reads memory by these shapes, and does not broadcast."""
        ids, queries, keys = self.mask.document_ids, self.mask.queries, self.mask.keys
        lengths = (q.shape[1], k.shape[1]) == (queries.stop - queries.start, keys.stop)
        alike = k.shape[:3] == v.shape[:3] and (len(q), q.shape[3]) == (len(k), k.shape[3])
        return lengths and alike and q.shape[2] % k.shape[2] == 0 and (ids is None or ids.shape[1] >= keys.stop)


def _forward_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _dim = q.shape
    return q.new_empty(batch, length, heads, v.shape[3]), q.new_empty(batch, heads, 2, length, dtype=torch.float32)


def _backward_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    by_head = *k.shape[:2], q.shape[2]
    return q.new_empty(q.shape), q.new_empty(*by_head, k.shape[3]), q.new_empty(*by_head, v.shape[3])


@torch.library.custom_op("torchtitan_like::attention", mutates_args=(), device_types="cpu")
def attention(
    q: Tensor, k: Tensor, v: Tensor, ids: Tensor | None, sinks: Tensor | None, reach: list[int], scale: float
) -> tuple[Tensor, Tensor]:
    """Over [batch, seq, heads, dim]. Returns the result, and what the backward pass needs of each softmax."""
    outputs, inputs = _forward_outputs(q, k, v), (x if x is None else by_rows(x) for x in (q, k, v, ids, sinks))
    call("attend", *outputs, *inputs, list(reach), scale)
    return outputs


@torch.library.custom_op("torchtitan_like::attention_backward", mutates_args=(), device_types="cpu")
def _gradients_by_head(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ids: Tensor | None,
    gradient: Tensor,
    softmaxes: Tensor,
    dots: Tensor,
    reach: list[int],
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs, inputs = _backward_outputs(q, k, v), (x if x is None else by_rows(x) for x in (q, k, v, ids, gradient))
    call("attend_backward", *outputs, *inputs, softmaxes.contiguous(), dots.contiguous(), list(reach), scale)
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.reach, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, ids, sinks, out, softmaxes = ctx.saved_tensors
    dots = (out.float() * gradient).sum(-1).transpose(1, 2)
    for_q, for_k, for_v = _gradients_by_head(q, k, v, ids, gradient, softmaxes, dots, ctx.reach, ctx.scale)
    for_sinks = None
    if sinks is not None:
        peaks, log_totals = softmaxes.unbind(2)
        shares = ((sinks[:, None] / ctx.scale - peaks) * (ctx.scale / math.log(2)) - log_totals).exp2()
        for_sinks = -(shares * dots).sum((0, 2))
    return for_q, shared_gradient(for_k, k), shared_gradient(for_v, v), None, for_sinks, None, None


attention.register_fake(_forward_outputs)
_gradients_by_head.register_fake(_backward_outputs)
attention.register_autograd(_backward, setup_context=_save)
