"""A `SplitModel` whose stages a schedule runs: that of our `pipelining_fn`, or that of a spec's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import ClassVar

from torch import Tensor

from torchtitan_like.errors import ConfigError
from torchtitan_like.parallel.pipeline import Pipeline
from torchtitan_like.protocols import PipelineSchedule
from torchtitan_like.step.microbatch import Microbatch, MicrobatchResult, Readout
from torchtitan_like.step.objective.terms import MAIN
from torchtitan_like.step.split_model import SplitModel


@dataclass
class PipelinedModel(SplitModel):
    schedule: Pipeline

    def cut(self, rows: Microbatch) -> list[Microbatch]:
        return rows.split(self.schedule.microbatch_size)

    def run(self, microbatches: list[Microbatch], readout: Readout, train: bool) -> list[MicrobatchResult]:
        stages = dict(zip(self.schedule.parts, self.stages, strict=True))
        results: dict[int, MicrobatchResult] = {}

        def forward(stage: int, number: int, received: Tensor | None) -> Tensor:
            output, result = stages[stage].run(microbatches[number], readout, received)
            if result is not None:
                results[number] = result
            return output

        run = self.schedule.step if train else self.schedule.eval
        with self.autocast():
            run(forward, microbatches[0].tokens.shape[1])
        return [results[number] for number in sorted(results)]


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
class OwnScheduleModel(SplitModel):
    """A spec's own schedule is called as torchtitan calls it, and cuts the rows into microbatches by itself."""

    schedule: PipelineSchedule
    loss_fn: ScheduleLoss = field(kw_only=True)
    has_own_schedule: ClassVar[bool] = True

    def run(self, microbatches: list[Microbatch], readout: Readout, train: bool) -> list[MicrobatchResult]:
        (rows,) = microbatches
        if rows.weights is not None:
            raise ConfigError("batches with loss_weights need the default pipelining_fn, which hands them to the loss")
        losses: list[Tensor] = []
        tokens = [rows.tokens] if self.has_first_stage else []
        targets = {"target": rows.labels[MAIN], "losses": losses} if self.has_last_stage else {}
        with self.autocast(), self.loss_fn.serving(rows, readout) as results:
            run = self.schedule.step if train else self.schedule.eval
            run(*tokens, **rows.other_inputs, **targets, return_outputs=False)
        if len(results) < len(losses):
            raise ConfigError("the spec's pipelining_fn must give its schedule the loss_fn that it gets")
        # Any earlier calls were trials, in which torch found the shapes of the stages.
        results = results[len(results) - len(losses) :]
        return [replace(result, loss=loss.detach()) for result, loss in zip(results, losses, strict=True)]
