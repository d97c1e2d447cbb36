"""The short causal convolution in front of a recurrence."""

from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.nn.context import Context
from torchtitan_like.nn.kernels import kernels_for


def short_convolution(x: Tensor, taps: Tensor, context: Context, owner: Hashable) -> Tensor:
    """SiLU of each feature's last few values, weighted by `taps` [heads, dim, width], within a document.

    `x` [batch, seq, heads, dim] holds whole sequences. In generation the cache keeps its end for `owner`.
    """
    length, reach, ids = x.shape[1], taps.shape[-1] - 1, context.sequence.document_ids
    if context.cache is not None:
        x = torch.cat([context.cache.states.get(owner, x[:, :0]), x], dim=1)
        context.cache.states[owner] = x[:, max(0, x.shape[1] - reach) :].detach().clone()
    by_distance = taps.flip(-1).permute(2, 0, 1)[: x.shape[1]].to(x.dtype).contiguous()
    out = (kernels_for(x.device).replacement("convolve", x) or _Convolution.apply)(x, by_distance, ids)
    return out if x.shape[1] == length else out[:, -length:]


def _shifted(x: Tensor, ids: Tensor | None, back: int) -> Tensor:
    """Each token gets the value from `back` tokens earlier, or later if that is negative, within its document."""
    wanted = torch.arange(x.shape[1], device=x.device) - back  # The compiler would keep a padded copy for each tap.
    source = wanted.clamp(0, x.shape[1] - 1)
    is_there = source == wanted if ids is None else (source == wanted) & (ids[:, source] == ids)
    return x[:, source] * is_there[..., None, None]


def _convolve(x: Tensor, taps: Tensor, ids: Tensor | None, direction: int = 1) -> Tensor:
    total = x * taps[0]
    for back in range(1, len(taps)):
        total.addcmul_(_shifted(x, ids, direction * back), taps[back])
    return total


class _Convolution(torch.autograd.Function):
    """Keeps only its input for the backward pass, where autograd would keep a tensor or two for each tap."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, ids: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, taps, ids)
        return F.silu(_convolve(x, taps, ids))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, taps, ids = ctx.saved_tensors
        gradient = torch.ops.aten.silu_backward(gradient, _convolve(x, taps, ids))
        # Every sum is over the whole length. torch's GPU compiler fails on sums of slightly different lengths.
        of_taps = [(gradient * _shifted(x, ids, back)).sum((0, 1)) for back in range(len(taps))]
        return _convolve(gradient, taps, ids, direction=-1), torch.stack(of_taps), None
