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
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        grouped = q.shape[1] != k.shape[1]
        if self.flex is not None:
            out = self.flex(q.to(v.dtype), k.to(v.dtype), v, block_mask=self.mask, scale=scale, enable_gqa=grouped)
        else:
            out = F.scaled_dot_product_attention(
                q, k, v, self.mask, is_causal=self.is_causal, scale=scale, enable_gqa=grouped
            )
        return out.transpose(1, 2)


class Masking(nn.Module):
    """Builds the `Attend` that all blocks of one forward pass share. Context parallel replaces this module."""

    def __init__(self, causal: bool = True) -> None:
        super().__init__()
        self.causal = causal

    def forward(self, tokens: Tensor, document_ids: Tensor | None = None, past: int = 0) -> Callable[..., Tensor]:
        """For queries at `tokens`, after `past` cached keys."""
        return self.build(range(past, past + tokens.shape[1]), past + tokens.shape[1], document_ids, tokens.device)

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
