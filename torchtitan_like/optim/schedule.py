"""The learning rate as a function of the step: warmup, stable, decay."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from torch import Tensor
from torch.optim import Optimizer

from torchtitan_like.config.optim import LRScheduler
from torchtitan_like.console import notice

_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
}


@dataclass(frozen=True)
class Schedule:
    total_steps: int
    warmup_steps: int
    decay_steps: int
    decay_type: str
    floor: float
    restarts: tuple[tuple[int, float, "Schedule"], ...] = ()
    """The first step, the peak and the schedule of each later stage."""

    @classmethod
    def from_config(cls, config: LRScheduler, steps: int) -> Self:
        """Where the run is too short for both, the warmup goes before the decay, so that the peak is reached."""
        total = config.total_steps or steps
        restarts = [restart for restart in config.restarts if restart.step <= total]
        length, *later = (end - start for start, end in pairwise([1, *(each.step for each in restarts), total + 1]))
        stages = []
        for restart, own_length in zip(restarts, later, strict=True):
            own = restart.model_dump(exclude={"step", "lr_scale"}, exclude_none=True)
            stage = config.model_copy(update=own | {"total_steps": own_length, "restarts": []})
            stages.append((restart.step, restart.lr_scale, cls.from_config(stage, own_length)))
        warmup = min(config.warmup_steps, length)
        decay = length if config.decay_ratio is None else round(length * config.decay_ratio)
        return cls(total, warmup, min(decay, length - warmup), config.decay_type, config.min_lr_factor, tuple(stages))

    def factor(self, step: int) -> float:
        """The share of the peak rate at a step, counted from 1. The floor comes just after the last step."""
        for first, peak, stage in reversed(self.restarts):
            if (own := step - first + 1) > 0:
                before = self.factor(first - 1) if own <= stage.warmup_steps else 0
                return before + (peak - before) * stage.factor(own)
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        decayed = step - 1 - ((self.restarts[0][0] - 1 if self.restarts else self.total_steps) - self.decay_steps)
        if decayed <= 0 or self.decay_steps == 0:
            return 1.0
        return self.floor + (1 - self.floor) * _DECAYS[self.decay_type](min(1, decayed / self.decay_steps))


class LRSchedulersContainer:
    """Sets each group's rate for the coming step to its `initial_lr` times the schedule's factor."""

    def __init__(self, optimizers: Iterable[Optimizer], schedule: Schedule) -> None:
        self.optimizers = list(optimizers)
        self.schedule = schedule
        self._go_to(0)

    def step(self) -> None:
        self._go_to(self.steps_done + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done, "total_steps": self.schedule.total_steps, "next_lr": self._next_lr()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Only the step is taken over. The rate comes from the present config."""
        self._go_to(state["steps_done"])
        before, now, length = state["next_lr"], self._next_lr(), state["total_steps"]
        if math.isclose(before, now):
            return
        change = f"moves the learning rate of step {self.steps_done + 1} from {before:.3g} to {now:.3g}"
        if length == self.schedule.total_steps:
            notice(f"The changed config {change}.")
        else:
            notice(
                f"Changing the schedule's length from {length} to {self.schedule.total_steps} steps {change}. "
                f"lr_scheduler.total_steps = {length} keeps the old schedule; "
                "set it from the first launch in runs that you may extend."
            )

    def _next_lr(self) -> float:
        return float(self.optimizers[0].param_groups[0]["lr"])

    def _go_to(self, steps_done: int) -> None:
        self.steps_done = steps_done
        factor = self.schedule.factor(steps_done + 1)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                rate = group.setdefault("initial_lr", float(group["lr"])) * factor
                group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def build_lr_schedulers(optimizers: Iterable[Optimizer], config: LRScheduler, steps: int) -> LRSchedulersContainer:
    steps = max(1, steps)  # A run of no steps only saves the weights that it starts from.
    schedule = Schedule.from_config(config, steps)
    if schedule.warmup_steps < config.warmup_steps:
        notice(
            f"lr_scheduler.warmup_steps = {config.warmup_steps} is cut to the schedule's {schedule.warmup_steps} steps."
        )
    if schedule.factor(steps) == 0:
        notice(
            f"The learning rate is 0 after lr_scheduler.total_steps = {schedule.total_steps}, of {steps} steps; "
            "set lr_scheduler.min_lr_factor to go on learning."
        )
    return LRSchedulersContainer(optimizers, schedule)
