"""The most arithmetic that a device can do, which MFU is a share of."""

import contextlib
import math
import os
import re
import time
from collections.abc import Callable

import psutil
import torch
import torch.nn.functional as F

from torchtitan_like.runtime.cache import cache_root, make_cache_folder, write_atomically
from torchtitan_like.runtime.device import bfloat16_instructions, device_name, kind_of
from torchtitan_like.runtime.threads import on_threads, usable_threads

_STORED_RATES = 5
_FRESH_SECONDS = 600


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of one rank: the dense bfloat16 peak of a GPU in the table, else the best rate ever measured here.

    On a CPU that is one thread's rate by its own clock, which other programs hardly lower, times the rank's cores.
    """
    if kind_of(device).is_accelerator:
        from torchtitan_like.metrics.gpus import gpu_of_device

        gpu = gpu_of_device(device_name(device))
        return gpu.bf16_tflops * 1e12 if gpu else _best_rate(device, dtype, 4096)
    cores = min(usable_threads(), psutil.cpu_count(logical=False) or usable_threads())
    is_native = dtype == torch.float32 or bfloat16_instructions()  # Emulated, one large product can take seconds.
    with on_threads(1):
        return cores * _best_rate(device, dtype, 1024 if is_native else 256)


def _best_rate(device: torch.device, dtype: torch.dtype, size: int) -> float:
    name = f"{device_name(device)} {' '.join(bfloat16_instructions())} {dtype} {torch.__version__}"
    path = cache_root() / "matmul-rate-v3" / re.sub(r"\W+", "-", name)
    rates: list[float] = []
    with contextlib.suppress(OSError, ValueError):
        rates = [rate for rate in map(float, path.read_text().split()) if 0 < rate < math.inf]
        is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if is_restart or (len(rates) >= _STORED_RATES and abs(time.time() - path.stat().st_mtime) < _FRESH_SECONDS):
            return max(rates)
    rates = sorted([*rates, matmul_rate(device, dtype, size, seconds=0.1)])[-_STORED_RATES:]
    with contextlib.suppress(OSError):  # A read-only cache only costs the measurement.
        make_cache_folder(path.parent)
        write_atomically(path, " ".join(map(repr, rates)).encode())
    return max(rates)


@torch.no_grad()
def matmul_rate(
    device: torch.device, dtype: torch.dtype = torch.float32, size: int | None = None, seconds: float = 1.0
) -> float:
    """The best FLOP/s of a large square matrix product, trying each of the device's backends for `seconds`."""
    size = size or (8192 if kind_of(device).is_accelerator else 2048)
    products = large_products(device, dtype, size).values()
    return 2 * size**3 / min(_best_time(product, device, seconds) for product in products)


def large_products(device: torch.device, dtype: torch.dtype, size: int) -> dict[str, Callable[[], object]]:
    """The same product of square matrices, through each of torch's ways."""
    left, right = torch.rand(2, size, size, device=device, generator=torch.Generator(device)).sub(0.5).to(dtype)
    out = torch.empty_like(left)
    products: dict[str, Callable[[], object]] = {"mm": lambda: torch.mm(left, right.T, out=out)}
    # torch sends float32 to its BLAS, which on some CPUs is far behind oneDNN. bfloat16 goes to oneDNN anyway.
    if not kind_of(device).is_accelerator and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        inputs, weight = left.to_mkldnn(), right.to_mkldnn()
        products["oneDNN"] = lambda: F.linear(inputs, weight)
    return products


def _best_time(product: Callable[[], object], device: torch.device, seconds: float) -> float:
    # A lone thread's own clock stops while other programs have its core, so a busy machine does not lower the rate.
    clock = (
        time.thread_time if not kind_of(device).is_accelerator and torch.get_num_threads() == 1 else time.perf_counter
    )
    times: list[float] = []
    while len(times) < 2 or math.fsum(times) < seconds:  # The first call also sets the backend up.
        start = clock()
        product()
        if kind_of(device).is_accelerator:
            torch.cuda.synchronize(device)
        times.append(clock() - start)
    return min(filter(None, times))  # A coarse clock may not have moved.
