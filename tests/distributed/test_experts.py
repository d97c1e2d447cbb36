"""Every family gives the run of one process, with or without expert parallel. Balancing state counts as a weight."""

import pytest
import torch

from tests.distributed.layouts import SGD, assert_same, check_layouts
from tests.distributed.test_layouts import AXES, FULL, SELECTIVE, ZERO_BUBBLE, runs_in
from tests.families import DEEPSEEK, DIFFUSION, QWEN3, QWEN3_MOE
from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import Trainer, TrainSpec, get_train_spec, register_train_spec
from torchtitan_like.models.deepseek_v3.model import DeepSeekV3

# Seven samples leave data ranks and pipelines with padding. The second step is the first to feel the balancing.
UNEVEN = SGD | {"training.global_batch_size": 7, "training.local_batch_size": 2, "training.steps": 2}
UNEVEN |= {"training.max_norm": 0.5, "data.document_masking": True}
MOE, DEEP = UNEVEN | QWEN3_MOE, UNEVEN | DEEPSEEK


def check(folder, *cases):
    assert_same(check_layouts(folder, {f"{index}: {case[0]}": case for index, case in enumerate(cases)}))


def test_each_axis_alone_gives_the_run_of_one_process(tmp_path):
    cases = [(axis, family) for family in (DEEP, UNEVEN | DIFFUSION) for axis in AXES]
    check(tmp_path, *cases, ("tp=2", UNEVEN | QWEN3), ("pp=2", UNEVEN | QWEN3), ("tp=2", MOE), ("pp=2", MOE))


def test_expert_parallel_borrows_the_ranks_of_any_axis(tmp_path):
    unaligned = MOE | {"model.args.expert_dim": 13}
    check(
        tmp_path,
        *((f"{axis}=2,ep=2", MOE) for axis in ("dp_shard", "tp", "cp")),
        *(("dp_shard=2,ep=2", MOE | mode) for mode in (FULL, SELECTIVE, {"training.enable_cpu_offload": True})),
        ("dp_shard=2,ep=2", unaligned | SELECTIVE),
        ("dp_shard=2,ep=2", DEEP | {"optimizer.name": "AdamW", "optimizer.lr": 1e-3}),
        ("dp_shard=2", MOE | {"model.args.n_experts": 3}),
    )


def test_expert_parallel_composes_with_the_other_axes(tmp_path):
    check(
        tmp_path,
        ("dp_shard=4,ep=2", MOE | {"model.args.n_experts": 6}),
        ("dp_shard=2,tp=2,ep=4", MOE),
        ("dp_shard=2,tp=2,ep=2", DEEP | SELECTIVE),
        ("tp=4,ep=2", DEEP),
        ("dp_replicate=2,dp_shard=2,ep=2", MOE),
        ("dp_shard=2,pp=2,ep=2", MOE | ZERO_BUBBLE),
        ("tp=2,pp=2,ep=2", DEEP | ZERO_BUBBLE),
    )


def test_fsdp_tensor_pipeline_and_experts_on_eight_ranks(tmp_path):
    check(tmp_path, ("dp_shard=2,tp=2,pp=2,ep=2", DEEP))


def test_compiled_blocks_compose_with_experts(tmp_path):
    compiled = MOE | {"compile.enable": True, "compile.components": ["model"], "training.local_batch_size": 4}
    check(tmp_path, *(("dp_shard=2,ep=2", compiled | mode) for mode in (FULL, SELECTIVE)))


class Lopsided(DeepSeekV3):
    def init_weights(self, buffer_device=None):
        super().init_weights()
        for bias in self.buffers():
            bias[:4] = 10.0


register_train_spec("lopsided", TrainSpec(Lopsided, get_train_spec("deepseek_v3").model_args))


def test_a_rank_whose_experts_get_no_token_neither_hangs_nor_skews(tmp_path):
    lopsided = DEEP | {"model.name": "lopsided", "job.imports": [__name__]}
    check(tmp_path, ("dp_shard=2,ep=2", lopsided | SELECTIVE), ("tp=2,ep=2", lopsided))
    assert logged(tiny_config(tmp_path, run="split-0"), "expert_load/idle") == [8, 8]


def test_validation_and_logged_load_are_those_of_one_process(tmp_path):
    (tmp_path / "held.txt").write_text("no batch divides this. " * 5)
    settings = MOE | {"validation.enable": True, "validation.freq": 1, "checkpoint.enable": False}
    settings["validation.dataset_path"] = str(tmp_path / "held.txt")
    alone, (split,) = runs_in(tmp_path, ["dp_shard=2,pp=2,ep=2"], settings)
    for key in ("val_loss", "expert_load/max", "expert_load/min"):
        assert len(logged(alone, key)) == 2
        assert logged(split, key) == pytest.approx(logged(alone, key), rel=1e-5)


def test_experts_in_bfloat16_follow_float32(tmp_path):
    exact = tiny_config(tmp_path, DEEP, "float32")
    Trainer(exact).train()
    settings = DEEP | {"training.mixed_precision_param": "bfloat16"}
    alone, split = runs_in(tmp_path, ["dp_shard=2,ep=2", "tp=2,ep=2"], settings)
    for config in (alone, *split):
        assert logged(config, "grad_norm") == pytest.approx(logged(exact, "grad_norm"), rel=2e-2)


def test_verify_shrinks_671b_and_resumes_it_across_expert_layouts(tmp_path, cli):
    config = tiny_file(tmp_path, {"model.name": "deepseek_v3", "model.flavor": "671B", "model.args": None})
    status, out, err = cli("verify", config, "--layout", "dp_shard=4,ep=2", "--checks=none")
    assert status == 0, out + err
    assert "671,026,404,352 parameters" in err


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_expert_parallel_on_gpus(tmp_path, cli):
    config = tiny_file(tmp_path, DEEP | {"training.device": "cuda"})
    assert cli("verify", config, "--layout", "dp_shard=2,ep=2")[0] == 0
