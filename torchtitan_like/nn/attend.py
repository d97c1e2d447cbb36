"""Which keys each query sees, and attention under such a mask."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class Mask:
    """For the queries and the keys at some positions of a sequence."""

    queries: range
    keys: range
    causal: bool = True
    window: int | None = None
    """A query sees only keys that are fewer than so many positions away."""
    document_ids: Tensor | None = None
    """[batch, whole sequence]. A query sees only its own document."""

    @property
    def rows(self) -> int:
        return 1 if self.document_ids is None else len(self.document_ids)

    def rule(self) -> Callable[..., Tensor]:
        """Whether a query sees a key, from their indices, in the form that flex attention takes."""
        first_query, first_key = self.queries.start, self.keys.start
        causal, window, documents = self.causal, self.window, self.document_ids

        def sees(row: Tensor, head: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
            query, key = query + first_query, key + first_key
            seen = key <= query if causal else key + query >= 0
            seen = seen if window is None else seen & ((query - key).abs() < window)
            return seen if documents is None else seen & (documents[row, query] == documents[row, key])

        return sees

    def dense(self, device: torch.device) -> Tensor:
        """[batch, 1, queries, keys], or [queries, keys] without documents."""
        row, query, key = (torch.arange(n, device=device) for n in (self.rows, len(self.queries), len(self.keys)))
        return self.rule()(row[:, None, None, None], None, query[:, None], key)


@dataclass
class Attend:
    """Attention over [batch, seq, heads, dim] tensors under one mask. Key heads may be fewer than query heads."""

    is_causal: bool = False
    mask: Any = None
    flex: Callable[..., Any] | None = None
    first_key: int = 0
    """The mask begins at this key; no query sees an earlier one."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        if self.first_key:
            k, v = k[:, self.first_key :], v[:, self.first_key :]
        if self.flex is not None:
            return self._flex(self.flex, q, k, v, scale, sinks)
        return self.fused(q, k, v, scale) if sinks is None else self._with_sink_key(q, k, v, scale, sinks)

    def fused(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        grouped = q.shape[1] > k.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, self.mask, is_causal=self.is_causal, scale=scale, enable_gqa=grouped
        ).transpose(1, 2)

    def _flex(self, flex: Any, q: Tensor, k: Tensor, v: Tensor, scale: float | None, sinks: Tensor | None) -> Tensor:
        from torch.nn.attention.flex_attention import AuxRequest

        if min(q.shape[-1], width := v.shape[-1]) < 16:  # The kernel takes no fewer features.
            scale = scale or q.shape[-1] ** -0.5
            q, k, v = (F.pad(x, (0, max(0, 16 - x.shape[-1]))) for x in (q, k, v))
            return self._flex(flex, q, k, v, scale, sinks)[..., :width]
        q, k, v = (x.transpose(1, 2).to(v.dtype) for x in (q, k, v))
        options = {"block_mask": self.mask, "scale": scale, "enable_gqa": q.shape[1] > k.shape[1]}
        if sinks is None:
            return flex(q, k, v, **options).transpose(1, 2)
        out, extra = flex(q, k, v, **options, return_aux=AuxRequest(lse=True))
        return (out * torch.sigmoid(extra.lse - sinks[:, None])[..., None]).to(v.dtype).transpose(1, 2)

    def _with_sink_key(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, sinks: Tensor) -> Tensor:
        """The sink is a first key with no value, whose score each query carries in a feature of its own.

        That keeps the fused kernels, which want multiples of 8 features, and under `is_causal` a query for each key.
        """
        scale, unused = scale or q.shape[-1] ** -0.5, int(self.is_causal)
        scores = (sinks / scale).to(q.dtype)[:, None].expand(*q.shape[:-1], 1)
        q = F.pad(torch.cat([q, scores], dim=-1), (0, 7, 0, 0, unused, 0))
        k, v = (F.pad(x, (0, 8, 0, 0, 1, 0)) for x in (k, v))
        k[:, 0, :, -8] = 1
        mask = None if self.mask is None else F.pad(self.mask, (1, 0), value=self.mask.dtype == torch.bool)
        return replace(self, mask=mask).fused(q, k, v, scale)[:, unused:, :, :-8]


@dataclass
class AttendInChunks:
    """Equal chunks of the queries, each over only as many keys as it can see."""

    chunks: list[tuple[int, Callable[..., Tensor]]]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, **sinks: Tensor) -> Tensor:
        pairs = zip(q.chunk(len(self.chunks), dim=1), self.chunks, strict=True)
        return torch.cat([attend(own, k[:, :end], v[:, :end], scale, **sinks) for own, (end, attend) in pairs], dim=1)
