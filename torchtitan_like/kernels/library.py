"""Building this folder's C++ for the CPU at hand, and calling it."""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.console import notice
from torchtitan_like.runtime.cache import cache_root, make_cache_folder, write_atomically
from torchtitan_like.runtime.device import cpp_compiler, instruction_sets
from torchtitan_like.runtime.threads import usable_threads

DTYPES = (torch.float32, torch.bfloat16)
# Tuned for Zen, GCC loads a vector anew for each product that uses it, and the kernels take 40% longer.
FLAGS = ("-std=c++17", "-O2", "-march=native", "-mtune=generic", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")


@cache
def library() -> ctypes.CDLL | None:
    """Kept in the cache, under digests of all that it depends on and of its bytes. Another user's is not run."""
    sources = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".cpp", ".h"))
    recipe = repr([cpp_compiler(), FLAGS, instruction_sets(), *(path.read_bytes() for path in sources)])
    libraries, name = cache_root() / "kernels", _digest(recipe.encode())
    for cached in libraries.glob(f"{name}-*.so"):
        with contextlib.suppress(OSError):  # Loading a damaged library would kill the process without a word.
            if cached.stat().st_uid in (0, os.geteuid()) and cached.stem.endswith(_digest(cached.read_bytes())):
                return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/kernels.so"
        # As one unit, so that what they share is compiled once.
        Path(folder, "all.cpp").write_text("".join(f'#include "{path.name}"\n' for path in sources))
        command = [cpp_compiler(), *FLAGS, f"-I{sources[0].parent}", f"{folder}/all.cpp", "-o", built]
        try:
            subprocess.run(command, check=True, capture_output=True)
            loaded = ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError):
            notice(f"Using torch's slower CPU kernels, since {command[0]} could not build ours with OpenMP.")
            return None
        with contextlib.suppress(OSError):  # A read-only cache only costs the build.
            make_cache_folder(libraries)
            content = Path(built).read_bytes()
            write_atomically(libraries / f"{name}-{os.geteuid()}-{_digest(content)}.so", content)
        return loaded


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def call(name: str, *arguments: Tensor | list[int] | float | None) -> None:
    """The function also gets the number of threads, first."""
    getattr(library(), name)(usable_threads(), *map(_as_c, arguments))


def by_rows(x: Tensor) -> Tensor:
    """With the last dimension's elements side by side."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def shared_gradient(by_head: Tensor, shared: Tensor) -> Tensor:
    """The kernels give a gradient for each head, also of a [batch, seq, heads, dim] whose heads serve several."""
    return by_head if by_head.shape == shared.shape else by_head.unflatten(2, (shared.shape[2], -1)).sum(3)


def _as_c(value: Any) -> Any:
    if isinstance(value, Tensor):
        unused = [1] * (4 - value.ndim)
        value = [value.data_ptr(), value.itemsize, *value.shape, *unused, *value.stride(), *unused]
    if isinstance(value, list):
        return (ctypes.c_int64 * len(value))(*value)
    return value if value is None else ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value)
