"""Every optimizer on every kind of sharding, against the same optimizer on whole tensors."""

import json
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.tiny import logged, tiny_config
from torchtitan_like.callback import Callback
from torchtitan_like.config.optim import Optimizer
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.model.names import whole
from torchtitan_like.optim import build_optimizers, muon
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.trainer import Trainer

SHAPES = [(7, 5)] * 6 + [(2, 9), (4, 5, 7), (3,)]  # Uneven shards, empty shards, stacked experts and a gain.
# Name: the placement on the inner axis of 3 ranks, then the axes that FSDP gets.
SHARDINGS = {
    "FSDP": (None, ("all",)),
    "HSDP": (None, ("outer", "inner")),
    "TP by columns": (Shard(-1), None),
    "FSDP of copies": (Replicate(), ("outer",)),
    "FSDP x TP or EP, strided": (Shard(0), ("outer",)),
    "FSDP x TP by columns": (Shard(-1), ("outer",)),
}


def model_of_shapes():
    model = nn.Module()
    model.layers = nn.ParameterList(torch.zeros(shape) for shape in SHAPES)
    return model


def sharded(model, placement, axes, grid, line):
    if placement is not None:
        for index, parameter in enumerate(model.layers):
            model.layers[index] = nn.Parameter(distribute_tensor(parameter.detach(), grid["inner"], [placement]))
    if axes is not None:
        fully_shard(model, mesh=line if axes == ("all",) else grid[axes])
    return model


def train(model, gradients_by_step, name):
    optimizers = build_optimizers([model], Optimizer(name=name, lr=0.1), ParallelDims())
    for gradients in gradients_by_step:
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient.detach()
        optimizers.step()
    (optimizer,) = optimizers
    for parameter, state in optimizer.state.items():
        for value in state.values():
            assert value.ndim == 0 or getattr(value, "placements", None) == getattr(parameter, "placements", None)
    return [whole(parameter.detach()) for parameter in model.parameters()]


def random_model(seed):
    model, draw = model_of_shapes(), torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        nn.init.normal_(parameter, generator=draw)
    return model


def compare_shardings():
    grid = init_device_mesh("cpu", (2, 3), mesh_dim_names=("outer", "inner"))
    line = init_device_mesh("cpu", (6,))
    orthogonalise, done, results = muon.orthogonalise, [], {}

    def counting(matrices, steps):
        done.append(len(matrices) if matrices.size(1) <= matrices.size(2) else 0)  # Tall ones come back transposed.
        return orthogonalise(matrices, steps)

    muon.orthogonalise = counting
    for label, sharding in SHARDINGS.items():
        # Gradients are the parameters of further models, which torch shards in the same way.
        gradients = [list(sharded(random_model(seed), *sharding, grid, line).parameters()) for seed in (1, 2)]
        for name in ("AdamW", "SGD", "Muon"):
            expected = train(random_model(0), [list(random_model(seed).parameters()) for seed in (1, 2)], name)
            done.clear()
            weights = train(sharded(random_model(0), *sharding, grid, line), gradients, name)
            error = max(float((ours - theirs).abs().max()) for ours, theirs in zip(weights, expected, strict=True))
            results[label, name] = error, sum(done) // 2
    return results


@pytest.fixture(scope="module")
def comparisons():
    return run_ranks(6, compare_shardings)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_sharding_does_not_change_an_update(comparisons, sharding):
    for name in ("AdamW", "SGD", "Muon"):
        assert max(rank[sharding, name][0] for rank in comparisons) < 1e-6, name


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_ranks_share_muons_work(comparisons, sharding):
    counts = [rank[sharding, "Muon"][1] for rank in comparisons]
    copies = 2 if sharding == "TP by columns" else 1  # There, the outer axis is not part of the model's mesh.
    assert sum(counts) == 11 * copies and max(counts) <= 3 * copies


class Straggler(Callback):
    def on_train_start(self, trainer):
        if dist.get_rank() == 1:
            trainer.model_parts[0].layers[1].attention.register_forward_hook(lambda *_: time.sleep(0.3))


def train_jobs(pipelined, straggling):
    Trainer(pipelined).train()
    Trainer(straggling, [Straggler()]).train()


MUON = {
    "optimizer.name": "Muon",
    "optimizer.lr": 0.02,
    "optimizer.groups": [{"pattern": "tok_embeddings.*", "lr_scale": 3.0}, {"pattern": "norm.*", "lr": 0.1}],
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    alone = tiny_config(folder, MUON, "alone")
    pipelined = tiny_config(folder, {**MUON, "parallelism.pipeline_parallel_degree": 2}, "pipelined")
    profiling = {"profiling.enable_profiling": True, "profiling.profile_freq": 3}
    straggling = tiny_config(folder, {**MUON, **profiling}, "straggling")
    Trainer(alone).train()
    run_ranks(2, train_jobs, pipelined, straggling)
    return alone, pipelined, straggling


def test_muon_and_groups_give_the_same_run_under_pipelining_and_fsdp(jobs):
    alone, *others = jobs
    for other in others:
        for key in ("loss", "grad_norm", "lr", "tokens"):
            assert logged(other, key) == pytest.approx(logged(alone, key), rel=1e-5)


def test_the_log_names_the_rank_for_which_the_others_wait_and_each_rank_is_traced(jobs):
    straggling = jobs[2]
    assert logged(straggling, "slowest_rank")[1:] == [1, 1]
    assert min(logged(straggling, "slowest_rank_ratio")[1:]) > 1
    for rank in range(2):
        trace = Path(straggling.job.dump_folder) / f"profile_traces/iteration_3/rank{rank}_trace.json"
        assert json.loads(trace.read_text())["traceEvents"]
