"""Every choice that the trainer makes by the kind of device. Those of the blocks are in nn/kernels.py."""

import ctypes
import importlib.util
import os
import platform
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.utils.deterministic

from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.cores import THREADS_CHOSEN, cpu_quota, usable_cores
from torchtitan_like.seeding import derive_seed

# torch reads this once, when CUDA starts, and merely asking whether a GPU has bfloat16 starts it.
os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")


@dataclass(frozen=True)
class DeviceKind:
    name: str
    is_accelerator: bool
    """It has a memory and a queue of its own, so reading a value makes the host wait, and copies need pinning."""
    backend: str
    loss_chunk_tokens: int
    """Enough rows for the head's matrix products to run at full speed."""
    microbatch_tokens: int | None
    """The most that four threads gain from. More would take memory and overflow the caches."""
    flops_that_pay: float
    """For one rank, about ten minutes of arithmetic: compiling takes a minute or so, and saves a tenth or more."""
    exchange_waves: int
    """Expert parallel sends its rows in so many parts. A CPU would do the sending on the cores that compute."""


WIDE = 384
"""From this width on, matrix products take most of a CPU's step, so faster ones repay the casts to bfloat16."""
CPU_TOKENS = 1024
CPU = DeviceKind("cpu", False, "gloo", CPU_TOKENS, CPU_TOKENS, 1e14, exchange_waves=1)
CUDA = DeviceKind("cuda", True, "cpu:gloo,cuda:nccl", 4096, None, 2e17, exchange_waves=2)


def kind_of(device: torch.device | str) -> DeviceKind:
    return CUDA if torch.device(device).type == "cuda" else CPU


def device_type(setting: str = "auto") -> str:
    if setting == "cuda" and not torch.cuda.is_available():
        raise ConfigError('training.device = "cuda", but torch sees no GPU; use "auto" or "cpu"')
    return setting if setting != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def claim_device(setting: str = "auto") -> torch.device:
    """This rank's device, made current and tuned."""
    _share_cores()
    if device_type(setting) == "cpu":
        _keep_freed_memory()
        return torch.device("cpu")
    index, present = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= present:
        raise ConfigError(
            f'more processes than this host\'s {present} GPUs; start fewer, or set training.device = "cpu"'
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _share_cores() -> None:
    """torchrun gives every rank one thread, however many cores there are."""
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and THREADS_CHOSEN not in os.environ
    if under_torchrun and os.environ.get("OMP_NUM_THREADS") == "1":
        torch.set_num_threads(max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
    elif "OMP_NUM_THREADS" not in os.environ and (quota := cpu_quota()):  # torch counts the host's cores.
        torch.set_num_threads(min(torch.get_num_threads(), quota))


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel at once, and every step then pays to fault them in again.

    torch's `THP_MEM_ALLOC_ENABLE` aligns every tensor to a page, and a heap that is kept then grows from step to step.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX of <malloc.h>
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def missing_for_compile(kind: DeviceKind) -> str | None:
    if kind is CUDA and importlib.util.find_spec("triton") is None:
        return "triton"
    if shutil.which(compiler := cpp_compiler()) is None:
        return f"a C++ compiler ({compiler} was not found)"
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        return "Python's headers (python3-dev)"
    return None


def cpp_compiler() -> str:
    """The one that torch.compile takes."""
    return os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++")


def compute_dtype(setting: str, device: torch.device, width: int | None = None) -> torch.dtype:
    """`auto` goes by what the device has and by the model's `width`, never by timing.

    Without a width it is the choice of release 0.1, whose runs did not record theirs: on a CPU, only AMX counted.
    A GPU that is only planned for is taken to have bfloat16.
    """
    if setting != "auto":
        return getattr(torch, setting)
    if device.type == "cuda":
        native = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    elif width is None:
        native = torch.cpu.get_capabilities().get("amx_bf16", False)
    else:
        native = width >= WIDE and bool(bfloat16_instructions())
    return torch.bfloat16 if native else torch.float32


def bfloat16_instructions() -> list[str]:
    """This CPU's instruction sets for bfloat16 products, which torch reaches through oneDNN."""
    found = instruction_sets() if torch.backends.mkldnn.is_available() else []
    return [name for name in ("amx_bf16", "avx512_bf16", "bf16", "sve_bf16") if name in found]


def instruction_sets() -> list[str]:
    return sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)


def libraries_lag() -> bool:
    """On AMD's processors with AVX-512, MKL reaches half of our products' rate, and oneDNN less than all of it."""
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "") and "avx512_bf16" in instruction_sets()


@cache
def has_wide_products(device: torch.device) -> bool:
    """Whether a product of bfloat16 matrices can replace a float32 one, and add into it, as seen by trying both."""
    if device.type != "cuda":
        return False
    factor = (torch.arange(64 * 32, device=device) % 7).view(64, 32).bfloat16()  # Whole numbers leave no rounding.
    total = torch.full((32, 32), torch.nan, device=device)
    try:
        for beta in (0, 1):
            torch.addmm(total, factor.T, factor, total.dtype, beta=beta, out=total)
    except RuntimeError:  # GPUs before Ampere refuse it.
        return False
    return not (total != 2 * (factor[:, :, None].float() * factor[:, None].float()).sum(0)).any()


def has_triton(device: torch.device) -> bool:
    return device.type == "cuda" and not missing_for_compile(CUDA)


def can_pin(device: torch.device) -> bool:
    """Whether the host's memory can be pinned for copies to and from this device."""
    return device.type == "cuda"


class MemoryUse(NamedTuple):
    """Bytes in tensors on an accelerator. `capacity` leaves out what its context, NCCL and other processes hold."""

    in_use: int = 0
    peak: int = 0
    capacity: int = 0


def memory_use(device: torch.device) -> MemoryUse:
    if device.type != "cuda":
        return MemoryUse()
    unused, total = torch.cuda.mem_get_info(device)
    capacity = min(total, unused + torch.cuda.memory_reserved(device))
    return MemoryUse(torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device), capacity)


def has_float8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def device_name(device: torch.device) -> str:
    """What decides which kernels run."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')} ({torch.backends.cpu.get_cpu_capability()})"


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """For a while, kernels give the same bits for the same tensors, whatever the threads and their timing."""
    from torchtitan_like.runtime.exact_threads import as_on_one_thread

    settings: Any = torch.utils.deterministic
    was_on, filled = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        settings.fill_uninitialized_memory = False  # It would cost a pass over every new tensor.
    try:
        with as_on_one_thread():
            yield
    finally:
        if device.type == "cuda":
            torch.use_deterministic_algorithms(was_on)
            settings.fill_uninitialized_memory = filled


def random_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state() if device.type == "cuda" else torch.get_rng_state()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The generators get their state back afterwards."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        seed_generators(seed, device)
        yield


def seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def seed_step(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Make dropout a function of the step, so that a resume needs no generator state."""
    seed_generators(derive_seed(seed, "step", step, rank), device)
