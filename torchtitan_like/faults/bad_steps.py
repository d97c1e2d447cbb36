"""Skipping steps that would damage the weights."""

import math
import statistics
from collections import deque
from typing import Any

import torch

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.config.faults import Faults
from torchtitan_like.console import notice
from torchtitan_like.errors import RunError


class BadSteps(Callback):
    """Judges by the loss and the gradient norm, which are equal on every rank, so all decide alike."""

    def __init__(self, config: Faults) -> None:
        self.config = config
        self.skipped = 0
        self.in_a_row = 0
        self.norms: deque[float] = deque(maxlen=config.spike_window)

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        loss, norm = torch.stack([result.loss.float(), result.grad_norm.float().to(result.loss.device)]).tolist()
        finite = math.isfinite(loss) and math.isfinite(norm)
        self.in_a_row = 0 if finite else self.in_a_row + 1
        problem = self._spike(norm) if finite else f"the loss is {loss:.4g} and the gradient norm is {norm:.4g}"
        if self.in_a_row >= self.config.max_bad_steps:
            raise RunError(
                f"step {trainer.step}: {problem}; that makes {self.in_a_row} non-finite steps in a row, the limit of "
                "faults.max_bad_steps. Lower optimizer.lr, or look at the batches with `torchtitan-like peek`"
            )
        if problem:
            result.skipped = True
            self.skipped += 1
            notice(f"step {trainer.step} is skipped: {problem} ({self.skipped} skipped so far)")
        if self.skipped:
            result.metrics["skipped_steps"] = self.skipped
            result.routine |= set() if problem else {"skipped_steps"}

    def _spike(self, norm: float) -> str | None:
        factor = self.config.spike_factor
        if factor is None:
            return None
        median = statistics.median(self.norms) if len(self.norms) == self.norms.maxlen else 0
        self.norms.append(norm)  # Spikes too, so that a lasting rise moves the median and training goes on.
        if 0 < factor * median < norm:
            return f"the gradient norm {norm:.4g} is over {factor:g} times the recent median, {median:.4g}"
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped, "in_a_row": self.in_a_row, "norms": list(self.norms)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped, self.in_a_row = state["skipped"], state["in_a_row"]
        self.norms = deque(state["norms"], maxlen=self.config.spike_window)
