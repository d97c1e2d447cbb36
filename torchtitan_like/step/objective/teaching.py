"""The loss of distillation."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan_like.model.names import whole
from torchtitan_like.protocols import IGNORE_INDEX
from torchtitan_like.runtime.collectives import sum_for_same_work


@dataclass(frozen=True)
class Divergence:
    """The sum over tokens of KL(teacher || student) at a temperature, times its square, which keeps gradients' size."""

    temperature: float = 1.0
    vocabulary_parallel = True

    def __call__(self, logits: Tensor, labels: Tensor, teacher: Tensor, weights: Tensor | None = None) -> Tensor:
        if isinstance(logits, DTensor) and isinstance(teacher, DTensor) and _are_split(logits, teacher):
            losses = _Divergences.apply(logits.to_local(), teacher.to_local(), self.temperature, logits.device_mesh)
        else:
            losses = _Divergences.apply(whole(logits), whole(teacher), self.temperature, None)
        return (losses * (labels != IGNORE_INDEX) * (1 if weights is None else weights)).sum()


def _are_split(*logits: DTensor) -> bool:
    return all(x.placements[0].is_shard(x.ndim - 1) for x in logits)


class _Divergences(torch.autograd.Function):
    """Gives each token's divergence, with three tensors of the logits' size at most. Ranks exchange only sums."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, teacher: Tensor, temperature: float, mesh: Any) -> Tensor:
        peaks = torch.stack([logits.amax(-1, keepdim=True), teacher.amax(-1, keepdim=True)]).float()
        if mesh:
            dist.all_reduce(peaks, dist.ReduceOp.MAX, group=mesh.get_group())
        ours, theirs = (logits - peaks[0]).div_(temperature), (teacher - peaks[1]).div_(temperature)
        gaps = (theirs - ours).nan_to_num_(0.0, neginf=0.0)  # A token that the teacher rules out adds nothing.
        sums = torch.stack([ours.exp_().sum(-1), theirs.exp_().sum(-1), gaps.mul_(theirs).sum(-1)])
        our_total, their_total, gap = sum_for_same_work(sums, mesh) if mesh else sums
        ctx.temperature = temperature
        ctx.save_for_backward(ours.div_(our_total[..., None]).addcdiv_(theirs, their_total[..., None], value=-1))
        return (gap / their_total + (our_total / their_total).log()) * temperature**2

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * (gradient[..., None] * ctx.temperature), None, None, None
