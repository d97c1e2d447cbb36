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
    """This rank's block of a global batch, and the number of rows that every rank pads its block to."""
    rows = -(-len(batch) // dp_world_size)
    return batch[dp_rank * rows : (dp_rank + 1) * rows], rows


def collate(samples: Sequence[Sample], rows: int, seq_len: int, document_masking: bool) -> Batch:
    """Whatever the samples leave unfilled has the input 0 and an ignored label."""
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
    """For each position of [rows, seq], whether it or a later one of its document is marked."""
    length = marked.shape[1]
    places = torch.arange(length, device=marked.device).where(marked, length)
    following = places.flip(1).cummin(1).values.flip(1)
    if document_ids is None:
        return following < length
    return (following < length) & (document_ids.gather(1, following.clamp(max=length - 1)) == document_ids)


def with_documents_changed(sample: Sample, transform: DocumentTransform, seed: int) -> Sample:
    """The sample keeps its length at most: what no longer fits is cut from its end."""
    generator, ids = torch.Generator().manual_seed(seed), torch.from_numpy(sample.tokens.astype(np.int64))
    documents = [transform(own, generator) for own in ids.tensor_split(list(sample.starts))]
    tokens = torch.cat(documents)[: len(ids)].numpy()
    starts = np.unique(np.cumsum([len(own) for own in documents])).tolist()
    return Sample(tokens if len(tokens) else np.zeros(1, np.int64), [s for s in starts if 0 < s < len(tokens)])


def transformed(batch: Batch, transform: Transform, seeds: Sequence[int]) -> Batch:
    """Apply a transform row by row, with a seed for each real sample. The padding after them stays untrained."""
    inputs, labels = batch
    whole = {key: value for key, value in inputs.items() if not isinstance(value, Tensor)}  # Images have no one row.
    inputs, rows = {key: value for key, value in inputs.items() if key not in whole}, []
    for row in range(len(labels)):
        generator = torch.Generator().manual_seed(seeds[row] if row < len(seeds) else 0)
        changed, changed_labels = transform({key: value[row] for key, value in inputs.items()}, labels[row], generator)
        if row >= len(seeds):  # Transformed only so that a rank without samples has the same keys as the others.
            changed_labels = torch.full_like(changed_labels, IGNORE_INDEX)
            changed |= {key: torch.zeros_like(torch.as_tensor(changed[key])) for key in changed if "loss_" in key}
        rows.append((changed, changed_labels))
    stacked = {key: torch.stack([torch.as_tensor(changed[key]) for changed, _ in rows]) for key in rows[0][0]}
    new_labels = torch.stack([changed_labels for _, changed_labels in rows])
    if "token_mask" not in stacked and stacked["input"].shape == new_labels.shape == labels.shape:
        # The new labels may be few, as for masked tokens, and no longer show where the padding begins.
        trained = (labels != IGNORE_INDEX) | (new_labels != IGNORE_INDEX)
        stacked["token_mask"] = up_to_last(trained, stacked.get("document_ids"))
    return stacked | whole, new_labels
