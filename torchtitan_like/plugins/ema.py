"""An exponential moving average of the trained weights, which validation and export use in their place."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.checkpoint import SavedCheckpoint
from torchtitan_like.config.section import Section
from torchtitan_like.model.names import local, named_parameters
from torchtitan_like.parallel.data_parallel import fsdp_modules
from torchtitan_like.plugins.contract import Plugin, Weights


class EMASettings(Section):
    decay: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """The share that a step's weights have in the average, relative to the share of the next step's."""


class EMA(Plugin):
    """Averages the weights over the steps, for validation and export."""

    name = "ema"
    order = 40

    def __init__(self, configurations: dict[str, Any]) -> None:
        super().__init__(configurations)
        self.settings = self.read_table("ema", EMASettings)

    def callbacks(self, trainer: TrainState) -> list[Callback]:
        return [Average(trainer, self.settings.decay)]

    def final_weights(self, weights: Weights, checkpoint: SavedCheckpoint) -> Weights:
        averaged = set(checkpoint.callback_tensor_names(self.name))

        def read(name: str) -> Tensor:
            return checkpoint.read_callback_tensor(self.name, name) if name in averaged else weights.read(name)

        return Weights(weights.names, read)


class Average(Callback):
    """Each average is sharded like its parameter. It is normalised, so the initial weights have no part in it."""

    name = EMA.name

    def __init__(self, trainer: TrainState, decay: float) -> None:
        self.decay = decay
        self.total = 0.0  # The sum of the steps' shares: 1 + decay + decay**2 + ...
        self.parameters = {name: p for name, p in named_parameters(trainer.model_parts).items() if p.requires_grad}
        self.averages = {name: torch.zeros_like(p, requires_grad=False) for name, p in self.parameters.items()}

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [(local(self.averages[name]), local(p.detach())) for name, p in self.parameters.items()]

    def on_train_start(self, trainer: TrainState) -> None:
        if not self.total:
            for average, weight in self._pairs():
                average.copy_(weight)

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        if not result.skipped:
            self.total = self.decay * self.total + 1
            for average, weight in self._pairs():
                average.lerp_(weight, 1 / self.total)

    def before_validation(self, trainer: TrainState) -> None:
        self._swap(trainer)

    def on_validation(self, trainer: TrainState, metrics: dict[str, float]) -> None:
        self._swap(trainer)

    def on_checkpoint(self, trainer: TrainState) -> None:
        """A last checkpoint of weights alone has no place for a callback's state, so it gets the averages."""
        if trainer.config.checkpoint.last_save_model_only and trainer.step >= trainer.config.training.steps:
            for average, weight in self._pairs():
                weight.copy_(average)

    def _swap(self, trainer: TrainState) -> None:
        for module in fsdp_modules(trainer.model_parts):  # A spec's own validator may leave gathered copies behind.
            module.reshard()
        for average, weight in self._pairs():
            kept = weight.clone()
            weight.copy_(average)
            average.copy_(kept)

    def state_dict(self) -> dict[str, Any]:
        return {"sum of shares": self.total, **self.averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total = state["sum of shares"]  # The tensors were filled in place.
