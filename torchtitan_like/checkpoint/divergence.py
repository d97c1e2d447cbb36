"""Whether the loss has risen above its level and stayed there. A function of the losses alone."""

import math
import statistics
from dataclasses import dataclass, field

_WINDOW = 16  # The level is the median of so many steps.
_NOISE_STEPS, _DEVIATIONS = 32, 4
_REWARM_STEPS = 4 * _WINDOW
_WRECKED = 1.5  # Times the loss of an untrained model.


@dataclass
class LossLevel:
    """Tracks the level of the loss. Every field is a JSON value, and is saved in checkpoints under its name."""

    calm_step: int = 0
    """The latest step whose loss was at the level."""
    high_steps: int = 0
    """Steps in a row, up to the latest, with a high loss."""
    wrecked_steps: int = 0
    """Those at the end of them whose loss was far above even an untrained model's."""
    level: float | None = None
    """The lowest median of a window so far."""
    noise: float = 0.0
    """The mean distance between the losses of neighbouring calm steps."""
    untrained: float | None = None
    recent: list[float] = field(default_factory=list)
    steps: int = 0
    """Those that `noise` is taken from."""
    held_steps: int = 0
    """For so many more steps the level does not fall."""

    def add(self, step: int, loss: float, factor: float, vocabulary: int = 1) -> None:
        """Take a finite loss."""
        self.untrained = max(loss, math.log(vocabulary)) if self.untrained is None else self.untrained
        level = loss if self.level is None else self.level
        margin = max((factor - 1) * abs(level), _DEVIATIONS * self.noise)
        is_wrecked = loss > max(level + margin, self.untrained + (_WRECKED - 1) * abs(self.untrained))
        is_high = is_wrecked or (loss > level + margin and len(self.recent) > _WINDOW // 4)
        self.high_steps = self.high_steps + 1 if is_high else 0
        self.wrecked_steps = self.wrecked_steps + 1 if is_wrecked else 0
        if is_wrecked:
            return
        previous, is_settled = self.recent[-1:], len(self.recent) == _WINDOW
        self.recent = [*self.recent[1 - _WINDOW :], loss]
        # Half the margin, so that a slow rise is dated from near its start.
        if not is_high and (not is_settled or statistics.median(self.recent[-5:]) <= level + margin / 2):
            if previous and self.calm_step == step - 1:
                self.steps += 1
                self.noise += (abs(loss - previous[0]) - self.noise) / min(self.steps, _NOISE_STEPS)
            self.calm_step = step
        if self.held_steps:
            self.held_steps -= 1
        elif is_settled or not is_high:
            self.level = min(statistics.median(self.recent), level if is_settled else math.inf)

    def start_over(self) -> None:
        """Forget the level, since other data has a level of its own."""
        self.level, self.recent, self.steps, self.held_steps = None, [], 0, 0

    def expect_rise(self) -> None:
        """Raise the level for a higher learning rate, which may undo half of what was learnt without being trouble."""
        if self.level is not None and self.untrained is not None:
            self.level = self.level if self.held_steps else max(self.level, (self.level + self.untrained) / 2)
            self.held_steps = _REWARM_STEPS
