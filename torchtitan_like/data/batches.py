"""From samples to the tensors of one data rank's share of a batch."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtitan_like.data.ordering.stream import Sample
from torchtitan_like.protocols import IGNORE_INDEX, Batch

Transform = Callable[[dict[str, Tensor], Tensor, torch.Generator], Batch]
"""Changes one sample, whose tensors have no row dimension, drawing any noise from the generator."""
DocumentTransform = Callable[[Tensor, torch.Generator], Tensor]
"""Changes the ids that one document has in a sample."""


def share_of(batch: Sequence[Any], dp_world_size: int, dp_rank: int) -> tuple[Sequence[Any], int]:
    """Return this rank's block of a global batch, and the number of rows that every rank pads its block to."""
    rows = -(-len(batch) // dp_world_size)
    return batch[dp_rank * rows : (dp_rank + 1) * rows], rows


def collate(samples: Sequence[Sample], rows: int, seq_len: int, document_masking: bool) -> Batch:
    """Stack samples into a batch. Where they leave it unfilled, the input is 0 and the label is ignored."""
    tokens, labels = _inputs_and_labels(samples, rows, seq_len)
    inputs = {"input": tokens}
    if document_masking:
        starts = [[0, *(start for start in sample.starts if start < seq_len)] for sample in samples]
        starts += [[0]] * (rows - len(samples))
        lengths = [stop - start for row in starts for start, stop in pairwise([*row, seq_len])]
        numbers = [number for row in starts for number in range(len(row))]
        inputs["document_ids"] = np.repeat(np.array(numbers, np.int64), lengths).reshape(rows, seq_len)
        places = np.arange(seq_len)
        inputs["positions"] = np.concatenate([places[:0], *(places[:length] for length in lengths)]).reshape(
            rows, seq_len
        )
    return {key: torch.from_numpy(value) for key, value in inputs.items()}, torch.from_numpy(labels)


def with_images(batch: Batch, samples: Sequence[Sample], processor: Any) -> Batch:
    """Return the batch with the inputs that the model's `ImageProcessor`, if it has one, makes of the samples."""
    if processor is None:
        return batch
    from torchtitan_like.data.images.samples import image_inputs

    return batch[0] | image_inputs(samples, batch[1].shape, processor), batch[1]


def counting_samples(batch: Batch) -> Batch:
    """Return the batch with a `loss_denominator` by which the loss is a mean over its samples, as for pairs."""
    inputs, labels = batch
    return inputs | {"loss_denominator": (labels != IGNORE_INDEX).any(1).float()}, labels


def _inputs_and_labels(samples: Sequence[Sample], rows: int, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    if 0 < len(samples) == rows and all(len(each.tokens) > seq_len and each.trained is None for each in samples):
        full = np.array([sample.tokens for sample in samples])  # As in pretraining, where speed counts most.
        return full[:, :-1].astype(np.int64), full[:, 1:].astype(np.int64)
    tokens, labels = np.zeros((rows, seq_len), np.int64), np.full((rows, seq_len), IGNORE_INDEX, np.int64)
    for row, sample in enumerate(samples):
        length = len(sample.tokens) - 1
        tokens[row, :length], labels[row, :length] = sample.tokens[:-1], sample.tokens[1:]
        if sample.trained is not None:
            labels[row, :length][~sample.trained[1:]] = IGNORE_INDEX
    return tokens, labels


def up_to_last(marked: Tensor, document_ids: Tensor | None = None) -> Tensor:
    """Tell for each position of [rows, seq] whether it or a later one of its document is marked."""
    length = marked.shape[1]
    places = torch.arange(length, device=marked.device).where(marked, length)
    following = places.flip(1).cummin(1).values.flip(1)
    if document_ids is None:
        return following < length
    return (following < length) & (document_ids.gather(1, following.clamp(max=length - 1)) == document_ids)
