"""The attention modules and masks that torchtitan's models import. Their tensors are [batch, heads, seq, dim]."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.attention.varlen  # Registers an operator that their lists for recomputation name.
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask, flex_attention

from torchtitan_like.nn import Masking
from torchtitan_like.runtime.device import kind_of

MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Whether a query sees a key, from the indices of the sample, the head, the query and the key."""
_compiled = cache(torch.compile)


class ScaledDotProductAttentionWrapper(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool = True, **options: Any) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, **options)


class FlexAttentionWrapper(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, block_mask: BlockMask, **options: Any) -> Any:
        """Flex attention has no backward pass on a CPU. There only `scale` and `enable_gqa` can be given."""
        if kind_of(q.device).is_accelerator:
            return _compiled(flex_attention)(q, k, v, block_mask=block_mask, **options)
        rows, heads, queries, keys = block_mask.shape
        mask = create_mask(block_mask.mask_mod, rows, heads, queries, keys, q.device)
        return F.scaled_dot_product_attention(q, k, v, mask, **options)


class VarlenMetadata:
    """Causal attention within each document, through the kernels of the built-in models."""

    def __init__(self, document_ids: Tensor) -> None:
        self.attend = Masking()(document_ids, document_ids)


class VarlenAttentionWrapper(nn.Module):
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, attention_masks: VarlenMetadata, scale: float | None = None
    ) -> Tensor:
        """Gives [batch * seq, heads, dim]."""
        return attention_masks.attend(*(x.transpose(1, 2) for x in (q, k, v)), scale).flatten(0, 1).contiguous()


AttentionMasksType = dict[str, BlockMask] | BlockMask | VarlenMetadata


def create_varlen_metadata_for_document(input_batch: Tensor, eos_id: int) -> VarlenMetadata:
    return VarlenMetadata(_documents(input_batch, eos_id))


def get_causal_mask_mod() -> MaskRule:
    return _is_earlier


def get_document_mask_mod(batch: Tensor, eos_id: int) -> MaskRule:
    documents = _documents(batch, eos_id)
    return lambda sample, head, query, key: documents[sample, query] == documents[sample, key]


def create_attention_mask(*args: Any, **kwargs: Any) -> BlockMask:
    """On the default device, which is the tokens' while the trainer calls `get_attention_masks`."""
    device = kwargs.setdefault("device", torch.get_default_device())
    build = _compiled(create_block_mask) if kind_of(torch.device(device)).is_accelerator else create_block_mask
    return build(*args, **kwargs)


def _is_earlier(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key <= query


def _documents(tokens: Tensor, eos_id: int) -> Tensor:
    """An EOS belongs to the document that it ends."""
    ends = (tokens == eos_id).long()
    return ends.cumsum(1) - ends
