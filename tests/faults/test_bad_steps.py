import math

import pytest
import torch

from tests.tiny import logged, tiny_config
from torchtitan_like.callback import Callback
from torchtitan_like.errors import RunError
from torchtitan_like.trainer import Trainer


class ScaleGradient(Callback):
    """Multiplies one parameter's gradient at some steps, and notes which steps changed any weight or moment."""

    def __init__(self, factors):
        self.factors, self.updated = factors, []

    def on_train_start(self, trainer):
        weight = next(trainer.model_parts[0].parameters())
        weight.register_hook(lambda gradient: gradient * self.factors.get(trainer.step, 1))

    def before_step(self, trainer):
        self.before = self.state(trainer)

    def after_step(self, trainer, result):
        if not torch.equal(self.before, self.state(trainer)):
            self.updated.append(trainer.step)

    def state(self, trainer):
        moments = [value for part in trainer.optimizers for state in part.state.values() for value in state.values()]
        return torch.cat([tensor.detach().flatten() for tensor in [*trainer.model_parts[0].parameters(), *moments]])


def train(folder, factors, overrides):
    config, callback = tiny_config(folder, {"lr_scheduler.min_lr_factor": 0.1, **overrides}), ScaleGradient(factors)
    Trainer(config, [callback]).train()
    return config, callback.updated


def test_non_finite_steps_change_nothing_and_are_counted_across_a_resume(tmp_path):
    settings = {"training.steps": 4, "faults.max_bad_steps": 2}
    _, updated = train(tmp_path, {2: math.nan, 4: math.inf}, settings)
    assert updated == [1, 3]
    config, updated = train(tmp_path, {6: math.nan}, {**settings, "training.steps": 7, "faults.max_bad_steps": 3})
    assert updated == [5, 7]
    assert logged(config, "skipped_steps") == [1, 1, 2, 2, 3, 3]


def test_too_many_non_finite_steps_in_a_row_end_the_run(tmp_path):
    with pytest.raises(RunError, match="step 4: .* 3 non-finite steps in a row.*faults.max_bad_steps"):
        train(tmp_path, dict.fromkeys([2, 3, 4], math.nan), {"training.steps": 9, "faults.max_bad_steps": 3})


@pytest.mark.parametrize(("factor", "skipped"), [(None, []), (10.0, [5, 8])])
def test_spikes_are_skipped_on_request_but_a_lasting_rise_is_not(tmp_path, factor, skipped):
    factors = {5: 1e4, **dict.fromkeys(range(8, 12), 1e4)}
    _, updated = train(
        tmp_path, factors, {"training.steps": 11, "faults.spike_factor": factor, "faults.spike_window": 4}
    )
    assert [step for step in range(1, 12) if step not in updated] == skipped
