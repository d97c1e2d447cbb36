"""Finds out whether a loss is a sum, by giving it a batch whole and in parts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchtitan_like.protocols import IGNORE_INDEX

SAMPLES, POSITIONS = 0, 1


def is_sum(loss_fn: Any, predictions: Any, given: dict[str, Tensor], dim: int) -> bool:
    """Tests the sum over `dim`, the samples or the positions.

    `given` has the `labels`, and the loss's other targets.
    """
    if len(given["labels"]) == 1 and dim == SAMPLES:
        doubled = partial(_by_sample, lambda x: torch.cat([x, x]), given["labels"])
        predictions, given = tree_map_only(Tensor, doubled, (predictions, given))
    loss_of, before = partial(_loss_of, loss_fn, predictions, given), torch.get_rng_state()
    whole, count = loss_of(lambda x: x), min(3, given["labels"].shape[dim])

    def loss_of_part(number: int) -> float:
        def part(x: Tensor) -> Tensor:
            return x.tensor_split(count, dim)[number]

        return loss_of(partial(_by_sample, part, given["labels"]) if dim == SAMPLES else part)

    parts = sum(map(loss_of_part, range(count)))
    tolerance = 1e-3 if torch.equal(before, torch.get_rng_state()) else 0.2  # It may sample.
    return not abs(whole - parts) > tolerance * abs(whole)  # A NaN, as from a batch with no label, shows nothing.


def _by_sample(change: Callable[[Tensor], Tensor], labels: Tensor, x: Tensor) -> Tensor:
    """Changes the samples of a tensor, which may have its tokens in one dimension. A weight or a scalar has none."""
    if x.shape[:1] == labels.shape[:1]:
        return change(x)
    if x.shape[:1] == (labels.numel(),):
        return change(x.unflatten(0, (len(labels), -1))).flatten(0, 1)
    return x


def is_mean_of_positions(loss_fn: Any, predictions: Any, given: dict[str, Tensor]) -> bool:
    loss_of = partial(_loss_of, loss_fn, predictions, given)
    return abs(loss_of(lambda x: torch.cat([x, x], POSITIONS)) / loss_of(lambda x: x) - 1) < 1e-3


def made_up_labels(loss_fn: Any, logits: Tensor) -> dict[str, Tensor]:
    """Returns random labels. If the loss can take it, one is ignored, since a mean shows in unequal counts."""
    given = {"labels": torch.randint(logits.shape[-1], logits.shape[:-1])}
    try:
        given["labels"][0, 1] = IGNORE_INDEX
        _loss_of(loss_fn, logits, given, lambda x: x)
    except (IndexError, RuntimeError):
        given["labels"].clamp_(min=0)
    return given


def _loss_of(loss_fn: Any, predictions: Any, given: dict[str, Tensor], change: Callable[[Tensor], Tensor]) -> float:
    predictions, given = tree_map_only(Tensor, lambda x: change(x.detach()).clone(), (predictions, given))
    with torch.enable_grad():  # As in training.
        tree_map_only(Tensor, lambda x: x.requires_grad_(x.is_floating_point()), predictions)
        return float(loss_fn(predictions, given.pop("labels"), **given).detach())
