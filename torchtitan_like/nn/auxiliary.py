"""A loss that arises inside a block, on any pipeline stage."""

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
    """Adds a term to the objective. The log has it as `loss/NAME`: unweighted, and a mean over the modules so named."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.total: Tensor | float = 0.0  # This rank's part of the term, since the trainer last took it.

    def forward(self, x: Tensor, losses: Tensor, sample_weights: Tensor | None, weight: float = 1.0) -> Tensor:
        """Returns `x`, which must go on to the output, since it carries the gradient of `losses` [batch, seq]."""
        if losses.ndim != 2 or (x.ndim > 2 and losses.shape != x.shape[:2]):
            raise ValueError(f"{self.name} needs a loss for each token, [batch, seq], and gets {[*losses.shape]}")
        if sample_weights is None or not losses.requires_grad:
            return x
        weights = weights_by_token(sample_weights, losses)
        return _Carry.apply(x, (losses.float().where(weights != 0, 0) * weights).sum(), weight, self)


class BatchTotal(nn.Module):
    """A sum over the global batch that a term's gradient depends on. It costs each step a further forward pass.

    It belongs outside the blocks, so that every pipeline stage has it. Each token must be added on one rank only.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.is_open = size, False
        self.value: Tensor | None = None  # [size], in float64.

    def forward(self, part: Tensor) -> Tensor | None:
        """The first pass adds up the parts, and the one that trains gets their total. Any other gets None."""
        if self.is_open and self.value is not None:
            self.value += part
        return None if self.is_open else self.value


class _Carry(torch.autograd.Function):
    """The term is counted on the way backward, which validation never takes and recomputation does not repeat."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, term: Tensor, weight: float, owner: AuxiliaryLoss) -> Tensor:
        ctx.term, ctx.weight, ctx.owner = term.detach(), weight, owner
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        if ctx.owner is not None:  # A zero-bubble schedule may come by twice.
            ctx.owner.total, ctx.owner = ctx.owner.total + ctx.term.double(), None
        return gradient, torch.full_like(ctx.term, ctx.weight), None, None
