"""`Tally`: what each sample adds to the main loss."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor


class Tally:
    """Takes the losses of one pass's tokens in their order, whatever the microbatches and chunks."""

    def __init__(self, rows: int, length: int, calls_again: bool) -> None:
        self.rows, self.length, self.calls_again = rows, length, calls_again
        self._pieces: list[Tensor] = []
        self._count = 0

    def add(self, token_losses: Tensor) -> None:
        self._pieces.append(token_losses.detach().flatten().float())
        self._count += token_losses.numel()

    @torch.no_grad()
    def add_sums(self, loss_of: Callable[[tuple[slice, ...]], Tensor], labels: Tensor) -> None:
        """A spec's own loss gives only sums, so it is called for each sample's slice of a microbatch or chunk."""
        starts = range(-self._count % self.length, labels.numel(), self.length)
        losses = labels.new_zeros(labels.numel(), dtype=torch.float32)
        spans = list(pairwise(sorted({0, *starts, labels.numel()})))
        for row, (start, end) in enumerate(spans):
            is_row = len(spans) == len(labels)  # A chunk has one row, in which samples follow each other.
            losses[start] = loss_of((slice(row, row + 1),) if is_row else (slice(None), slice(start, end)))
        self.add(losses)

    def by_sample(self) -> Tensor | None:
        """None on a rank that has not computed the loss, once, for all of them."""
        is_whole = self._count == self.rows * self.length
        return torch.cat(self._pieces).view(self.rows, -1).sum(1, dtype=torch.float64) if is_whole else None
