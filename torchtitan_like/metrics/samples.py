"""The latest step's main loss, taken apart by sample and by source."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchtitan_like.callback import StepResult, TrainState
from torchtitan_like.protocols import TracesSamples


class SampleLoss(NamedTuple):
    number: int
    """In the step's global batch, from 1, as `peek` counts."""
    place: int
    """In the whole run's order, if the loader has one."""
    loss: float


def losses_by_sample(trainer: TrainState, result: StepResult) -> list[SampleLoss]:
    """Returns each sample's mean. All ranks call it together."""
    dims, loader = trainer.parallel_dims, trainer.dataloader
    size = trainer.config.training.batch_size_at(trainer.step)
    rows, batch = -(-size // dims.size("batch")), range(size)
    indices: Sequence[int] = batch[dims.index("batch") * rows :][:rows]
    if isinstance(loader, TracesSamples):
        batch, indices = loader.latest_samples()
    # A further pass could disturb the gradients, which only a skipped step can spare.
    sums = _summed(trainer, result, [batch.index(index) for index in indices], len(batch), may_rerun=result.skipped)
    return [
        SampleLoss(number, index, loss / count)
        for number, (index, (loss, count)) in enumerate(zip(batch, sums, strict=True), 1)
        if count
    ]


def mixing_loader(trainer: TrainState) -> TracesSamples | None:
    loader = trainer.dataloader
    return loader if isinstance(loader, TracesSamples) and len(loader.source_names) > 1 else None


def logs_by_source(trainer: TrainState) -> bool:
    """Whether this step's log has a loss for each source."""
    return mixing_loader(trainer) is not None and trainer.metrics.should_log(trainer.step)


def losses_by_source(trainer: TrainState, result: StepResult) -> dict[str, float]:
    """`train_loss/NAME` for each source in the step's batch, if the run has several. On all ranks together."""
    if (loader := mixing_loader(trainer)) is None:
        return {}
    names = loader.source_names
    sources = [loader.source_of(index) for index in loader.latest_samples()[1]]
    sums = _summed(trainer, result, sources, len(names))
    return {f"train_loss/{name}": loss / count for name, (loss, count) in zip(names, sums, strict=True) if count}


def _summed(
    trainer: TrainState, result: StepResult, groups: list[int], size: int, may_rerun: bool = False
) -> list[list[float]]:
    """Returns the loss and the count of each group. `groups` has that of each sample in this rank's share."""
    table = torch.zeros(size, 2, dtype=torch.float64)
    if result.batch is not None:
        rows = trainer.runner.sample_losses(result.batch, may_rerun).cpu()[: len(groups)]  # Any others are padding.
        table.index_add_(0, torch.tensor(groups[: len(rows)], dtype=torch.long), rows)
    return trainer.parallel_dims.all_reduce(table.to(trainer.device), "batch").tolist()
