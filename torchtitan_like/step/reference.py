"""The reference model of a `SequenceLoss`: a teacher that gives each sequence's log-probability."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.callback import Callback, TrainState
from torchtitan_like.model.names import local, named_weights
from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.step.microbatch import Microbatch, MicrobatchResult, TeacherOutput
from torchtitan_like.step.objective.sequences import SequenceObjective
from torchtitan_like.step.objective.terms import LastStage
from torchtitan_like.step.teacher import RunningTeacher

START = "start"
"""As a reference, the weights that the run starts from."""


def adapters_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "switched_off")]


def trains_only_adapters(model: nn.Module) -> bool:
    """Then the model is its own reference, with the adapters switched off."""
    added = {getattr(module, name) for module in adapters_of(model) for name in module.added_parameters}
    return {parameter for parameter in model.parameters() if parameter.requires_grad} <= added


@dataclass
class RunningReference(RunningTeacher):
    objective: SequenceObjective
    is_student: bool = False
    """Whether `model` is the trained model itself."""

    def teach(self, term: str, microbatches: list[Microbatch]) -> list[Microbatch]:
        with self._as_it_started():
            return super().teach(term, microbatches)

    def of_predictions(self, predictions: Tensor, microbatch: Microbatch) -> MicrobatchResult:
        return _result(self.objective.log_probabilities.of_predictions(predictions, microbatch))

    def of_hidden(self, last: LastStage, microbatch: Microbatch) -> MicrobatchResult:
        last = replace(last, may_chunk=last.may_chunk and self.has_tokenwise_head)
        return _result(self.objective.log_probabilities.of_hidden(last, microbatch))

    @contextmanager
    def _as_it_started(self) -> Iterator[None]:
        with ExitStack() as stack:
            for part in self.model.parts if self.is_student else ():
                stack.callback(part.train, part.training)
                for adapter in adapters_of(part.eval()):
                    stack.enter_context(adapter.switched_off())
            yield
        torch.clear_autocast_cache()  # The weights that were cast here would take no gradient in the next pass.


def _result(log_probs: Tensor) -> MicrobatchResult:
    output = TeacherOutput(log_probs, nn.Identity(), SequenceSplit())
    return MicrobatchResult(log_probs.new_zeros((), dtype=torch.float32), teacher_output=output)


class StartingWeights(Callback):
    """Fills the reference from the model as the run begins. Checkpoints hold it, so a resume needs nothing else."""

    def __init__(self, reference: RunningTeacher) -> None:
        self.weights, self.is_filled = named_weights(reference.model.parts), False

    def on_train_start(self, trainer: TrainState) -> None:
        if not self.is_filled:
            own = named_weights(trainer.model_parts)
            for name, weight in self.weights.items():
                local(weight.detach()).copy_(local(own[name].detach()))

    def state_dict(self) -> dict[str, Any]:
        return dict(self.weights)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_filled = True  # The tensors were filled in place.
