"""The default loss, and the scaling that makes any loss a mean over the global batch."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan_like.config import JobConfig
from torchtitan_like.protocols import IGNORE_INDEX
from torchtitan_like.runtime.collectives import shard_start, sum_for_same_work
from torchtitan_like.runtime.dims import ParallelDims


def build_cross_entropy_loss(job_config: JobConfig, parallel_dims: ParallelDims | None = None) -> "CrossEntropy":
    compiled = job_config.compile.enable is True and "loss" in job_config.compile.components
    return CrossEntropy(job_config.training.z_loss, compiled)


class CrossEntropy:
    """The sum of token losses, in float32. The z-loss counts in training only."""

    vocabulary_parallel = True
    """A loss function with this attribute gets logits split by vocabulary, as a DTensor; any other gets them whole."""

    def __init__(self, z_loss: float = 0.0, compiled: bool = False) -> None:
        self.z_loss = z_loss
        self.token_losses = torch.compile(_token_losses) if compiled else _token_losses

    def __call__(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        z_loss = self.z_loss if logits.requires_grad else 0.0
        if isinstance(logits, DTensor) and logits.placements[0].is_shard(logits.ndim - 1):
            losses = _split_token_losses(logits, labels, z_loss)
        else:
            losses = self.token_losses(logits.full_tensor() if isinstance(logits, DTensor) else logits, labels, z_loss)
        return (losses if weights is None else losses * weights).sum()


def _token_losses(logits: Tensor, labels: Tensor, z_loss: float) -> Tensor:
    logits = logits.float()
    losses = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none").view_as(labels)
    return losses + z_loss * logits.logsumexp(-1).square() * (labels != IGNORE_INDEX) if z_loss else losses


def _split_token_losses(logits: DTensor, labels: Tensor, z_loss: float) -> Tensor:
    """Ranks exchange three numbers for each token, never the logits."""
    mesh, own = logits.device_mesh, logits.to_local().float()
    peak = own.detach().amax(-1)
    dist.all_reduce(peak, dist.ReduceOp.MAX, group=mesh.get_group())
    ids = labels - shard_start(logits.shape[-1], mesh)
    mine = (ids >= 0) & (ids < own.shape[-1])
    picked = own.gather(-1, (ids * mine)[..., None])[..., 0] * mine
    total, picked = sum_for_same_work(torch.stack([(own - peak[..., None]).exp_().sum(-1), picked]), mesh)
    log_total = total.log() + peak
    return (log_total - picked + z_loss * log_total.square()) * (labels != IGNORE_INDEX)


@dataclass
class Objective:
    """A spec's loss function times `scale`: in training, one over the count of trained tokens in the global batch."""

    loss_fn: Any
    scale: Tensor | float = 1.0

    def __call__(self, predictions: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        if isinstance(predictions, DTensor) and not getattr(self.loss_fn, "vocabulary_parallel", False):
            predictions = predictions.full_tensor()
        loss = self.loss_fn(predictions, labels, **({} if weights is None else {"weights": weights}))
        return loss.float() * self.scale
