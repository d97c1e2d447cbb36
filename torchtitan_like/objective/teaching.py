"""A frozen model's side of a term, and the loss of distillation."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtitan_like.model.names import whole
from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.objective.terms import MAIN, LastStage
from torchtitan_like.objective.total import Objective
from torchtitan_like.protocols import IGNORE_INDEX
from torchtitan_like.runtime.collectives import sum_for_same_work


class Recording(Objective):
    """In the place of a teacher's objective. It keeps each microbatch's last hidden state until the student's comes.

    The head then runs a chunk of tokens at a time. If it cannot, the predictions are kept instead.
    """

    def __init__(self, is_tokenwise: bool) -> None:
        super().__init__(None)
        self.is_tokenwise = is_tokenwise
        self.autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.waiting: deque[Tensor] = deque()
        self._head: Callable[[Tensor], Tensor] = nn.Identity()
        self._split = SequenceSplit()

    def __call__(self, predictions: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        self.waiting.append(whole(predictions))
        return labels.new_zeros((), dtype=torch.float32)

    def of(self, last: LastStage, output: nn.Module | None, may_chunk: bool = True) -> Tensor:
        if not (may_chunk and self.is_tokenwise):
            return self(last.head(last.split.gather(last.hidden[MAIN])), last.labels[MAIN])
        self._head, self._split = last.head, last.split
        return self(last.hidden[MAIN], last.labels[MAIN])

    def take(self) -> Tensor:
        """[rows, seq, ...] of the next microbatch. Every schedule gives them to the last stage in order."""
        return self._split.gather(self.waiting.popleft())

    def predict(self, taken: Tensor) -> Tensor:
        with torch.no_grad(), self.autocast():
            return self._head(taken)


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
    """Of each token, with three tensors of the logits' size at most. Ranks of a `mesh` exchange only sums."""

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
