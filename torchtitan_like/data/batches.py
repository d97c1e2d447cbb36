"""From samples to the tensors of one data rank's share of a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtitan_like.data.stream import Sample
from torchtitan_like.protocols import IGNORE_INDEX, Batch

Transform = Callable[[dict[str, Tensor], Tensor, torch.Generator], Batch]
"""Changes one sample, whose tensors have no row dimension, drawing any noise from the generator."""


def share_of(batch: Sequence[Any], dp_world_size: int, dp_rank: int) -> tuple[Sequence[Any], int]:
    """This rank's block of a global batch, and the number of rows that every rank pads its block to."""
    rows = -(-len(batch) // dp_world_size)
    return batch[dp_rank * rows : (dp_rank + 1) * rows], rows


def collate(samples: Sequence[Sample], rows: int, seq_len: int, document_masking: bool) -> Batch:
    """Whatever the samples leave unfilled has the input 0 and an ignored label."""
    tokens, labels = np.zeros((rows, seq_len), np.int64), np.full((rows, seq_len), IGNORE_INDEX, np.int64)
    for row, sample in enumerate(samples):
        length = len(sample.tokens) - 1
        tokens[row, :length], labels[row, :length] = sample.tokens[:-1], sample.tokens[1:]
        if sample.trained is not None:
            labels[row, :length][~sample.trained[1:]] = IGNORE_INDEX
    inputs = {"input": tokens}
    if document_masking:
        begins, places = np.zeros((rows, seq_len), np.int64), np.arange(seq_len)
        for row, sample in enumerate(samples):
            begins[row, [start for start in sample.starts if start < seq_len]] = 1
        inputs["document_ids"] = begins.cumsum(1)
        inputs["positions"] = places - np.maximum.accumulate(begins * places, 1)
    return {key: torch.from_numpy(value) for key, value in inputs.items()}, torch.from_numpy(labels)


def transformed(batch: Batch, transform: Transform, seeds: Sequence[int]) -> Batch:
    """Apply a transform row by row, with a seed for each real sample. The padding after them stays untrained."""
    inputs, labels = batch
    rows = []
    for row in range(len(labels)):
        generator = torch.Generator().manual_seed(seeds[row] if row < len(seeds) else 0)
        changed, changed_labels = transform({key: value[row] for key, value in inputs.items()}, labels[row], generator)
        if row >= len(seeds):  # Transformed only so that a rank without samples has the same keys as the others.
            changed_labels = torch.full_like(changed_labels, IGNORE_INDEX)
            changed |= {key: torch.zeros_like(torch.as_tensor(changed[key])) for key in changed if "loss_" in key}
        rows.append((changed, changed_labels))
    stacked = {key: torch.stack([torch.as_tensor(changed[key]) for changed, _ in rows]) for key in rows[0][0]}
    return stacked, torch.stack([changed_labels for _, changed_labels in rows])
