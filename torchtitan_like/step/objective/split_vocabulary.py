"""The sums of a softmax whose logits tensor parallel has split by vocabulary."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan_like.runtime.collectives import shard_start, sum_for_same_work


def split_log_totals(logits: DTensor, labels: Tensor, own_sums: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    """Returns each softmax's log denominator and each label's logit. Ranks exchange no whole logits."""
    mesh, own = logits.device_mesh, logits.to_local()
    peak = own.detach().amax(-1).float()
    dist.all_reduce(peak, dist.ReduceOp.MAX, group=mesh.get_group())
    total, picked = sum_for_same_work(own_sums(own, peak, labels - shard_start(logits.shape[-1], mesh)), mesh)
    return total.log() + peak, picked
