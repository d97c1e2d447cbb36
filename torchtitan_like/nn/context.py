"""What every block of one forward pass shares."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torchtitan_like.nn.sequence import SequenceView


class KVCache:
    """In generation, the keys and values of the earlier tokens. `extend(module, k, v)` adds to those of one module."""

    def __init__(self) -> None:
        self.length = 0
        self.states: dict[Hashable, Tensor] = {}  # What each recurrent layer has made of those tokens.
        self._stores: dict[Hashable, list[Tensor]] = {}

    def extend(self, owner: Hashable, *tensors: Tensor) -> list[Tensor]:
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
    """What every block of a forward pass gets beside the hidden state."""

    tokens: Tensor
    """The input ids, [batch, seq]."""
    cos: Tensor
    """The cosines of the rotary angles, for `rotate`."""
    sin: Tensor
    """Their sines."""
    attend: Callable[..., Tensor]
    """Attention, as `attend(q, k, v, scale=None, window=None, sinks=None)` on [batch, seq, heads, dim]."""
    cache: KVCache | None = None
    """The `KVCache` in generation, and otherwise None."""
    sample_weights: Tensor | None = None
    """In training, the tokens' weights for an `AuxiliaryLoss`: 0 for padding, and else 1 / number of real tokens."""
    shared: dict[str, Tensor] = field(default_factory=dict)
    """Within `Shared.run`, the tensors that blocks pass on, by name."""
    sequence: SequenceView = field(init=False)
    """The `SequenceView` through which a block reads other positions without attention."""

    def __post_init__(self) -> None:
        self.sequence = getattr(self.attend, "sequence", None) or SequenceView()
        if cache := self.cache:  # Every pass gathers in the same order, so a call's number names its store.
            calls = itertools.count()
            self.sequence = replace(self.sequence, with_past=lambda x: cache.extend(next(calls), x)[0])
