"""Skipping steps that would damage the weights, and judging whether the run is still healthy."""

import math
import statistics
from collections import deque
from dataclasses import asdict
from typing import Any, Literal, NamedTuple

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.checkpoint.divergence import LossLevel
from torchtitan_like.checkpoint.evidence import Evidence
from torchtitan_like.config import to_dict
from torchtitan_like.config.faults import Faults
from torchtitan_like.config.torchtitan import look_up
from torchtitan_like.console import notice
from torchtitan_like.protocols import TracesSamples
from torchtitan_like.redact import redact
from torchtitan_like.seeding import derive_seed

_WRECKED_STEPS = 3  # Fewer may be the fault of their batches.
_OBJECTIVE = ("model.args", "distillation", "plugins", "data.document_masking")
_DATA = ("training.dataset", "training.dataset_path", "data.sources")


class Health(NamedTuple):
    verdict: Literal["healthy", "doubtful", "diverged"] = "healthy"
    """Retention does not count on a doubtful checkpoint, and a restart passes over a diverged one."""
    since: int = 0
    """The first step of the trouble."""
    why: str = ""


class BadSteps(Callback):
    """Judges by the loss and the gradient norm, which are equal on every rank, so all decide alike."""

    def __init__(self, config: Faults) -> None:
        self.config = config
        self.skipped = 0
        self.in_a_row = 0
        self.norms: deque[float] = deque(maxlen=config.spike_window)
        self.losses = LossLevel()
        # What the level belongs to. A change of either is intended, and so is what it does to the loss.
        self._task: list[Any] | None = None
        self._optimizer: str | None = None
        self._lr, self._has_peaked = 0.0, False
        self._is_shuffled = False  # Other data may get harder at any time.
        self._objective = self._data = ""
        self._evidence = Evidence()

    def on_train_start(self, trainer: TrainState) -> None:
        self._evidence.attach(trainer)
        tables = redact(to_dict(trainer.config))
        tables["optimizer"].pop("lr")  # Each step shows that.
        optimizer = _digest(tables, "optimizer", "checkpoint.exclude_from_loading")
        if self._optimizer not in (None, optimizer):
            self.losses.expect_rise()
        self._optimizer, self._objective, self._data = optimizer, _digest(tables, *_OBJECTIVE), _digest(tables, *_DATA)
        if self.losses.level is None:
            self.losses.calm_step = trainer.step

    def before_step(self, trainer: TrainState) -> None:
        self._evidence.clear()

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        loss, norm = result.read()["loss"], result.read()["grad_norm"]
        finite = math.isfinite(loss) and math.isfinite(norm)
        self.in_a_row = 0 if finite else self.in_a_row + 1
        self._heed_intended_changes(trainer, result.lr)
        problem = self._spike(norm) if finite else f"the loss is {loss:.4g} and the gradient norm is {norm:.4g}"
        was_calm = self.losses.calm_step == trainer.step - 1
        if finite:
            self.losses.add(trainer.step, loss, self.config.rise_factor, getattr(trainer.tokenizer, "vocab_size", 1))
        if problem:
            result.skipped = True
            self.skipped += 1
            found = self._evidence.record(trainer, result, problem)
            notice(f"step {trainer.step} is skipped: {problem} ({self.skipped} skipped so far). {found}")
        elif was_calm and self.losses.high_steps == 1:
            self._evidence.record(trainer, result, f"the loss jumped from {self.losses.level:.4g} to {loss:.4g}")
        if self.skipped:
            result.metrics["skipped_steps"] = self.skipped
            result.routine.add("skipped_steps")
        if self.config.max_rollbacks is None and finite and self.losses.high_steps == self.config.rise_steps:
            notice(f"step {trainer.step}: {self._rise()}. The newest checkpoint from before that is kept.")
        if self.in_a_row >= self.config.max_bad_steps and not trainer.checkpointer.may_roll_back:
            trainer.checkpointer.give_up(trainer)

    def health(self, step: int, is_last: bool) -> Health:
        """Judge the run by its steps so far. Until its last step, it may still recover from a lasting rise."""
        losses, lasts = self.losses, self.losses.high_steps >= self.config.rise_steps
        if self.in_a_row >= min(2, self.config.max_bad_steps):
            limit = ", the limit of faults.max_bad_steps" if self.in_a_row >= self.config.max_bad_steps else ""
            return Health("diverged", step - self.in_a_row + 1, f"{self.in_a_row} non-finite steps in a row{limit}")
        if losses.wrecked_steps >= _WRECKED_STEPS:
            return Health("diverged", step - losses.wrecked_steps + 1, self._rise())
        if lasts and (self.config.max_rollbacks is not None or (is_last and self._is_shuffled)):
            return Health("diverged", losses.calm_step + 1, self._rise())
        if losses.calm_step < step:
            return Health("doubtful", losses.calm_step + 1, "a non-finite step" if self.in_a_row else self._rise())
        return Health()

    def has_passed_limit(self) -> bool:
        """Tell whether the run has passed the config's limits for waiting on a recovery."""
        lasts = self.config.max_rollbacks is not None and self.losses.high_steps >= self.config.rise_steps
        return lasts or self.in_a_row >= self.config.max_bad_steps

    def _rise(self) -> str:
        return (
            f"the loss has been above its level of {self.losses.level or 0:.4g} since step {self.losses.calm_step + 1}"
        )

    def _heed_intended_changes(self, trainer: TrainState, lr: float) -> None:
        loader, training = trainer.dataloader, trainer.config.training
        mix = loader.latest_mix() if isinstance(loader, TracesSamples) else None
        self._is_shuffled = mix is not None
        if mix is None:
            mix = [self._data, sum(change.step <= trainer.step for change in trainer.config.data.weight_schedule)]
        task = [mix, training.seq_len_at(trainer.step), training.batch_size_at(trainer.step), self._objective]
        if self._task not in (None, task) and not self.losses.wrecked_steps:
            self.losses.start_over()
            self.norms.clear()
        if self._has_peaked and lr > self._lr:  # A rewarm. A rise in the first warmup is a rate that is too high.
            self.losses.expect_rise()
        self._task, self._lr, self._has_peaked = task, lr, self._has_peaked or 0 < lr <= self._lr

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
        counts = {"skipped": self.skipped, "in_a_row": self.in_a_row, "norms": list(self.norms)}
        conditions = [self._task, self._optimizer, self._lr, self._has_peaked, self._is_shuffled]
        return counts | {"losses": asdict(self.losses), "conditions": conditions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped, self.in_a_row = state["skipped"], state["in_a_row"]
        self.norms = deque(state["norms"], maxlen=self.config.spike_window)
        self.losses = LossLevel(**state.get("losses", {}))
        unknown = [[], "", 0.0, True, False]  # An earlier release noted none, so anything may have changed.
        self._task, self._optimizer, self._lr, self._has_peaked, self._is_shuffled = state.get("conditions", unknown)

    def close(self) -> None:
        self._evidence.detach()


def _digest(tables: dict[str, Any], *keys: str) -> str:
    return f"{derive_seed(0, *(repr(look_up(tables, key)) for key in keys)):x}"
