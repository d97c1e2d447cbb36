"""Validation: loss and bits per byte on held-out data, for each source and for all together."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.capabilities import declares
from torchtitan_like.config import JobConfig
from torchtitan_like.console import Dispensable, quiet
from torchtitan_like.data import ValidationSet, open_validation_sets
from torchtitan_like.data.batches import Transform
from torchtitan_like.metrics import log_figures
from torchtitan_like.protocols import MetricsProcessor, ValidationContext, Validator
from torchtitan_like.runtime import world
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.step.batches import denominator
from torchtitan_like.step.runner import Runner

if TYPE_CHECKING:
    from torchtitan_like.data.dataset import Rows
    from torchtitan_like.step.tasks import OpenTask


def evaluate_sets(
    runner: Runner, sets: Sequence[ValidationSet], dims: ParallelDims, transform: Transform | None = None
) -> dict[str, float]:
    """Returns `val_loss` and `val_bits_per_byte`, also for each set as `.../SOURCE`. All ranks call it together."""
    names = ["loss", *runner.objective.figures]
    sums = torch.zeros(len(sets), len(names), dtype=torch.float64, device=dims.device)
    counts = torch.zeros(len(sets), 2, dtype=torch.float64)  # Trained tokens or pairs, and bytes of text.
    for place, validation_set in enumerate(sets):
        for share, text_bytes in validation_set.shares(dims.size("batch"), dims.index("batch"), transform):
            counts[place] += torch.tensor([float(denominator(share)), text_bytes], dtype=torch.float64)
            sums[place] += runner.evaluate_with_figures(share)
    totals = torch.column_stack([dims.all_reduce(counts.to(dims.device), "batch"), sums])
    count, text_bytes, *values = totals.sum(0).tolist()
    metrics = _figures("", names, count, text_bytes if totals[:, 1].all() else 0, *values)
    for validation_set, row in zip(sets, totals.tolist(), strict=True):
        metrics |= _figures(f"/{validation_set.name}", names, *row)
    return metrics


def _figures(suffix: str, names: list[str], count: float, text_bytes: float, *sums: float) -> dict[str, float]:
    means = {f"val_{name}{suffix}": x / count if count else math.nan for name, x in zip(names, sums, strict=True)}
    return means | ({f"val_bits_per_byte{suffix}": sums[0] / math.log(2) / text_bytes} if text_bytes else {})


@dataclass(frozen=True)
class RunnerContext:
    """The `validation_context` of a run. torchtitan's call of a validator's builder has no other place for a runner."""

    runner: Runner

    def __call__(self) -> AbstractContextManager[None]:
        return self.runner.kernels()


@dataclass
class HeldOutLoss:
    """The default validator."""

    runner: Runner
    config: JobConfig
    sets: dict[int, list[ValidationSet]]
    """By the length of their sequences."""
    has_given_rows: bool
    """Whether they are rows of the Trainer's data set, and not the config's data."""
    transform: Transform | None
    metrics: MetricsProcessor

    def should_validate(self, step: int) -> bool:
        return step % self.config.validation.freq == 0

    def validate(self, model_parts: list[nn.Module], step: int) -> dict[str, float]:
        sets = self.sets[self.config.training.seq_len_at(step)]
        figures = evaluate_sets(self.runner, sets, self.runner.dims, self.transform)
        others = {key: value for key, value in figures.items() if key != "val_loss"}
        with Dispensable("Logging a validation"):
            self.metrics.log_validation(figures["val_loss"], step, extra_metrics=others)
        return figures


@declares("reads_sources")
def build_validator(
    *,
    job_config: JobConfig,
    tokenizer: Any,
    validation_context: ValidationContext,
    metrics_processor: MetricsProcessor,
    transform: Transform | None = None,
    held_out: "Rows | None" = None,
    **_: Any,
) -> HeldOutLoss:
    """Build the default validator. A `transform` changes each sample, as it does in the default loader.

    `held_out` are rows of the Trainer's data set, which take the place of the config's validation data.
    """
    sets: dict[int, list[ValidationSet]] = {}
    for seq_len in dict.fromkeys(seq_len for _, seq_len in job_config.training.seq_lens):
        with quiet() if sets else nullcontext():
            if held_out is None:
                sets[seq_len] = open_validation_sets(job_config, tokenizer, seq_len=seq_len)
            else:
                sets[seq_len] = [ValidationSet.of_rows(held_out, job_config)]
    return HeldOutLoss(validation_context.runner, job_config, sets, held_out is not None, transform, metrics_processor)


class ValidationCallback(Callback):
    """Runs a spec's validator and the tasks when the validator asks to, and after the last step."""

    def __init__(self, validator: Validator) -> None:
        self.validator = validator
        self.tasks: list[OpenTask] = []

    def on_train_start(self, trainer: TrainState) -> None:
        config = trainer.config
        if config.validation.tasks and trainer.step < config.training.steps:
            from torchtitan_like.step.tasks import open_tasks

            self.tasks = open_tasks(config.validation.tasks, trainer.tokenizer, config.training.lengths[0])
            world.wait_for_all()  # Fetching a task's data may take longer than a collective would wait.

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        is_due = self.validator.should_validate(trainer.step) or trainer.step == trainer.config.training.steps
        if is_due or "validate" in result.requested:
            trainer.call("before_validation")
            with trainer.stopwatch("validation"):
                metrics = dict(self.validator.validate(trainer.model_parts, trainer.step) or {})
                logged, window = set(metrics), trainer.config.training.seq_len_at(trainer.step)
                for task in self.tasks:
                    figures = task.figures(partial(trainer.runner.score, window=window), window)
                    metrics |= {f"val_{name}": value for name, value in figures.items()}
            trainer.call("on_validation", metrics)
            if added := {key: value for key, value in metrics.items() if key not in logged}:
                log_figures(trainer, added)
