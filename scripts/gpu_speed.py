"""The timed checks of gpu_check.py: the card's ceilings, and whole steps with a profile by kernel."""

import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from scripts import gpu_runs
from torchtitan_like import JobConfig, engine
from torchtitan_like.metrics import flops_per_token
from torchtitan_like.metrics.memory import peak_memory
from torchtitan_like.metrics.peak import peak_flops
from torchtitan_like.runtime.device import compute_dtype

Row = dict[str, Any]
WARM_UP_STEPS, LEAST_STEPS = 2, 4
_KINDS = {
    "attention": ("sdpa", "flash", "fmha", "triton_tem"),
    "products": ("nvjet", "gemm", "cutlass", "xmma"),
    "compiled": ("triton_",),
}


def ceilings(device: str, folder: Path, seconds: float) -> list[Row]:
    """Sustained for `seconds`, on random values: a card that is at its power limit lowers its clock."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (64, torch.float32)
    left, right, out = torch.randn(3, size, size, dtype=dtype, device=device)
    product = _seconds_each(lambda: torch.mm(left, right, out=out), device, seconds)
    source, target = torch.randn(2, 4 * size * size, device=device)
    copy = _seconds_each(lambda: target.copy_(source), device, seconds / 10)
    return [{"TFLOP/s": 2 * size**3 / product / 1e12, "TB/s": 2 * source.nbytes / copy / 1e12}]


def _seconds_each(work: Callable[[], object], device: str, seconds: float, calls: int = 20) -> float:
    times = [time.perf_counter()]
    while len(times) < 3 or times[-1] - times[0] < seconds:
        for _ in range(calls):
            work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter())
    return _steady(times) / calls


def _steady(times: list[float]) -> float:
    """The median interval of the later half."""
    intervals = [end - start for start, end in itertools.pairwise(times)]
    return statistics.median(intervals[len(intervals) // 2 :])


def _config(device: str, folder: Path, name: str, **changes: Any) -> JobConfig:
    settings = gpu_runs.SHAPES[name] | changes
    if device == "cpu":
        toy = {"dim": 32, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "ffn_dim": 64, "vocab_size": 512}
        settings |= {f"model.args.{key}": value for key, value in toy.items()} | {"training.seq_len": 32}
    return gpu_runs.config_for(settings, folder, device=device)


def compile_ahead(device: str, folder: Path, name: str) -> list[Row]:
    """Fill the compiler's cache from a model with fewer layers and no optimizer state, beside the other shapes."""
    layers = 4 if name == "hybrid" else 2
    small = {"model.args.n_layers": layers, "optimizer.name": "SGD", "optimizer.momentum": 0.0}
    gpu_runs.run_ours(_config(device, folder, name, **small), lambda: False)
    return []


class _Clock:
    """Times steps for `seconds`, and then profiles one more."""

    def __init__(self, device: str, seconds: float) -> None:
        self.device, self.seconds, self.times = device, seconds, list[float]()
        self.profile: Any = None

    def between(self) -> bool:
        if self.profile is not None:
            torch.get_device_module(self.device).synchronize()
            self.profile.stop()
            return False
        self.times.append(time.perf_counter())
        timed = self.times[WARM_UP_STEPS:]
        if len(timed) > LEAST_STEPS and timed[-1] - timed[0] > self.seconds:
            torch.get_device_module(self.device).synchronize()
            activity = getattr(torch.profiler.ProfilerActivity, self.device.upper())
            self.profile = torch.profiler.profile(activities=[activity])
            self.profile.start()
        return True


def speed(device: str, folder: Path, name: str, trainer: str, seconds: float) -> list[Row]:
    config, clock, where = _config(device, folder, name), _Clock(device, seconds), torch.device(device)
    gpu_runs.TRAINERS[trainer](config, clock.between)
    step = _steady(clock.times[WARM_UP_STEPS:])
    rate = config.training.batch_size_at(1) * config.training.seq_len / step
    flops = rate * _flops_per_token(config)
    row: Row = {"tokens/s": rate, "mfu": flops / peak_flops(where, compute_dtype("auto", where))}
    row |= {"TFLOP/s": flops / 1e12, "GiB": peak_memory(where)[0] / 2**30, "step ms": 1e3 * step}

    kernels = [
        {
            "ms": (event.self_device_time_total or event.self_cpu_time_total) / 1e3,
            "calls": event.count,
            "kernel": event.key,
        }
        for event in clock.profile.key_averages()
        if event.device_type.name == device.upper() and not event.is_user_annotation
    ]
    by_kind = Counter[str]()
    for kernel in kernels:
        kinds = (kind for kind, words in _KINDS.items() if any(word in kernel["kernel"].lower() for word in words))
        by_kind[next(kinds, "other")] += kernel["ms"]
    row |= {f"{kind} ms": float(by_kind[kind]) for kind in (*_KINDS, "other")}
    return [row | {"kernels": sorted(kernels, key=lambda kernel: -kernel["ms"])}]


def _flops_per_token(config: JobConfig) -> float:
    """Attention that document masks hide does not count."""
    args, length = gpu_runs.model_args_of(config), config.training.seq_len
    if config.data.document_masking:
        length = round(2 * gpu_runs.mean_keys_seen(length))
    return flops_per_token(engine.build_blueprint(engine.find_spec(config), args), args, length)
