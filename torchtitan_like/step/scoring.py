"""Continuations as batches, and a loss that keeps each one's score. The labels say whose token they are."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.errors import ConfigError
from torchtitan_like.protocols import IGNORE_INDEX, Batch, Pair, Score
from torchtitan_like.runtime.dims import ParallelDims

_IDS = 2**32  # A label is a pair's number times this, plus the token. So every layout cuts and moves the two together.


class Scoreboard:
    """In the place of the loss function. For each pair: its loss, and how many tokens were not the likeliest."""

    def __init__(self, pairs: Sequence[Pair], window: int, dims: ParallelDims) -> None:
        self.pairs, self.window, self.dims = pairs, window, dims
        self.table = torch.zeros(len(pairs), 2, dtype=torch.float64, device=dims.device)
        if dims.disagreements({"pairs": [list(map(int, ids)) for pair in pairs for ids in pair]}):
            raise ConfigError("the ranks have different sequences to score; give all of them to each rank")
        for number, (context, continuation) in enumerate(pairs):
            if not len(context) or len(continuation) > window:
                raise ConfigError(
                    f"sequence {number} has a context of {len(context)} tokens and a continuation of "
                    f"{len(continuation)}; it needs at least 1, and at most training.seq_len = {window}"
                )

    def shares(self, rows: int, fixed_length: bool) -> Iterator[Batch]:
        """Longest first, padded on the right, where a causal model does not look. Long contexts lose their start."""
        ranks, multiple = self.dims.size("batch"), self.dims.seq_len_divisor
        ids = [[*context, *continuation][-self.window - 1 :] for context, continuation in self.pairs]
        order = sorted((n for n in range(len(ids)) if len(self.pairs[n][1])), key=lambda number: -len(ids[number]))
        for first in range(0, len(order), rows * ranks):
            start = first + rows * self.dims.index("batch")
            longest = self.window if fixed_length else -(-(len(ids[order[first]]) - 1) // multiple) * multiple
            tokens = torch.zeros(rows, min(longest, self.window), dtype=torch.long)
            labels = torch.full_like(tokens, IGNORE_INDEX)
            for row, number in enumerate(order[start : start + rows]):
                own, end, count = torch.tensor(ids[number]), len(ids[number]) - 1, len(self.pairs[number][1])
                tokens[row, :end], labels[row, end - count : end] = own[:-1], own[-count:] + number * _IDS
            yield {"input": tokens}, labels

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits, labels = logits[labels >= 0].float(), labels[labels >= 0]
        found = F.cross_entropy(logits, labels % _IDS, reduction="none"), logits.argmax(-1) != labels % _IDS
        self.table.index_add_(0, labels // _IDS, torch.stack([each.double() for each in found], 1))
        return logits.new_zeros(())

    def scores(self) -> list[Score]:
        """A collective. Tensor-parallel ranks have all counted the same."""
        table = self.dims.all_reduce(self.table * (self.dims.index("tp") == 0), "world")
        return [Score(-loss, not misses) for loss, misses in table.tolist()]
