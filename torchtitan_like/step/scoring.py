"""Scoring finds how likely the model makes each continuation of a context."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.callback import SampleLosses
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.names import whole
from torchtitan_like.protocols import IGNORE_INDEX, Batch, Pair, Score
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.step.microbatch import Microbatch, MicrobatchResult
from torchtitan_like.step.objective.terms import MAIN, LastStage


def token_scores(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns [rows, seq, 2]: each label's loss, and 1 if it was not the likeliest token. Ignored labels get zeros."""
    is_scored = labels != IGNORE_INDEX
    logits, wanted = whole(logits)[is_scored].float(), labels[is_scored]
    losses, misses = F.cross_entropy(logits, wanted, reduction="none"), logits.argmax(-1) != wanted
    scores = labels.new_zeros(*labels.shape, 2, dtype=torch.float64)
    scores[is_scored] = torch.stack([losses.double(), misses.double()], 1)
    return scores


@dataclass(frozen=True)
class Scoring:
    """The `Readout` whose result has, for each sample, the sum of its `token_scores`."""

    chunk_tokens: int | None
    """The head gets so many tokens at a time, or without it whole sequences."""

    def of_predictions(self, predictions: Tensor, microbatch: Microbatch) -> MicrobatchResult:
        return _result(token_scores(predictions, microbatch.labels[MAIN]))

    def of_hidden(self, last: LastStage, microbatch: Microbatch) -> MicrobatchResult:
        hidden, labels = last.split.gather(last.hidden[MAIN]), microbatch.labels[MAIN]
        if not (self.chunk_tokens and last.may_chunk) or labels.numel() <= self.chunk_tokens:
            return self.of_predictions(last.head(hidden), microbatch)
        states, wanted = (x.flatten(0, 1)[None].split(self.chunk_tokens, 1) for x in (hidden, labels))
        chunks = [token_scores(last.head(x), y) for x, y in zip(states, wanted, strict=True)]
        return _result(torch.cat(chunks, 1).view(*labels.shape, 2))


def _result(scores: Tensor) -> MicrobatchResult:
    return MicrobatchResult(scores.new_zeros((), dtype=torch.float32), samples=scores.sum(1))


def score_pairs(
    pairs: Sequence[Pair],
    window: int,
    dims: ParallelDims,
    rows: int,
    fixed_length: bool,
    score_share: Callable[[Batch], SampleLosses | None],
) -> list[Score]:
    """All ranks call it together. `score_share` gets `rows` samples, and returns this rank's part of their scores.

    The pairs go longest first, so that a batch needs little padding. A long context loses its start.
    """
    _check(pairs, window, dims)
    ids = [[*context, *continuation][-window - 1 :] for context, continuation in pairs]
    order = sorted((n for n in range(len(pairs)) if len(pairs[n][1])), key=lambda n: -len(ids[n]))
    table = torch.zeros(len(order), 2, dtype=torch.float64, device=dims.device)
    batch_size, multiple = rows * dims.size("batch"), dims.seq_len_divisor
    for start in range(0, len(order), batch_size):
        longest = len(ids[order[start]]) - 1
        length = window if fixed_length else min(window, longest + -longest % multiple)
        own = order[start + rows * dims.index("batch") :][:rows]
        if (found := score_share(_batch([(ids[n], len(pairs[n][1])) for n in own], rows, length))) is not None:
            found.add_to(table[start : start + batch_size])

    scores = [Score(0.0, True)] * len(pairs)  # That of an empty continuation.
    for number, (loss, misses) in zip(order, dims.all_reduce(table, "world").tolist(), strict=True):
        scores[number] = Score(-loss, not misses)
    return scores


def _check(pairs: Sequence[Pair], window: int, dims: ParallelDims) -> None:
    if dims.disagreements({"pairs": [list(map(int, ids)) for pair in pairs for ids in pair]}):
        raise ConfigError("the ranks have different sequences to score; give all of them to each rank")
    for number, (context, continuation) in enumerate(pairs):
        if not len(context) or len(continuation) > window:
            raise ConfigError(
                f"sequence {number} has a context of {len(context)} tokens and a continuation of "
                f"{len(continuation)}; it needs at least 1, and at most training.seq_len = {window}"
            )


def _batch(samples: list[tuple[list[int], int]], rows: int, length: int) -> Batch:
    """Each sample is its ids, and how many of the last are scored. Padding goes where a causal model does not look."""
    tokens = torch.zeros(rows, length, dtype=torch.long)
    labels = torch.full_like(tokens, IGNORE_INDEX)
    for row, (ids, scored) in enumerate(samples):
        sample, end = torch.tensor(ids), len(ids) - 1
        tokens[row, :end] = sample[:-1]
        labels[row, end - scored : end] = sample[-scored:]
    return {"input": tokens}, labels
