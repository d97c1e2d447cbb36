"""Where a step's time goes, measured without making the host wait for the GPU."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchtitan_like.runtime.device import kind_of


class Stopwatch:
    """`with stopwatch("data"): ...` adds to that section's time.

    On a GPU the marks are events in the stream, so host work counts only as far as it kept the GPU waiting.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = kind_of(device).is_accelerator
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._pending: list[tuple[str, Any, Any]] = []
        self.running: str | None = None
        """The section that the host is in."""

    @contextmanager
    def __call__(self, section: str) -> Iterator[None]:
        start, outer, self.running = self.mark(), self.running, section
        try:
            with torch.profiler.record_function(section):
                yield
        finally:
            self.running = outer
            self.add(section, start)

    def watch(self, module: torch.nn.Module, section: str) -> None:
        """Add every forward pass of a module to a section, without its earlier hooks, in which FSDP waits for peers."""
        start = None

        def enter(*_: Any) -> None:
            nonlocal start
            if not torch.compiler.is_compiling():
                start = self.mark()

        def leave(*_: Any) -> None:
            if not torch.compiler.is_compiling():
                self.add(section, start)

        module.register_forward_pre_hook(enter)
        module.register_forward_hook(leave, prepend=True)

    def mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def add(self, section: str, start: Any) -> None:
        """Add the time since a `mark`."""
        if self._on_gpu:
            self._pending.append((section, start, self.mark()))
        else:
            self._seconds[section] += self.mark() - start

    def take(self) -> defaultdict[str, float]:
        """Seconds by section since the last call. This alone waits for the GPU."""
        for section, start, end in self._pending:
            end.synchronize()
            self._seconds[section] += start.elapsed_time(end) / 1000
        seconds, self._seconds, self._pending = self._seconds, defaultdict(float), []
        return seconds
