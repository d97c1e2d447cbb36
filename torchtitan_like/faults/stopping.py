"""Ending the loop on all ranks at the same step, when any of them is signalled or runs out of time."""

import os
import time

import torch
import torch.distributed as dist

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.config.faults import LAUNCHED_AT
from torchtitan_like.console import is_speaker, notice
from torchtitan_like.faults.signals import StopSignals, signal_name
from torchtitan_like.runtime.parent import outlive_stand_in

_OUT_OF_TIME = 1000  # Shares one integer with the signal numbers.


class Stopping(Callback):
    def __init__(self, max_minutes: float | None) -> None:
        self.max_minutes = max_minutes
        self.launched_at = float(os.environ.get(LAUNCHED_AT) or time.time())
        self.signals = StopSignals("finishing the step; Ctrl-C now would quit without saving" if is_speaker() else None)

    def on_train_start(self, trainer: TrainState) -> None:
        self.signals.install()

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        """Asks here, and first, so that the answer comes with the step's one read of the device."""
        late = self.max_minutes is not None and time.time() - self.launched_at >= 60 * self.max_minutes
        cause = _OUT_OF_TIME if late else self.signals.received
        if trainer.parallel_dims.world_size > 1:
            mine = torch.full((), cause, device=trainer.device)
            cause = int(
                result.read(cause=trainer.parallel_dims.all_reduce(mine, "world", op=dist.ReduceOp.MAX))["cause"]
            )
        if cause or trainer.step >= trainer.config.training.steps:
            outlive_stand_in()
        if cause and trainer.step < trainer.config.training.steps:
            limit = f"training.max_minutes = {self.max_minutes}"
            trainer.stop_reason = limit if cause == _OUT_OF_TIME else signal_name(cause)
            notice(f"{trainer.stop_reason}: stopping after step {trainer.step}")

    def close(self) -> None:
        self.signals.restore()
