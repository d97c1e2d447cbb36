"""`training.exact`: weights, optimizer state and logged figures have the bits of the smallest layout."""

import pytest
import torch

from tests.exact.runs import AWKWARD, BFLOAT16, EXACT, THREADS, check_exact, differences, train_all
from tests.families import DEEPSEEK, QWEN3_MOE
from tests.plugins.runs import StopAfter
from tests.step.test_tasks import write_tasks
from tests.tiny import tiny_config
from torchtitan_like import Trainer
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime.layouts import parse_layout

SCHEDULE, SPLIT = "parallelism.pipeline_parallel_schedule", "parallelism.pipeline_parallel_stage_layers"
FULL, SELECTIVE = {"activation_checkpoint.mode": "full"}, {"activation_checkpoint.mode": "selective"}
MUON, NARROW = {"optimizer.name": "Muon"}, {"optimizer.state_dtype": "bfloat16"}
DENSE = AWKWARD | {
    "training.z_loss": 0.01,
    "plugins.watch": True,
    "validation.enable": True,
    "validation.fraction": 0.3,
    "validation.steps": 1,
}
EXPERTS = AWKWARD | QWEN3_MOE | MUON
OUTSIDE = EXACT | {"training.global_batch_size": 7, "training.local_batch_size": 2, "training.steps": 2}
NOISY = OUTSIDE | {"model.name": "noisy"}
# Large enough for torch to use threads, and so odd that their shares end inside vectors.
WIDE = EXACT | {"training.seq_len": 94, "training.steps": 2, "model.args.dim": 88, "model.args.ffn_dim": 203}
WIDE |= {"model.args.n_layers": 1}


def test_data_ranks_and_stages_give_the_bits_of_one_process(tmp_path):
    lora = AWKWARD | BFLOAT16 | {"plugins.lora.rank": 3}
    cases = {
        "shards": ("dp_shard=2", DENSE | SELECTIVE),
        "zero bubble": ("pp=2", DENSE | {SCHEDULE: "InterleavedZeroBubble"}),
        "experts": ("dp_replicate=2", EXPERTS | FULL),
        "experts in stages": ("pp=2", EXPERTS | {SCHEDULE: "GPipe", SPLIT: [3, 0]}),
        "bfloat16 state": ("dp_shard=2", AWKWARD | MUON | NARROW),
        "bfloat16 state of a tied weight": ("pp=2", AWKWARD | NARROW),
        "lora": ("dp_shard=2", lora),
        "dropout": ("dp_shard=2", NOISY),
        "dropout in stages": ("pp=2", NOISY | FULL | {SPLIT: [0, 2]}),
        "skip connections": ("dp_shard=2", OUTSIDE | {"model.name": "skips", "plugins.ema": True}),
        "fewer units than stages": ("pp=2", AWKWARD | {"training.global_batch_size": 1}),
    }
    assert check_exact(tmp_path, cases) == {}


def test_two_axes_give_the_bits_of_the_fewest_ranks_at_their_degrees(tmp_path):
    cases = {
        "stages": ("dp_shard=2,pp=2", AWKWARD | DEEPSEEK | MUON | BFLOAT16),
        "tensor": ("dp_shard=2,tp=2", AWKWARD | NARROW),
        "experts": ("dp_replicate=2,dp_shard=2,ep=2", EXPERTS),
    }
    assert check_exact(tmp_path, cases) == {}


def test_no_kernel_depends_on_the_threads(tmp_path):
    models = {"dense": WIDE | MUON, "bfloat16": WIDE | BFLOAT16, "experts": WIDE | QWEN3_MOE}
    models["outside"] = WIDE | {"model.name": "noisy"}
    assert check_exact(tmp_path, {name: ("", each | {THREADS: 3}) for name, each in models.items()}) == {}


def test_the_kernels_that_a_model_of_real_width_gets_are_exact_too(tmp_path):
    """Libraries, and our own defaults, choose other kernels for large matrices, and cut their sums by the threads."""
    shape = {"dim": 384, "n_layers": 1, "n_heads": 6, "ffn_dim": 1000, "vocab_size": 2001}
    real = EXACT | {f"model.args.{name}": size for name, size in shape.items()} | {"training.steps": 1}
    real |= {"training.seq_len": 330, "training.global_batch_size": 5, "training.local_batch_size": 2}
    experts = real | QWEN3_MOE | BFLOAT16 | {"model.args.expert_dim": 136, "data.document_masking": True}
    models = {"float32": real, "bfloat16": real | BFLOAT16 | MUON, "experts": experts}
    cases = {f"{name} on threads": ("", each | {THREADS: 3}) for name, each in models.items()}
    cases["float32 on ranks"] = "dp_shard=2", real | SELECTIVE
    cases["experts in stages"] = "pp=2", experts | FULL | {SPLIT: [1, 0]}
    assert check_exact(tmp_path, cases) == {}


def _until(config, step):
    Trainer(config, [StopAfter(step)]).train()


def test_a_run_that_moves_between_layouts_ends_like_an_unbroken_one(tmp_path):
    settings = DENSE | BFLOAT16 | {"training.steps": 3, "training.seq_len_schedule": [{"step": 2, "seq_len": 24}]}
    settings |= {"validation.freq": 1, "validation.tasks": write_tasks(tmp_path)}
    unbroken = tiny_config(tmp_path, settings, "unbroken")
    run_ranks(1, train_all, [(unbroken, 1)])
    for step, layout in enumerate(map(parse_layout, ["dp_shard=3", "pp=2", "dp_shard=1"]), 1):
        run_ranks(layout.world_size, _until, moving := tiny_config(tmp_path, settings | layout.overrides()), step)
    assert differences(moving, unbroken) == []


def _gradients(folder, settings, run):
    trainer = Trainer(tiny_config(folder, settings | {"checkpoint.enable": False}, run))
    trainer.runner.accumulate(next(iter(trainer.dataloader)), step=1)
    trainer.gradients.finish()
    trainer.close()
    return {name: p.grad for name, p in trainer.gradients.parameters.items()}, trainer.gradients.norm()


def test_the_gradient_is_that_of_an_ordinary_run(tmp_path):
    (exact, norm), (plain, _) = (_gradients(tmp_path, DENSE | {"training.exact": on}, f"{on}") for on in (True, False))
    torch.testing.assert_close(exact, plain, rtol=1e-5, atol=1e-7)
    assert norm.item() == pytest.approx(torch.cat([g.flatten() for g in exact.values()]).double().norm().item(), 1e-6)


def test_dropout_differs_between_units_blocks_and_steps(tmp_path):
    trainer, masks = Trainer(tiny_config(tmp_path, NOISY | {"checkpoint.enable": False})), []
    for layer in trainer.model_parts[0].stack.values():
        layer.register_forward_hook(lambda module, args, output: masks.append((output == 0).numpy().tobytes()))
    trainer.train()
    assert len(set(masks)) == len(masks) == 2 * 4 * 2
