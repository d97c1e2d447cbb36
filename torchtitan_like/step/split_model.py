"""`SplitModel` is this rank's piece of a model. It takes microbatches through its stages, pipelined or not."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from torchtitan_like.errors import ConfigError
from torchtitan_like.parallel.casts import casts_of
from torchtitan_like.parallel.fsdp import fsdp_modules
from torchtitan_like.parallel.parallelize import layout_of
from torchtitan_like.parallel.pipeline import Pipeline
from torchtitan_like.protocols import PipelineSchedule
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.step.microbatch import Microbatch, MicrobatchResult, Readout
from torchtitan_like.step.objective.terms import MAIN
from torchtitan_like.step.stage import Stage


class ScheduleLoss:
    """The `loss_fn` that a spec's own `pipelining_fn` gives to a schedule of torch.

    The schedule calls it with nothing but predictions and labels. So here, and only here, the rest of a microbatch
    waits in an attribute while the schedule runs.
    """

    def __init__(self, readout: Readout) -> None:
        self._readout, self._microbatch = readout, Microbatch({}, {})
        self._results: list[MicrobatchResult] | None = None

    def __call__(self, predictions: Tensor, labels: Tensor) -> Tensor:
        result = self._readout.of_predictions(predictions, replace(self._microbatch, labels={MAIN: labels}))
        if self._results is not None:
            self._results.append(replace(result, loss=result.loss.detach()))
        return result.loss

    @contextmanager
    def serving(self, microbatch: Microbatch, readout: Readout) -> Iterator[list[MicrobatchResult]]:
        """Yields a list that gets the result of each call."""
        before = self._readout, self._microbatch, self._results
        self._readout, self._microbatch, self._results = readout, microbatch, []
        try:
            yield self._results
        finally:
            self._readout, self._microbatch, self._results = before


@dataclass
class SplitModel:
    parts: list[nn.Module]
    dims: ParallelDims
    stages: Sequence[Stage]
    """One for each part. A spec's own schedule calls the parts itself, and needs none."""
    schedule: PipelineSchedule | None = None
    has_first_stage: bool = True
    has_last_stage: bool = True
    schedule_loss: ScheduleLoss | None = None

    def __post_init__(self) -> None:
        self.sharded = fsdp_modules(self.parts)
        self.casts = casts_of(self.parts[0])

    @property
    def has_own_split(self) -> bool:
        """Whether the spec has split the model without our `parallelize`."""
        return any(layout_of(part) != self.dims.layout for part in self.parts)

    @property
    def has_own_schedule(self) -> bool:
        """Whether the spec has built a pipeline without our `pipeline`."""
        return self.schedule is not None and not isinstance(self.schedule, Pipeline)

    def autocast(self) -> torch.autocast:
        """Mixed precision, unless FSDP already casts the weights as it gathers them."""
        enabled = self.dims.compute_dtype != torch.float32 and not self.sharded
        return torch.autocast(self.dims.device.type, torch.bfloat16, enabled=enabled)

    def cut(self, rows: Microbatch) -> list[Microbatch]:
        """Cuts the rows of one pass into what `run` takes. Only our pipeline takes several microbatches at once."""
        return rows.split(self.schedule.microbatch_size) if isinstance(self.schedule, Pipeline) else [rows]

    def run(self, microbatches: list[Microbatch], readout: Readout, train: bool) -> list[MicrobatchResult]:
        """Makes one pass: forward, and with `train` backward. A rank without the last stage gets no results."""
        if self.schedule is None:
            return self._run_whole(microbatches[0], readout, train)
        with self.autocast():
            if isinstance(self.schedule, Pipeline):
                return self._run_pipeline(self.schedule, microbatches, readout, train)
            return self._run_own_schedule(self.schedule, microbatches[0], readout, train)

    def _run_whole(self, microbatch: Microbatch, readout: Readout, train: bool) -> list[MicrobatchResult]:
        with nullcontext() if self.casts and self.casts.replaces_autocast else self.autocast():
            loss, result = self.stages[0].run(microbatch, readout)
        if train:
            loss.backward()
        assert result is not None
        return [result]

    def _run_pipeline(
        self, pipeline: Pipeline, microbatches: list[Microbatch], readout: Readout, train: bool
    ) -> list[MicrobatchResult]:
        stages = dict(zip(pipeline.parts, self.stages, strict=True))
        results: dict[int, MicrobatchResult] = {}

        def forward(stage: int, number: int, received: Tensor | None) -> Tensor:
            output, result = stages[stage].run(microbatches[number], readout, received)
            if result is not None:
                results[number] = result
            return output

        run = pipeline.step if train else pipeline.eval
        run(forward, microbatches[0].tokens.shape[1])
        return [results[number] for number in sorted(results)]

    def _run_own_schedule(
        self, schedule: PipelineSchedule, rows: Microbatch, readout: Readout, train: bool
    ) -> list[MicrobatchResult]:
        """It is called as torchtitan calls it, and cuts the rows into microbatches by itself."""
        assert self.schedule_loss is not None
        if rows.weights is not None:
            raise ConfigError("batches with loss_weights need the default pipelining_fn, which hands them to the loss")
        losses: list[Tensor] = []
        tokens = [rows.tokens] if self.has_first_stage else []
        targets = {"target": rows.labels[MAIN], "losses": losses} if self.has_last_stage else {}
        with self.schedule_loss.serving(rows, readout) as results:
            run = schedule.step if train else schedule.eval
            run(*tokens, **rows.other_inputs, **targets, return_outputs=False)
        if len(results) < len(losses):
            raise ConfigError("the spec's pipelining_fn must give its schedule the loss_fn that it gets")
        # Any earlier calls were trials, in which torch found the shapes of the stages.
        results = results[len(results) - len(losses) :]
        return [replace(result, loss=loss.detach()) for result, loss in zip(results, losses, strict=True)]
