"""Our attention behind the library's attention interface, which brings context parallel and document masking.

The mask that the model builds and hands to its layers is an object that holds all of the pass's state, so recomputation
and pipelines need no more. A model that wants to read that mask as a tensor fails on it, and keeps its own attention.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import masking_utils

from torchtitan_like.nn.sequence import SequenceSplit

NAME = "torchtitan_like"
# What an attention function may be given besides, that neither changes its result nor is missing from the mask.
_IDLE = {"position_ids", "cache_position", "use_cache", "sliding_window", "output_router_logits", "is_causal"}
_IDLE |= {"logits_to_keep", "return_dict"}


@dataclass
class AttentionPass:
    attend: Any
    """From `Masking`."""
    tokens: Tensor
    positions: Tensor | None
    native: Callable[..., Any]
    """The function that the model uses by itself."""
    always_native: bool
    """Whether it does more than `attend` can, such as a soft cap or dropout."""
    by_index: bool = False
    """Whether the model's mask rule reads a table with an entry for each token of the row, as for images."""


@dataclass
class PassMask:
    attend: Any
    native: Callable[..., Any]
    window: int | None
    dense: Tensor | None
    """For `native`: [batch, 1, own queries, all keys], to be added to the scores."""


_current: ContextVar[AttentionPass | None] = ContextVar("attention_pass", default=None)


@contextmanager
def building_masks(of_pass: AttentionPass) -> Iterator[None]:
    token = _current.set(of_pass)
    try:
        yield
    finally:
        _current.reset(token)


def native_function(model: Any) -> Callable[..., Any] | None:
    if model.config._attn_implementation != "eager":
        return transformers.AttentionInterface()[model.config._attn_implementation]
    homes = (inspect.getmodule(type(module)) for module in (model.get_decoder(), *model.modules()))
    return next(filter(None, (getattr(home, "eager_attention_forward", None) for home in homes)), None)


def _mask(mask_function: Any, dtype: torch.dtype, local_size: int | None = None, **_: Any) -> PassMask | None:
    if (of_pass := _current.get()) is None:  # No block runs in this pass.
        return None
    plain = masking_utils.sliding_window_causal_mask_function(local_size) if local_size else None
    is_plain = _outline(mask_function) == _outline(plain or masking_utils.causal_mask_function)
    dense = None if is_plain and not of_pass.always_native else _dense(mask_function, of_pass, dtype)
    return PassMask(of_pass.attend, of_pass.native, local_size, dense)


def _outline(rule: Any) -> Any:
    """Two mask rules are the same if they have the same code, closed over the same numbers."""
    if inspect.isfunction(rule):
        return rule.__code__, [_outline(cell.cell_contents) for cell in rule.__closure__ or ()]
    return [*map(_outline, rule)] if isinstance(rule, tuple) else rule if isinstance(rule, int) else id(rule)


def _dense(rule: Callable[..., Tensor], of_pass: AttentionPass, dtype: torch.dtype) -> Tensor:
    """The rule is asked about the positions within each document, so that a document is masked as if it were alone."""
    sequence, (rows, length), device = of_pass.attend.sequence, of_pass.tokens.shape, of_pass.tokens.device
    row = torch.arange(rows, device=device)[:, None, None, None]
    split, own = sequence.context_split or SequenceSplit(), of_pass.positions
    if own is None or of_pass.by_index or own.ndim > 2:
        own = split.own(torch.arange(length * split.size, device=device)[None])
    seen = rule(row, row[:1], own[:, None, :, None], split.gather(own)[:, None, None])
    if (ids := sequence.document_ids) is not None:
        seen = seen & (split.own(ids)[:, None, :, None] == ids[:, None, None])
    return torch.where(seen, torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min)


def _attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: PassMask, **options: Any) -> Any:
    """From [batch, heads, seq, dim] to [batch, seq, heads, dim], and no weights."""
    mask = attention_mask
    if mask.dense is not None:
        if split := mask.attend.sequence.context_split:
            k, v = (split.gather(x.transpose(1, 2)).transpose(1, 2) for x in (k, v))
        return mask.native(module, q, k, v, mask.dense, **options)
    scale, sinks = options.pop("scaling", None), options.pop("s_aux", None)
    for name, value in options.items():
        if name not in _IDLE and value is not None and (isinstance(value, Tensor) or value):
            raise NotImplementedError(f"attention with {name}")
    if k.shape[2] != q.shape[2]:
        raise NotImplementedError("attention over other keys than one for each token")
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return mask.attend(q, k, v, scale, mask.window, sinks).contiguous(), None


transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionMaskInterface.register(NAME, _mask)
