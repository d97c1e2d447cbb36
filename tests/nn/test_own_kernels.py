"""The C++ kernels, against torch's in float64."""

import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer
from torchtitan_like.kernels import attention, delta, library, own, products
from torchtitan_like.nn import Masking, MixtureOfExperts, Router
from torchtitan_like.nn.attend import Mask
from torchtitan_like.nn.kernels import CPUKernels, on_cpu_tensors
from torchtitan_like.parallel.casts import CastsInProducts
from torchtitan_like.parallel.parallelize import casts_of
from torchtitan_like.runtime.threads import on_threads
from torchtitan_like.tools.verify.plain_kernels import PlainKernels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a C++ compiler with OpenMP")
dtypes = st.sampled_from([torch.float32, torch.bfloat16])
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-7}

COMPILED = {"compile.enable": True, "compile.components": ["model"]}


def outcome(function, inputs, dtype=None):
    inputs = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    out = function(*inputs)
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out.dtype)
    return out, *torch.autograd.grad(out, inputs, direction)


def assert_same(ours, plain, inputs):
    found = outcome(ours, inputs)
    for got, wanted in zip(found, outcome(plain, inputs, torch.float64), strict=True):
        assert (got - wanted).norm() <= TOLERANCE[inputs[0].dtype] * max(wanted.norm(), wanted.numel() ** 0.5 / 4)
    with on_threads(3):
        assert all(map(torch.equal, found, outcome(ours, inputs)))


@settings(max_examples=60)
@given(
    dtype=dtypes,
    lengths=st.tuples(st.sampled_from([0, 0, 37, 64]), st.sampled_from([1, 2, 63, 64, 150, 256])),
    dims=st.sampled_from([(64, 64), (2, 2), (80, 80), (24, 17), (96, 128)]),
    causal=st.booleans(),
    window=st.sampled_from([None, None, 1, 2, 64, 65, 66, 128, 129]),
    documents=st.sampled_from([None, "sorted", "shuffled"]),
    has_sinks=st.booleans(),
)
def test_attention_under_any_mask(dtype, lengths, dims, causal, window, documents, has_sinks):
    torch.manual_seed(0)
    first, end = lengths[0], sum(lengths)
    shapes = (end - first, 4, dims[0]), (end, 2, dims[0]), (end, 2, dims[1])
    inputs = [torch.randn(2, *shape).to(dtype) for shape in shapes] + [torch.randn(4)] * has_sinks
    if has_sinks:  # Their gradient is a long sum that mostly cancels, so it says little in bfloat16.
        inputs = [x.float() for x in inputs]
    ids = torch.randint(3, (2, end))
    mask = Mask(
        range(first, end), range(end), causal, window, {"sorted": ids.sort()[0], "shuffled": ids}.get(documents)
    )
    ours, plain = attention.OwnAttend(mask), CPUKernels().attention(mask, torch.device("cpu"))
    assert_same(*(lambda q, k, v, *sinks, f=f: f(q, k, v, 0.2, *sinks) for f in (ours, plain)), inputs)


def test_attention_passes_a_nan_on():
    q, k, v = torch.ones(3, 1, 70, 1, 64)
    k[0, 66] = torch.nan
    out = attention.OwnAttend(Mask(range(70), range(70)))(q, k, v)
    assert out.isnan().any(-1).flatten().tolist() == [False] * 66 + [True] * 4


def test_a_mask_of_ones_own_is_still_used():
    class Both(Masking):
        def build(self, queries, n_keys, document_ids, device):
            return Masking(causal=False).build(queries, n_keys, document_ids, device)

    x = torch.randn(1, 5, 1, 8)
    with on_cpu_tensors(own.OwnKernels()):
        torch.testing.assert_close(Both()(x)(x, x, x), Masking(causal=False)(x)(x, x, x))


@given(
    dtype=dtypes,
    sizes=st.sampled_from([(16, 1, 17), (97, 33, 65), (48, 1100, 128), (1600, 20, 16), (20, 600, 530)]),
    layout=st.sampled_from([lambda x: x, lambda x: x.T.contiguous().T, lambda x: x.repeat_interleave(2, 1)[:, ::2]]),
    addend=st.sampled_from([None, "row", "matrix"]),
)
def test_products(dtype, sizes, layout, addend):
    torch.manual_seed(0)
    rows, depth, columns = sizes
    shapes = [(rows, depth), (depth, columns), *{"row": [(columns,)], "matrix": [(rows, columns)]}.get(addend, [])]

    def product(a, b, *added):
        return torch.addmm(*added, layout(a), layout(b)) if added else layout(a) @ layout(b)

    with pytest.MonkeyPatch.context() as patch, products.own_products():
        patch.setattr(products, "_LEAST_PRODUCTS", 0)
        assert_same(product, product, [torch.randn(shape).to(dtype) for shape in shapes])


def test_products_leave_the_rest_to_torch_and_end_with_their_scope(monkeypatch):
    calls, a = [], torch.randn(128, 128)
    monkeypatch.setattr(products, "call", lambda *arguments: (calls.append(1), library.call(*arguments)))
    cases = [
        lambda: torch.full_like(a, torch.nan).addmm_(a, a, beta=0),
        lambda: a.clone().addmm_(a, a),
        lambda: torch.mm(a, a, out=torch.empty(128, 200)[:, :128]),
        lambda: torch.mm(a, a, out=torch.empty(0)),
        lambda: torch.mm(a, a, out=torch.empty(128, 128).T),
        lambda: torch.addmm(a, a, a, alpha=2),
        lambda: torch.addmm(a[:, :1], a, a),
    ]
    with products.own_products():
        found = [case() for case in cases]
        with pytest.raises(RuntimeError, match="dtype"):
            a @ a.bfloat16()
    torch.testing.assert_close(found, [case() for case in cases], atol=1e-4, rtol=0)
    assert len(calls) == 3


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("counts", [[0, 700, 1, 0, 31], [0, 0]])
def test_grouped_products(dtype, counts):
    def plain(rows, weight):
        return torch.cat([group @ matrix.T for group, matrix in zip(rows.split(counts), weight, strict=True)])

    inputs = [torch.randn(sum(counts), 72).to(dtype), torch.randn(len(counts), 40, 72)]
    assert_same(partial(products.grouped_product, counts=torch.tensor(counts)), plain, inputs)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_routing(dtype):
    torch.manual_seed(0)
    mixture, choices = MixtureOfExperts(Router(21, 5, 3), 21, 8), torch.rand(2, 70, 5).topk(3).indices

    def experts(rows, counts):
        return rows.sin() * 2 ** torch.arange(5).repeat_interleave(counts)[:, None]

    def ours(x, weights):
        with on_cpu_tensors(own.OwnKernels()):
            return mixture.route(experts, x, choices, weights)

    def plain(x, weights):
        return x.sin() * (weights * 2**choices).sum(-1, keepdim=True)

    assert_same(ours, plain, [torch.randn(2, 70, 21).to(dtype), torch.rand(2, 70, 3)])


@pytest.mark.parametrize(
    "more",
    [
        COMPILED | {"data.document_masking": True},
        {"model.name": "gpt_oss", "model.args.ffn_dim": None, "activation_checkpoint.mode": "selective"},
    ],
)
def test_a_run_with_our_kernels_equals_one_with_torchs(tmp_path, monkeypatch, more):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager_decomp_partition"))  # No C++.
    more = more | {"model.args.init_std": 0.2, "optimizer.name": "SGD", "optimizer.lr": 0.5}
    Trainer(plain := tiny_config(tmp_path, more | {"compile.enable": False})).train()
    calls = []
    for module in (attention, products):
        monkeypatch.setattr(module, "call", lambda name, *rest: (calls.append(name), library.call(name, *rest)))
    monkeypatch.setattr(own, "LEAST_WIDTH", 32)
    monkeypatch.setattr(own, "libraries_lag", lambda: True)
    monkeypatch.setattr(products, "_LEAST_PRODUCTS", 0)
    Trainer(ours := tiny_config(tmp_path, more, "ours")).train()
    assert calls.count("attend") == calls.count("attend_backward") == 6 and "product" in calls
    assert calls.count("grouped_product") == 54 * ("model.name" in more)  # Recomputation repeats none.
    for key in ("loss", "grad_norm"):
        assert logged(ours, key) == pytest.approx(logged(plain, key), rel=1e-5)


@pytest.mark.parametrize("more", [COMPILED, {"activation_checkpoint.mode": "selective"}, {"plugins.lora.rank": 2}])
def test_a_bfloat16_run_with_our_products_follows_one_with_torchs(tmp_path, monkeypatch, more):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager_decomp_partition"))
    more = more | {"model.args.init_std": 0.2, "optimizer.name": "SGD", "optimizer.lr": 0.5}
    more |= {"training.mixed_precision_param": "bfloat16", "training.local_batch_size": 1}
    Trainer(plain := tiny_config(tmp_path, more | {"compile.enable": False})).train()
    monkeypatch.setattr(own, "LEAST_WIDTH", 32)
    monkeypatch.setattr(own, "libraries_lag", lambda: True)
    trainer = Trainer(ours := tiny_config(tmp_path, more, "ours"))
    trainer.train()
    assert isinstance(casts_of(trainer.model_parts[0]), CastsInProducts)
    for key in ("loss", "grad_norm"):
        assert logged(ours, key) == pytest.approx(logged(plain, key), rel=2e-2)


def test_a_compiled_run_in_bfloat16_does_not_redo_attention(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager_decomp_partition"))
    calls, more = [], {"training.mixed_precision_param": "bfloat16", "training.steps": 1, "model.args.dim": 128}
    monkeypatch.setattr(attention, "call", lambda name, *rest: (calls.append(name), library.call(name, *rest)))
    Trainer(tiny_config(tmp_path, COMPILED | more)).train()
    assert calls == ["attend"] * 2 + ["attend_backward"] * 2


def test_without_a_compiler_the_kernels_stay_torchs(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setattr(own, "library", library.library.__wrapped__)
    assert own.kernels_for_steps(512, compiled=False) is nullcontext
    assert "torch's slower CPU kernels" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1e3, 1e5, 1e9])
def test_attention_is_as_accurate_as_torchs_at_large_scores(dtype, size):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 128, 2, 64)
    inputs, mask = [(q * size**0.5).to(dtype), (k * size**0.5).to(dtype), v.to(dtype)], Mask(range(128), range(128))
    torchs = CPUKernels().attention(mask, q.device)
    results = (
        outcome(attention.OwnAttend(mask), inputs),
        outcome(torchs, inputs),
        outcome(torchs, inputs, torch.float64),
    )
    for ours, theirs, exact in zip(*results, strict=True):
        assert (ours - exact).abs().max() <= 4 * (theirs - exact).abs().max()


def test_the_delta_rule_has_a_gradient_for_a_beta_of_zero_or_less():
    torch.manual_seed(0)
    beta = torch.rand(1, 150, 2) * torch.tensor([1, 0, -0.5]).repeat(50)[:, None]
    inputs = [*torch.randn(3, 1, 150, 2, 8), -torch.rand(1, 150, 2) / 8, beta]
    assert_same(delta.delta_rule, PlainKernels().replacement("delta_rule", beta), inputs)
