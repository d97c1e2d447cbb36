import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchtitan_like.config.optim import LRScheduler
from torchtitan_like.optim import Schedule, build_lr_schedulers


def build(steps, lr=1.0, **settings):
    groups = [{"params": [torch.zeros(1)], "lr": lr}, {"params": [torch.zeros(1)], "lr": torch.tensor(lr / 2)}]
    optimizer = torch.optim.SGD(groups)
    return build_lr_schedulers(iter([optimizer]), LRScheduler(**settings), steps), optimizer.param_groups


def rates(steps, **settings):
    scheduler, (group, half) = build(steps, **settings)
    seen = []
    for _ in range(steps):
        assert float(half["lr"]) == pytest.approx(group["lr"] / 2)
        seen.append(group["lr"])
        scheduler.step()
    return seen


@pytest.mark.parametrize(
    ("decay_type", "decay"),
    [("linear", [0.75, 0.5, 0.25]), ("cosine", [0.853553, 0.5, 0.146447]), ("sqrt", [0.5, 0.292893, 0.133975])],
)
def test_the_rate_warms_up_holds_and_decays_towards_the_floor(decay_type, decay):
    seen = rates(8, warmup_steps=2, decay_ratio=0.5, decay_type=decay_type, min_lr_factor=0.2)
    assert seen == pytest.approx([0.5, 1, 1, 1, 1, *(0.2 + 0.8 * share for share in decay)], abs=1e-6)


@given(
    st.integers(1, 30), st.integers(0, 40), st.none() | st.floats(0, 1), st.sampled_from(["linear", "cosine", "sqrt"])
)
def test_every_schedule_reaches_the_peak_and_wastes_no_step(steps, warmup, ratio, decay_type):
    seen = rates(steps, warmup_steps=warmup, decay_ratio=ratio, decay_type=decay_type)
    assert max(seen) == 1 and min(seen) > 0
    peak = seen.index(1)
    assert seen[:peak] == sorted(seen[:peak]) and seen[peak:] == sorted(seen[peak:], reverse=True)


def test_total_steps_keeps_the_rates_whatever_the_length_of_the_run(capsys):
    assert rates(5, total_steps=20, warmup_steps=2) == rates(20, warmup_steps=2)[:5]
    assert capsys.readouterr().err == ""
    assert rates(6, total_steps=4, warmup_steps=0)[-2:] == [0, 0]
    assert "min_lr_factor" in capsys.readouterr().err


def resumed_rate(old_steps, new_steps, lr=1.0, **settings):
    old, _ = build(old_steps, warmup_steps=0, **settings)
    for _ in range(5):
        old.step()
    new, groups = build(new_steps, lr, warmup_steps=0, **settings)
    new.load_state_dict(old.state_dict())
    return groups[0]["lr"]


def test_extending_a_run_says_how_the_rate_moves_and_how_to_avoid_it(capsys):
    assert resumed_rate(10, 20) == 0.75
    message = capsys.readouterr().err
    assert "step 6 from 0.5 to 0.75" in message and "lr_scheduler.total_steps = 10" in message


def test_a_resume_that_leaves_the_rate_alone_is_silent(capsys):
    assert resumed_rate(10, 10) == resumed_rate(10, 8, total_steps=10) == 0.5
    assert resumed_rate(10, 20, decay_ratio=0.2) == 1
    assert capsys.readouterr().err == ""


def test_a_resume_takes_a_changed_rate_from_the_config(capsys):
    assert resumed_rate(10, 10, lr=0.1) == 0.05
    assert "from 0.5 to 0.05" in capsys.readouterr().err


def test_a_restart_ends_the_schedule_before_it_and_warms_up_from_there():
    restart = {"step": 7, "lr_scale": 0.6, "warmup_steps": 2, "min_lr_factor": 0.0}
    config = LRScheduler(warmup_steps=2, decay_ratio=0.34, min_lr_factor=0.2, restarts=[restart])
    rates = [Schedule.from_config(config, 12).factor(step) for step in range(1, 14)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.3, 0])
    config.restarts[0].lr_scale = 1.0
    assert [Schedule.from_config(config, 12).factor(step) for step in (6, 7, 8)] == pytest.approx([0.6, 0.8, 1])
