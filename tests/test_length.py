import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import Callback, Trainer, engine, load_config
from torchtitan_like.checkpoint.record import RunRecord
from torchtitan_like.errors import ConfigError
from torchtitan_like.metrics import read_records
from torchtitan_like.model.flops import count_parameters
from torchtitan_like.runtime.store import Location

PARAMETERS = 2 * 257 * 32 + 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32) + 32
PER_TOKEN = 6 * (PARAMETERS - 257 * 32 - 5 * 32 + 2 * 32 * 16)
PER_STEP = PER_TOKEN * 64


def by(folder, settings, run="run"):
    return tiny_config(folder, {"training.steps": None, **settings}, run)


def test_a_budget_of_flops_is_spent_in_whole_steps_and_the_log_counts_it_across_a_resume(tmp_path):
    Trainer(by(tmp_path, {"training.flops": 1.5 * PER_STEP})).train()
    for _ in range(2):  # The second finds the run finished.
        Trainer(config := by(tmp_path, {"training.flops": 4.0 * PER_STEP})).train()
    assert logged(config, "flops") == [step * PER_STEP for step in (1, 2, 3, 4)]
    assert set(logged(config, "parameters")) == set(logged(config, "active_parameters")) == {PARAMETERS}
    assert load_config(tmp_path / "run/config.toml").training.steps == 4


@pytest.mark.parametrize("migrated", [False, True])
def test_frozen_weights_stretch_a_budget_unless_the_run_began_when_they_counted_as_trained(tmp_path, migrated):
    settings = {"plugins.freeze.patterns": ["*"], "plugins.freeze.exclude": ["output"], "checkpoint.enable": True}
    Trainer(tiny_config(tmp_path, settings | {"training.steps": 1})).train()
    folder = Location.at(str(tmp_path / "run/checkpoint"))
    RunRecord.read(folder).with_(migrated=migrated).write(folder)
    steps = engine.resolve(by(tmp_path, settings | {"training.flops": 10.0 * PER_STEP})).config.training.steps
    assert steps == (10 if migrated else math.ceil(10 * PER_TOKEN / (PER_TOKEN / 3 + 2 * 257 * 32)))


def test_tokens_per_parameter_follow_the_model_and_the_batch_schedule(tmp_path):
    ramp = {"training.batch_size_schedule": [{"step": 3, "global_batch_size": 8}]}
    run = engine.resolve(by(tmp_path, {"training.tokens_per_parameter": 0.5, **ramp}))
    assert run.config.training.steps == run.stored_config.training.steps == 2 + math.ceil((PARAMETERS / 2 - 128) / 128)


def test_active_parameters_are_those_that_a_token_is_multiplied_by(tmp_path):
    config = load_config("qwen3_moe_debug", {"job.dump_folder": str(tmp_path), "training.steps": 1})
    model = engine.build_unsplit(config).blueprint
    total, active = count_parameters(model)
    experts = [layer.feed_forward for layer in model.layers]
    with FlopCounterMode(display=False) as counter:
        for layer in experts:
            for weight in layer.experts.parameters():
                torch.empty(1, weight.shape[2], device="meta") @ weight[0].T
    idle = experts[0].router.n_experts - experts[0].router.top_k
    assert total - active == idle * counter.get_total_flops() // 2 > 0


def test_one_length_overrides_another_and_two_in_a_file_are_refused(tmp_path):
    assert load_config(tiny_file(tmp_path), ["--training.flops", "1e9"]).training.flops == 1e9
    with pytest.raises(ConfigError, match="training.flops and training.tokens_per_parameter both"):
        by(tmp_path, {"training.flops": 1e9, "training.tokens_per_parameter": 20})


def test_what_a_callback_adds_is_logged_at_any_step_and_routine_figures_are_not(tmp_path):
    class Adding(Callback):
        def after_step(self, trainer, result):
            result.metrics |= {"usual": 1} | ({"rare": 7} if trainer.step == 2 else {})
            result.routine.add("usual")

        def on_validation(self, trainer, metrics):
            metrics["doubled"] = 2 * metrics["val_loss"]

    config = tiny_config(tmp_path, {"training.steps": 4, "metrics.log_freq": 10, "validation.enable": True})
    Trainer(config, [Adding()]).train()
    assert [record["step"] for record in read_records(tmp_path / "run") if "usual" in record] == [1, 2, 4]
    assert logged(config, "rare") == [7] and logged(config, "doubled") == [2 * logged(config, "val_loss")[0]]
