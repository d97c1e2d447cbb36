"""Grouped-query attention."""

from torch import Tensor, nn

from torchtitan_like.nn.context import Context
from torchtitan_like.nn.norm import RMSNorm
from torchtitan_like.nn.rotary import rotate


class Attention(nn.Module):
    """Head counts are read off the tensors, so the same code runs on a tensor-parallel share of the heads."""

    def __init__(
        self, dim: int, n_heads: int, n_kv_heads: int, head_dim: int, qk_norm_eps: float | None = None
    ) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.wq = nn.Linear(dim, n_heads * head_dim, bias=False)
        self.wk = nn.Linear(dim, n_kv_heads * head_dim, bias=False)
        self.wv = nn.Linear(dim, n_kv_heads * head_dim, bias=False)
        self.wo = nn.Linear(n_heads * head_dim, dim, bias=False)
        self.q_norm = RMSNorm(head_dim, qk_norm_eps) if qk_norm_eps else nn.Identity()
        self.k_norm = RMSNorm(head_dim, qk_norm_eps) if qk_norm_eps else nn.Identity()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.wq, self.wk, self.wv))
        q = rotate(self.q_norm(q), context.cos, context.sin)
        k = rotate(self.k_norm(k), context.cos, context.sin)
        if context.cache is not None:
            k, v = context.cache.extend(self, k, v)
        return self.wo(context.attend(q, k, v).flatten(2))

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward. A causal query meets half of the keys, in two products."""
        weights = sum(linear.weight.numel() for linear in (self.wq, self.wk, self.wv, self.wo))
        return 6 * (weights + self.wq.out_features * seq_len)
