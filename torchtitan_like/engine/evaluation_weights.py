"""A schedule-free optimizer trains one set of weights, and means another to be evaluated. This callback has those."""

from typing import Any

import torch

from torchtitan_like.callback import Callback, TrainState
from torchtitan_like.checkpoint.keys import EVALUATION_WEIGHTS
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.names import local
from torchtitan_like.optim.outside.classes import is_schedule_free
from torchtitan_like.optim.outside.optimizer import OutsideOptimizer
from torchtitan_like.parallel.data_parallel import fsdp_modules


def evaluation_callbacks(trainer: TrainState) -> list[Callback]:
    """Every pipeline stage gets the callback if any needs it."""
    if not any(map(is_schedule_free, trainer.config.optimizer.outside_names)):
        return []
    if "ema" in trainer.config.plugins:
        raise ConfigError("[plugins.ema] and a schedule-free optimizer both average the weights; remove one of them")
    return [EvaluationWeights(each) for each in trainer.optimizers if isinstance(each, OutsideOptimizer)]


class EvaluationWeights(Callback):
    """They are computed on copies, so that validating more or less often leaves the run's bits as they are."""

    name = EVALUATION_WEIGHTS

    def __init__(self, optimizer: OutsideOptimizer) -> None:
        self.optimizer, self.parameters = optimizer, optimizer.evaluated_otherwise()
        self.weights = {name: torch.zeros_like(p, requires_grad=False) for name, p in self.parameters.items()}
        self._are_in_model = False

    def before_validation(self, trainer: TrainState) -> None:
        if not self._are_in_model:
            self._compute()
            self._swap(trainer)

    def on_validation(self, trainer: TrainState, metrics: dict[str, float]) -> None:
        self._swap(trainer)

    def on_checkpoint(self, trainer: TrainState) -> None:
        """A last checkpoint of weights alone has no place for a callback's state, so these become its weights."""
        if self._are_in_model:  # The last step is saved again.
            return
        self._compute()
        if trainer.config.checkpoint.last_save_model_only and trainer.step >= trainer.config.training.steps:
            self._swap(trainer)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.weights)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """They are saved for `eval`, `generate` and `export`. A resume computes them anew."""
        self._are_in_model = False

    def _compute(self) -> None:
        copies = {name: local(self.weights[name]).copy_(local(p.detach())) for name, p in self.parameters.items()}
        self.optimizer.to_evaluation(copies)

    def _swap(self, trainer: TrainState) -> None:
        for module in fsdp_modules(trainer.model_parts):  # A spec's own validator may leave gathered copies behind.
            module.reshard()
        for name, parameter in self.parameters.items():
            own, other = local(parameter.detach()), local(self.weights[name])
            before = own.clone()
            own.copy_(other)
            other.copy_(before)
        self._are_in_model = not self._are_in_model
