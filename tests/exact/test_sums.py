"""The pieces of `training.exact` that need no ranks: the norm, the optimizer on any cut, threads and the checksum."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchtitan_like.config.optim import Optimizer
from torchtitan_like.model.fingerprint import checksum
from torchtitan_like.optim import build_optimizers
from torchtitan_like.parallel.exact import exact_norm
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.exact_threads import as_on_one_thread
from torchtitan_like.runtime.threads import on_threads


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shape", [(301,), (97, 45), (6, 7, 33)])
@pytest.mark.parametrize("scale", [1e-21, 1.0, 1e15])
def test_no_cut_or_order_changes_the_norm(shape, scale):
    whole = drawn(*shape) * drawn(*shape, seed=1).exp() * scale
    norms = {exact_norm(whole.chunk(ranks)[::-1], ParallelDims()).item() for ranks in (1, 2, 3, 5, 64)}
    assert list(norms) == [pytest.approx(whole.double().norm().item(), rel=1e-6 if scale >= 1 else 1e-3, abs=0)]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.nan])
def test_a_gradient_that_is_not_finite_has_no_finite_norm(bad):
    assert not exact_norm([torch.tensor([[1.0, bad]]), torch.empty(0, 2)], ParallelDims()).isfinite()


@pytest.mark.parametrize("settings", [{"name": "AdamW"}, {"name": "Adam"}, {"name": "SGD", "momentum": 0.9}])
def test_no_cut_or_number_of_threads_changes_an_update(settings):
    def stepped(sizes):
        shards = nn.ParameterList(drawn(70_001, 1).split(sizes))
        optimizers = build_optimizers([shards], Optimizer(**settings, lr=0.1), ParallelDims(exact=True))
        for step in (1, 2, 3):
            for shard, gradient in zip(shards, drawn(70_001, 1, seed=step).split(sizes), strict=True):
                shard.grad = gradient
            optimizers.step()
        return torch.cat(list(shards))

    with on_threads(3), as_on_one_thread():
        whole = stepped([70_001])
    assert torch.equal(whole, stepped([15] * 400 + [64_001]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_library_that_cuts_its_sums_by_threads_gives_the_bits_of_one(dtype):
    stock, library, threads = torch.library.get_kernel("aten::mm", "CPU"), torch.library.Library("aten", "IMPL"), []

    def mm(keys, left, right):  # As MKL does on Intel's processors, where the sums are long.
        threads.append(parts := torch.get_num_threads())
        pairs = zip(
            *(x.float().chunk(parts if len(right) > 500 else 1, d) for x, d in ((left, 1), (right, 0))), strict=True
        )
        return sum(stock.call_boxed(keys, *pair) for pair in pairs).to(dtype)

    def results():
        long, short = drawn(64, 2000).to(dtype), drawn(400, 64).to(dtype)
        return long @ long.T, F.silu(drawn(100_003)), drawn(100_003).sum(), short @ short.T

    with warnings.catch_warnings(action="ignore"):
        library.impl("mm", mm, "CPU", with_keyset=True)
    try:
        expected = results()
        with on_threads(3):
            assert dtype != torch.float32 or not torch.equal(results()[0], expected[0])  # The others may agree by luck.
            with as_on_one_thread():
                assert all(map(torch.equal, results(), expected))
            assert threads[-1] == torch.get_num_threads() == 3  # The short sums had all threads.
    finally:
        del library


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.complex64])
def test_the_checksum_sees_every_bit_and_position(dtype):
    x = (drawn(2, 3, 2) * 50).abs().to(dtype)
    variants = [x, x.flip(0), x.flip(1), x.flip(2), -x, x * x.new_tensor([1, 0]) - x * x.new_tensor([0, 1])]
    for bit in range(8 * x.nbytes):
        variants.append(x.clone())
        variants[-1].view(torch.uint8).view(-1)[bit // 8] ^= 1 << bit % 8
    assert len({int(checksum(each)) for each in variants}) == len(variants)
    assert checksum(x.mT.contiguous().mT) == checksum(x)
