"""`Tally` adds up one microbatch's losses, which the objective computes a chunk of tokens at a time."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from torchtitan_like.step.microbatch import MicrobatchResult


class Tally:
    def __init__(self, labels: Tensor) -> None:
        self.rows, self.length = len(labels), labels.shape[1:].numel()
        self._terms: dict[str, Tensor] = {}
        self._token_losses: list[Tensor] = []
        self._tokens = 0

    def add_term(self, name: str, loss: Tensor) -> None:
        loss = loss.detach().double()
        self._terms[name] = self._terms[name] + loss if name in self._terms else loss

    def add_tokens(self, losses: Tensor) -> None:
        """Takes the main term's loss of each token. The chunks must come in order."""
        self._token_losses.append(losses.detach().flatten().float())
        self._tokens += losses.numel()

    @torch.no_grad()
    def add_samples(self, loss_of: Callable[[tuple[slice, ...]], Tensor], labels: Tensor) -> None:
        """A spec's own loss gives only sums, so this calls it on each sample's slice of a microbatch or chunk."""
        starts = range(-self._tokens % self.length, labels.numel(), self.length)
        slices = list(pairwise(sorted({0, *starts, labels.numel()})))
        is_chunk = len(slices) != len(labels)  # A chunk has one row, in which the samples follow each other.
        losses = labels.new_zeros(labels.numel(), dtype=torch.float32)
        for row, (start, end) in enumerate(slices):
            losses[start] = loss_of((slice(None), slice(start, end)) if is_chunk else (slice(row, row + 1),))
        self.add_tokens(losses)

    def result(self, loss: Tensor) -> MicrobatchResult:
        samples = None
        if self._tokens == self.rows * self.length:
            samples = torch.cat(self._token_losses).view(self.rows, -1).sum(1, dtype=torch.float64)
        return MicrobatchResult(loss, self._terms, samples)
