"""The latest step's main loss, taken apart by sample and by source."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan_like.callback import TrainState
from torchtitan_like.protocols import TracesSamples


class SampleLoss(NamedTuple):
    number: int
    """In the step's global batch, from 1, as `peek` counts."""
    place: int
    """In the whole run's order, if the loader has one."""
    loss: float


def losses_by_sample(trainer: TrainState, may_rerun: bool) -> list[SampleLoss]:
    """Each sample's mean, on all ranks together."""
    dims, loader, own = trainer.parallel_dims, trainer.dataloader, trainer.runner.sample_losses(may_rerun)
    size = trainer.config.training.batch_size_at(trainer.step)
    rows, batch = -(-size // dims.size("batch")), range(size)
    indices: Sequence[int] = batch[dims.index("batch") * rows :][:rows]
    if isinstance(loader, TracesSamples):
        batch, indices = loader.latest_samples()
    sums = _summed(trainer, own, [batch.index(index) for index in indices], len(batch))
    return [
        SampleLoss(number, index, loss / count)
        for number, (index, (loss, count)) in enumerate(zip(batch, sums, strict=True), 1)
        if count
    ]


def mixing_loader(trainer: TrainState) -> TracesSamples | None:
    loader = trainer.dataloader
    return loader if isinstance(loader, TracesSamples) and len(loader.source_names) > 1 else None


def losses_by_source(trainer: TrainState) -> dict[str, float]:
    """`train_loss/NAME` for each source in the step's batch, if the run has several. On all ranks together."""
    if (loader := mixing_loader(trainer)) is None:
        return {}
    names = loader.source_names
    sources = [loader.source_of(index) for index in loader.latest_samples()[1]]
    sums = _summed(trainer, trainer.runner.sample_losses(), sources, len(names))
    return {f"train_loss/{name}": loss / count for name, (loss, count) in zip(names, sums, strict=True) if count}


def _summed(trainer: TrainState, own: Tensor, groups: list[int], size: int) -> list[list[float]]:
    table = torch.zeros(size, 2, dtype=torch.float64)
    rows = own.cpu()[: len(groups)]  # Any others are padding.
    table.index_add_(0, torch.tensor(groups[: len(rows)], dtype=torch.long), rows)
    return trainer.parallel_dims.all_reduce(table.to(trainer.device), "world").tolist()
