"""The untimed checks of gpu_check.py. Each takes the device and an empty folder, and returns rows of the report."""

import os
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from scripts.gpu_runs import with_flavor_saved
from scripts.gpu_speed import Row
from tests.tiny import logged, write_corpus
from torchtitan_like import Callback, JobConfig, Trainer
from torchtitan_like.callback import StepResult
from torchtitan_like.config import load_config, shipped_configs
from torchtitan_like.model.names import local, named_parameters, named_weights
from torchtitan_like.runtime.layouts import parse_layout
from torchtitan_like.tools import verify as verifying

_WIDE_HEADS = {"model.args.linear_key_dim": 128, "model.args.head_dim": 64}  # As wide as the delta rule's kernel wants.
_LONG = {"training.seq_len": 4608, "training.local_batch_size": 1, "training.global_batch_size": 2}
_LIBRARY = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_LIBRARY |= {"num_attention_heads": 4, "vocab_size": 264}
# A shipped config, and changes to it.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    name: (name, _WIDE_HEADS if "next" in name else {}) for name in shipped_configs() if name.endswith("debug")
}
FAMILIES["long"] = "debug", _LONG | {"model.args.n_layers": 1}  # The loss takes two chunks.
FAMILIES["transformers"] = "debug", {"model.name": "transformers", "model.flavor": _LIBRARY}
FAMILIES["recomputed"] = "qwen3_moe_debug", {"activation_checkpoint.mode": "selective"}
FAMILIES["offloaded"] = "debug", {"activation_checkpoint": {"mode": "full", "offload": True}}
FAMILIES["lora"] = "debug", {"plugins.lora": {}}
# The types to compute in.
WAYS = {"eager": ("float32", "bfloat16"), "compiled": ("bfloat16",)}
# Of the whole gradient. One parameter's may differ by ten times as much: bfloat16 sends some tokens to other experts.
TOLERANCES = {"float32": 2e-4, "bfloat16": 5e-2}


def _verdict(passed: bool) -> str:
    return "ok" if passed else "FAILED"


def tests(device: str, folder: Path) -> list[Row]:
    import pytest

    files = [str(path) for path in Path(__file__).parents[1].glob("tests/**/test_*.py") if _has_gpu_tests(path)]
    if device == "cpu":  # All of them would only skip.
        files = [path for path in files if path.endswith("test_gpu.py")]
    options = ["-m", "gpu", "-p", "no:cacheprovider", "--continue-on-collection-errors", "--tb=short"]
    pytest.main([*files, *options, f"--junitxml={folder / 'tests.xml'}", f"--basetemp={folder / 'tests'}"])
    rows, results = [], {"skipped": "skipped", "failure": "FAILED", "error": "FAILED"}
    for case in ElementTree.parse(folder / "tests.xml").iter("testcase"):
        found = [{"result": results[x.tag], "why": x.get("message", "").partition("\n")[0][:200]} for x in case]
        rows.append({"check": case.get("name"), **next(iter(found), {})})
    return rows


def _has_gpu_tests(path: Path) -> bool:
    return "pytest.mark.gpu" in path.read_text(encoding="utf-8")


def _small(family: str, device: str, folder: Path, settings: dict[str, Any]) -> JobConfig:
    """A shipped config on short made-up documents. On a GPU its sequences are long enough for flex attention."""
    training = {"dataset": None, "dataset_path": str(write_corpus(folder / "corpus.jsonl", documents=400))}
    training |= {"steps": 1, "seq_len": 32 if device == "cpu" else 256, "local_batch_size": 2, "global_batch_size": 4}
    base = {f"training.{key}": value for key, value in (training | {"device": device}).items()}
    base |= {"job.dump_folder": str(folder / os.urandom(4).hex()), "job.sample_tokens": None, "validation": None}
    base |= {"lr_scheduler.warmup_steps": 1, "metrics.log_freq": 1, "metrics.enable_tensorboard": False}
    return load_config(family, base | {"checkpoint.enable": False, "data.num_workers": 0} | settings)


class _FirstGradient(Callback):
    """Devices draw different weights from one seed, so it starts from those of an earlier run."""

    def __init__(self, earlier: "_FirstGradient | None" = None) -> None:
        self.earlier = earlier

    def on_train_start(self, trainer: Trainer) -> None:
        weights = {name: local(weight.detach()) for name, weight in named_weights(trainer.model_parts).items()}
        for name, weight in self.earlier.weights.items() if self.earlier else ():
            weights[name].copy_(weight)
        self.weights = {name: weight.to("cpu", copy=True) for name, weight in weights.items()}

    def before_update(self, trainer: Trainer, result: StepResult) -> None:
        found = named_parameters(trainer.model_parts).items()
        self.gradients = {name: local(p.grad).double().cpu() for name, p in found if p.grad is not None}


def gradients(device: str, folder: Path, family: str, way: str, masks: bool) -> list[Row]:
    base, settings = FAMILIES[family]
    shared = with_flavor_saved(settings, folder) | {"data.document_masking": masks}
    on_cpu = {"training.device": "cpu", "training.mixed_precision_param": "float32", "compile.enable": False}
    Trainer(_small(base, device, folder, shared | on_cpu), [reference := _FirstGradient()]).train()
    sizes = {name: float(gradient.norm()) for name, gradient in reference.gradients.items()}
    size, rows = float(np.linalg.norm(list(sizes.values()))), []
    for dtype in WAYS[way]:
        own = {"training.mixed_precision_param": dtype, "compile.enable": way == "compiled"}
        Trainer(_small(base, device, folder, shared | own), [found := _FirstGradient(reference)]).train()
        errors = {name: float((found.gradients[name] - each).norm()) for name, each in reference.gradients.items()}
        whole = float(np.linalg.norm(list(errors.values()))) / size
        # A gradient that is zero in theory is pure rounding, so none counts as less than a thousandth of the whole.
        worst, name = max((errors[name] / max(sizes[name], 1e-3 * size), name) for name in errors)
        result = _verdict(whole <= TOLERANCES[dtype] and worst <= 10 * TOLERANCES[dtype])
        rows.append({"result": result, "type": dtype, "whole": whole, "worst parameter": worst, "which": name})
    return rows


class _StopAt(Callback):
    def after_step(self, trainer: Trainer, result: StepResult) -> None:
        trainer.stop_reason = "the check resumes from here" if trainer.step == 2 else None


def resume(device: str, folder: Path) -> list[Row]:
    """A GPU's kernels may add in another order each time, so the two runs need not have the same bits."""
    settings = {"training.steps": 5, "checkpoint.enable": True, "model.args.n_layers": 2}
    straight, broken = (_small("debug", device, folder, settings) for _ in range(2))
    Trainer(straight).train()
    Trainer(broken, [_StopAt()]).train()
    resumed = Trainer(broken)
    began = resumed.step
    resumed.train()
    worst = max(abs(a - b) / b for a, b in zip(logged(broken), logged(straight), strict=True))
    return [{"result": _verdict(began == 2 and worst < 1e-3), "resumed at": began, "difference in loss": worst}]


def verify(device: str, folder: Path, layouts: list[str]) -> list[Row]:
    config = _small("qwen3_moe_debug", device, folder, {"training.steps": 3, "model.args.n_layers": 2})
    return [
        {"check": str(row), "result": _verdict(found.same), "why": found.error or ", ".join(found.failures)}
        for row, found in verifying.verify(config, [parse_layout(text) for text in layouts], checks=())
    ]
