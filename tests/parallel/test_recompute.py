"""A recomputed block has the gradients of the plain one, and selective checkpointing repeats no product."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode

from torchtitan_like.config.parallelism import ActivationCheckpoint
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.parallel.recompute import wrap_blocks


def normalise_the_largest(y):
    values = y.exp().topk(3).values
    values /= values.sum(-1, keepdim=True)
    return y * values[..., :1]


def scale_a_part(y):
    y[..., :2] *= 3
    return y


def sum_over_ranks(y):
    dist.all_reduce(y.detach())
    return y


CHANGES = {
    "none": torch.clone,
    "whole": lambda y: y.mul_(2).add_(1),
    "part": scale_a_part,
    "topk": normalise_the_largest,
}


class Block(nn.Module):
    def __init__(self, change, bias=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.change = nn.Linear(6, 6, bias), nn.Linear(6, 6, bias), change

    def forward(self, x):
        return self.second(self.change(self.first(x)).sin()).cos()


def assert_as_plain(plain, x, compiled=False):
    wrap_blocks({"block": (ours := copy.deepcopy(plain))}, ActivationCheckpoint(mode="selective"), compiled)
    found = []
    for block in (ours, plain):
        with FlopCounterMode(display=False) if not compiled else torch.enable_grad() as counter:
            out = block(x)
            gradients = torch.autograd.grad(out.square().sum(), list(block.parameters()))
        found.append([out, *gradients, counter.get_total_flops() if counter else 0])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_block_may_change_a_kept_result_in_place(change, bias):
    assert_as_plain(Block(CHANGES[change], bias), torch.randn(2, 3, 6))


@pytest.mark.parametrize("breaks", [False, True])
def test_so_may_a_compiled_one_even_if_its_graph_breaks(monkeypatch, breaks):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager_decomp_partition"))
    torch.compiler.reset()
    change = torch.compiler.disable(scale_a_part) if breaks else scale_a_part
    assert_as_plain(Block(change), torch.randn(2, 3, 6), compiled=True)


def on_ranks():
    assert_as_plain(Block(sum_over_ranks), x := torch.randn(2, 3, 6))
    mesh = init_device_mesh("cpu", (2,))
    assert_as_plain(distribute_module(Block(CHANGES["whole"]), mesh), distribute_tensor(x, mesh, [Replicate()]))


def test_so_may_a_collective_or_a_dtensor():
    run_ranks(2, on_ranks)
