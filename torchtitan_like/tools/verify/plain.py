"""The plain loop that `verify` compares with: one process, the whole batch, whole logits and autograd."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.protocols import Batch, LRSchedulers, Optimizers

Losses = dict[str, tuple[float, Tensor]]
"""The weight and the value of each term, by the name that the log has for it."""


def next_token_loss(model: nn.Module, batch: Batch) -> Losses:
    inputs, labels = dict(batch[0]), batch[1]
    logits = model(inputs.pop("input"), **inputs)
    return {"loss": (1.0, F.cross_entropy(logits.flatten(0, 1), labels.flatten()))}


def train(
    model: nn.Module,
    optimizers: Optimizers,
    schedulers: LRSchedulers,
    batches: Iterable[Batch],
    max_norm: float,
    losses_of: Callable[[nn.Module, Batch], Losses] = next_token_loss,
) -> Iterator[tuple[Losses, dict[str, Tensor], Tensor]]:
    """Yields after each step: its losses, its gradients before clipping, and their norm."""
    for batch in batches:
        losses = losses_of(model, batch)
        torch.stack([weight * value for weight, value in losses.values()]).sum().backward()
        gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm or math.inf)
        optimizers.step()
        schedulers.step()
        optimizers.zero_grad()
        yield losses, gradients, norm
