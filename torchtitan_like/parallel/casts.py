"""Mixed precision on a single GPU: bfloat16 copies of the weights for a step's passes, and float32 gradients.

FSDP would do the same on one rank, but it copies each gradient three times more. Here a linear layer's product adds
straight into the float32 sum.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.model.contract import offered
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.objective.sums import GradientSum, sum_of
from torchtitan_like.runtime.torch_private import own_parameters


@dataclass
class WeightCasts:
    model: nn.Module
    dtype: torch.dtype

    def __post_init__(self) -> None:
        # The head's layers stay as they are, because the chunked loss asks autograd for their gradients.
        blocks = ModelInfo(self.model).all_blocks.values()
        linears = [module for block in blocks for module in block.modules() if type(module) is nn.Linear]
        self.summing: dict[nn.Module, type] = dict.fromkeys(linears, _SummingLinear)
        self.summing |= dict.fromkeys(filter(_is_plain_embedding, self.model.modules()), _SummingEmbedding)
        vars(self.model)["weight_casts"] = self

    @contextmanager
    def in_use(self, backward_passes: int) -> Iterator[None]:
        """The model computes with copies of its weights. At the end, their gradients are the weights' own."""
        tables = [own_parameters(module) for module in self.model.modules()]
        places = [(table, name, weight) for table in tables for name, weight in table.items() if weight is not None]
        wide = float32_weights(self.model)
        copies = {
            weight: _copy(weight, weight.dtype if weight in wide else self.dtype) for weight in self.model.parameters()
        }
        trained = [weight for weight in copies if weight.requires_grad and backward_passes]
        sums: dict[Tensor, GradientSum] = {weight: GradientSum(weight, copies[weight]) for weight in trained}
        for weight in trained:
            copies[weight].register_post_accumulate_grad_hook(partial(_move_gradient, sums[weight]))

        # A sum takes its memory before the forward pass. A single pass does better to take it as activations go.
        layers = [module for module in self.model.modules() if isinstance(module, nn.Linear | nn.Embedding)]
        layers = [layer for layer in layers if layer.weight in sums and layer.weight not in wide]
        classes = {layer: type(layer) for layer in layers if backward_passes > 1}
        try:
            for layer, cls in classes.items():
                vars(layer)["gradient_sum"] = sums[layer.weight].allocated()
                layer.__class__ = self.summing.get(layer, cls)
            for table, name, weight in places:
                table[name] = copies[weight]
            yield
        finally:
            for table, name, weight in places:
                table[name] = weight
            for layer, cls in classes.items():
                vars(layer).pop("gradient_sum", None)
                layer.__class__ = cls
        for weight in trained:
            weight.grad = sums[weight].result()


def float32_weights(model: nn.Module) -> set[nn.Parameter]:
    """Those that mixed precision must not round, with what a plugin has added beside them."""
    found = set()
    for module in model.modules():
        if names := offered(module, "float32_parameters"):
            names = (*names, *offered(module, "added_parameters", ()))
            found |= {weight for name, weight in module.named_parameters(recurse=False) if name in names}
    return found


def _copy(weight: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
    values = weight.detach().to(dtype) if weight.is_floating_point() else weight.detach()
    return nn.Parameter(values, weight.requires_grad)


def casts_of(model: nn.Module) -> WeightCasts | None:
    return vars(model).get("weight_casts")


def _move_gradient(total: GradientSum, copy: Tensor) -> None:
    if copy.grad is not None:
        total.add(copy.grad)
        copy.grad = None


def _is_plain_embedding(module: nn.Module) -> bool:
    return type(module) is nn.Embedding and not (module.max_norm or module.scale_grad_by_freq or module.sparse)


class _SummingLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        gradient = sum_of(self)
        if gradient is None:
            return F.linear(input, self.weight, self.bias)
        rows = input.reshape(-1, self.in_features)
        out = _Product.apply(rows, self.weight, gradient.total, gradient.has_begun)
        out = out.reshape(*input.shape[:-1], self.out_features)
        return out if self.bias is None else out + self.bias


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
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, total, has_begun = ctx.saved_tensors
        torch.ops.torchtitan_like.sum_product(total, has_begun, gradient, x)
        return gradient @ weight if ctx.needs_input_grad[0] else None, None, None, None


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
