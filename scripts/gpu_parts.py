"""The checks of gpu_check.py. Each takes the device and an empty folder, and returns rows of the report."""

import itertools
import os
import statistics
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import torch

from tests.tiny import logged, write_corpus
from torchtitan_like import Callback, JobConfig, Trainer, engine
from torchtitan_like.callback import StepResult
from torchtitan_like.config import load_config, shipped_configs
from torchtitan_like.metrics import flops_per_token
from torchtitan_like.metrics.gpus import gpu_of_device
from torchtitan_like.metrics.memory import peak_memory
from torchtitan_like.metrics.peak import peak_flops
from torchtitan_like.model.names import local, named_parameters, named_weights
from torchtitan_like.runtime.device import compute_dtype, device_name
from torchtitan_like.runtime.layouts import parse_layout
from torchtitan_like.tools import verify as verifying
from torchtitan_like.tools.plan import Planner

Row = dict[str, Any]
FAMILIES = [name for name in shipped_configs() if name.endswith("debug")]
WAYS = ("eager", "compiled")
SIDES = ("ours compiled", "transformers compiled", "ours eager", "transformers eager")
_LLAMA = {"name": "llama3", "flavor": "debugmodel"}
_124M = {"dim": 768, "n_layers": 12, "n_heads": 12, "ffn_dim": 2048, "vocab_size": 50_304, "tie_embeddings": True}
_MOE = _124M | {"n_layers": 4, "n_kv_heads": 4, "head_dim": 64, "n_experts": 16, "expert_dim": 1024, "ffn_dim": None}
# The model's table, the length of a sequence, and the sequences in a pass. A step has four passes.
MODELS: dict[str, tuple[dict[str, Any], int, int]] = {
    "1B": ({"name": "llama3", "flavor": "1B", "args": {}}, 2048, 4),
    "124M": (_LLAMA | {"args": _124M}, 1024, 32),
    "MoE": ({"name": "qwen3", "flavor": "tiny_moe", "args": _MOE}, 1024, 32),
}
_TOY = {"dim": 32, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "ffn_dim": 64, "vocab_size": 512}
# Of the whole gradient. One parameter's may differ by ten times as much: bfloat16 sends some tokens to other experts.
TOLERANCES = {"float32": 2e-4, "bfloat16": 5e-2}
WARM_UP, TIMED = 2, 4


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


def gradients(device: str, folder: Path, family: str, way: str) -> list[Row]:
    rows = []
    for masks in (False, True):
        shared = {"data.document_masking": masks}
        on_cpu = {"training.device": "cpu", "training.mixed_precision_param": "float32", "compile.enable": False}
        Trainer(_small(family, device, folder, shared | on_cpu), [reference := _FirstGradient()]).train()
        sizes = {name: float(gradient.norm()) for name, gradient in reference.gradients.items()}
        size = float(np.linalg.norm(list(sizes.values())))
        for dtype, tolerance in TOLERANCES.items():
            own = {"training.mixed_precision_param": dtype, "compile.enable": way == "compiled"}
            Trainer(_small(family, device, folder, shared | own), [found := _FirstGradient(reference)]).train()
            errors = {name: float((found.gradients[name] - each).norm()) for name, each in reference.gradients.items()}
            whole = float(np.linalg.norm(list(errors.values()))) / size
            # A gradient that is zero in theory is pure rounding, so none counts as less than a thousandth of the whole.
            worst, name = max((errors[name] / max(sizes[name], 1e-3 * size), name) for name in errors)
            row = {"result": _verdict(whole <= tolerance and worst <= 10 * tolerance), "type": dtype}
            rows.append(row | {"document masks": masks, "whole": whole, "worst parameter": worst, "which": name})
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
        {"check": str(layout), "result": _verdict(found.same), "why": found.error or ", ".join(found.failures)}
        for layout, found in verifying.verify(config, [parse_layout(text) for text in layouts])
    ]


def _timed_config(device: str, folder: Path, name: str, compiled: bool) -> JobConfig:
    model, seq_len, rows = MODELS[name]
    if device == "cpu":
        toy = _TOY | ({"expert_dim": 16, "ffn_dim": None} if name == "MoE" else {})
        model, seq_len, rows = model | {"args": model["args"] | toy}, 32, 2
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(512, size=2**20, dtype=np.int32))
    training = {"steps": WARM_UP + TIMED + 1, "seq_len": seq_len, "local_batch_size": rows}
    training |= {"global_batch_size": 4 * rows, "dataset_path": str(folder / "tokens.npy"), "device": device}
    tables = {"job": {"dump_folder": str(folder / "run")}, "training": training, "lr_scheduler": {"warmup_steps": 1}}
    overrides = {f"model.args.{key}": value for key, value in model["args"].items()}
    overrides |= {"compile.enable": compiled, "checkpoint.enable": False, "optimizer.lr": 1e-5}
    return load_config(tables | {"model": model | {"args": {}}}, overrides)


class _Clock(Callback):
    def __init__(self, device: str) -> None:
        self.device, self.times = device, []

    def before_step(self, trainer: Trainer | None = None) -> None:
        torch.get_device_module(self.device).synchronize()
        self.times.append(time.perf_counter())


def speed(device: str, folder: Path, name: str, side: str) -> list[Row]:
    config, clock = _timed_config(device, folder, name, side.endswith("compiled")), _Clock(device)
    if side.startswith("ours"):
        Trainer(config, [clock]).train()
    else:
        _stock_loop(config, torch.device(device), clock)
    seconds = statistics.median(b - a for a, b in itertools.pairwise(clock.times[WARM_UP:]))
    rate = config.training.batch_size_at(1) * config.training.seq_len / seconds
    return [_figures(config, device, rate, peak_memory(torch.device(device))[0])]


def _stock_loop(config: JobConfig, device: torch.device, clock: _Clock) -> None:
    """The same model and batch, with float32 weights under autocast, as `transformers.Trainer` runs them."""
    from transformers import AutoConfig, AutoModelForCausalLM

    run, training = engine.resolve(config, 1), config.training
    theirs = AutoConfig.for_model(**run.spec.state_dict_adapter(run.model_args).hf_config() | {"use_cache": False})
    with device:
        model = AutoModelForCausalLM.from_config(theirs, dtype=torch.float32).train()
    forward = torch.compile(model) if config.compile.enable else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    for _ in range(training.steps):
        clock.before_step()
        for tokens in torch.randint(512, (4, training.local_batch_size, training.seq_len), device=device):
            with torch.autocast(device.type, torch.bfloat16, enabled=compute_dtype("auto", device) != torch.float32):
                loss = forward(input_ids=tokens, labels=tokens).loss
            (loss / 4).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def estimate(device: str, folder: Path, name: str) -> list[Row]:
    config, gpu = _timed_config(device, folder, name, True), device_name(torch.device(device))
    if not (known := "cpu" if device == "cpu" else gpu_of_device(gpu)):
        return [{"result": "skipped", "why": f"the table of GPUs has no {gpu}"}]
    planned = Planner(config, 1, known).as_configured()
    return [_figures(config, device, planned.tokens_per_second, planned.memory.total)]


def _figures(config: JobConfig, device: str, rate: float, memory: float) -> Row:
    spec, where = engine.find_spec(config), torch.device(device)
    args = engine.resolve_model_args(spec, config, None)
    flops = flops_per_token(engine.build_blueprint(spec, args), args, config.training.seq_len)
    mfu = rate * flops / peak_flops(where, compute_dtype("auto", where))
    return {"tokens/s": float(rate), "mfu": float(mfu), "GiB": float(memory) / 2**30}
