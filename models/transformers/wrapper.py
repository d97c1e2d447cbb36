"""A model of the library behind our contract, under its own parameter names."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchtitan_like.model.info import Absent
from torchtitan_like.models.transformers import attention
from torchtitan_like.models.transformers.cuts import Cuts
from torchtitan_like.models.transformers.layers import CalledBlock, RouterLoss, mix_in
from torchtitan_like.models.transformers.library import set_implementation
from torchtitan_like.nn import Ends, KVCache, Masking

_WHOLE_MODEL = Ends()


@dataclass
class Wrapping:
    """How one architecture is run. `survey.py` finds the best that gives the library's own logits."""

    cuts: Cuts
    own_attention: bool = False
    always_native: bool = False
    """See `AttentionPass`."""
    windows: tuple[int | None, ...] = ()
    trains: bool = True
    """Whether the model may be in training mode."""
    balance: RouterLoss | None = None

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def our_name(name: str) -> str:
    """The contract has methods of these names, so a submodule cannot."""
    top, dot, rest = name.partition(".")
    return f"{top}_{dot}{rest}" if top in ("embed", "head") else name


class WrappedModel(nn.Module):
    inner: Any
    """The library's model. It is no submodule, but the two share their tables of those."""

    def __init__(self, inner: Any, wrapping: Wrapping) -> None:
        super().__init__()
        vars(self).update({table: vars(inner)[table] for table in ("_modules", "_parameters", "_buffers")}, inner=inner)
        vars(self)["_non_persistent_buffers_set"] = inner._non_persistent_buffers_set
        for name in [name for name in self._modules if our_name(name) != name]:
            self._modules[our_name(name)] = vars(inner)[name] = self._modules.pop(name)
        self.native, self.native_function = inner.config._attn_implementation, attention.native_function(inner)
        self.wrap(wrapping)

    def wrap(self, wrapping: Wrapping) -> None:
        self.wrapping, self.masking = wrapping, Masking(windows=wrapping.windows)
        set_implementation(self.inner, "attn", attention.NAME if wrapping.own_attention else self.native)
        for block in self._blocks():
            if not isinstance(block, CalledBlock):
                mix_in(block, CalledBlock)
        self.train()

    def _blocks(self) -> Any:
        return self.get_submodule(self.wrapping.cuts.body) if self.wrapping.cuts.has_blocks else ()

    def train(self, mode: bool = True) -> Self:
        super().train(mode and self.wrapping.trains)
        self.inner.training, self.training = self.training, mode
        return self

    def embed(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        if tokens.is_meta:  # A pipeline asks for the shape so, and the library's `forward` reads values.
            return tokens.new_empty(*tokens.shape, *self.wrapping.cuts.token_shape, dtype=torch.float32)
        return self.wrapping.cuts.embed(self.inner, tokens, positions)

    def head(self, hidden: Tensor) -> Tensor:
        return self.wrapping.cuts.head(self.inner, hidden)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        document_ids: Tensor | None = None,
        cache: KVCache | None = None,
        sample_weights: Tensor | None = None,
        ends: Ends = _WHOLE_MODEL,
    ) -> Tensor:
        if cache is not None:
            return self._with_cache(tokens, cache)
        cuts = self.wrapping.cuts
        if not cuts.has_blocks:
            return ends.leave(self.head, self.with_masks(cuts.body_output, tokens, positions, document_ids))
        hidden = ends.enter(self.embed, tokens, positions)
        calls = self.block_calls(tokens, positions, document_ids, hidden)
        return ends.leave(self.head, self._through_blocks(hidden, calls, sample_weights))

    def block_calls(
        self, tokens: Tensor, positions: Tensor | None, document_ids: Tensor | None, hidden: Tensor, **given: Any
    ) -> dict[int, Any]:
        if tokens.is_meta or not self._has_blocks_here():
            return dict.fromkeys(self.wrapping.cuts.results)
        return self.with_masks(self.wrapping.cuts.calls, tokens, positions, document_ids, like=hidden, **given)

    def _has_blocks_here(self) -> bool:
        return not all(isinstance(block, Absent) for block in self._blocks())

    def _through_blocks(self, hidden: Tensor, calls: dict[int, Any], sample_weights: Tensor | None) -> Tensor:
        blocks, balance = self._blocks(), self.wrapping.balance
        for number, call in calls.items():  # The blocks of other pipeline stages hand the hidden state on untouched.
            if call and balance and sample_weights is not None:
                call.balance = balance, self.expert_load, sample_weights
            hidden = blocks[number](hidden, call)
        return hidden

    def with_masks(
        self,
        run: Callable[..., Any],
        tokens: Tensor,
        positions: Tensor | None,
        documents: Tensor | None,
        by_index: bool = False,
        **more: Any,
    ) -> Any:
        native: Any = self.native_function
        attend, always_native = self.masking(tokens, documents), self.wrapping.always_native
        of_pass = attention.AttentionPass(attend, tokens, positions, native, always_native, by_index)
        with attention.building_masks(of_pass):
            return run(self.inner, tokens, positions, **more)

    def _with_cache(self, tokens: Tensor, cache: KVCache, **given: Tensor) -> Tensor:
        """The library's own attention and cache, whatever the model calls that."""
        state = vars(cache).setdefault("state", {})
        with self._with_native_attention():
            output = self.inner(input_ids=tokens, use_cache=True, **state, **given)
        state |= {name: output[name] for name in inspect.signature(self.inner.forward).parameters if name in output}
        cache.length += tokens.shape[1]
        return output.logits

    @contextmanager
    def _with_native_attention(self) -> Iterator[None]:
        implementation = self.inner.config._attn_implementation
        set_implementation(self.inner, "attn", self.native)
        try:
            yield
        finally:
            set_implementation(self.inner, "attn", implementation)
