import os
import time
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.tiny import logged, tiny_config
from torchtitan_like import engine, load_config
from torchtitan_like.errors import ConfigError
from torchtitan_like.metrics import flops_per_token, peak
from torchtitan_like.metrics.gpus import gpu_named, gpu_of_device
from torchtitan_like.model.flops import needed_flops
from torchtitan_like.models.llama3.model import Llama, LlamaArgs
from torchtitan_like.nn.norm import RMSNorm
from torchtitan_like.runtime.threads import on_threads
from torchtitan_like.trainer import Trainer

CPU = torch.device("cpu")
OWN_GPU = "[Mine]\nmemory_gib = 8\nbf16_tflops = 5\nmemory_gb_per_s = 1\nlink_gb_per_s = 1\nnetwork_gb_per_s = 1\n"


def counted_by_torch(model, seq_len, device="cpu"):
    """FLOPs per token, with the batched products, which are attention's, at half: the counter ignores the mask."""
    with FlopCounterMode(display=False) as counter, nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        model(torch.zeros(1, seq_len, dtype=torch.long, device=device)).sum().backward()
    return (counter.get_total_flops() - counter.get_flop_counts()["Global"].get(torch.ops.aten.bmm, 0) / 2) / seq_len


@pytest.mark.parametrize("tied", [False, True])
def test_llamas_flops_equal_torchs_count_with_a_head_dim_of_its_own(tied, monkeypatch):
    monkeypatch.delattr(RMSNorm, "forward")  # Its backward pass sums by a matrix product, which torch would count.
    args = LlamaArgs(dim=16, n_layers=2, n_heads=4, n_kv_heads=2, head_dim=6, vocab_size=50, tie_embeddings=tied)
    assert flops_per_token(Llama(args), args, 12) == counted_by_torch(Llama(args), 12)


@pytest.mark.parametrize("own_head", [False, True])
def test_an_outside_models_head_counts_also_when_it_is_only_the_embedding(own_head):
    class Outside(nn.Sequential):
        def forward(self, tokens):
            hidden = super().forward(tokens)
            return hidden if own_head else F.linear(hidden, self[0].weight)

    model = Outside(nn.Embedding(50, 8), nn.Linear(8, 8), nn.LayerNorm(8), *[nn.Linear(8, 50)] * own_head)
    assert flops_per_token(model, None, 12) == counted_by_torch(model, 12)


FROZEN = {
    "lora": {"plugins.lora.rank": 4},
    "lora of the values": {"plugins.lora.targets": ["wv"]},
    "all but one block": {"plugins.freeze.patterns": ["*"], "plugins.freeze.exclude": ["layers.2"]},
    "all but the head": {"plugins.freeze.patterns": ["*"], "plugins.freeze.exclude": ["output"]},
}


@pytest.mark.parametrize("case", FROZEN)
def test_the_logged_flops_of_a_model_with_frozen_weights_equal_torchs_count(case, tmp_path, monkeypatch):
    monkeypatch.delattr(RMSNorm, "forward")
    trainer = Trainer(config := tiny_config(tmp_path, FROZEN[case] | {"model.args.n_layers": 5, "training.steps": 1}))
    trainer.train()
    assert logged(config, "flops") == [64 * counted_by_torch(trainer.model_parts[0], 16)]


@pytest.mark.parametrize("name", ["qwen3_moe_debug", "deepseek_v3_debug"])
def test_frozen_experts_and_adapters_within_a_declared_count_are_counted_as_torch_does(name, tmp_path):
    """On the meta device, routing is even."""
    config = load_config(name, {"job.dump_folder": str(tmp_path), "plugins.lora.rank": 4})
    model = engine.build_unsplit(config).blueprint
    model.to("meta")
    assert needed_flops(model, None, 24) == pytest.approx(counted_by_torch(model, 24, "meta"), abs=0.5)


def test_args_that_count_for_themselves_are_believed():
    args = SimpleNamespace(get_nparams_and_flops=lambda model, seq_len: (1, 7 * seq_len))
    assert flops_per_token(nn.Linear(2, 2), args, 3) == 21


def test_mfu_on_a_cpu_is_against_the_best_rate_of_a_core_and_never_above_one(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHTITAN_LIKE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(peak.psutil, "cpu_count", lambda logical: 2)
    rates = iter([1e11, 9e11, 2e11, 3e11, 2e11, 1e11, 1e12])
    monkeypatch.setattr(peak, "matmul_rate", lambda *_, **__: next(rates) * torch.get_num_threads() ** 0.5)
    with on_threads(3):
        assert [peak.peak_flops(CPU, torch.float32) for _ in range(7)] == [2e11] + [18e11] * 6
    for age, expected in ((3600, 9e11), (-3600, 1e12)):  # Another host's clock may be ahead.
        (file,) = (tmp_path / "cache").glob("matmul-rate-*/*")
        os.utime(file, (time.time() - age,) * 2)
        assert peak.peak_flops(CPU, torch.float32) == expected
    trainer = Trainer(config := tiny_config(tmp_path))
    trainer.train()
    flops = flops_per_token(trainer.blueprint, trainer.model_args, 16)
    assert logged(config, "mfu") == pytest.approx([flops * n / 1e12 for n in logged(config, "tokens_per_second")])
    file.write_text("1.0 " * 5)
    Trainer(config := tiny_config(tmp_path, run="faster")).train()
    assert max(logged(config, "mfu")) == 1


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_gpu_is_found_by_the_name_that_its_driver_reports(reported, name):
    assert gpu_of_device(reported) == (name and gpu_named(name))


def test_users_extend_the_table_of_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHTITAN_LIKE_GPUS", str(path := tmp_path / "gpus.toml"))
    path.write_text(OWN_GPU, encoding="utf-8-sig", newline="\r\n")
    assert gpu_of_device("Acme mine 2").bf16_tflops == 5 and gpu_named("h100").bf16_tflops == 989
    for text, message in {OWN_GPU.replace("= 5", "= 0"): "Mine.bf16_tflops", "version = 2": "version 2"}.items():
        path.write_text(text)
        with pytest.raises(ConfigError, match=message):
            gpu_named("mine")
