"""Running a model's own `forward` as a pipeline stage, or with the loss inside it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import blocks_of, find_module, sharding_of
from torchtitan_like.objective.chunked import chunked_loss
from torchtitan_like.objective.fused import ends_in_plain_linear, fused_loss
from torchtitan_like.objective.losses import CrossEntropy
from torchtitan_like.parallel.tensor import GatheringHead
from torchtitan_like.runtime.torch_private import is_real


class Stage:
    """Takes over a model's `embed`, `head` and `forward`, so that no second copy of `forward` can drift from it.

    Past the first stage, `embed` returns the hidden state that came in; before the last, `head` returns its input.
    Given `labels`, the model returns the loss, computed inside `forward`, while FSDP has the head's weights gathered.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Any,
        first: bool = True,
        last: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.loss_fn, self.last, self.dtype = loss_fn, last, dtype
        self.name = type(model).__name__
        self.own_forward = model.forward
        self.own_head: Any = model.head
        self.by_chunk = _can_chunk(model)
        sharding = sharding_of(model)
        self.output: Any = find_module(model, sharding.output) if sharding else None
        self.fuses: bool | None = None
        self.call: dict[str, Any] = {}
        vars(model).update(forward=self.forward, head=self.head, stage=self)
        if not first:
            vars(model)["embed"] = lambda *args, **kwargs: self.call["hidden"]

    def forward(
        self,
        x: Tensor,
        *args: Any,
        tokens: Tensor | None = None,
        labels: Tensor | None = None,
        loss_weights: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        self.call = {"hidden": x, "labels": labels, "weights": loss_weights}
        try:
            result = self.own_forward(x if tokens is None else tokens, *args, **kwargs)
            if result is not self.call.get("result"):
                raise ConfigError(
                    f"{self.name}.forward must return self.head(hidden) as it is; move the rest into head"
                )
            return self.call["result"]
        finally:
            self.call = {}

    def head(self, hidden: Tensor) -> Tensor:
        labels, weights, head = self.call.get("labels"), self.call.get("weights"), self.own_head
        if not self.last:
            # The schedule expects a new tensor that needs a gradient, even of a stage with all weights frozen.
            result = hidden.to(self.dtype, copy=True)
            result = result if result.requires_grad else result.requires_grad_(torch.is_grad_enabled()).clone()
        elif labels is None:
            result = head(hidden)
        elif not self.by_chunk:
            result = self.loss_fn(head(hidden), labels, weights)
        elif isinstance(head, GatheringHead):
            result = chunked_loss(head.head, self.loss_fn, head.gather(hidden), labels, weights)
        elif self._can_fuse(hidden):
            result = fused_loss(
                head, self.output, hidden, labels, self.loss_fn.scale * (1 if weights is None else weights)
            )
        else:
            result = chunked_loss(head, self.loss_fn, hidden, labels, weights)
        self.call["result"] = result
        return result

    def _can_fuse(self, hidden: Tensor) -> bool:
        if not (hidden.is_cpu and is_real(hidden) and torch.is_grad_enabled()):
            return False
        if self.fuses is None:
            stock = type(getattr(self.loss_fn, "loss_fn", None)) is CrossEntropy and not self.loss_fn.loss_fn.z_loss
            self.fuses = stock and ends_in_plain_linear(self.own_head, self.output, hidden)
        return self.fuses


def _can_chunk(model: nn.Module) -> bool:
    """Not if a spec's own `parallelize_fn` gave the head collectives, which expect one whole call per step."""
    in_blocks = {module for block in blocks_of(model).values() for module in block.modules()}
    if any(isinstance(m, FSDPModule) for m in model.modules() if m is not model and m not in in_blocks):
        return False
    meshes = [p.device_mesh for p in model.parameters() if isinstance(p, DTensor)]
    return isinstance(model.head, GatheringHead) or not any("tp" in (mesh.mesh_dim_names or ()) for mesh in meshes)
