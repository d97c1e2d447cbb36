"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), a chunk of tokens at a time.

A head's state S [key, value] decays with each token, is corrected towards the token's value, and is then read:

    S = exp(g) S;    u = beta (v - k S);    S = S + k^T u;    o = q S

Within a chunk, the updates U depend on each other through a triangular system, and on the past only through the state
at its start. So all but a few small products for each chunk are batched over the whole sequence.
"""

import math
import re
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.nn.context import Context
from torchtitan_like.nn.kernels import kernels_for

CHUNK = 64
_FORGOTTEN = -30.0
"""A decay below e to this counts as 0. That keeps out subnormal numbers, which are slow, and makes a reset exact."""
_EPS = 1e-6


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, context: Context, owner: Hashable
) -> Tensor:
    """Over whole sequences, from a zero state in each document. In generation the cache keeps the state for `owner`.

    `q` and `k` [batch, seq, key heads, dim] are scaled to the lengths `dim ** -0.5` and 1. `v` [batch, seq, heads, dim]
    may have a multiple of their heads. `log_decay` (g, at most 0) and `strength` (beta) are [batch, seq, heads].
    """
    if (ids := context.sequence.document_ids) is not None:
        log_decay = log_decay.masked_fill(F.pad(ids[:, 1:] != ids[:, :-1], (1, 0))[..., None], _FORGOTTEN - 2)
    if context.cache is None and (whole := kernels_for(v.device).replacement("delta_rule", v)):
        return whole(q, k, v, log_decay, strength)
    state = None if context.cache is None else context.cache.states.get(owner)
    if library := kernels_for(v.device).delta_rule(k, v):
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))  # Not all its versions group.
        options = {"initial_state": state, "output_final_state": context.cache is not None}
        out, state = library(q, k, v, g=log_decay, beta=strength, use_qk_l2norm_in_kernel=True, **options)
    else:
        out, state, *_ = _forward(q, k, v, log_decay.float(), strength.float(), state)
    if context.cache is not None:
        context.cache.states[owner] = state.detach()
    return out


def delta_rule_flops(key_dim: int, value_dim: int) -> int:
    """For one head and token, forward and backward: three products with the state, and four with half of a chunk."""
    return 6 * (3 * key_dim * value_dim + CHUNK * (key_dim + value_dim))


class _Chunks:
    """One call's inputs as [chunk, batch * heads, position, ...], with what follows from them alone."""

    def __init__(self, q: Tensor, k: Tensor, log_decay: Tensor, strength: Tensor) -> None:
        self.batch, self.length, self.heads = log_decay.shape
        self.size, self.group, self.dtype = min(CHUNK, self.length), self.heads // k.shape[2], k.dtype
        self.q_scale, self.k_scale = _inverse_length(q) * q.shape[-1] ** -0.5, _inverse_length(k)
        self.q, self.k = self.cut(q, self.q_scale), self.cut(k, self.k_scale)
        self.strength = self.cut(strength[..., None])
        # In float32, differences of these sums would keep 1e-5 of what came before, even in another document.
        total = self.cut(log_decay[..., None]).cumsum(2, dtype=torch.float64)
        # How much is left: of the first state at each token, of each update in the last state, and between tokens.
        self.from_start, self.to_end = _decay(total), _decay(total[:, :, -1:] - total)
        self.between = _decay(total - total.mT).tril_()
        self.overall = self.from_start[:, :, -1:]

    def cut(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        """From [batch, seq, heads or key heads, dim]. Tokens of padding neither decay the state nor write to it."""
        x = x if scale is None else (x * scale).to(x.dtype)
        if missing := -self.length % self.size:
            x = F.pad(x, (0, 0, 0, 0, 0, missing))
        x = x.unflatten(1, (-1, self.size)).permute(1, 0, 3, 2, 4)[:, :, :, None]
        return x.expand(-1, -1, -1, self.heads // x.shape[2], -1, -1).contiguous().flatten(1, 3)

    def join(self, x: Tensor) -> Tensor:
        """Undo `cut`."""
        return x.unflatten(1, (self.batch, -1)).permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : self.length].contiguous()

    def scaled(self, x: Tensor, factor: Tensor) -> Tensor:
        return x * factor.to(self.dtype)


def _inverse_length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_().add_(_EPS).rsqrt_()


def _decay(logs: Tensor) -> Tensor:
    return F.threshold(logs.float().clamp_(_FORGOTTEN - 1, 0).exp_(), math.exp(_FORGOTTEN), 0.0, inplace=True)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True, dtype=torch.float32)


def _operator(function: Callable[..., Any]) -> Any:
    """To the compiler and to a plan it is one node, however many chunks there are. Autocast stays out of it."""

    @wraps(function)
    def run(*args: Any) -> Any:
        with torch.autocast(args[0].device.type, enabled=False):
            return function(*args)

    name = re.sub(r"\W", "_", __name__ + function.__name__)  # An export's copy gets a name of its own.
    return torch.library.custom_op(f"torchtitan_like::{name.strip('_')}", run, mutates_args=())


@_operator
def _forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, first: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The outputs and the last state; and for the backward pass, the updates and the inverse of each system."""
    c = _Chunks(q, k, log_decay, strength)
    # The decays factor out of the inverse, which is then well scaled however fast a head forgets.
    system, identity = (c.k @ c.k.mT).float().mul_(c.strength), torch.eye(c.size, device=v.device)
    inverse = torch.linalg.solve_triangular(system.mT, identity, upper=True, unitriangular=True).mT
    inverse = inverse.mul_(c.between).to(c.dtype)
    solve, values = c.scaled(inverse, c.strength.mT), c.cut(v)
    from_start, to_end = c.from_start.to(c.dtype), c.to_end.to(c.dtype)

    shape = c.batch * c.heads, k.shape[-1], v.shape[-1]
    state = log_decay.new_zeros(shape) if first is None else first.reshape(shape).float().clone()
    updates, out = torch.empty_like(values), torch.empty_like(values)
    for n in range(len(values)):
        seen = state.to(c.dtype)
        torch.bmm(c.q[n], seen, out=out[n])
        torch.bmm(solve[n], torch.addcmul(values[n], from_start[n], c.k[n] @ seen, value=-1), out=updates[n])
        _add_product(state.mul_(c.overall[n]), c.k[n].mT, updates[n] * to_end[n])
    _add_product(out.mul_(from_start), (c.q @ c.k.mT).mul_(c.between), updates)
    return c.join(out), state.view(c.batch, c.heads, *shape[1:]), updates, inverse.contiguous()


@_operator
def _backward(
    d_out: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, strength: Tensor, updates: Tensor, inverse: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v, g and beta. The states are computed again, since they take more room than all else."""
    c = _Chunks(q, k, log_decay, strength)
    d_out, from_start, to_end = c.cut(d_out), c.from_start.to(c.dtype), c.to_end.to(c.dtype)
    written, d_read, scores = updates * to_end, d_out * from_start, (c.q @ c.k.mT).mul_(c.between)
    states = log_decay.new_zeros(*updates.shape[:2], k.shape[-1], updates.shape[-1])
    for n in range(1, len(states)):
        _add_product(torch.mul(states[n - 1], c.overall[n - 1], out=states[n]), c.k[n - 1].mT, written[n - 1])

    d_updates, d_v, d_state = scores.mT @ d_out, torch.empty_like(updates), torch.zeros_like(states[0])
    d_q, d_k, d_k_written = (torch.empty_like(c.k) for _ in range(3))
    d_overall, strengths = torch.empty_like(c.overall), c.strength.to(c.dtype)
    for n in reversed(range(len(states))):
        seen, d_seen = states[n].to(c.dtype), d_state.to(c.dtype)
        d_updates[n] = inverse[n].mT @ torch.addcmul(d_updates[n], to_end[n], c.k[n] @ d_seen)
        d_recalled = torch.mul(d_updates[n], strengths[n], out=d_v[n]) * -from_start[n]
        torch.bmm(d_read[n], seen.mT, out=d_q[n])
        torch.bmm(d_recalled, seen.mT, out=d_k[n])
        torch.bmm(written[n], d_seen.mT, out=d_k_written[n])
        d_overall[n] = _dot(states[n].flatten(1), d_state.flatten(1))[..., None]
        _add_product(d_state.mul_(c.overall[n]), c.q[n].mT, d_read[n])
        _add_product(d_state, c.k[n].mT, d_recalled)
    del states, written, d_read

    # A token's g acts on every pair of a write before it and a read from it on. Each term below holds the decay that
    # it went through, so nothing large cancels where a head forgets at once.
    d_scores, d_system = d_out @ updates.mT, (d_v @ updates.mT).mul_(c.between).tril_(-1).neg_()
    pairs, earlier = scores.mul_(d_scores).addcmul_(d_system, c.k @ c.k.mT), scores.new_ones(c.size, c.size).triu_(1)
    within = (pairs @ earlier).tril_().sum(-2, dtype=torch.float32)[..., None]
    reads, writes = _dot(c.q, d_q) + _dot(c.k, d_k), F.pad(_dot(c.k, d_k_written)[:, :, :-1], (0, 0, 1, 0))
    d_g = within + reads.flip(2).cumsum(2).flip(2) + writes.cumsum(2) + d_overall * c.overall
    d_strength = _dot(d_updates, updates) / c.strength.clamp(min=1e-30)

    _add_product(d_q, d_scores.mul_(c.between), c.k)
    _add_product(d_k.add_(d_k_written), d_scores.mT, c.q)
    _add_product(d_k, d_system + d_system.mT, c.k)
    d_q, d_k = (c.join(x.unflatten(1, (-1, c.group)).sum(2)) for x in (d_q, d_k))
    d_q, d_k = _through_scaling(d_q, q, c.q_scale, q.shape[-1]), _through_scaling(d_k, k, c.k_scale, 1)
    return d_q, d_k, c.join(d_v), c.join(d_g)[..., 0], c.join(d_strength)[..., 0]


def _through_scaling(gradient: Tensor, x: Tensor, scale: Tensor, shrink: int) -> Tensor:
    """The gradient of `x` from that of `x * scale`, whose squared length is `1 / shrink`."""
    return gradient.addcmul_(x, (_dot(gradient, x) * scale.square() * -shrink).to(x.dtype)).mul_(scale)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """States add up in float32, whatever the precision of the products."""
    if total.dtype == left.dtype:
        total.flatten(0, -3).baddbmm_(left.flatten(0, -3), right.flatten(0, -3))
    else:
        total.add_(left @ right)


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, *_: Any) -> tuple[Tensor, ...]:
    batch, length, heads, width = v.shape
    size = min(CHUNK, length)
    chunks = -(-length // size), batch * heads, size
    state = log_decay.new_empty(batch, heads, k.shape[-1], width)
    return v.new_empty(v.shape), state, v.new_empty(*chunks, width), v.new_empty(*chunks, size)


def _backward_shapes(d_out: Tensor, q: Tensor, k: Tensor, g: Tensor, strength: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, d_out, g, strength))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, _, log_decay, strength, first = inputs
    ctx.is_generating = first is not None
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(q, k, log_decay, strength, *output[2:])


def _gradients(ctx: Any, d_out: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    if ctx.is_generating:
        raise NotImplementedError("the delta rule has no gradient through generation's cache")
    return *_backward(d_out, *ctx.saved_tensors), None


_forward.register_fake(_forward_shapes)
_backward.register_fake(_backward_shapes)
_forward.register_autograd(_gradients, setup_context=_keep)
