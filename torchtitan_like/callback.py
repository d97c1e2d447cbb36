"""The one interface through which logging, validation, checkpoints, signals and plugins join the loop."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from torchtitan_like.trainer import Trainer


@dataclass
class StepResult:
    """One step as callbacks see it. `loss` and `grad_norm` are scalars on the device, equal on every rank."""

    loss: Tensor
    grad_norm: Tensor
    """The whole model's, before clipping."""
    max_rank_loss: Tensor
    """The highest mean loss of any data rank."""
    lr: float
    skipped: bool = False
    """Set in `before_update`, on every rank alike, to leave the weights and the optimizer untouched."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Further figures for this step's log line."""


class Callback:
    """Every hook runs on every rank, in the order of `Trainer.callbacks`, so it may use collectives."""

    @property
    def name(self) -> str:
        """The key of this callback's state in a checkpoint."""
        return type(self).__name__

    def on_train_start(self, trainer: Trainer) -> None:
        """The weights are initialised or restored, and `trainer.step` steps are done."""

    def before_step(self, trainer: Trainer) -> None:
        """`trainer.step` is the step about to run, counted from 1."""

    def before_update(self, trainer: Trainer, result: StepResult) -> None:
        """The gradients are complete and not yet clipped."""

    def after_step(self, trainer: Trainer, result: StepResult) -> None:
        """The weights are updated and the gradients released."""

    def before_validation(self, trainer: Trainer) -> None:
        """Validation is about to read the weights."""

    def on_validation(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """Validation has ended."""

    def on_checkpoint(self, trainer: Trainer) -> None:
        """The state of `trainer.step` is about to be saved."""

    def on_train_end(self, trainer: Trainer) -> None:
        """The loop has ended without an error: at the last step, or because `trainer.stop_reason` was set."""

    def close(self) -> None:
        """Release what is held. Also runs after an error, so it must not wait for other ranks."""

    def state_dict(self) -> dict[str, Any]:
        """What to save: JSON values that are equal on every rank, and tensors under layout-independent keys."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave, on any layout."""
