"""Context parallel's attention on cuDNN, with the other ranks' keys at hand on one GPU."""

import pytest
import torch
import torch.nn.functional as F

from torchtitan_like.nn.kernels import kernels_for
from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.nn.split_attention import SplitAttention


class KnowsTheRest(SequenceSplit):
    def __init__(self, rank, pairs):
        super().__init__(rank, 2, balanced=True)
        self.pairs, self.sent = pairs, []

    def start_gather(self, x):
        return lambda: self.pairs

    def start_sum_of_own(self, whole):
        self.sent.append(whole)
        return lambda: torch.zeros_like(self.own(whole))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128])
def test_two_ranks_together_have_the_whole_sequences_output_and_gradients(width):
    q, k, v, direction = (torch.randn(2, 1040, heads, width, device="cuda").bfloat16() for heads in (8, 2, 2, 8))
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("cuDNN's attention is used from Hopper on")
    assert kernels_for(q.device).has_parts(q, v)
    wide = [x.float().transpose(1, 2).requires_grad_() for x in (q, k, v)]
    expected = F.scaled_dot_product_attention(*wide, is_causal=True, enable_gqa=True).transpose(1, 2)
    expected.backward(direction.float())

    splits, found = [KnowsTheRest(rank, torch.stack([k, v], dim=2)) for rank in range(2)], []
    for split in splits:
        own = [split.own(x).requires_grad_() for x in (q, k, v)]
        out = SplitAttention.apply(*own, None, split)
        found.append((out, *torch.autograd.grad(out, own, split.own(direction))))
    received = sum(split.sent[0].float() for split in splits).unbind(2)
    for split, (out, d_q, d_k, d_v) in zip(splits, found, strict=True):
        results = out, d_q, d_k + split.own(received[0]), d_v + split.own(received[1])
        for result, wanted in zip(results, (expected, *(x.grad.transpose(1, 2) for x in wide)), strict=True):
            assert (result - split.own(wanted)).norm() < 1e-2 * split.own(wanted).norm()
