"""Causal attention under context parallel, computed while the other ranks' keys are on their way.

Each of a rank's chunks attends to itself, which needs a mask but no other rank, and to all that comes before it, which
needs no mask. Both parts take a GPU's fastest kernel, and the logs of their softmax denominators merge them.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.nn.kernels import kernels_for
from torchtitan_like.nn.sequence import SequenceSplit


class SplitAttention(torch.autograd.Function):
    """Tensors are this rank's [batch, seq, heads, dim], and values are as wide as keys."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float | None, split: SequenceSplit) -> Tensor:
        attend = kernels_for(q.device).attention_part
        finish_gather = split.start_gather(torch.cat([k, v], dim=-1))  # As a rank that does without this sends them.
        chunks = list(_chunks(split, q.shape[1]))
        near = [attend(q[:, own], k[:, own], v[:, own], True, scale) for own, _ in chunks]
        whole, outs, log_totals = finish_gather(), [], []
        for (own, start), (out, log_total) in zip(chunks, near, strict=True):
            if start:
                earlier_k, earlier_v = whole[:, :start].chunk(2, dim=-1)
                far, far_log_total = attend(q[:, own], earlier_k, earlier_v, False, scale)
                far_share = torch.sigmoid(far_log_total - log_total).mT[..., None]
                out = torch.lerp(out.float(), far.float(), far_share).to(q.dtype)
                log_total = torch.logaddexp(log_total, far_log_total)
            outs.append(out)
            log_totals.append(log_total)
        out = torch.cat(outs, dim=1)
        ctx.scale, ctx.split = scale, split
        ctx.save_for_backward(q, whole, out, *log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        """Given the merged output and denominator, a kernel's backward pass gives its part's share of each gradient."""
        q, whole, out, *log_totals = ctx.saved_tensors
        backward, d_out = kernels_for(q.device).attention_part_backward, d_out.contiguous()
        chunks = list(_chunks(ctx.split, q.shape[1]))

        def of_part(number: int, keys: slice, causal: bool) -> tuple[Tensor, Tensor]:
            own, (k, v) = chunks[number][0], whole[:, keys].chunk(2, dim=-1)
            d_q, d_k, d_v = backward(d_out[:, own], q[:, own], k, v, out[:, own], log_totals[number], causal, ctx.scale)
            return d_q, torch.cat([d_k, d_v], dim=-1)

        far = {number: of_part(number, slice(0, start), False) for number, (_, start) in enumerate(chunks) if start}
        padded = [F.pad(x, (0, 0, 0, 0, 0, whole.shape[1] - x.shape[1])) for _, x in far.values()]
        finish_sum = ctx.split.start_sum_of_own(sum(padded[1:], padded[0]))
        length = q.shape[1] // len(chunks)
        near = [of_part(number, slice(start, start + length), True) for number, (_, start) in enumerate(chunks)]
        d_q = torch.cat([x + far[number][0] if number in far else x for number, (x, _) in enumerate(near)], dim=1)
        d_pairs = finish_sum() + torch.cat([x for _, x in near], dim=1)
        return d_q, *d_pairs.chunk(2, dim=-1), None, None


def _chunks(split: SequenceSplit, own_length: int) -> Iterator[tuple[slice, int]]:
    """Where each chunk is in this rank's tensors, and where it starts in the whole sequence."""
    for number, chunk in enumerate(split.ranges(own_length * split.size)):
        yield slice(number * len(chunk), (number + 1) * len(chunk)), chunk.start
