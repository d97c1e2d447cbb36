"""Causal attention for compiled float32 runs on a CPU: builds attention.cpp, and presents it as a torch operator."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.console import notice
from torchtitan_like.nn.masking import Masking
from torchtitan_like.runtime.device import cpp_compiler
from torchtitan_like.runtime.threads import usable_threads

_BLOCK = 64  # As in attention.cpp. A head's size must be a multiple of it.


def use_own_attention(model: nn.Module) -> None:
    """For the plain causal mask. Other masks, context parallel and other head sizes stay with torch's kernel."""
    for module in model.modules():
        if type(module) is Masking and module.causal and _library() is not None:
            module.causal_kernel = _OwnAttend


class _OwnAttend:
    def __init__(self, stock: Callable[..., Tensor]) -> None:
        self.stock = stock

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, **sinks: Tensor) -> Tensor:
        alike = k.shape == v.shape and (q.shape[:2], q.shape[3]) == (k.shape[:2], k.shape[3])
        plain = all(x.dtype == torch.float32 for x in (q, k, v))
        if sinks or not (alike and plain) or q.shape[3] % _BLOCK or q.shape[2] % k.shape[2]:
            return self.stock(q, k, v, scale, **sinks)
        return causal_attention(q, k, v, q.shape[3] ** -0.5 if scale is None else scale)[0]


@cache
def _library() -> ctypes.CDLL | None:
    """Built by each process for the CPU that it is on. That takes a second or two, and leaves no cache to go stale."""
    # Tuned for Zen, GCC loads a vector anew for each product that uses it, and the kernel takes 40% longer.
    tuning = ["-O3", "-march=native", "-mtune=generic", "-ffp-contract=fast"]
    flags = ["-std=c++17", *tuning, "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        command = [cpp_compiler(), *flags, str(Path(__file__).with_suffix(".cpp")), "-o", f"{folder}/attention.so"]
        try:
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(f"{folder}/attention.so")
        except (OSError, subprocess.CalledProcessError):
            notice(f"Using torch's slower attention kernel, since {command[0]} could not build ours with OpenMP.")
            return None


def _run(name: str, scale: float, inputs: list[Tensor], outputs: tuple[Tensor, ...]) -> None:
    inputs = [tensor.contiguous() for tensor in inputs]
    batch, length, heads, dim = inputs[0].shape
    shape = (ctypes.c_int64 * 5)(batch, length, heads, inputs[1].shape[2], dim)
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (*inputs, *outputs)]
    getattr(_library(), name)(shape, usable_threads(), ctypes.c_float(scale), *pointers)


def _forward_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[0], q.shape[2], q.shape[1])


def _backward_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape), q.new_empty(q.shape)


@torch.library.custom_op("torchtitan_like::causal_attention", mutates_args=(), device_types="cpu")
def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Over [batch, seq, heads, dim]. Returns the result, and what the backward pass needs of each softmax."""
    _run("forward", scale, [q, k, v], outputs := _forward_outputs(q))
    return outputs


@torch.library.custom_op("torchtitan_like::causal_attention_backward", mutates_args=(), device_types="cpu")
def _gradients_by_head(
    q: Tensor, k: Tensor, v: Tensor, gradient: Tensor, log_totals: Tensor, dots: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    _run("backward", scale, [q, k, v, gradient, log_totals, dots], outputs := _backward_outputs(q))
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, out, log_totals = ctx.saved_tensors
    dots = (out * gradient).sum(-1).transpose(1, 2)
    for_q, *shared = _gradients_by_head(q, k, v, gradient, log_totals, dots, ctx.scale)
    return for_q, *(by_head.unflatten(2, (k.shape[2], -1)).sum(3) for by_head in shared), None


causal_attention.register_fake(_forward_outputs)
_gradients_by_head.register_fake(_backward_outputs)
causal_attention.register_autograd(_backward, setup_context=_save)
OPERATOR = torch.ops.torchtitan_like.causal_attention.default
