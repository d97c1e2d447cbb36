"""Takes a rank's share from the loader, and works out which of its rows and tokens are padding."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchtitan_like.data.batches import up_to_last
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.protocols import IGNORE_INDEX, Batch

if TYPE_CHECKING:
    from torchtitan_like.nn.images import Images

LOSS_KEYS = ("loss_weights", "loss_denominator", "token_mask")
"""The inputs of a batch that belong to the loss. `forward` gets the others."""


class NumberedRows(NamedTuple):
    batch: Batch
    numbers: Sequence[int]
    """Each row's number in the global batch. A row that only fills a pass has a number past the batch's end."""


def take_share(batches: Iterator[Batch], global_batch_size: int, data_ranks: int) -> Batch:
    """Returns this data rank's samples of one step. A spec's own loader may give them in several batches."""
    wanted = math.ceil(global_batch_size / data_ranks)
    taken, rows = [], 0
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
    inputs = {key: concatenated([inputs[key] for inputs, _ in taken]) for key in taken[0][0]}
    return inputs, torch.cat([labels for _, labels in taken])


def concatenated(parts: Sequence[Any]) -> Any:
    """Joins the samples of several tensors, or of several `Images`."""
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else sum(parts[1:], parts[0])


def images_of(inputs: Mapping[str, Any]) -> "Images | None":
    """Returns the one input that is not a tensor, if the batch has it."""
    images = inputs.get("images")
    return None if isinstance(images, Tensor) else images


def denominator(batch: Batch) -> Tensor:
    """Returns what a batch adds to the denominator of the loss. By default that is its number of labels."""
    inputs, labels = batch
    return inputs.get("loss_denominator", labels != IGNORE_INDEX).sum(dtype=torch.float64)


def sample_counts(batch: Batch) -> Tensor:
    """Returns what each sample adds to the denominator of the loss."""
    inputs, labels = batch
    counts = inputs.get("loss_denominator", labels != IGNORE_INDEX)
    return counts.reshape(len(counts), -1).sum(1).double()


def real_rows(batch: Batch) -> Tensor:
    """Returns, for each sample, whether it counts in the loss."""
    inputs, labels = batch
    if "loss_denominator" in inputs:
        return inputs["loss_denominator"] != 0
    return (labels != IGNORE_INDEX).reshape(len(labels), -1).any(1)


def real_tokens(batch: Batch, causal: bool) -> Tensor:
    """Returns [rows, seq], false for padding. Unless the batch has a mask, padding is what no label depends on."""
    inputs, labels = batch
    shape = inputs["input"].shape[:2]
    in_real_row = real_rows(batch)[:, None].expand(shape)
    mask = inputs.get("token_mask", inputs.get("attention_mask"))
    if mask is not None and mask.shape == shape:
        return in_real_row & (mask != 0)
    if not causal or labels.shape[:2] != shape:
        return in_real_row
    trained = (labels != IGNORE_INDEX).reshape(*shape, -1).any(-1)
    if "loss_denominator" in inputs and "loss_weights" in inputs:
        trained = trained & (inputs["loss_weights"] != 0).reshape(*shape, -1).any(-1)
    return in_real_row & up_to_last(trained, inputs.get("document_ids"))


def without_padding(labels: Tensor, batch: Batch, real: Tensor) -> Tensor:
    """Returns a term's own labels, with those of the padding ignored.

    They may lie beyond the main labels. So without a `token_mask`, padding must also have the input 0, as ours does.
    """
    inputs = batch[0]
    if labels.shape[:2] != real.shape:
        real = real_rows(batch)
    elif "token_mask" not in inputs and inputs["input"].ndim == 2:
        real = real | ((inputs["input"] != 0) & real_rows(batch)[:, None])
    return labels.where(real.view(*real.shape, *[1] * (labels.ndim - real.ndim)), IGNORE_INDEX)


def with_padding_apart(batch: Batch) -> Batch:
    """Makes the padding a document of its own, so that a model which sees both ways does not attend to it."""
    inputs, labels = batch
    ids = inputs.get("document_ids", torch.zeros_like(inputs["token_mask"], dtype=torch.long))
    return inputs | {"document_ids": ids.where(inputs["token_mask"] != 0, -1)}, labels


def each_tensor(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    return {key: change(tensor) for key, tensor in batch[0].items()}, change(batch[1])


def pad_rows(batch: Batch, multiple: int) -> Batch:
    """Add ignored samples up to a multiple of rows."""
    missing = -len(batch[1]) % multiple
    if not missing:
        return batch

    def padded(x: Any) -> Any:
        return torch.cat([x, x.new_zeros(missing, *x.shape[1:])]) if isinstance(x, Tensor) else x.padded(missing)

    inputs, labels = each_tensor(batch, padded)
    labels[-missing:] = IGNORE_INDEX
    return inputs, labels


def split_rows(batch: Batch, size: int) -> list[Batch]:
    inputs, labels = batch
    starts = range(0, len(labels), size)
    return [({key: tensor[i : i + size] for key, tensor in inputs.items()}, labels[i : i + size]) for i in starts]
