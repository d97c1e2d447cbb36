"""A loss that arises inside a block, on any pipeline stage."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def weights_by_token(sample_weights: Tensor, x: Tensor) -> Tensor:
    """[batch, seq], for the tokens of `x`."""
    weights = sample_weights.reshape(len(sample_weights), -1)
    if len(weights) != len(x) or weights.shape[1] not in (1, x.shape[1]):
        raise ValueError(
            f"sample_weights is for {[*weights.shape]} tokens, and the loss or router gets {[*x.shape[:2]]}; "
            "cut or reshape the weights as the tokens were"
        )
    return weights.expand(x.shape[:2])


class AuxiliaryLoss(nn.Module):
    """Adds a loss from inside a block. The log has it as `loss/NAME`, unweighted and averaged over such modules."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self._total: Tensor | None = None

    def forward(self, x: Tensor, losses: Tensor, sample_weights: Tensor | None, weight: float = 1.0) -> Tensor:
        """Returns `x`, which must go on to the output, since it carries the gradient of `losses` [batch, seq]."""
        if losses.ndim != 2 or (x.ndim > 2 and losses.shape != x.shape[:2]):
            raise ValueError(f"{self.name} needs a loss for each token, [batch, seq], and gets {[*losses.shape]}")
        if sample_weights is None or not losses.requires_grad:
            return x
        weights = weights_by_token(sample_weights, losses)
        return _Carry.apply(x, (losses.float().where(weights != 0, 0) * weights).sum(), weight, self)

    def add_to_total(self, term: Tensor) -> None:
        self._total = term.double() if self._total is None else self._total + term.double()

    def take_total(self) -> Tensor | None:
        """Returns this rank's part of the term since the last call, or None if no backward pass has come by."""
        total, self._total = self._total, None
        return total


class BatchTotal(nn.Module):
    """A sum over the global batch that a term's gradient depends on. It costs each step a further forward pass.

    It belongs outside the blocks, so that every pipeline stage has it. Each token must be added on one rank only.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self._sum: Tensor | None = None  # [size], in float64.
        self._is_complete = False

    def forward(self, part: Tensor) -> Tensor | None:
        """The first pass adds up the parts, and the one that trains gets their total. Any other gets None."""
        if self._sum is not None and not self._is_complete:
            self._sum += part
        return self._sum if self._is_complete else None

    def adding_to(self, total: Tensor) -> AbstractContextManager[None]:
        """Within it, calls add their parts to `total`."""
        return self._using(total, is_complete=False)

    def holding(self, total: Tensor) -> AbstractContextManager[None]:
        """Within it, calls return `total`."""
        return self._using(total, is_complete=True)

    @contextmanager
    def _using(self, total: Tensor, is_complete: bool) -> Iterator[None]:
        self._sum, self._is_complete = total, is_complete
        try:
            yield
        finally:
            self._sum, self._is_complete = None, False


class _Carry(torch.autograd.Function):
    """The term is counted on the way backward, which validation never takes and recomputation does not repeat."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, term: Tensor, weight: float, owner: AuxiliaryLoss) -> Tensor:
        ctx.term, ctx.weight, ctx.owner = term.detach(), weight, owner
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        if ctx.owner is not None:  # A zero-bubble schedule may come by twice.
            ctx.owner.add_to_total(ctx.term)
            ctx.owner = None
        return gradient, torch.full_like(ctx.term, ctx.weight), None, None
