import math
import random

import pytest

from torchtitan_like.checkpoint.divergence import LossLevel


def follow(losses):
    """The longest stretch of high losses, and the judge."""
    level, longest = LossLevel(), 0
    for step, loss in enumerate(losses, 1):
        level.add(step, loss, 1.15, 256)
        longest = max(longest, level.high_steps)
    return longest, level


def curve(steps, noise, seed=0, floor=2.5):
    draw = random.Random(seed)
    return [(floor + 3 * math.exp(-step / 15)) * math.exp(draw.gauss(0, noise)) for step in range(steps)]


@pytest.mark.parametrize("noise", [0, 0.01, 0.1, 0.5])
@pytest.mark.parametrize("floor", [2.5, 0.001, -4])
def test_noise_is_no_lasting_rise(noise, floor):
    assert max(follow(curve(1000, noise, seed, floor))[0] for seed in range(5)) < 10


def test_a_spike_that_passes_leaves_the_run_calm():
    losses = curve(200, 0.02)
    losses[100:110] = [30, 20, 10, 8, 6, 5, 4, 3.5, 3, 2.7]
    longest, level = follow(losses)
    assert (longest, level.calm_step) == (9, 200)


def test_a_slow_rise_is_dated_from_before_it_has_come_far():
    losses = [loss + min(0.7, max(0, step - 150) / 100) for step, loss in enumerate(curve(300, 0.02))]
    longest, level = follow(losses)
    assert longest > 80 and 150 < level.calm_step < 180


def test_a_blow_up_in_the_second_step_never_becomes_the_level():
    assert follow([5.5] + [300.0] * 50)[1].wrecked_steps == 50
