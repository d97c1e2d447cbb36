"""How many threads torch's CPU kernels use, and replacing those kernels."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

Kernel = Callable[..., Any]


_spare_threads = 0


def usable_threads() -> int:
    """Count the threads that a kernel may use if its result does not depend on them."""
    return _spare_threads or torch.get_num_threads()


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def keeping_threads_spare() -> Iterator[None]:
    """Within it, torch has one thread, and `usable_threads` still counts all."""
    global _spare_threads
    _spare_threads = torch.get_num_threads()
    try:
        with on_threads(1):
            yield
    finally:
        _spare_threads = 0


@contextmanager
def replaced_kernels(kernels: Mapping[str, Kernel]) -> Iterator[None]:
    """Replace aten's CPU operators within the block. Each gets the dispatch keys before its arguments."""
    library = torch.library.Library("aten", "IMPL")  # Its kernels last for as long as it does.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About replacing a kernel.
            for name, kernel in kernels.items():
                library.impl(name, kernel, "CPU", with_keyset=True, allow_override=True)
        yield
    finally:
        del library
