"""A teacher is a frozen model that sees each microbatch before the trained one does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from torchtitan_like.callback import Callback
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.model.names import whole
from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.runtime.torch_private.fsdp import end_without_backward
from torchtitan_like.step.microbatch import Microbatch, MicrobatchResult, TeacherOutput
from torchtitan_like.step.objective.terms import MAIN, LastStage
from torchtitan_like.step.split_model import SplitModel


@dataclass
class RunningTeacher:
    """It is split as the student is, with pipeline stages of its own. It is also the `Readout` of its passes."""

    model: SplitModel
    has_tokenwise_head: bool
    """Then the head runs later, inside the student's loss, so that the teacher's logits never exist whole."""
    identity: tuple[str, str]
    """The place that names it, and a checksum of what was there."""

    def __post_init__(self) -> None:
        self._info = ModelInfo(self.model.parts[0])

    @torch.no_grad()
    def teach(self, term: str, microbatches: list[Microbatch]) -> list[Microbatch]:
        """Returns the microbatches of one pass, which on the last stage now hold the teacher's output for `term`."""
        model = self.model
        results = model.run([self._as_it_takes(each) for each in microbatches], self, train=False)
        for part in model.parts:
            if isinstance(part, FSDPModule):
                end_without_backward(part)
        if not model.has_last_stage:
            return microbatches
        if isinstance(last := model.parts[-1], FSDPModule):
            last.unshard()  # Its head has yet to run.
        outputs = [result.teacher_output for result in results if result.teacher_output]
        return [
            replace(microbatch, teachers={**microbatch.teachers, term: output})
            for microbatch, output in zip(microbatches, outputs, strict=True)
        ]

    def of_predictions(self, predictions: Tensor, microbatch: Microbatch) -> MicrobatchResult:
        return _result(TeacherOutput(whole(predictions), nn.Identity(), SequenceSplit()))

    def of_hidden(self, last: LastStage, microbatch: Microbatch) -> MicrobatchResult:
        if not (last.may_chunk and self.has_tokenwise_head):
            return self.of_predictions(last.head(last.split.gather(last.hidden[MAIN])), microbatch)
        return _result(TeacherOutput(whole(last.hidden[MAIN]), partial(self._predict, last.head), last.split))

    def _predict(self, head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        with torch.no_grad(), self.model.autocast():
            return head(hidden)

    def _as_it_takes(self, microbatch: Microbatch) -> Microbatch:
        """Leaves out the inputs that only the student takes."""
        return Microbatch(self._info.own_inputs(microbatch.inputs), microbatch.labels)


def _result(output: TeacherOutput) -> MicrobatchResult:
    return MicrobatchResult(output.hidden.new_zeros((), dtype=torch.float32), teacher_output=output)


class SameTeachers(Callback):
    """A teacher is not saved, so a resume checks that its place still holds the same one."""

    def __init__(self, teachers: Mapping[str, RunningTeacher]) -> None:
        self.identities = dict(teacher.identity for teacher in teachers.values())

    def state_dict(self) -> dict[str, Any]:
        return {"teachers": [list(identity) for identity in self.identities.items()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for place, then in state["teachers"]:
            if (now := self.identities.get(place, then)) != then:
                raise ConfigError(
                    f"the teacher {place} had {then} when this run was saved, and now has {now}; "
                    "name the folder of the one that you mean, such as a run's checkpoint/step-N"
                )
