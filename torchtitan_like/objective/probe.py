"""Whether a loss is a sum, found by giving it a batch whole and in parts."""

from typing import Any

import torch
from torch import Tensor

from torchtitan_like.protocols import IGNORE_INDEX


def is_sum(loss_fn: Any, predictions: Tensor, dim: int) -> bool:
    """Over the samples (`dim` 0) or the positions (1) of predictions [2, seq, classes]."""
    predictions = predictions[:, :8].clone().requires_grad_()
    labels = torch.randint(predictions.shape[-1], predictions.shape[:2])
    with torch.enable_grad():
        try:
            labels[0, 1] = IGNORE_INDEX  # Unequal counts, as a mean of each part would show.
            total = loss_fn(predictions, labels)
        except (IndexError, RuntimeError):  # A spec whose loader ignores no label needs no loss that can.
            total = loss_fn(predictions, labels.clamp_(min=0))
        pairs = zip(predictions.tensor_split([1], dim), labels.tensor_split([1], dim), strict=True)
        parts = sum(loss_fn(part.contiguous(), own.contiguous()) for part, own in pairs)
    return bool(torch.isclose(total.float(), torch.as_tensor(parts).float(), rtol=1e-3))
