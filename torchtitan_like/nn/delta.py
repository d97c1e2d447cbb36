"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), a chunk of tokens at a time.

A head's state S [key, value] decays with each token, is corrected towards the token's value, and is then read:

    S = exp(g) S;    u = beta (v - k S);    S = S + k^T u;    o = q S

Within a chunk, the errors `v - k S` depend on each other through a triangular system, and on the past only through the
state at the chunk's start. So everything but a `scan` over those states is batched over the whole sequence.
"""

import math
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from torchtitan_like.nn.context import Context
from torchtitan_like.nn.kernels import kernels_for
from torchtitan_like.nn.scan import scan

CHUNK = 64
_FORGOTTEN = -30.0
"""A decay below e to this counts as 0. That keeps out subnormal numbers, which are slow, and makes a reset exact."""
_EPS = 1e-6


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, context: Context, owner: Hashable
) -> Tensor:
    """DeltaNet's linear attention over whole sequences, from a zero state in each document.

    In generation the cache keeps the state for `owner`.
    `q` and `k` [batch, seq, key heads, dim] are scaled to the lengths `dim ** -0.5` and 1. `v` [batch, seq, heads, dim]
    may have a multiple of their heads. `log_decay` (g, at most 0) and `strength` (beta) are [batch, seq, heads].
    """
    if (ids := context.sequence.document_ids) is not None:
        log_decay = log_decay.masked_fill(F.pad(ids[:, 1:] != ids[:, :-1], (1, 0))[..., None], _FORGOTTEN - 2)
    if context.cache is None and (whole := kernels_for(v.device).replacement("delta_rule", v)):
        return whole(q, k, v, log_decay, strength)
    state = None if context.cache is None else context.cache.states.get(owner)
    if library := kernels_for(v.device).delta_rule(k, v):
        out, state = _through_library(library, q, k, v, log_decay, strength, state)
    else:
        out, state = _DeltaRule.apply(q, k, v, log_decay.float(), strength.float(), state)
    if context.cache is not None:
        context.cache.states[owner] = state.detach()
    return out


def delta_rule_flops(key_dim: int, value_dim: int) -> int:
    """For one head and token, forward and backward: three products with the state, and four with half of a chunk."""
    return 6 * (3 * key_dim * value_dim + CHUNK * (key_dim + value_dim))


@torch.compiler.disable
def _through_library(library: Callable[..., Any], *inputs: Any) -> tuple[Tensor, Tensor]:
    _, k, v, *_ = inputs
    with _disable_current_modes():  # Selective checkpointing must not take the trial for a part of the block.
        is_right = _gives_the_same(library, k.shape[2:], v.shape[2:], v.dtype, v.device)
    if is_right:
        return _call_library(library, *inputs)
    raise RuntimeError("flash-linear-attention gives wrong values on this GPU; uninstall it, and ours will be used")


def _call_library(library: Callable[..., Any], *inputs: Any) -> tuple[Tensor, Tensor]:
    q, k, v, log_decay, strength, state = inputs
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return library(q, k, v, g=log_decay, beta=strength, **options)


@cache
def _gives_the_same(
    library: Callable[..., Any], keys: torch.Size, values: torch.Size, dtype: torch.dtype, device: torch.device
) -> bool:
    """Whether its output and gradients are ours, on a few chunks of such heads. Triton has miscompiled it before."""
    generator = torch.Generator(device).manual_seed(0)
    shapes = keys, keys, values, values[:1], values[:1], values
    q, k, v, g, beta, direction = (torch.randn(1, 200, *x, generator=generator, device=device) for x in shapes)
    results = []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):  # Not a block's.
        inputs = [x.requires_grad_() for x in (q.to(dtype), k.to(dtype), v.to(dtype), -g.abs() / 20, beta.sigmoid())]
        for out, _ in (_call_library(library, *inputs, None), _DeltaRule.apply(*inputs, None)):
            results.append([x.float() for x in (out, *torch.autograd.grad(out, inputs, direction.to(dtype)))])
    return not any(~((found - ours).norm() <= 0.05 * ours.norm()) for found, ours in zip(*results, strict=True))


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
        self.write = self.scaled(self.k, self.strength * self.to_end)  # Takes a token's error to the last state.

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
        return (x * factor).to(self.dtype)


def _inverse_length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_().add_(_EPS).rsqrt_()


def _decay(logs: Tensor) -> Tensor:
    return F.threshold(logs.float().clamp_(_FORGOTTEN - 1, 0).exp_(), math.exp(_FORGOTTEN), 0.0, inplace=True)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True, dtype=torch.float32)


class _DeltaRule(torch.autograd.Function):
    """Gives the outputs and the last state. Autocast stays out of it."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, first: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast("cpu" if v.is_meta else v.device.type, enabled=False):
            out, last, errors, inverse = _forward(_Chunks(q, k, log_decay, strength), v, first)
        ctx.is_generating = first is not None
        ctx.mark_non_differentiable(last)
        ctx.save_for_backward(q, k, log_decay, strength, errors, inverse)
        return out, last

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_generating:
            raise NotImplementedError("the delta rule has no gradient through generation's cache")
        q, k, log_decay, strength, errors, inverse = ctx.saved_tensors
        with torch.autocast("cpu" if q.is_meta else q.device.type, enabled=False):
            c = _Chunks(q, k, log_decay, strength)
            d_q, d_k, d_v, d_g, d_strength = _backward(c, c.cut(d_out), errors, inverse)
            d_q, d_k = (c.join(x.unflatten(1, (-1, c.group)).sum(2)) for x in (d_q, d_k))
            d_q, d_k = _through_scaling(d_q, q, c.q_scale, q.shape[-1]), _through_scaling(d_k, k, c.k_scale, 1)
        return d_q, d_k, c.join(d_v), c.join(d_g)[..., 0], c.join(d_strength)[..., 0], None


def _forward(c: _Chunks, v: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The outputs and the last state; and for the backward pass, the errors and the inverse of each system."""
    # The decays factor out of the inverse, which is then well scaled however fast a head forgets.
    system, identity = (c.k @ c.k.mT).float() * c.strength.mT, torch.eye(c.size, device=v.device)
    inverse = torch.linalg.solve_triangular(system.mT, identity, upper=True, unitriangular=True).mT
    inverse = c.scaled(inverse, c.between)

    read = c.scaled(inverse, c.from_start.mT) @ c.k
    first = None if first is None else first.flatten(0, 1).float()
    states, errors, last = scan(c.overall, c.write, inverse @ c.cut(v), read, None, first, False)
    scores = c.scaled(c.q @ c.k.mT, c.between * c.strength.mT)
    out = c.scaled(c.q @ states, c.from_start) + scores @ errors
    return c.join(out), last.unflatten(0, (c.batch, c.heads)), errors, inverse


def _backward(c: _Chunks, d_out: Tensor, errors: Tensor, inverse: Tensor) -> tuple[Tensor, ...]:
    """The gradients of q, k, v, g and beta. The states are computed again, since they take more room than all else."""
    states = scan(c.overall, c.write, errors, None, None, None, False)[0]
    similarity, d_read = c.q @ c.k.mT, c.scaled(d_out, c.from_start)

    # The gradient of the state goes backward through the chunks as the state went forward.
    d_errors = c.scaled(similarity, c.between * c.strength.mT).mT @ d_out
    write, read = c.scaled(c.k, -c.from_start), c.scaled(inverse, -c.strength * c.to_end).mT @ c.k
    d_states, d_v, _ = scan(c.overall, write, inverse.mT @ d_errors, read, c.q.mT @ d_read, None, True)
    d_q, d_k_recalled = d_read @ states.mT, c.scaled(d_v @ states.mT, -c.from_start)
    d_k_written = c.scaled(errors @ d_states.mT, c.to_end)  # Still without the strength, as are the next three.

    # A token's g acts on every pair of a write before it and a read from it on. Each term below holds the decay that
    # it went through, so nothing large cancels where a head forgets at once.
    d_scores, d_system = (d_out @ errors.mT) * c.between, ((d_v @ errors.mT) * -c.between).tril(-1)
    pairs = d_scores * similarity + d_system * (c.k @ c.k.mT)
    earlier = torch.ones(c.size, c.size, dtype=c.dtype, device=pairs.device).triu(1)
    within = (c.scaled(pairs, c.strength.mT) @ earlier).tril().sum(-2, dtype=torch.float32)[..., None]
    reads, writes = _dot(c.q, d_q) + _dot(c.k, d_k_recalled), _dot(c.k, d_k_written)
    writes_before = F.pad((writes * c.strength)[:, :, :-1], (0, 0, 1, 0)).cumsum(2)
    d_overall = _dot(states.flatten(2), d_states.flatten(2))[..., None]
    d_g = within + reads.flip(2).cumsum(2).flip(2) + writes_before + d_overall * c.overall
    d_strength = pairs.sum(-2)[..., None] + writes

    d_scores, d_system = c.scaled(d_scores, c.strength.mT), c.scaled(d_system, c.strength.mT)
    d_k = d_k_recalled + c.scaled(d_k_written, c.strength) + d_scores.mT @ c.q + (d_system + d_system.mT) @ c.k
    return d_q + d_scores @ c.k, d_k, d_v, d_g, d_strength


def _through_scaling(gradient: Tensor, x: Tensor, scale: Tensor, shrink: int) -> Tensor:
    """The gradient of `x` from that of `x * scale`, whose squared length is `1 / shrink`."""
    along_x = _dot(gradient, x) * scale.square() * shrink
    return ((gradient - x * along_x) * scale).to(x.dtype)
