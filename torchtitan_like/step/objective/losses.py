"""Cross-entropy and the z-loss, on whole logits or on those that are split by vocabulary."""

from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan_like.config import JobConfig
from torchtitan_like.model.names import whole
from torchtitan_like.protocols import IGNORE_INDEX
from torchtitan_like.runtime.dims import ParallelDims


def build_cross_entropy_loss(job_config: JobConfig, parallel_dims: ParallelDims | None = None) -> "CrossEntropy":
    return CrossEntropy(compiles_loss(job_config))


def compiles_loss(config: JobConfig) -> bool:
    return config.compile.enable is True and "loss" in config.compile.components


class CrossEntropy:
    """The sum of token losses, in float32."""

    vocabulary_parallel = True
    """A loss function with this attribute gets logits split by vocabulary, as a DTensor; any other gets them whole."""

    def __init__(self, compiled: bool = False) -> None:
        self.token_losses = torch.compile(_token_losses) if compiled else _token_losses
        self.own_sums = torch.compile(_own_sums) if compiled else _own_sums

    def __call__(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        return self.by_token(logits, labels, weights).sum()

    def by_token(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        if _is_split(logits):
            from torchtitan_like.step.objective.split_vocabulary import split_log_totals

            log_totals, picked = split_log_totals(logits, labels, self.own_sums)
            losses = (log_totals - picked) * (labels != IGNORE_INDEX)
        else:
            losses = self.token_losses(whole(logits), labels)
        return losses if weights is None else losses * weights


class ZLoss:
    """The sum of the squared log of each softmax's denominator."""

    vocabulary_parallel = True

    def __init__(self, compiled: bool = False) -> None:
        self.log_totals = torch.compile(_log_totals) if compiled else _log_totals
        self.own_sums = torch.compile(_own_sums) if compiled else _own_sums

    def __call__(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        if _is_split(logits):
            from torchtitan_like.step.objective.split_vocabulary import split_log_totals

            log_totals, _ = split_log_totals(logits, labels, self.own_sums)
        else:
            log_totals = self.log_totals(whole(logits))
        return (log_totals.square() * (labels != IGNORE_INDEX) * (1 if weights is None else weights)).sum()


def _is_split(logits: Tensor) -> TypeGuard[DTensor]:
    return isinstance(logits, DTensor) and logits.placements[0].is_shard(logits.ndim - 1)


def _log_totals(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(-1)


def _token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, -2), labels.flatten(), reduction="none").view_as(labels)


def _own_sums(logits: Tensor, peak: Tensor, ids: Tensor) -> Tensor:
    logits, mine = logits.float(), (ids >= 0) & (ids < logits.shape[-1])
    picked = logits.gather(-1, (ids * mine)[..., None])[..., 0] * mine
    return torch.stack([(logits - peak[..., None]).exp_().sum(-1), picked])
