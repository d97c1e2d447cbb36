"""What the blocks of `nn` compute under the plain loop: textbook forms, whose gradients are autograd's."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.nn.attend import Attend, Mask
from torchtitan_like.nn.kernels import Kernels


class PlainKernels(Kernels):
    def attention(self, mask: Mask, device: torch.device) -> Attend:
        queries, keys = torch.tensor(mask.queries)[:, None], torch.tensor(mask.keys)
        seen = keys <= queries if mask.causal else torch.ones(len(queries), len(keys), dtype=torch.bool)
        if mask.window is not None:
            seen = seen & ((queries - keys).abs() < mask.window)
        if mask.document_ids is not None:
            seen = seen & (mask.document_ids[:, queries] == mask.document_ids[:, None, keys])[:, None]
        return _PlainAttend(mask=seen, first_key=mask.keys.start)

    def can_group(self, rows: Tensor) -> bool:
        return False

    def replacement(self, name: str, like: Tensor) -> Callable[..., Tensor] | None:
        forms: dict[str, Callable[..., Tensor]] = {"delta_rule": _delta_rule, "convolve": _convolve, "route": _route}
        return forms.get(name)


class _PlainAttend(Attend):
    """torch's `scaled_dot_product_attention`, which has no sinks."""

    def _with_sink_key(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, sinks: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5)
        scores = scores.masked_fill(~self.mask, -math.inf)
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., :-1], v)


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor) -> Tensor:
    """A token at a time."""
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q * q.shape[-1] ** -0.5, k))
    state, outputs = v.new_zeros(len(v), v.shape[2], k.shape[-1], v.shape[-1]), []
    tokens = zip(*(x.unbind(1) for x in (q, k, v, log_decay.exp(), strength)), strict=True)
    for query, key, value, decay, beta in tokens:
        state = state * decay[..., None, None]
        update = beta[..., None] * (value - (key[..., None] * state).sum(-2))
        state = state + key[..., None] * update[..., None, :]
        outputs.append((query[..., None] * state).sum(-2))
    return torch.stack(outputs, dim=1)


def _convolve(x: Tensor, taps: Tensor, ids: Tensor | None) -> Tensor:
    total = x * taps[0]
    for back in range(1, len(taps)):
        earlier = x[:, :-back] if ids is None else x[:, :-back] * (ids[:, :-back] == ids[:, back:])[..., None, None]
        total = total + F.pad(earlier, (0, 0, 0, 0, back, 0)) * taps[back]
    return F.silu(total)


def _route(run: Callable[[Tensor], Tensor], x: Tensor, order: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    tokens, rows = order // weights.shape[-1], x.flatten(0, -2)
    results = run(rows[tokens]) * weights.flatten()[order, None]
    return results.new_zeros(len(rows), results.shape[-1]).index_add(0, tokens, results).view(*x.shape[:-1], -1)
