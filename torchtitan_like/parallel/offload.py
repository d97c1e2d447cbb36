"""Keeping the inputs of recomputed blocks in the host's memory, between the forward and the backward pass.

The copies run on a stream of their own, each while the neighbouring block computes.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.runtime.device import can_pin


def offload_inputs(blocks: Iterable[nn.Module], device: torch.device) -> None:
    """The last block keeps its input, which the backward pass needs first."""
    chain = _Chain(torch.get_device_module(device).Stream())
    for index, block in enumerate(blocks):
        vars(block)["forward"] = partial(chain.run, block.forward, index == 0)


class _Input:
    """One block's input. `value` has it while it is on the device, or on its way there."""

    def __init__(self, value: Tensor, stream: Any, earlier: "_Input | None") -> None:
        self.value: Tensor | None = value.detach()
        self.stream, self.earlier, self.device = stream, earlier, value.device
        self.version = value._version
        self.on_host: Tensor | None = None
        self.copied: Any = None

    def start_sending(self) -> None:
        assert self.value is not None
        self.on_host = torch.empty_like(self.value, device="cpu", pin_memory=can_pin(self.device))
        self._copy(self.on_host, self.value)

    def release(self) -> None:
        """Work that reuses its memory is queued behind the copy."""
        self._require_unchanged()
        self._computing().wait_event(self.copied)
        self.value = None

    def start_fetching(self) -> None:
        if self.value is None and self.on_host is not None:
            self.value = torch.empty_like(self.on_host, device=self.device)
            self._copy(self.value, self.on_host)
            if can_pin(self.device):  # If no gradient needs it after all, it is freed while the copy may still run.
                self.value.record_stream(self.stream)

    def take(self) -> Tensor:
        if self.on_host is None:
            self._require_unchanged()
        self.start_fetching()
        if self.copied is not None:
            self._computing().wait_event(self.copied)
        if self.earlier:
            self.earlier.start_fetching()
        assert self.value is not None
        return self.value

    def _require_unchanged(self) -> None:
        """Autograd makes this check itself, but not for tensors that a hook has packed."""
        if self.value is not None and self.value._version != self.version:
            raise RuntimeError("the input of a recomputed block was modified by an inplace operation; use `x = x + y`")

    def _computing(self) -> Any:
        return torch.get_device_module(self.device).current_stream(self.device)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        self.stream.wait_stream(self._computing())
        with torch.get_device_module(self.device).stream(self.stream):
            target.copy_(source, non_blocking=True)
        self.copied = self.stream.record_event()


class _Chain:
    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.latest: Callable[[], _Input | None] = lambda: None  # Weak, since only the graph may keep an input alive.

    def run(self, forward: Callable[..., Any], is_first: bool, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else None
        if not (torch.is_grad_enabled() and type(hidden) is Tensor and hidden.is_contiguous()):
            return forward(*args, **kwargs)
        earlier = None if is_first else self.latest()
        if earlier:
            earlier.start_sending()
        own = _Input(hidden, self.stream, earlier)
        self.latest = weakref.ref(own)
        with torch.autograd.graph.saved_tensors_hooks(partial(_pack, self.latest), _unpack):
            output = forward(*args, **kwargs)
        if earlier:
            earlier.release()
        return output


def _pack(find_input: Callable[[], Any], x: Tensor) -> Any:
    own = find_input()
    is_input = type(x) is Tensor and x.device == own.device and x.dtype == own.value.dtype and x.is_set_to(own.value)
    return own if is_input else x.detach()


def _unpack(packed: Any) -> Tensor:
    return packed.take() if isinstance(packed, _Input) else packed
