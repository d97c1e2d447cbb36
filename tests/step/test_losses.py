"""Every short cut through the head and the loss, against plain PyTorch on all the logits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchtitan_like.step.objective.chunked import chunked_loss
from torchtitan_like.step.objective.fused import ends_in_plain_linear, fused_loss
from torchtitan_like.step.objective.losses import CrossEntropy


@pytest.fixture
def case():
    torch.manual_seed(0)
    head = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 11, bias=False))
    labels = torch.randint(11, (3, 7)).masked_fill(torch.rand(3, 7) < 0.3, -100)
    return head, torch.randn(3, 7, 6, requires_grad=True), labels, torch.rand(3, 7)


def assert_equals_plain(loss, head, hidden, labels, weights):
    logits = head(hidden)
    losses = F.cross_entropy(logits.mT, labels, reduction="none")
    expected, inputs = (losses * weights).sum(), [hidden, *head.parameters()]
    torch.testing.assert_close(loss, expected)
    for actual, wanted in zip(*(torch.autograd.grad(3 * value, inputs) for value in (loss, expected)), strict=True):
        assert (actual - wanted).norm() < 1e-5 * wanted.norm()


def test_the_chunked_loss_sees_one_chunk_of_logits_at_a_time(case):
    (head, hidden, labels, weights), sizes = case, []

    def loss_at(logits, places):
        return CrossEntropy()(logits, labels.flatten()[places], weights.flatten()[places])

    with head.register_forward_hook(lambda _, __, logits: sizes.append(logits.shape[1])):
        loss = chunked_loss(head, loss_at, hidden, size=8)
    assert sizes == [8, 8, 5]
    assert_equals_plain(loss, *case)


@pytest.mark.parametrize("sharpness", [1, 40, 300])
def test_the_fused_loss_holds_even_where_a_probability_underflows(either_way, case, sharpness):
    head = case[0]
    head[1].weight.data *= sharpness
    assert_equals_plain(fused_loss(head, head[1], *case[1:]), *case)


def test_the_fused_loss_in_bfloat16_and_with_a_label_out_of_range(either_way, case):
    head, hidden, labels, weights = case
    expected = (F.cross_entropy(head(hidden).mT, labels, reduction="none") * weights).sum()
    with torch.autocast("cpu"):
        loss = fused_loss(head, head[1], hidden, labels, weights)
    actual, wanted = (torch.autograd.grad(value, head[1].weight)[0] for value in (loss, expected))
    assert loss.item() == pytest.approx(expected.item(), rel=2**-8) and (actual - wanted).norm() < 2**-7 * wanted.norm()
    with pytest.raises(RuntimeError, match="out of bounds"):
        fused_loss(head, head[1], hidden, labels.clamp(min=11), weights)


def test_only_a_head_that_ends_in_a_bare_linear_is_fused(case):
    head, hidden = case[:2]
    assert ends_in_plain_linear(head, head[1], hidden)
    assert not ends_in_plain_linear(lambda x: head(x).tanh(), head[1], hidden)
    assert not ends_in_plain_linear(lambda x: head(x).mul_(2), head[1], hidden)
    assert not ends_in_plain_linear(lambda x: head(x).clamp_(-30, 30), head[1], hidden)
