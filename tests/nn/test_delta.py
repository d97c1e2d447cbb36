"""The chunked delta rule and the short convolution, against one token after another in float64."""

from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

from torchtitan_like.nn import Context, KVCache, Masking, delta_rule, short_convolution
from torchtitan_like.nn.kernels import CPUKernels, is_fla_good, on_cpu_tensors
from torchtitan_like.nn.scan import scan


def context_of(x, ids=None, cache=None):
    return Context(x, x, x, Masking(windows=())(x, ids), cache)


def documents(length):
    """Boundaries inside a chunk, at its start, at its end, and one token apart."""
    starts = torch.zeros(2, 200, dtype=torch.long)
    starts[0, [3, 4, 64]] = starts[1, [63, 140]] = 1
    return starts.cumsum(1)[:, :length]


def inputs(length, rates=(0.001, 0.05, 1.0, 20.0), width=6):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, length, 2, width), torch.randn(2, length, 2, width), torch.randn(2, length, 4, width + 4)
    return q, k, v, -torch.rand(2, length, 4) * torch.tensor(rates), torch.rand(2, length, 4)


def stepwise(q, k, v, g, beta, ids=None, state=None):
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    state, outputs = v.new_zeros(*k[:, 0].shape, v.shape[-1]) if state is None else state, []
    for t in range(v.shape[1]):
        kept = 1 if ids is None or not t else (ids[:, t] == ids[:, t - 1])[:, None]
        state = state * (g[:, t].exp() * kept)[..., None, None]
        update = beta[:, t, :, None, None] * (v[:, t, :, None] - k[:, t, :, None] @ state)
        state = state + k[:, t, :, :, None] * update
        outputs.append((q[:, t, :, None] @ state)[:, :, 0] / q.shape[-1] ** 0.5)
    return torch.stack(outputs, 1), state


def results(function, tensors):
    tensors = [x.detach().requires_grad_() for x in tensors]
    out = function(*tensors)
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [x.double().cpu() for x in (out, *torch.autograd.grad(out, tensors, direction))]


def assert_near(actual, expected, tolerance):
    for index, (one, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (one - wanted).norm() <= tolerance * wanted.norm(), index


@pytest.mark.parametrize(("length", "masked"), [(1, False), (20, True), (128, False), (150, True)])
def test_the_delta_rule_and_its_gradients(either_way, length, masked):
    given, ids = inputs(length), documents(length) if masked else None
    expected = results(lambda *x: stepwise(*x, ids)[0], [x.double() for x in given])
    assert_near(results(lambda *x: delta_rule(*x, context_of(given[0], ids), ""), given), expected, 1e-5)


def test_the_delta_rule_in_bfloat16(either_way):
    given = inputs(128, width=32)
    expected = results(lambda *x: stepwise(*x)[0], [x.double() for x in given])
    narrow = [x.bfloat16() for x in given[:3]] + list(given[3:])
    assert_near(results(lambda *x: delta_rule(*x, context_of(given[0]), ""), narrow), expected, 2e-2)


def test_heads_that_forget_at_once_still_get_the_small_gradient_of_their_decay(either_way):
    q, k, v, g, beta = inputs(70)
    given = q, k, v, g / 20 - 12, beta
    expected = results(lambda *x: stepwise(*x)[0], [x.double() for x in given])
    assert_near(results(lambda *x: delta_rule(*x, context_of(q), ""), given), expected, 1e-4)


def test_nothing_at_all_passes_between_documents(either_way):
    given, ids = [x.requires_grad_() for x in inputs(150, rates=(0, 0, 0, 0))], documents(150)
    delta_rule(*given, context_of(given[0], ids), "")[ids == 2].sum().backward()
    assert not any(x.grad[ids != 2].any() for x in given)


def test_how_fast_one_document_forgets_does_not_show_in_the_rounding_of_the_next(either_way):
    (q, k, v, g, beta), ids = inputs(64, rates=(1, 1, 1, 1)), (torch.arange(64) >= 40).long().expand(2, 64)
    faster = g.where(ids[..., None] == 1, g * 40)
    one, other = (delta_rule(q, k, v, each, beta, context_of(q, ids), "")[ids == 1] for each in (g, faster))
    assert_near([one], [other], 1e-7)


def test_the_scan_tells_the_compiler_its_true_shapes():
    decay, write, values = torch.rand(3, 2, 1, 1), torch.randn(3, 2, 5, 4), torch.randn(3, 2, 6, 5).mT
    torch.library.opcheck(
        scan, (decay, write, values, write, None, None, True), test_utils=["test_faketensor", "test_schema"]
    )


@pytest.mark.parametrize("strength", [0.0, -0.5])
def test_a_strength_of_zero_or_less_has_its_gradient(strength):
    given = inputs(70)
    given[-1][:, ::3] = strength
    expected = results(lambda *x: stepwise(*x)[0], [x.double() for x in given])
    assert_near(results(lambda *x: delta_rule(*x, context_of(given[0]), ""), given), expected, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_gpu_scans_in_one_kernel(compiled, capsys):
    from torchtitan_like.kernels import scan as kernel

    (q, k, _, g, beta), ids = inputs(200, width=128), documents(200)
    given, context = (q, k, torch.randn(2, 200, 4, 128), g, beta), context_of(ids.cuda(), ids.cuda())
    expected = results(lambda *x: stepwise(*x, ids)[0], [x.double() for x in given])
    narrow = [x.cuda().bfloat16() for x in given[:3]] + [x.cuda() for x in given[3:]]
    run = torch.compile(lambda *x: delta_rule(*x, context, ""), fullgraph=True, disable=not compiled)
    assert_near(results(run, narrow), expected, 2e-2)
    assert kernel._is_right.cache_info().currsize == 3 and "wrong" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fla", "triton", "is_good"),
    [((), (3, 8), False), ((0, 4, 1), (3, 8), False), ((0, 5, 2), (3, 7, 0), False), ((0, 5, 2), (3, 7, 1), True)],
)
def test_only_known_good_versions_of_the_library_are_used(fla, triton, is_good):
    assert is_fla_good(fla, triton) == is_good


def test_a_library_with_wrong_gradients_is_refused():
    class Miscompiled(CPUKernels):
        def delta_rule(self, k, v):
            return lambda q, k, v, g, beta, **_: stepwise(q, k, v, g, 2 * beta - beta.detach())

    with on_cpu_tensors(Miscompiled()), pytest.raises(RuntimeError, match="gives wrong values"):
        delta_rule(*inputs(8), context_of(documents(8)), "")


class WithLibrary(CPUKernels):
    def delta_rule(self, k, v):
        def as_documented(q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel):
            assert use_qk_l2norm_in_kernel and q.shape[2] == v.shape[2]
            out, state = stepwise(q, k, v, g, beta, state=initial_state)
            return out, state if output_final_state else None

        return as_documented


@pytest.mark.parametrize("kernels", [CPUKernels(), WithLibrary()], ids=["own", "library"])
def test_documents_and_the_cache_with_either_kernel(kernels):
    given, ids, cache = inputs(80), documents(80), KVCache()
    with on_cpu_tensors(kernels):
        torch.testing.assert_close(delta_rule(*given, context_of(ids, ids), ""), stepwise(*given, ids)[0])
        pieces = zip(*(x.split([70, 1, 9], dim=1) for x in given), strict=True)
        outputs = [delta_rule(*piece, context_of(piece[0], cache=cache), "") for piece in pieces]
    torch.testing.assert_close(torch.cat(outputs, 1), stepwise(*given)[0])


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("fla"), reason="needs fla")
def test_flash_linear_attention_gives_the_same():
    given, ids = inputs(150, width=60), documents(150)
    expected = results(lambda *x: stepwise(*x, ids)[0], [x.double() for x in given])
    narrow = [x.cuda().bfloat16() for x in given[:3]] + [x.cuda() for x in given[3:]]
    assert_near(results(lambda *x: delta_rule(*x, context_of(ids.cuda(), ids.cuda()), ""), narrow), expected, 2e-2)


@pytest.mark.parametrize(("length", "width"), [(2, 4), (70, 4), (70, 3), (70, 1)])
def test_the_convolution_treats_each_document_as_torch_does(either_way, length, width):
    ids, given = documents(length), [torch.randn(2, length, 3, 5), torch.randn(3, 5, width)]

    def plain(x, taps):
        pieces = x.flatten(0, 1).flatten(1).split([n for row in ids for n in row.bincount().tolist()])
        each = [F.conv1d(F.pad(piece.T, (width - 1, 0)), taps.view(15, 1, width), groups=15).T for piece in pieces]
        return F.silu(torch.cat(each)).view_as(x)

    assert_near(results(lambda *x: short_convolution(*x, context_of(ids, ids), ""), given), results(plain, given), 1e-5)
