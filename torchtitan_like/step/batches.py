"""From a loader's batches to this rank's microbatches."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.protocols import IGNORE_INDEX, Batch


def take_share(batches: Iterator[Batch], global_batch_size: int, data_ranks: int) -> Batch:
    """This data rank's samples of one step. The default loader gives them in one batch; a spec's own, in several."""
    wanted, taken, rows = -(-global_batch_size // data_ranks), [], 0
    while rows < wanted:
        batch = next(batches, None)
        if batch is None:
            raise RunError("the spec's dataloader ran out of data; lower training.steps, or let the loader repeat")
        taken.append(batch)
        rows += len(batch[1])
    if rows != wanted:
        raise ConfigError(
            f"training.global_batch_size = {global_batch_size} must be a multiple of {len(taken[0][1]) * data_ranks}: "
            f"the spec's dataloader gives {len(taken[0][1])} samples at a time to each of {data_ranks} data ranks"
        )
    if len(taken) == 1:
        return taken[0]
    inputs = {key: torch.cat([inputs[key] for inputs, _ in taken]) for key in taken[0][0]}
    return inputs, torch.cat([labels for _, labels in taken])


def denominator(batch: Batch) -> Tensor:
    """What a batch adds to the denominator of the loss: by default, its trained tokens."""
    inputs, labels = batch
    return inputs.get("loss_denominator", labels != IGNORE_INDEX).sum(dtype=torch.float64)


def real_rows(batch: Batch) -> Tensor:
    """For each sample, whether it counts in the loss."""
    inputs, labels = batch
    if "loss_denominator" in inputs:
        return inputs["loss_denominator"] != 0
    return (labels != IGNORE_INDEX).reshape(len(labels), -1).any(1)


def each_tensor(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    return {key: change(tensor) for key, tensor in batch[0].items()}, change(batch[1])


def pad_rows(batch: Batch, multiple: int) -> Batch:
    """Add ignored samples up to a multiple of rows."""
    missing = -len(batch[1]) % multiple
    if not missing:
        return batch
    inputs, labels = each_tensor(
        batch, lambda tensor: torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])
    )
    labels[-missing:] = IGNORE_INDEX
    return inputs, labels


def split_rows(batch: Batch, size: int) -> list[Batch]:
    inputs, labels = batch
    starts = range(0, len(labels), size)
    return [({key: tensor[i : i + size] for key, tensor in inputs.items()}, labels[i : i + size]) for i in starts]
