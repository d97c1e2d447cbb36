"""`SplitModel` is this rank's piece of a model. It takes microbatches through its stages."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from torchtitan_like.parallel.data_parallel import fsdp_modules
from torchtitan_like.parallel.parallelize import casts_of, layout_of
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.step.microbatch import Microbatch, MicrobatchResult, Readout
from torchtitan_like.step.stage import Stage


@dataclass
class SplitModel:
    """This class is for a model without a pipeline, which is one stage. `pipelined.py` has the others."""

    parts: list[nn.Module]
    dims: ParallelDims
    stages: Sequence[Stage]
    """One for each part. A spec's own schedule calls the parts itself, and needs none."""
    schedule: Any = None
    has_first_stage: bool = True
    has_last_stage: bool = True
    has_own_schedule: ClassVar[bool] = False
    """Whether the spec has built a pipeline without our `pipeline`."""

    def __post_init__(self) -> None:
        self.sharded = fsdp_modules(self.parts)
        self.casts = casts_of(self.parts[0])

    @property
    def has_own_split(self) -> bool:
        """Whether the spec has split the model without our `parallelize`."""
        return any(layout_of(part) != self.dims.layout for part in self.parts)

    def autocast(self) -> torch.autocast:
        """Mixed precision, unless FSDP already casts the weights as it gathers them."""
        enabled = self.dims.compute_dtype != torch.float32 and not self.sharded
        return torch.autocast(self.dims.device.type, torch.bfloat16, enabled=enabled)

    def cut(self, rows: Microbatch) -> list[Microbatch]:
        """Cuts the rows of one pass into what `run` takes. Only our pipeline takes several microbatches at once."""
        return [rows]

    def run(self, microbatches: list[Microbatch], readout: Readout, train: bool) -> list[MicrobatchResult]:
        """Makes one pass: forward, and with `train` backward. A rank without the last stage gets no results."""
        with nullcontext() if self.casts and self.casts.replaces_autocast else self.autocast():
            loss, result = self.stages[0].run(microbatches[0], readout)
        if train:
            loss.backward()
        assert result is not None
        return [result]
