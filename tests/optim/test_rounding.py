"""`optimizer.state_dtype = "bfloat16"`. tests/exact has its layouts."""

import pytest
import torch
from torch import nn

from tests.exact.runs import differences
from tests.optim.test_optimizer import DEVICES, build
from tests.plugins.runs import StopAfter
from tests.tiny import tiny_config
from torchtitan_like import Trainer
from torchtitan_like.optim.rounding import round_into

NARROW = {"optimizer.state_dtype": "bfloat16"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(40_000,), (600, 300), (8, 50, 100)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_value_goes_to_a_neighbour_with_the_right_chance(device, shape, sign):
    target = torch.empty(shape, dtype=torch.bfloat16, device=device)
    round_into(target, torch.full(shape, sign * (1 + 2**-9), device=device), seed=0)
    assert target.abs().unique().tolist() == [1, 1 + 2**-7]
    assert (target.abs() > 1).float().mean().item() == pytest.approx(1 / 4, abs=0.01)


@pytest.mark.parametrize("value", [0.0, 3.0, torch.inf])
def test_what_bfloat16_holds_stays(value):
    round_into(target := torch.empty((), dtype=torch.bfloat16), torch.tensor(value), seed=0)
    assert target == value


def test_a_decay_too_slow_for_bfloat16_still_adds_up():
    model = nn.Linear(64, 64, bias=False)
    (optimizer,) = build(model, state_dtype="bfloat16", beta2=0.999)
    for step in range(201):
        model.weight.grad = torch.full_like(model.weight, step == 0)
        optimizer.step()
    squares = optimizer.state[model.weight]["exp_avg_sq"]
    assert squares.dtype == torch.bfloat16
    assert squares.float().mean().item() == pytest.approx(1e-3 * 0.999**200, rel=0.005)


@pytest.mark.parametrize("settings", [{"name": "AdamW"}, {"name": "Muon"}, {"name": "SGD", "momentum": 0.9}])
def test_updates_are_near_those_of_float32(settings):
    def change(state_dtype):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 24), nn.Linear(24, 16))
        start, optimizers = nn.utils.parameters_to_vector(model.parameters()), build(model, **settings, **state_dtype)
        for _ in range(5):
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizers.step()
        return nn.utils.parameters_to_vector(model.parameters()) - start

    wanted = change({})
    assert 0 < (change({"state_dtype": "bfloat16"}) - wanted).norm() < 0.01 * wanted.norm()


def test_a_resumed_run_rounds_as_an_unbroken_one_and_may_widen_its_state(tmp_path):
    Trainer(unbroken := tiny_config(tmp_path, NARROW, "unbroken")).train()
    Trainer(tiny_config(tmp_path, NARROW), [StopAfter(1)]).train()
    Trainer(resumed := tiny_config(tmp_path, NARROW)).train()
    assert differences(resumed, unbroken) == []
    (longer := Trainer(tiny_config(tmp_path, {"training.steps": 4}))).train()
    assert {state["exp_avg"].dtype for each in longer.optimizers for state in each.state.values()} == {torch.float32}
