"""Applying a spec's own changes to samples and to their documents."""

from collections.abc import Sequence

import numpy as np
import torch

from torchtitan_like.data.batches import DocumentTransform, Transform, up_to_last
from torchtitan_like.data.ordering.stream import Sample
from torchtitan_like.protocols import IGNORE_INDEX, Batch


def with_documents_changed(sample: Sample, transform: DocumentTransform, seed: int) -> Sample:
    """Apply a transform to each document of a sample. What no longer fits is cut from the end."""
    generator, ids = torch.Generator().manual_seed(seed), torch.from_numpy(sample.tokens.astype(np.int64))
    documents = [transform(own, generator) for own in ids.tensor_split(list(sample.starts))]
    tokens = torch.cat(documents)[: len(ids)].numpy()
    starts = np.unique(np.cumsum([len(own) for own in documents])).tolist()
    return Sample(tokens if len(tokens) else np.zeros(1, np.int64), [s for s in starts if 0 < s < len(tokens)])


def transformed(batch: Batch, transform: Transform, seeds: Sequence[int]) -> Batch:
    """Apply a transform row by row, with a seed for each real sample. The padding after them stays untrained."""
    inputs, labels = batch
    whole = {key: value for key, value in inputs.items() if not isinstance(value, torch.Tensor)}  # Such as images.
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
