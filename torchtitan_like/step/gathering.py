"""Decides when FSDP gathers weights and reduces gradients, over the microbatches of a step without a pipeline."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from torchtitan_like.config import JobConfig
from torchtitan_like.model.names import local
from torchtitan_like.parallel.data_parallel import fsdp_modules
from torchtitan_like.parallel.rules import keeps_casts, may_stay_gathered
from torchtitan_like.runtime.device import memory_use
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.torch_private.fsdp import reshards_after_forward
from torchtitan_like.step.microbatch import Microbatch

USABLE = 0.85
"""The share of a GPU's memory that may be filled by choice. The rest is for gaps, and for steps that need more."""


class Gathering:
    """A step with microbatches of a new shape shows how much memory they need.

    If the gathered weights fit beside that on every rank, later steps gather them once for all their microbatches.
    """

    def __init__(self, parts: list[nn.Module], dims: ParallelDims, config: JobConfig) -> None:
        self.dims, self.modules = dims, fsdp_modules(parts)
        self.only_casts = keeps_casts(dims, config)
        self.may_stay = may_stay_gathered(dims, config) and memory_use(dims.device).capacity > 0
        self.resharding = [module for module in self.modules if reshards_after_forward(module)]
        self.gathered_bytes = dims.compute_dtype.itemsize * sum(
            _gathered_size(p) for m in parts for p in m.parameters()
        )
        self.stays = False
        self._shape: Any = None
        self._in_use_before: int | None = None  # At the start of the step that is measured.

    def each(self, microbatches: Sequence[Microbatch], train: bool) -> Iterator[Microbatch]:
        """Yields the microbatches, and sets FSDP for each in turn."""
        if train and self.may_stay:
            self._choose((microbatches[0].tokens.shape, len(microbatches) > 1))
        for microbatch in microbatches:
            is_last = microbatch is microbatches[-1]
            for module in self.modules:
                if self.dims.dp_replicate > 1:  # Once a step will do.
                    module.set_requires_all_reduce(is_last, recurse=False)
                if train and self.only_casts:
                    module.set_requires_gradient_sync(is_last, recurse=False)
                if train and (self.only_casts or self.stays):
                    module.set_reshard_after_backward(is_last, recurse=False)
            yield microbatch

    def _choose(self, shape: tuple[torch.Size, bool]) -> None:
        if shape != self._shape:
            self._set(stays=False)
            self._shape, has_several = shape, shape[1]
            self._in_use_before = memory_use(self.dims.device).in_use if has_several else None
        elif self._in_use_before is not None:
            use = memory_use(self.dims.device)
            new_state = max(0, use.in_use - self._in_use_before)  # An optimizer makes its state in the first update.
            self._set(self._on_all_ranks(use.peak + new_state + self.gathered_bytes <= USABLE * use.capacity))
            self._in_use_before = None

    def _on_all_ranks(self, holds: bool) -> bool:
        """The ranks vote on the host if they have a backend for it, which spares a wait for the device."""
        vote = torch.tensor(int(holds), device="cpu" if "cpu" in dist.get_backend_config() else self.dims.device)
        return bool(self.dims.all_reduce(vote, "world", op=dist.ReduceOp.MIN))

    def _set(self, stays: bool) -> None:
        if stays != self.stays:
            self.stays = stays
            for module in self.resharding:
                module.set_reshard_after_forward(not stays, recurse=False)


def _gathered_size(parameter: nn.Parameter) -> int:
    """Returns a weight's elements once FSDP has gathered it. Tensor and expert parallel leave it split."""
    if not isinstance(parameter, DTensor):
        return 0
    sizes = dict(zip(parameter.device_mesh.mesh_dim_names or (), parameter.device_mesh.shape, strict=False))
    return local(parameter.detach()).numel() * sizes.get("fsdp", sizes.get("efsdp", 1))
