"""What a model's image encoder costs, measured with its `image_example` on a cheap copy."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchtitan_like.model.cheap_copy import FewRows, cheap_copy, zeros_for_buffers
from torchtitan_like.model.contract import offered
from torchtitan_like.model.counting import product_of
from torchtitan_like.model.ends import call, shadowing
from torchtitan_like.model.frozen_flops import GradientTracker
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.model.probe_model import CPU_DEVICE
from torchtitan_like.nn.images import Images
from torchtitan_like.nn.kernels import CPUKernels, on_cpu_tensors
from torchtitan_like.runtime.device import seeded

_KEYS = 64


@dataclass
class ImageCost:
    """Of the example image. Another is taken to cost in proportion to its pixel values."""

    tokens: int = 0
    pixel_values: int = 0
    flops: int = 0
    """Forward and backward, as if the weights and the pixels all needed gradients."""
    needed_flops: int = 0
    """Without the gradients that nothing needs."""
    kept: int = 0
    """The elements that the backward pass needs."""
    kept_if_recomputed: int = 0
    """Those outside the encoder's blocks, the inputs of those, and all of one of them."""

    def flops_of(self, pixel_values: int) -> int:
        return self.needed_flops * pixel_values // max(1, self.pixel_values)


_COSTS: WeakKeyDictionary[nn.Module, ImageCost] = WeakKeyDictionary()


def image_cost(blueprint: nn.Module) -> ImageCost:
    """A model without an `image_example` counts nothing."""
    if blueprint not in _COSTS:
        has_example = ModelInfo(blueprint).image_encoder and offered(blueprint, "image_example")
        with seeded(0, CPU_DEVICE), on_cpu_tensors(CPUKernels()), torch.enable_grad():
            _COSTS[blueprint] = _measure(blueprint) if has_example else ImageCost()
    return _COSTS[blueprint]


class FewKeys(TorchDispatchMode):
    """Under it, attention within a large image reads only its first keys, and so takes a moment."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        is_causal = (len(args) > 4 and args[4]) or kwargs.get("is_causal")
        if "scaled_dot_product" in func.__name__ and args[1].shape[-2] > 4 * _KEYS and not is_causal:
            args = args[0], args[1][..., :_KEYS, :], args[2][..., :_KEYS, :], *args[3:]
            if kwargs.get("attn_mask") is not None:
                kwargs["attn_mask"] = kwargs["attn_mask"][..., :_KEYS]
        return func(*args, **kwargs)


class _Embedded(Exception):
    pass


def _measure(blueprint: nn.Module) -> ImageCost:
    ids, token_inputs, tensors = offered(blueprint, "image_example")()
    info, images = ModelInfo(cheap_copy(blueprint, zeros_for_buffers(blueprint))[0]), Images([tensors])
    for name, weight in info.model.named_parameters():
        weight.requires_grad_(weight.is_floating_point() and info.encodes_images(name))
    inputs: dict[str, Any] = {name: x[None] for name, x in token_inputs.items()}
    inputs |= {"input": torch.tensor([ids]), "images": images}
    meter = _Meter(ImageCost(len(ids), images.n_values), info, GradientTracker(blueprint, info.model))

    def only_embed(embed: Callable[[], Tensor]) -> Tensor:
        embed()
        raise _Embedded

    try:
        with FewRows(), FewKeys(), meter.watching():
            call(info.model, inputs, only_embed, lambda head, hidden: hidden)
    except _Embedded:
        meter.cost.kept_if_recomputed += meter.cost.kept + meter.largest_block
    return meter.cost


class _Meter(TorchDispatchMode):
    """Counts within the encoder. A block with the shapes of an earlier one does not run, and counts as that did."""

    def __init__(self, cost: ImageCost, info: ModelInfo, gradients: GradientTracker) -> None:
        super().__init__()
        self.gradients = gradients
        self.cost, self.info, self.depth, self.largest_block = cost, info, 0, 0
        self._weights = {weight.untyped_storage().data_ptr() for weight in info.model.parameters()}
        self._saved: dict[int, Tensor] = {}
        self._blocks: dict[Any, tuple[Any, int, int, int]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        modules = {name: module for name, module in self.info.modules.items() if self.info.encodes_images(name)}
        lists = [module for module in modules.values() if isinstance(module, nn.ModuleList)]
        nested = {inner for members in lists for block in members for inner in block.modules()}
        blocks = {block for members in lists if members not in nested for block in members}
        with ExitStack() as stack, torch.autograd.graph.saved_tensors_hooks(self._save, lambda x: x), self:
            for module in modules.values():
                forward = partial(self._inside, module.forward)
                if module in blocks:
                    forward = partial(self._block, module, forward)
                stack.enter_context(shadowing(module, forward=forward))
            yield

    def _inside(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.depth += 1
        result = forward(*args, **kwargs)
        self.depth -= 1
        return result

    def _block(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        cost, given = self.cost, [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        kind = type(block), *((x.shape, self.gradients.is_needed(x)) for x in (*given, *block.parameters()))
        if kind in self._blocks:
            result, flops, needed, kept = self._blocks[kind]
            cost.flops, cost.needed_flops, cost.kept = cost.flops + flops, cost.needed_flops + needed, cost.kept + kept
        else:
            before = replace(cost)
            result = forward(*args, **kwargs)
            kept = cost.kept - before.kept
            self._blocks[kind] = result, cost.flops - before.flops, cost.needed_flops - before.needed_flops, kept
        cost.kept_if_recomputed += sum(x.numel() for x in given[:1]) - kept
        self.largest_block = max(self.largest_block, kept)
        return result

    def _save(self, x: Tensor) -> Tensor:
        place = x.untyped_storage().data_ptr()
        if self.depth and place not in self._weights and place not in self._saved:
            self._saved[place] = x.detach()
            self.cost.kept += x.untyped_storage().nbytes() // x.element_size()
        return x.detach()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        flops, factors = product_of(func, args, result)
        if self.depth and factors:
            self.cost.flops += flops
            self.cost.needed_flops += round(flops * self.gradients.share_of(factors))
        self.gradients.follow((args, kwargs), result)
        return result
