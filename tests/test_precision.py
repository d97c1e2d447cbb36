"""What `training.mixed_precision_param = "auto"` comes to on a CPU."""

import pytest
import torch

from tests.tiny import tiny_config
from torchtitan_like import Trainer, engine
from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.engine.auto_settings import decide_precision
from torchtitan_like.runtime import device

AUTO = {"training.mixed_precision_param": "auto", "model.args.n_layers": 1}


@pytest.fixture
def cpu_with(monkeypatch):
    return lambda *names: monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(names, True))


@pytest.mark.parametrize(
    ("instructions", "settings", "expected"),
    [
        *((name, {"model.args.dim": 384}, torch.bfloat16) for name in ("amx_bf16", "avx512_bf16", "bf16", "sve_bf16")),
        ("avx512_f", {"model.args.dim": 384}, torch.float32),
        ("amx_bf16", {"model.args.dim": 256, "model.args.ffn_dim": 4096}, torch.float32),
        ("avx512_bf16", {"model.args.dim": 512, "parallelism.tensor_parallel_degree": 2}, torch.bfloat16),
        ("avx512_bf16", {"model.args.dim": 512, "plugins.lora.rank": 2}, torch.bfloat16),
    ],
)
def test_it_goes_by_the_instructions_and_the_whole_models_width(tmp_path, cpu_with, instructions, settings, expected):
    cpu_with(instructions)
    assert engine.resolve(tiny_config(tmp_path, AUTO | settings), runs_model=False).dtype == expected


@pytest.mark.parametrize(("first", "then"), [("avx512_bf16", "avx2"), ("avx2", "avx512_bf16")])
def test_a_run_keeps_its_precision_on_another_cpu(tmp_path, cpu_with, monkeypatch, capsys, first, then):
    monkeypatch.setattr(device, "WIDE", 32)
    cpu_with(first)
    began = Trainer(tiny_config(tmp_path, AUTO | {"training.steps": 1}))
    began.train()
    cpu_with(then)
    assert engine.resolve(tiny_config(tmp_path, AUTO), runs_model=False).dtype == began.parallel_dims.compute_dtype
    assert "Keeping the run's" in capsys.readouterr().err
    fresh = engine.resolve(tiny_config(tmp_path, AUTO, "fresh"), runs_model=False)
    assert fresh.dtype != began.parallel_dims.compute_dtype


@pytest.mark.parametrize(("instructions", "expected"), [("avx512_bf16", "float32"), ("amx_bf16", "bfloat16")])
def test_a_run_of_the_first_release_keeps_what_that_chose(tmp_path, cpu_with, instructions, expected):
    cpu_with(instructions)
    stored = SavedState(step=1, config={"training": {"mixed_precision_param": "auto"}})
    for width in (32, 512):
        config = tiny_config(tmp_path, AUTO)
        decide_precision(config, torch.nn.Linear(width, width), device.CPU, stored)
        assert config.training.mixed_precision_param == expected
