"""Mixed precision in a single process, where the gradients of a step's microbatches add up in float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from torchtitan_like.model.contract import offered
from torchtitan_like.parallel.gradient_sum import GradientSum
from torchtitan_like.parallel.summing import SummingLayers
from torchtitan_like.runtime.torch_private import has_gradient_hooks, own_parameters


class WeightCasts:
    """On a GPU: bfloat16 copies of the weights for a step. FSDP would copy each gradient three times more."""

    replaces_autocast = True

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.model, self.dtype, self.summing = model, dtype, SummingLayers(model)
        vars(model)["weight_casts"] = self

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
        hooks = [
            copies[weight].register_post_accumulate_grad_hook(partial(_move_gradient, sums[weight]))
            for weight in trained
        ]

        # A sum takes its memory before the forward pass. A single pass does better to take it as activations go.
        direct = {weight: total for weight, total in sums.items() if weight not in wide} if backward_passes > 1 else {}
        with self.summing.adding_to(direct):
            try:
                for table, name, weight in places:
                    table[name] = copies[weight]
                yield
            finally:
                for table, name, weight in places:
                    table[name] = weight
                for hook in hooks:  # Each closes a reference cycle, which would keep the copy and the gradient.
                    hook.remove()
        for weight in trained:
            weight.grad = sums[weight].result()


class CastsInProducts:
    """On a CPU with our own matrix products, under autocast: they round a weight as they read it, and need no copy."""

    replaces_autocast = False

    def __init__(self, model: nn.Module) -> None:
        self.summing = SummingLayers(model)
        vars(model)["weight_casts"] = self

    @contextmanager
    def in_use(self, backward_passes: int) -> Iterator[None]:
        weights = {layer.weight for layer in self.summing.layers} if backward_passes else set()
        trained = [x for x in weights if isinstance(x, nn.Parameter) and x.requires_grad and not has_gradient_hooks(x)]
        sums: dict[Tensor, GradientSum] = {weight: GradientSum(weight, weight) for weight in trained}
        for weight in trained:
            weight.grad = None  # Its sum has taken the earlier gradient.
        with self.summing.adding_to(sums):
            yield
        for weight in trained:
            _move_gradient(sums[weight], weight)  # What other uses of the weight have given.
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


def _move_gradient(total: GradientSum, copy: Tensor) -> None:
    if copy.grad is not None:
        total.add(copy.grad)
        copy.grad = None
