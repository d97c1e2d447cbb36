"""Linear layers and embeddings whose backward pass adds straight into a weight's float32 gradient.

Autograd would write each microbatch's gradient in bfloat16, widen it, and only then add it to the sum.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.model.info import ModelInfo
from torchtitan_like.nn.kernels import kernels_for
from torchtitan_like.parallel.gradient_sum import GradientSum, sum_of


class SummingLayers:
    def __init__(self, model: nn.Module) -> None:
        self.layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Embedding)]
        # The head's layers keep their class, because the chunked loss asks autograd for their gradients.
        blocks = ModelInfo(model).all_blocks.values()
        linears = [module for block in blocks for module in block.modules() if type(module) is nn.Linear]
        self.classes: dict[nn.Module, type] = dict.fromkeys(linears, _SummingLinear)
        self.classes |= dict.fromkeys(filter(_is_plain_embedding, self.layers), _SummingEmbedding)

    @contextmanager
    def adding_to(self, sums: Mapping[Tensor, GradientSum]) -> Iterator[None]:
        """For a while, each layer whose weight has one of the sums adds its gradient there."""
        before = {layer: type(layer) for layer in self.layers if layer.weight in sums}
        try:
            for layer, cls in before.items():
                vars(layer)["gradient_sum"] = sums[layer.weight].allocated()
                layer.__class__ = self.classes.get(layer, cls)
            yield
        finally:
            for layer, cls in before.items():
                vars(layer).pop("gradient_sum", None)
                layer.__class__ = cls


def _is_plain_embedding(module: nn.Module) -> bool:
    return type(module) is nn.Embedding and not (module.max_norm or module.scale_grad_by_freq or module.sparse)


class _SummingLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        gradient = sum_of(self)
        if gradient is None:
            return F.linear(input, self.weight, self.bias)
        rows, device = input.reshape(-1, self.in_features), input.device.type
        if torch.is_autocast_enabled(device):
            rows = rows.to(torch.get_autocast_dtype(device))
        out = _Product.apply(rows, self.weight, gradient.total, gradient.has_begun)
        out = out.reshape(*input.shape[:-1], self.out_features)
        return out if self.bias is None else out + self.bias.to(out.dtype)


class _SummingEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        gradient = sum_of(self)
        if gradient is None:
            return F.embedding(input, self.weight, self.padding_idx)
        return _Lookup.apply(input, self.weight, self.padding_idx, gradient.total, gradient.has_begun)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, total: Tensor, has_begun: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, total, has_begun)
        return _times(x, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, total, has_begun = ctx.saved_tensors
        torch.ops.torchtitan_like.sum_product(total, has_begun, gradient, x)
        return _times(gradient, weight) if ctx.needs_input_grad[0] else None, None, None, None


def _times(rows: Tensor, weight: Tensor) -> Tensor:
    """Their product, in the precision of the rows."""
    if rows.dtype != weight.dtype and (own := kernels_for(rows.device).replacement("rounded_product", rows)):
        return own(rows, weight)
    return rows @ weight.to(rows.dtype)


class _Lookup(torch.autograd.Function):
    """Only the rows that were looked up are touched, where autograd would make a gradient for the whole table."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, total: Tensor, has_begun: Tensor) -> Tensor:
        ctx.save_for_backward(ids, total, has_begun)
        ctx.padding = padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ids, total, has_begun = ctx.saved_tensors
        if ctx.padding is not None:
            gradient = gradient.masked_fill((ids == ctx.padding)[..., None], 0)
        torch.ops.torchtitan_like.sum_rows(total, has_begun, ids.flatten(), gradient.reshape(-1, gradient.shape[-1]))
        return None, None, None, None, None
