"""How a block reads other positions than its own, when other ranks may hold them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class SequenceSplit:
    """The chunks of each sequence that one rank holds. Subclasses know how to reach the other ranks."""

    rank: int = 0
    size: int = 1
    balanced: bool = False
    """Rank r holds chunks r and 2 * size - 1 - r, so under a causal mask every rank has the same amount of work."""
    attends_in_parts: bool = False
    """Whether `SplitAttention` has been found right on this device."""

    def ranges(self, seq_len: int) -> list[range]:
        chunks = (self.rank, 2 * self.size - 1 - self.rank) if self.balanced else (self.rank,)
        length = seq_len // (self.size * len(chunks))
        return [range(chunk * length, (chunk + 1) * length) for chunk in chunks]

    def own(self, whole: Tensor) -> Tensor:
        if self.size == 1:
            return whole
        return torch.cat([whole[:, chunk.start : chunk.stop] for chunk in self.ranges(whole.shape[1])], dim=1)

    def gather(self, x: Tensor) -> Tensor:
        """The whole sequence in order, from every rank's part."""
        return x

    def start_gather(self, x: Tensor) -> Callable[[], Tensor]:
        """Begin `gather`, without a gradient. The function that it returns waits for the result."""
        return lambda: x

    def start_sum_of_own(self, whole: Tensor) -> Callable[[], Tensor]:
        """Begins to sum this rank's chunks over all ranks. The function that it returns waits for the result."""
        return lambda: whole

    def to_heads(self, x: Tensor) -> Tensor:
        """The whole sequence of some heads, from this rank's part [batch, seq, heads, ...]. Here they are all."""
        return self.gather(x)

    def own_heads(self, weights: Tensor) -> Tensor:
        """Those same heads of [heads, ...]."""
        return weights

    def to_positions(self, x: Tensor, heads: int) -> Tensor:
        """Undo `to_heads` of so many heads."""
        return self.own(x)


@dataclass
class SequenceView:
    """The class of `context.sequence`. Its tensors are [batch, seq, ...], and every rank must make the same calls."""

    length: int = 0
    """Of the tokens that `forward` was given."""
    document_ids: Tensor | None = None
    """[batch, whole sequence], under document masking."""
    context_split: SequenceSplit | None = None
    tensor_split: SequenceSplit | None = None
    with_past: Callable[[Tensor], Tensor] | None = None

    def gather(self, x: Tensor) -> Tensor:
        """The whole sequence of which `x` is this rank's part. In generation that includes the tokens fed before."""
        if self.tensor_split and x.shape[1] * self.tensor_split.size == self.length:
            x = self.tensor_split.gather(x)
        if self.context_split:
            x = self.context_split.gather(x)
        return self.with_past(x) if self.with_past else x

    def own(self, whole: Tensor, like: Tensor) -> Tensor:
        """The positions that `like` has, of a tensor with all of them."""
        if self.context_split:
            whole = self.context_split.own(whole)
        if self.tensor_split and like.shape[1] < self.length:
            whole = self.tensor_split.own(whole)
        return whole[:, -like.shape[1] :]

    def to_heads(self, x: Tensor) -> Tensor:
        """For a recurrence: under context parallel, the whole sequence of a share of the heads, in dimension 2.

        It leaves the tokens that generation fed before to the caller, who keeps a state of them.
        """
        if self.tensor_split and x.shape[1] < self.length:
            x = self.tensor_split.gather(x)
        return self.context_split.to_heads(x) if self.context_split else x

    def own_heads(self, weights: Tensor) -> Tensor:
        """That same share of [heads, ...]."""
        return self.context_split.own_heads(weights) if self.context_split else weights

    def to_positions(self, x: Tensor, like: Tensor) -> Tensor:
        """Undo `to_heads`, for the positions and the heads that `like` has."""
        if self.context_split:
            x = self.context_split.to_positions(x, like.shape[2])
        return self.tensor_split.own(x) if self.tensor_split and like.shape[1] < self.length else x

    def earlier(self, x: Tensor, count: int) -> list[Tensor]:
        """`x` as it was 1, 2, ... `count` positions before, with zeros before the start of a document."""
        whole, ids, shifted = self.gather(x), self.document_ids, []
        padded = F.pad(whole, (0, 0) * (x.ndim - 2) + (count, 0))
        for back in range(1, count + 1):
            before = self.own(padded[:, count - back : -back], like=x)
            if ids is not None:
                together = self.own(F.pad(ids, (back, 0))[:, :-back] == ids, like=x)
                before = before.where(together.view(*together.shape, *[1] * (x.ndim - 2)), 0)
            shifted.append(before)
        return shifted
