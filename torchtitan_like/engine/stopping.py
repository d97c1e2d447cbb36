"""Ending the loop on all ranks at the same step, after a signal, a request or the time limit; and other requests."""

import atexit
import ctypes
import os
import sys
import time

import torch
import torch.distributed as dist

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.config.faults import LAUNCHED_AT, STOPPED_BY_SIGNAL
from torchtitan_like.console import is_speaker, notice
from torchtitan_like.runtime.live import KINDS
from torchtitan_like.runtime.parent import outlive_proxy
from torchtitan_like.runtime.signals import StopSignals, signal_name

# The ranks agree on one integer: a cause to stop times `_REQUESTS`, plus a bit for each kind of request.
_REQUESTS = 2 ** len(KINDS)
_OUT_OF_TIME = 1000  # The other causes are the numbers of signals.


class Stopping(Callback):
    def __init__(self, max_minutes: float | None) -> None:
        self.max_minutes = max_minutes
        self.launched_at = float(os.environ.get(LAUNCHED_AT) or time.time())
        self.signals = StopSignals("finishing the step; Ctrl-C now would quit without saving" if is_speaker() else None)

    def on_train_start(self, trainer: TrainState) -> None:
        take_exit_status()  # The program has gone on after an earlier stop.
        self.signals.install()

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        """Agree on stops and requests.

        This comes first, so that the answer shares the step's one read of the device.
        """
        late = self.max_minutes is not None and time.time() - self.launched_at >= 60 * self.max_minutes
        code = (_OUT_OF_TIME if late else self.signals.received) * _REQUESTS
        code += sum(1 << KINDS.index(kind) for kind in trainer.run_folder.take_requests())
        if trainer.parallel_dims.world_size > 1:
            highest = torch.full((), code, device=trainer.device)
            trainer.parallel_dims.all_reduce(highest, "world", op=dist.ReduceOp.MAX)
            code = int(result.read(cause=highest)["cause"])
        cause = code // _REQUESTS
        result.requested = frozenset(kind for bit, kind in enumerate(KINDS) if code >> bit & 1)
        stops = cause or "stop" in result.requested
        if stops or trainer.step >= trainer.config.training.steps:
            outlive_proxy()
        if stops and trainer.step < trainer.config.training.steps:
            reasons = {0: "request stop", _OUT_OF_TIME: f"training.max_minutes = {self.max_minutes}"}
            trainer.stop_reason = reasons.get(cause) or signal_name(cause)
            notice(f"{trainer.stop_reason}: stopping after step {trainer.step}")

    def on_train_end(self, trainer: TrainState) -> None:
        if exit_status(trainer):
            atexit.register(_exit_as_stopped)

    def close(self) -> None:
        self.signals.restore()


def exit_status(trainer: TrainState) -> int:
    """Return 75 for a run that a signal ended early, since a scheduler takes 0 for a job that is done."""
    is_early = trainer.step < trainer.config.training.steps
    return STOPPED_BY_SIGNAL if is_early and (trainer.stop_reason or "").startswith("SIG") else 0


def take_exit_status() -> None:
    """Cancel the exit status of a stopped run, for a caller that sets its own."""
    atexit.unregister(_exit_as_stopped)


def _exit_as_stopped() -> None:
    """We took a signal that would have ended the user's script, so that script must not end with 0.

    `os._exit` here would skip Python's remaining clean-up, so the C library calls it after that.
    """
    if hasattr(sys, "last_value"):  # An exception has ended it, or it is interactive.
        return
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(STOPPED_BY_SIGNAL), None)
