"""A run keeps its last healthy state, says when it has diverged, and can go back by itself."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch

from tests.checkpoint.runs import At, assert_identical, build, listing, live_state, stop_at, train
from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import Callback, get_train_spec
from torchtitan_like.checkpoint import catalog, open_checkpoint
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.tools.peek import peek

ONE = {"checkpoint.interval": 5, "checkpoint.keep_latest_k": 1, "lr_scheduler.total_steps": 40}


def scale(factor):
    def action(trainer):
        for parameter in trainer.model_parts[0].parameters():
            parameter.data.mul_(factor)

    return action


def saved(tmp_path, run="run"):
    return listing(tmp_path / run / "checkpoint")


@pytest.fixture(scope="module")
def ten_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ten")
    train(folder, ONE | {"training.steps": 10})
    return folder / "run"


@pytest.mark.parametrize("steps", [11, 18, 40])
def test_a_rate_that_wrecks_the_run_costs_no_healthy_state(tmp_path, ten_steps, cli, steps):
    shutil.copytree(ten_steps, tmp_path / "run")
    file = tiny_file(tmp_path, ONE)
    status, _, err = cli("train", file, "--training.steps", steps, "--optimizer.lr", 1e6)
    assert status == 1 and "diverged" in err.splitlines()[-1] and "--checkpoint.load_step 10" in err.splitlines()[-1]
    listed = cli("checkpoints", tmp_path / "run", "--check")[1].splitlines()[1:]
    assert listed[0].startswith("step-10") and listed[0].endswith("good") and "diverged" in listed[1]

    status, _, err = cli("train", file, "--training.steps", 12)
    assert status == 0 and "Passing over" in err
    assert None not in logged(tiny_config(tmp_path)) and logged(tiny_config(tmp_path), "step") == [*range(1, 13)]
    assert (tmp_path / "run/metrics-rewound.jsonl").exists()


@pytest.mark.parametrize(("at", "factor", "kept"), [(12, 30, 10), (10, 30, 5), (18, math.nan, 15)])
def test_weights_that_blow_up_end_the_run_with_the_step_to_go_back_to(tmp_path, at, factor, kept):
    with pytest.raises(RunError, match=f"ends diverged.*load_step {kept},"):
        train(tmp_path, ONE | {"training.steps": 18}, [At(at, scale(factor))])
    assert saved(tmp_path) == sorted([f"step-{kept}", "step-18"])
    assert open_checkpoint(tmp_path / "run").step == kept


def test_export_refuses_weights_that_are_not_finite_and_takes_a_runs_last_healthy_step(tmp_path, cli):
    with pytest.raises(RunError, match="diverged"):
        train(tmp_path, {}, [At(5, scale(math.nan))])
    status, _, err = cli("export", tmp_path / "run/checkpoint/step-6", tmp_path / "out")
    assert status == 2 and "is not finite" in err and not (tmp_path / "out").exists()
    status, out, err = cli("export", tmp_path / "run", tmp_path / "out")
    assert status == 0 and "Exported step 4" in out and "diverged by step-6" in err


def test_a_run_with_only_poisoned_checkpoints_starts_over(tmp_path):
    with pytest.raises(RunError, match="no healthy checkpoint"):
        train(tmp_path, {}, [At(1, scale(math.nan))])
    assert logged(train(tmp_path).config) == logged(train(tmp_path, run="clean").config)


class Louder(Callback):
    """Makes the logits so much larger, and so the loss higher, in the steps that `when` picks."""

    def __init__(self, when, factor=30):
        self.when, self.factor = when, factor

    def on_train_start(self, trainer):
        def hook(module, inputs, output):
            return output * self.factor if self.when(trainer) else output

        trainer.model_parts[0].norm.register_forward_hook(hook)


def test_a_spike_that_passes_is_no_failure(tmp_path):
    train(tmp_path, ONE | {"training.steps": 20}, [Louder(lambda trainer: 8 <= trainer.step <= 12, 300)])
    assert saved(tmp_path) == ["step-20"]
    assert [record["step"] for record in map(json.loads, (tmp_path / "run/bad_steps.jsonl").open())] == [8]


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_lasting_rise_fails_the_run_unless_its_data_may_have_got_harder(tmp_path, capfd, shuffle):
    settings = ONE | {"training.steps": 36, "faults.rise_steps": 5, "optimizer.lr": 0.03, "data.shuffle": shuffle}
    trainer = build(tmp_path, settings, [Louder(lambda trainer: trainer.step > 27, 0)])
    if shuffle:
        with pytest.raises(RunError, match="above its level .* since step 28.*load_step 25"):
            trainer.train()
    else:
        trainer.train()
        assert "may have diverged" in capfd.readouterr().err
    assert saved(tmp_path) == ["step-25", "step-36"]


def test_a_change_of_the_mix_starts_a_new_level(tmp_path):
    (tmp_path / "easy.txt").write_text("a" * 3000)
    sources = [
        {"path": str(tmp_path / "easy.txt"), "weight": 1.0},
        {"path": str(tmp_path / "corpus.jsonl"), "weight": 0.0},
    ]
    settings = {"training.dataset_path": None, "data.sources": sources, "optimizer.lr": 0.03, "faults.rise_steps": 3}
    settings["data.weight_schedule"] = [{"step": 31, "weights": {"easy": 0.0, "corpus": 1.0}}]
    losses = logged(train(tmp_path, settings | {"training.steps": 38, "checkpoint.enable": False}).config)
    assert min(losses[30:]) > 5 * losses[29]


def test_the_best_checkpoint_by_validation_stays_across_a_resume(tmp_path):
    scores = {1: 3.0, 2: 2.0, 3: 1.0, 4: 1.5, 5: math.nan, 6: 2.5}

    class Scripted:
        should_validate = staticmethod(lambda step: True)
        validate = staticmethod(lambda parts, step: {"val_loss": scores[step]})

    spec = replace(get_train_spec("llama3"), build_validator_fn=lambda **_: Scripted())
    settings = {"checkpoint.keep_best": True, "checkpoint.keep_latest_k": 1, "validation.enable": True}
    train(tmp_path, settings, [stop_at(4)], spec=spec)
    train(tmp_path, settings, spec=spec)
    assert saved(tmp_path) == ["step-3", "step-6"]
    with pytest.raises(ConfigError, match="keep_best needs validation.enable"):
        build(tmp_path, {"checkpoint.keep_best": True})


class Poison(Callback):
    """Some batches wreck the weights, whichever step takes them."""

    def __init__(self, batches, factor=30):
        self.batches, self.factor = batches, factor

    def after_step(self, trainer, result):
        if trainer.dataloader.corpus.steps.batch_number(trainer.step) in self.batches:
            scale(self.factor)(trainer)


ROLLING = ONE | {"training.steps": 16, "faults.max_rollbacks": 1, "faults.rise_steps": 3, "plugins.ema": True}
SKIPPED = [9, 10, 11, 12, 13, 14]  # Batch 11 is poison, so step 12 is the first high one, and step 14 the third.


@pytest.fixture(scope="module")
def told_to_skip(tmp_path_factory):
    settings = ROLLING | {"faults.max_rollbacks": None, "data.skip_steps": SKIPPED}
    return train(tmp_path_factory.mktemp("skip"), settings)


@pytest.mark.parametrize("interval", [1, 5, 100])
def test_a_rollback_equals_a_run_that_was_told_to_skip_whatever_was_saved(tmp_path, told_to_skip, interval):
    settings = ROLLING | {"checkpoint.interval": interval}
    trainer = train(tmp_path, settings, [Poison({11})])
    assert_identical(live_state(trainer), live_state(told_to_skip))
    assert logged(trainer.config) == logged(told_to_skip.config)
    assert peek(tiny_config(tmp_path, settings), 9)["inputs"] == peek(told_to_skip.config, 9)["inputs"]
    assert catalog.stored_config(trainer.run_folder.location)["data"]["skip_steps"] == SKIPPED


def test_a_rollback_holds_for_a_restart_in_its_midst_and_for_a_branch(tmp_path, told_to_skip, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(catalog, "set_aside", lambda *_: 1 / 0)
        train(tmp_path, ROLLING | {"checkpoint.keep_latest_k": 0}, [Poison({11})])
    assert_identical(live_state(train(tmp_path, ROLLING | {"checkpoint.keep_latest_k": 0})), live_state(told_to_skip))
    start = {"checkpoint.initial_load_path": str(tmp_path / "run/checkpoint/step-5")}
    branch = ROLLING | start | {"checkpoint.initial_load_model_only": False, "faults.max_rollbacks": None}
    train(tmp_path, branch, [stop_at(11)], "branch")
    assert_identical(live_state(train(tmp_path, branch, run="branch")), live_state(told_to_skip))


@pytest.mark.parametrize("factor", [30, math.nan])
def test_rollbacks_are_bounded(tmp_path, factor):
    settings = ROLLING | {"faults.max_rollbacks": 2, "faults.max_bad_steps": 3}
    with pytest.raises(RunError, match="used all 2 of faults.max_rollbacks.*load_step 5"):
        train(tmp_path, settings, [At(7, scale(factor))])
    assert len(json.loads((tmp_path / "run/checkpoint/rollbacks.json").read_text())["rollbacks"]) == 2


def test_a_rollback_takes_a_specs_own_scheduler_back_too(tmp_path):
    class Halving(torch.optim.lr_scheduler.StepLR):
        def __init__(self, optimizers, config, steps):
            super().__init__(next(iter(optimizers)), 2, 0.5)

    spec = replace(get_train_spec("llama3"), build_lr_schedulers_fn=Halving)
    rates = logged(train(tmp_path, ROLLING, [Poison({11})], spec=spec).config, "lr")
    assert rates == pytest.approx([rates[0] / 2 ** (step // 2) for step in range(16)])
