"""Each device's fast path, against the formula."""

import pytest
import torch

from torchtitan_like.nn import Masking
from torchtitan_like.nn.norm import RMSNorm


def assert_same_values_and_gradients(actual, expected, inputs):
    direction = torch.randn_like(expected)
    for got, wanted in zip(
        *([out, *torch.autograd.grad(out, inputs, direction)] for out in (actual, expected)), strict=True
    ):
        assert (got - wanted).norm() < 1e-5 * wanted.norm()


def test_rms_norm():
    norm, x = RMSNorm(8, eps=0.1), torch.randn(2, 3, 8, requires_grad=True)
    torch.nn.init.normal_(norm.weight)
    expected = x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * norm.weight
    assert_same_values_and_gradients(norm(x), expected, [x, norm.weight])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("length", [6, 512])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (None, True), (4, False), (100, True)])
def test_attention(device, length, causal, masked, window, has_sinks):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, length, heads, 16, device=device, requires_grad=True) for heads in (4, 2, 2))
    documents = torch.randint(3 if masked else 1, (2, length), device=device).sort().values
    sees = documents[:, None, :, None] == documents[:, None, None, :]
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, dim=2)) / 4
    sees = sees.triu(1 - window).tril(window - 1) if window else sees
    scores = scores.masked_fill(~(sees.tril() if causal else sees), -torch.inf)
    sinks = (
        torch.randn(4, device=device, requires_grad=True) if has_sinks else torch.full((4,), -torch.inf, device=device)
    )
    weights = torch.cat([scores, sinks[:, None, None].expand(2, 4, length, 1)], dim=-1).softmax(-1)[..., :-1]
    expected = torch.einsum("bhqk,bkhd->bqhd", weights, v.repeat_interleave(2, dim=2))
    attend = Masking(causal)(documents, documents if masked else None)
    found = attend(q, k, v, window=window, sinks=sinks if has_sinks else None)
    assert_same_values_and_gradients(found, expected, [q, k, v, *[sinks] * has_sinks])
