"""Tensors that one block leaves for later ones, such as the first layer's values, or keys that layers share."""

import dataclasses
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.nn.context import Context
from torchtitan_like.nn.sequence import SequenceSplit


class Shared:
    """Carries tensors from block to block, as further features of the hidden state.

    Give each name the shape that its tensor has for one token. Use `(heads, head_dim)` for a tensor that is read and
    written inside attention, where tensor parallel splits the heads, and `(width,)` for any other.
    """

    def __init__(self, **shapes: tuple[int, ...]) -> None:
        if odd := [name for name, shape in shapes.items() if len(shape) not in (1, 2)]:
            raise ValueError(f"the shared tensor {odd[0]} needs the shape (width,) or (heads, head_dim)")
        self.shapes, self.widths = shapes, [math.prod(shape) for shape in shapes.values()]

    def begin(self, hidden: Tensor) -> Tensor:
        """Call it at the end of `embed`. It appends the shared tensors to the hidden state, as zeros."""
        return F.pad(hidden, (0, sum(self.widths)))

    def end(self, state: Tensor) -> Tensor:
        """Call it at the start of `head`. It returns the hidden state without the shared tensors."""
        return state[..., : -sum(self.widths)]

    def run(self, block: Callable[[Tensor, Context], Tensor], state: Tensor, context: Context) -> Tensor:
        """`block(hidden, context)`, which may read and replace the entries of `context.shared`."""
        hidden, *carried = state.split([state.shape[-1] - sum(self.widths), *self.widths], dim=-1)
        split = context.sequence.tensor_split or SequenceSplit()
        received = {
            name: x if len(shape) == 1 else split.to_heads(x.unflatten(-1, shape))
            for (name, shape), x in zip(self.shapes.items(), carried, strict=True)
        }
        own = dataclasses.replace(context, shared=dict(received))
        own.sequence = context.sequence
        hidden = block(hidden, own)
        if len(own.shared) > len(self.shapes):
            raise ValueError(f"context.shared has {[*own.shared]}, but Shared was given only {[*self.shapes]}")
        for index, (name, shape) in enumerate(self.shapes.items()):
            if (x := own.shared[name]) is not received[name]:
                if x.shape != received[name].shape:
                    raise ValueError(f"context.shared[{name!r}] must be {[*received[name].shape]}, not {[*x.shape]}")
                carried[index] = x if len(shape) == 1 else split.to_positions(x, shape[0]).flatten(2)
        return torch.cat([hidden, *(x.to(hidden.dtype) for x in carried)], dim=-1)
