"""What a step needs for images, of which a rank, a microbatch or the whole step may have none.

The encoder stays in the model's root FSDP group, so however often it runs, no collective comes of it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.nn.images import Images
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.torch_private import stored_parameter
from torchtitan_like.step.split_model import SplitModel
from torchtitan_like.step.stage import StageWithEnds


class EncoderGradients:
    """Ranks can add up gradients only if all have them for the same weights. So one that no image reached gets zeros.

    If no image of the whole step has reached it, they are taken away again, and the optimizer leaves the weight alone.
    """

    def __init__(self, model: SplitModel) -> None:
        info, self.dims = ModelInfo(model.parts[0]), model.dims
        modules = {name: module for name, module in info.modules.items() if info.encodes_images(name)}
        stages = [getattr(stage, "inner", stage) for stage in model.stages]
        if not info.image_encoder:
            raise ConfigError(f"the data has images, and {info.name} has no image_encoder; see docs/images.md")
        if not stages or not all(isinstance(stage, StageWithEnds) for stage in stages):
            raise ConfigError(
                f"images need {info.name} to have `embed` and `head`, the default pipelining_fn, and a parallelize_fn "
                "that returns the model itself"
            )
        if sharded := [name for name, module in modules.items() if isinstance(module, FSDPModule)]:
            raise ConfigError(
                f"the spec's parallelize_fn shards {sharded[0]} by itself, which would hang on a rank without images; "
                "leave the image encoder to the model's root group"
            )
        self._places = [
            (module, key, parameter)
            for name, module in info.modules.items()
            for key, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad and info.encodes_images(f"{name}.{key}".lstrip("."))
        ]
        self._reached = [False] * len(self._places)

    def embed(self, embed: Callable[[], Tensor]) -> Tensor:
        """Returns `embed()`, whose backward pass now gives a gradient to each of the encoder's weights."""
        if not (self._places and torch.is_grad_enabled()):
            return embed()
        # Autograd runs the earliest node last. So every rank's gradients are complete in the same order.
        is_reached: list[bool] = []
        zero = _ZeroGradients.apply(is_reached, *(getattr(module, key) for module, key, _ in self._places))
        hidden = embed()
        leaves = leaves_of(hidden)
        is_reached += [stored_parameter(module, key) in leaves for module, key, _ in self._places]
        self._reached = [before or now for before, now in zip(self._reached, is_reached, strict=True)]
        return hidden + zero

    def finish(self, images: Images) -> int:
        """Ends a step on all ranks together. Returns the number of pixel values in its global batch."""
        has_host_backend = not dist.is_initialized() or "cpu" in dist.get_backend_config()
        own = torch.tensor([images.n_values, *self._reached], device="cpu" if has_host_backend else self.dims.device)
        n_values, *reached = self.dims.all_reduce(own, "batch").tolist()
        for (_, _, parameter), ranks in zip(self._places, reached, strict=True):
            if not ranks:
                parameter.grad = None
        self._reached = [False] * len(self._places)
        return n_values


class _ZeroGradients(torch.autograd.Function):
    """Returns a zero that depends on the weights. `is_reached` says, by the backward pass, which need no zeros."""

    @staticmethod
    def forward(ctx: Any, is_reached: list[bool], *weights: Tensor) -> Tensor:
        ctx.is_reached, ctx.kinds = is_reached, [(weight.shape, weight.dtype) for weight in weights]
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kinds = zip(ctx.kinds, ctx.is_reached, strict=True)
        return None, *(None if has else gradient.new_zeros(shape, dtype=dtype) for (shape, dtype), has in kinds)


def leaves_of(result: Tensor) -> set[Tensor]:
    """Returns the tensors to which a backward pass from the result would give a gradient."""
    unseen, nodes = [result.grad_fn], set[Any]()
    while unseen:
        if (node := unseen.pop()) is not None and node not in nodes:
            nodes.add(node)
            unseen += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in nodes if hasattr(node, "variable")}


def dealt_images(images: Images, deal: Callable[[Tensor], Tensor], dims: ParallelDims) -> Images:
    """Moves each sample's images as `deal` moves the rows of a tensor. They travel as one row of bytes."""
    encoded = [save({name: x.contiguous() for name, x in each.items()}) if each else b"" for each in images.samples]
    lengths = torch.tensor([len(each) for each in encoded], device=dims.device)
    width = int(dims.all_reduce(lengths.max(), "batch", op=dist.ReduceOp.MAX))
    if not width:
        return Images([{}] * len(deal(lengths)))
    rows = bytearray().join(each.ljust(width, b"\0") for each in encoded)
    table = deal(torch.frombuffer(rows, dtype=torch.uint8).view(-1, width).to(dims.device)).cpu()
    received = zip(table.numpy(), deal(lengths).tolist(), strict=True)
    return Images(load(row[:length].tobytes()) if length else {} for row, length in received).to(dims.device)
