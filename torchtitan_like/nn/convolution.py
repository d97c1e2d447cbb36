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


def _linked(x: Tensor, ids: Tensor | None, back: int) -> Tensor:
    """`x` has an entry for each pair of tokens that are `back` apart. Those in two documents become zero."""
    return x if ids is None else x * (ids[:, back:] == ids[:, :-back])[..., None, None]


def _convolve(x: Tensor, taps: Tensor, ids: Tensor | None) -> Tensor:
    total = x * taps[0]
    for back in range(1, len(taps)):
        total[:, back:].addcmul_(_linked(x[:, :-back], ids, back), taps[back])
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
        of_x, of_taps = gradient * taps[0], [(gradient * x).sum((0, 1))]
        for back in range(1, len(taps)):
            later = _linked(gradient[:, back:], ids, back)
            of_x[:, :-back].addcmul_(later, taps[back])
            of_taps.append((later * x[:, :-back]).sum((0, 1)))
        return of_x, torch.stack(of_taps), None
