"""A frozen model that sees each microbatch before the trained one does."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from torchtitan_like.callback import Callback
from torchtitan_like.errors import ConfigError
from torchtitan_like.objective.teaching import Recording
from torchtitan_like.protocols import Batch
from torchtitan_like.runtime.torch_private import end_without_backward
from torchtitan_like.step.runner import Runner


@dataclass
class RunningTeacher:
    """It is split as the student is. In a pipeline, it takes a whole pass forward through stages of its own."""

    runner: Runner
    recording: Recording
    identity: tuple[str, str]
    """The place that names it, and a checksum of what was there."""

    def run(self, batch: Batch) -> None:
        info, runner = self.runner.infos[0], self.runner
        wanted = {"input", *info.extra_inputs, *filter(info.takes, batch[0])}
        self.recording.waiting.clear()
        with torch.no_grad():
            runner.run(({name: x for name, x in batch[0].items() if name in wanted}, batch[1]), train=False)
            for part in runner.parts:
                if isinstance(part, FSDPModule):
                    end_without_backward(part)
            if runner.has_last_stage and isinstance(last := runner.parts[-1], FSDPModule):
                last.unshard()  # The head runs later, inside the student's loss.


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
