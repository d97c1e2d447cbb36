"""Grouped-query attention."""

import torch
from torch import Tensor, nn

from torchtitan_like.nn.context import Context
from torchtitan_like.nn.norm import RMSNorm
from torchtitan_like.nn.rotary import rotate


class Attention(nn.Module):
    """Grouped-query attention with rotary positions, called as `attention(x, context)`.

    `qk_norm_eps` adds an RMSNorm to queries and keys. Its linears are `wq`, `wk`, `wv` and `wo`. It reads the number of
    heads off its tensors, so it also runs on a tensor-parallel share of them.
    """

    def __init__(
        self,
        dim: int,
        n_heads: int,
        n_kv_heads: int,
        head_dim: int,
        qk_norm_eps: float | None = None,
        *,
        window: int | None = None,
        sinks: bool = False,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.head_dim, self.key_window = head_dim, window
        self.wq = nn.Linear(dim, n_heads * head_dim, bias=bias)
        self.wk = nn.Linear(dim, n_kv_heads * head_dim, bias=bias)
        self.wv = nn.Linear(dim, n_kv_heads * head_dim, bias=bias)
        self.wo = nn.Linear(n_heads * head_dim, dim, bias=bias)
        self.q_norm = RMSNorm(head_dim, qk_norm_eps) if qk_norm_eps else nn.Identity()
        self.k_norm = RMSNorm(head_dim, qk_norm_eps) if qk_norm_eps else nn.Identity()
        self.sink_scores = nn.Parameter(torch.empty(n_heads)) if sinks else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.wq, self.wk, self.wv))
        q = rotate(self.q_norm(q), context.cos, context.sin)
        k = rotate(self.k_norm(k), context.cos, context.sin)
        if context.cache is not None:
            k, v = context.cache.extend(self, k, v)
        options = {"window": self.key_window, "sinks": self.sink_scores}
        return self.wo(context.attend(q, k, v, **{name: x for name, x in options.items() if x is not None}).flatten(2))

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward. A causal query meets half of the keys, or its window, in two products."""
        weights = sum(linear.weight.numel() for linear in (self.wq, self.wk, self.wv, self.wo))
        window = min(self.key_window or seq_len, seq_len)
        return 6 * (weights + self.wo.in_features * (2 * window - window**2 // max(seq_len, 1)))
