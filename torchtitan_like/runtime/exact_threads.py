"""Using all CPU threads while getting the same bits as with one.

A kernel deals its work out by the number of threads. That changes the order of its sums, and which elements fall in a
scalar tail. So torch keeps one thread, and the costly kernels get the others where that changes nothing.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.runtime.threads import Kernel, keeping_threads_spare, on_threads, replaced_kernels

_PRODUCTS = ("mm", "mm.out", "addmm", "addmm.out", "addmm_", "bmm", "bmm.out", "baddbmm")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_SOFTMAX = ("_softmax", "_softmax.out", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data")
_TRIED = (*_PRODUCTS, _ATTENTION, f"{_ATTENTION}_backward", *_SOFTMAX)
_ALWAYS_SAME = ("_fused_adam_", "_fused_adamw_", "embedding_dense_backward")  # By whole cache lines, or rows.
_LEAST_ELEMENTS = 2**15  # Smaller calls gain nothing from threads.


@contextmanager
def as_on_one_thread() -> Iterator[None]:
    if (count := torch.get_num_threads()) == 1:
        yield
        return
    with (
        ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,)) as pool,
        keeping_threads_spare(),
        replaced_kernels({name: _Chooser(name, count, pool) for name in (*_TRIED, *_ALWAYS_SAME)}),
    ):
        yield


class _Chooser:
    """Runs a kernel in the first way that gave the bits of one thread, on random tensors of the same layout."""

    def __init__(self, name: str, threads: int, pool: ThreadPoolExecutor) -> None:
        self.name, self.threads, self.pool, self.owner = name, threads, pool, threading.get_ident()
        self.kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
        self.ways: dict[str, Kernel] = {}

    def __call__(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        plain = partial(self.kernel.call_boxed, keys)
        if threading.get_ident() != self.owner or torch.get_num_threads() > 1:  # Within a way that was chosen already.
            return plain(*args, **kwargs)
        if self.name in _ALWAYS_SAME:
            return self._on_all(plain, *args, **kwargs)
        given = (*args, *kwargs.values())
        if sum(x.numel() for x in given if isinstance(x, Tensor)) < _LEAST_ELEMENTS:
            return plain(*args, **kwargs)
        layout = repr([(x.shape, x.stride(), x.dtype, x.data_ptr() % 64) if torch.is_tensor(x) else x for x in given])
        if layout not in self.ways:
            self.ways[layout] = self._choose(plain, args, kwargs)
        return self.ways[layout](*args, **kwargs)

    def _choose(self, plain: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel:
        def outcome(way: Kernel) -> list[Tensor]:
            generator = torch.Generator().manual_seed(0)
            drawn = [_random_like(x, generator) for x in args]
            if self.name in _PRODUCTS:
                _cancel(*drawn[-2:])
            result = way(*drawn, **{key: _random_like(x, generator) for key, x in kwargs.items()})
            return [result] if isinstance(result, Tensor) else list(result)

        if self.name in _PRODUCTS and 0 in (*args[-2].stride(), *args[-1].stride()):  # It cannot be filled at will.
            return plain
        ways: list[Any] = [partial(self._on_all, plain)]
        if self.name in ("mm", "mm.out"):
            ways.append(self._by_rows)
        expected = outcome(plain)
        return next((way for way in ways if all(map(torch.equal, outcome(way), expected))), plain)

    def _on_all(self, plain: Kernel, *args: Any, **kwargs: Any) -> Any:
        with on_threads(self.threads):
            return plain(*args, **kwargs)

    def _by_rows(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
        """Multiply with the rows divided among the threads.

        MKL would divide the sums themselves on Intel's processors.
        """
        out = left.new_empty(len(left), right.shape[1]) if out is None else out.resize_(len(left), right.shape[1])
        multiply = torch.inference_mode()(lambda rows, result: result.addmm_(rows, right, beta=0))
        list(self.pool.map(multiply, left.chunk(self.threads), out.chunk(self.threads)))
        return out


def _random_like(x: Any, generator: torch.Generator) -> Any:
    if not isinstance(x, Tensor) or not x.is_floating_point() or not x.numel():
        return x
    start = x.data_ptr() % 64 // x.itemsize
    span = start + 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.new_empty(span).uniform_(-1, 1, generator=generator).as_strided(x.shape, x.stride(), start)


def _cancel(left: Tensor, right: Tensor) -> None:
    """Make their product zero but for rounding, so that bfloat16 too shows the order of every sum."""
    half = left.shape[-1] // 2
    left[..., half : 2 * half], left[..., 2 * half :] = -left[..., :half].flip(-1), 0
    right[..., half : 2 * half, :] = right[..., :half, :].flip(-2)
