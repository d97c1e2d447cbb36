"""The largest attention logit of each of a block's heads, which no fused kernel gives away.

The block is run again as far as its attention, uncompiled and without gradients, so the real pass is left as it is.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchtitan_like.model.info import maskings_of
from torchtitan_like.nn.attend import Mask
from torchtitan_like.nn.masking import PassAttention
from torchtitan_like.nn.sequence import SequenceSplit

_QUERIES = 256  # At a time, since all logits of a long sequence would not fit.


class _Reached(Exception):
    """Leaves the block at its attention."""


class _ForAnyWindow(dict[Any, Any]):
    """Stands for a pass's `by_window`, and also has the windows that the model did not announce."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        self.attend = attend

    def __contains__(self, window: object) -> bool:
        return True

    def __missing__(self, window: int | None) -> Callable[..., Tensor]:
        return partial(self.attend, window)


class LogitProbe(TorchFunctionMode):
    """Sees attention through `context.attend` and through `scaled_dot_product_attention`."""

    def __init__(self) -> None:
        super().__init__()
        self._attend: PassAttention | None = None
        self._found: list[Tensor] = []
        self._without: set[nn.Module] = set()

    def attach(self, model: nn.Module, hooks: ExitStack) -> None:
        def note(masking: nn.Module, args: Any, attend: Any) -> None:
            self._attend = attend if isinstance(attend, PassAttention) else None

        for masking in maskings_of(model):
            hooks.enter_context(masking.register_forward_hook(note))

    def largest(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """[batch, seq, heads], for each query; None for a block without attention."""
        self._found, inner = [], getattr(block, "_orig_mod", block)
        if block in self._without:
            return None
        with ExitStack() as stack:
            if attend := self._attend:
                stack.callback(setattr, attend, "by_window", attend.by_window)
                attend.by_window = _ForAnyWindow(partial(self._in_pass, attend))
                if split := attend.sequence.context_split:  # Attending in parts would pass `by_window` by.
                    stack.callback(setattr, split, "attends_in_parts", split.attends_in_parts)
                    split.attends_in_parts = False
            for module in inner.modules():  # So that nothing is drawn or counted.
                stack.callback(setattr, module, "training", module.training)
                module.training = False
            with suppress(_Reached), torch.no_grad(), torch.compiler.set_stance("force_eager"), self:
                type(inner).forward(inner, *args, **kwargs)
                self._without.add(block)
        return torch.cat(self._found, dim=1) if self._found else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._in_sdpa if function is F.scaled_dot_product_attention else function)(*args, **kwargs or {})

    def _in_pass(
        self, attend: PassAttention, window: int | None, q: Tensor, k: Tensor, v: Tensor, scale: float | None, **_: Any
    ) -> NoReturn:
        chunks = (attend.sequence.context_split or SequenceSplit()).ranges(k.shape[1])
        for own, places in zip(q.chunk(len(chunks), dim=1), chunks, strict=True):

            def sees(rows: slice, places: range = places) -> Tensor:
                causal = attend.masking.causal
                keys = range(places[rows].stop if causal else k.shape[1])
                return Mask(places[rows], keys, causal, window, attend.sequence.document_ids).dense(q.device)

            self._measure(own.transpose(1, 2), k.transpose(1, 2), scale, sees)
        raise _Reached

    def _in_sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> NoReturn:
        def sees(rows: slice) -> Tensor:
            if attn_mask is None:
                return Mask(range(query.shape[-2])[rows], range(key.shape[-2]), is_causal).dense(query.device)
            mask = attn_mask.expand(*attn_mask.shape[:-2], query.shape[-2], key.shape[-2])[..., rows, :]
            return mask if mask.dtype == torch.bool else mask > -1e4

        if query.ndim == 4:
            self._measure(query, key, scale, sees)
        raise _Reached

    def _measure(self, q: Tensor, k: Tensor, scale: float | None, sees: Callable[[slice], Tensor]) -> None:
        """Of [batch, heads, seq, dim] tensors. `sees` gives some queries' mask, which may leave out the last keys."""
        keys = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1).mT.to(q.dtype)
        for start in range(0, q.shape[2], _QUERIES):
            rows = slice(start, start + _QUERIES)
            seen = sees(rows)
            logits = (q[:, :, rows] @ keys[..., : seen.shape[-1]]).masked_fill_(~seen, -math.inf)
            self._found.append(logits.amax(3).mT.float() * (scale or q.shape[-1] ** -0.5))
