"""Runs the head and the loss a chunk of tokens at a time, so that the logits of a whole microbatch never exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.runtime.device import kind_of
from torchtitan_like.runtime.torch_private import is_real


def chunked_loss(
    head: Callable[[Tensor], Tensor],
    loss_at: Callable[[Tensor, Tensor], Tensor],
    hidden: Tensor,
    size: int | None = None,
) -> Tensor:
    """Returns the sum of `loss_at(predictions, places)` over chunks of `size` tokens.

    `places` are the indices of a chunk's tokens among all of `hidden` [rows, seq, ...], counted row by row. Each chunk
    goes backward at once, so nothing is computed twice.
    """
    size = size or kind_of(hidden.device).loss_chunk_tokens
    places = torch.arange(hidden.shape[:2].numel(), device=hidden.device)
    if len(places) <= size:
        return loss_at(head(hidden), places.view(hidden.shape[:2]))
    rows = hidden.detach().flatten(0, 1)[None]
    total = hidden.new_zeros((), dtype=torch.float32)
    hidden_gradient = torch.empty_like(rows)
    gradients: dict[Tensor, Tensor] = {}
    for start in range(0, len(places), size):
        chunk = (slice(None), slice(start, start + size))
        x = rows[chunk].requires_grad_(torch.is_grad_enabled())
        loss = loss_at(head(x), places[None][chunk])
        total += loss.detach()
        if loss.requires_grad:
            leaves = _leaves(loss)
            for leaf, gradient in zip(leaves, torch.autograd.grad(loss, leaves), strict=True):
                if leaf is x:
                    hidden_gradient[chunk] = gradient
                elif leaf in gradients:
                    gradients[leaf] += gradient
                else:
                    gradients[leaf] = gradient.float()
    if not torch.is_grad_enabled():
        return total
    return KnownGradients.apply(total, [hidden_gradient.view_as(hidden), *gradients.values()], hidden, *gradients)


def _leaves(loss: Tensor) -> list[Tensor]:
    """Returns the tensors that a loss has gradients for, whatever modules the head is made of."""
    seen: dict[Any, None] = {}
    stack: list[Any] = [loss.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen[node] = None
            stack += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


class KnownGradients(torch.autograd.Function):
    """Puts a loss back into the graph, with the gradients that were already computed for its inputs."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        ctx.dtypes = [x.dtype for x in inputs]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if not kind_of(scale.device).is_accelerator and is_real(scale) and scale == 1:
            return None, None, *ctx.saved_tensors
        scaled = (  # Each is rounded to its input's type in the same pass.
            None if gradient is None else torch.mul(gradient, scale, out=torch.empty_like(gradient, dtype=dtype))
            for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        )
        return None, None, *scaled
