"""Context parallel: each rank holds an early and a late chunk of every sequence, and gathers the keys and values."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtitan_like.console import notice
from torchtitan_like.model.info import maskings_of
from torchtitan_like.nn.kernels import Kernels, kernels_for
from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.nn.split_attention import SplitAttention
from torchtitan_like.runtime.collectives import MeshSplit


def apply_context_parallel(model: nn.Module, mesh: DeviceMesh) -> None:
    split, device = MeshSplit(mesh, balanced=True), torch.device(mesh.device_type)
    split.attends_in_parts = can_attend_in_parts(kernels_for(device), device)
    for masking in maskings_of(model):
        masking.context_split = split


@cache
def can_attend_in_parts(kernels: Kernels, device: torch.device) -> bool:
    """Whether the device has the kernel for `SplitAttention`, and it gives what plain attention does."""
    generator = torch.Generator(device).manual_seed(0)
    for width in (64, 128):
        shapes = [(2, 528, heads, width) for heads in (4, 2, 2, 4)]
        q, k, v, d_out = (torch.randn(shape, generator=generator, device=device).bfloat16() for shape in shapes)
        if not kernels.has_parts(q, v):
            return False
        try:
            with torch.enable_grad():
                pairs = zip(_as_two_ranks(q, k, v, d_out), _plainly(q, k, v, d_out), strict=True)
            is_wrong = any(~((found - wanted).norm() <= 0.02 * wanted.norm()) for found, wanted in pairs)
        except RuntimeError:
            is_wrong = True
        if is_wrong:
            notice("cuDNN's attention failed its check on this GPU, so context parallel takes a slower kernel.")
            return False
    return True


def _plainly(q: Tensor, k: Tensor, v: Tensor, d_out: Tensor) -> list[Tensor]:
    """Returns the output of plain attention, and the gradients of the queries, keys and values."""
    inputs = [x.float().requires_grad_() for x in (q, k, v)]
    q, k, v = (x.transpose(1, 2) for x in inputs)
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return [out.transpose(1, 2), *torch.autograd.grad(out, inputs, d_out.float().transpose(1, 2))]


def _as_two_ranks(q: Tensor, k: Tensor, v: Tensor, d_out: Tensor) -> list[Tensor]:
    """Returns what `_plainly` does, but from `SplitAttention`, which it runs for one rank after the other."""
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    splits = [_KnowsAllKeys(rank, torch.cat([k, v], dim=-1)) for rank in range(2)]
    first, second = (SplitAttention.apply(*map(split.own, inputs), None, split).chunk(2, dim=1) for split in splits)
    out = torch.cat([first[0], *second, first[1]], dim=1)
    d_q, d_k, d_v = torch.autograd.grad(out, inputs, d_out)
    sent_k, sent_v = (splits[0].sent + splits[1].sent).chunk(2, dim=-1)
    return [out, d_q, d_k + sent_k, d_v + sent_v]


class _KnowsAllKeys(SequenceSplit):
    def __init__(self, rank: int, keys_and_values: Tensor) -> None:
        super().__init__(rank, 2, balanced=True)
        self.keys_and_values = keys_and_values

    def start_gather(self, x: Tensor) -> Callable[[], Tensor]:
        return lambda: self.keys_and_values

    def start_sum_of_own(self, whole: Tensor) -> Callable[[], Tensor]:
        self.sent = whole.float()
        return lambda: torch.zeros_like(self.own(whole))
