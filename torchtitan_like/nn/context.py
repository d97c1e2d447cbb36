"""What every block of one forward pass shares."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


class KVCache:
    """The keys and values of the tokens that generation has already fed, for each attention module."""

    def __init__(self) -> None:
        self.length = 0
        self._stores: dict[nn.Module, list[Tensor]] = {}

    def extend(self, owner: nn.Module, *tensors: Tensor) -> list[Tensor]:
        """Append [batch, seq, ...] tensors at `length`, and return them with their past."""
        end = self.length + tensors[0].shape[1]
        stores = self._stores.setdefault(owner, [tensor[:, :0] for tensor in tensors])
        for i, tensor in enumerate(tensors):
            if stores[i].shape[1] < end:  # Doubling keeps the copying linear in the length.
                stores[i] = torch.cat([stores[i], tensor.new_empty(len(tensor), end, *tensor.shape[2:])], dim=1)
            stores[i][:, self.length : end] = tensor
        return [store[:, :end] for store in stores]


@dataclass
class Context:
    tokens: Tensor
    """[batch, seq]"""
    cos: Tensor
    sin: Tensor
    attend: Callable[..., Tensor]
    """`attend(q, k, v, scale=None)` on [batch, seq, heads, dim], with the causal and document masks applied."""
    cache: KVCache | None = None
    sample_weights: Tensor | None = None
    """[batch], in training: one over the loss's denominator, and 0 for samples that are only padding."""
