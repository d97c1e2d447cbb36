"""Each device's fast path, against the formula."""

import sys
from functools import partial

import pytest
import torch

from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer
from torchtitan_like.kernels import attention
from torchtitan_like.nn import Masking
from torchtitan_like.nn.norm import RMSNorm

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_openmp = pytest.mark.skipif(sys.platform != "linux", reason="needs a C++ compiler with OpenMP")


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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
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


@needs_openmp
@pytest.mark.parametrize(("length", "dim", "spread"), [(2, 64, 1), (64, 128, 1), (150, 64, 1), (150, 64, 4)])
def test_our_cpu_kernel(length, dim, spread):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, length, dim).mul(spread).transpose(1, 2).requires_grad_() for heads in (6, 2, 2))
    expected = Masking()(torch.zeros(2, length))(q.double(), k.double(), v.double(), 0.1).float()
    assert_same_values_and_gradients(attention.causal_attention(q, k, v, 0.1)[0], expected, [q, k, v])


@needs_openmp
def test_our_cpu_kernel_passes_a_nan_on():
    q, k, v = torch.ones(3, 1, 70, 1, 64)
    k[0, 66] = torch.nan
    assert attention.causal_attention(q, k, v, 1.0)[0].isnan().any(-1).flatten().tolist() == [False] * 66 + [True] * 4


@needs_openmp
def test_a_compiled_cpu_run_takes_our_kernel_and_equals_the_eager_one(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager_decomp_partition"))  # No C++.
    calls, run = [], attention._run
    monkeypatch.setattr(attention, "_run", lambda name, *rest: (calls.append(name), run(name, *rest)))
    settings = {"model.args.head_dim": 64, "model.args.init_std": 0.2, "optimizer.name": "SGD", "optimizer.lr": 0.5}
    eager = tiny_config(tmp_path, settings)
    compiled = tiny_config(tmp_path, settings | {"compile.enable": True, "compile.components": ["model"]}, "compiled")
    for config in (eager, compiled):
        Trainer(config).train()
    assert calls == ["forward", "forward", "backward", "backward"] * 3
    for key in ("loss", "grad_norm"):
        assert logged(compiled, key) == pytest.approx(logged(eager, key), rel=1e-5)


def test_without_openmp_attention_stays_with_torch(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setattr(attention, "_library", attention._library.__wrapped__)
    attention.use_own_attention(masking := Masking())
    assert masking.causal_kernel is None and "torch's slower attention kernel" in capsys.readouterr().err
