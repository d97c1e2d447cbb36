"""Which keys each query sees, and the fastest attention kernel for that on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Attend:
    """Attention over [batch, seq, heads, dim] tensors under one mask. Key heads may be fewer than query heads."""

    is_causal: bool = False
    mask: Any = None
    flex: Callable[..., Tensor] | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        groups = q.shape[2] // k.shape[2]
        if q.is_cpu and groups > 1 and self.mask is not None:
            # The CPU kernel is faster on many queries, and the heads that share keys can pass for more of them.
            stacked = q.unflatten(2, (-1, groups)).transpose(2, 3).flatten(1, 2)
            out = Attend(mask=self.mask.repeat_interleave(groups, dim=-2))(stacked, k, v, scale)
            return out.unflatten(1, (-1, groups)).transpose(2, 3).flatten(2, 3)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        grouped = groups > 1
        if self.flex is not None:
            out = self.flex(q.to(v.dtype), k.to(v.dtype), v, block_mask=self.mask, scale=scale, enable_gqa=grouped)
        else:
            out = F.scaled_dot_product_attention(
                q, k, v, self.mask, is_causal=self.is_causal, scale=scale, enable_gqa=grouped
            )
        return out.transpose(1, 2)


@dataclass
class AttendInChunks:
    """Equal chunks of the queries, each over only as many keys as it can see."""

    chunks: list[tuple[int, Callable[..., Tensor]]]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        pairs = zip(q.chunk(len(self.chunks), dim=1), self.chunks, strict=True)
        return torch.cat([attend(queries, k[:, :end], v[:, :end], scale) for queries, (end, attend) in pairs], dim=1)


class Masking(nn.Module):
    """Builds the `Attend` that all blocks of one forward pass share. Context parallel replaces this module."""

    def __init__(self, causal: bool = True) -> None:
        super().__init__()
        self.causal = causal

    def forward(self, tokens: Tensor, document_ids: Tensor | None = None, past: int = 0) -> Callable[..., Tensor]:
        """For queries at `tokens`, after `past` cached keys."""
        length, device = tokens.shape[1], tokens.device
        # The CPU kernel skips no work under an explicit mask, and under `is_causal` only whole blocks of 512 keys.
        wasteful = length >= 512 and (document_ids is not None or length < 1024)
        if self.causal and tokens.is_cpu and wasteful and length % 4 == 0 and not past:
            quarters = [range(start, start + length // 4) for start in range(0, length, length // 4)]
            return AttendInChunks([(part.stop, self.build(part, part.stop, document_ids, device)) for part in quarters])
        return self.build(range(past, past + length), past + length, document_ids, device)

    def build(self, queries: range, n_keys: int, document_ids: Tensor | None, device: torch.device) -> Attend:
        """For the queries at some indices of the keys. `document_ids` is [batch, keys]."""
        if document_ids is None and (not self.causal or queries.start == n_keys - 1):
            return Attend()
        if document_ids is None and len(queries) == n_keys:
            return Attend(is_causal=True)

        def sees(row: Tensor, head: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
            query = query + queries.start
            if document_ids is None:
                return key <= query
            together = document_ids[row, query] == document_ids[row, key]
            return together & (key <= query) if self.causal else together

        rows = 1 if document_ids is None else len(document_ids)
        # Flex attention skips masked blocks, but needs a GPU to go backward, and pays only on long sequences.
        if device.type == "cuda" and len(queries) >= 128:
            build_mask, flex = _compiled_flex()
            return Attend(mask=build_mask(sees, rows, None, len(queries), n_keys, device=device), flex=flex)
        row, query, key = (torch.arange(count, device=device) for count in (rows, len(queries), n_keys))
        return Attend(mask=sees(row[:, None, None, None], None, query[:, None], key))


@cache
def _compiled_flex() -> tuple[Callable[..., Any], Callable[..., Any]]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    return torch.compile(create_block_mask), torch.compile(flex_attention)
