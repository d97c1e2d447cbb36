"""`optimizer.name = "package.Class"` makes the updates of a plain loop in every layout, or is refused."""

from unittest import mock

import pytest
import torch

from tests.optim.replayed import (
    Watch,
    config_for,
    difference,
    of_all_stages,
    plain_loop,
    train_in_two_halves,
)
from tests.tiny import logged, tiny_config
from torchtitan_like import Callback, ConfigError, Trainer
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.optim.outside import optimizer
from torchtitan_like.optim.outside.trial import state_size

OWN = "tests.optim.classes."
EXACT = {"training.exact": True, "training.local_batch_size": 1}
TIED = {"model.args.tie_embeddings": True, "training.local_batch_size": 2}
# The layouts before and after the resume, further settings, and whether the parameters need owners.
CASES = {
    "torch.optim.NAdam": ("dp_shard=2", "tp=2", {}, False),
    "torch.optim.Adafactor": ("tp=2", "dp_replicate=2", {}, True),
    "torch.optim.Adagrad": ("pp=2", "pp=2", TIED, False),
    "examples.row_adam.RowAdam": ("dp_shard=2", "cp=2", {"model.args.ffn_dim": 47}, True),
    OWN + "Descent": ("dp_replicate=2", "dp_shard=2", {}, False),
    OWN + "OwnRate": ("dp_shard=2", "tp=2", {}, False),
    OWN + "RareClip": ("dp_shard=2", "dp_shard=2", {}, True),
    OWN + "ById": ("tp=2", "dp_shard=2", {}, False),
    OWN + "ByShape": ("tp=2", "dp_shard=2", {}, True),
    OWN + "CoupledDecay": ("dp_shard=2", "tp=2", {}, True),
    OWN + "CoupledLater": ("tp=2", "dp_replicate=2", {}, True),
    OWN + "ScheduleFree": ("tp=2", "dp_shard=2", {"validation.enable": True, "validation.freq": 2}, False),
}


def on_two_ranks(runs):
    results = {}
    for name, configs in runs.items():
        try:
            with mock.patch.object(optimizer, "MOST_COUPLED", 1000 if "large" in name else optimizer.MOST_COUPLED):
                results[name] = train_in_two_halves(configs)
        except (ConfigError, RunError) as error:
            results[name] = str(error)
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("outside")


@pytest.fixture(scope="module")
def results(folder):
    cases = CASES | {
        OWN + "Noisy": ("dp_shard=2", "pp=2", EXACT, True),
        OWN + "LateNorm": ("dp_shard=2", "dp_shard=2", {}, False),
    }
    runs = {
        name: [config_for(folder, name, layout, name, more) for layout in layouts]
        for name, (*layouts, more, _) in cases.items()
    }
    runs["coupled in stages"] = [config_for(folder, OWN + "Coupled", "pp=2", "stages")] * 2
    runs["coupled and large"] = [config_for(folder, OWN + "Coupled", "dp_shard=2", "large")] * 2
    of_ranks = run_ranks(2, on_two_ranks, runs)
    return {name: [own[name] for own in of_ranks] for name in runs}


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_with_a_resume_make_the_updates_of_a_plain_loop(results, name):
    first, gradients, last = of_all_stages(results[name])
    assert difference(first, last, plain_loop(name, first, gradients)) < 1e-4
    assert (results[name][0][-1] > 0) == CASES[name][-1]


def test_an_exact_run_has_the_bits_of_one_process_though_its_optimizer_draws(results, folder):
    Trainer(config_for(folder, OWN + "Noisy", "dp_shard=1", "alone", EXACT), [watch := Watch()]).train()
    last = results[OWN + "Noisy"][0][2] | results[OWN + "Noisy"][1][2]
    torch.testing.assert_close(last, watch.last, rtol=0, atol=0)


def test_validation_and_exports_take_the_weights_of_eval(results, folder):
    name = OWN + "ScheduleFree"
    first, gradients, last = of_all_stages(results[name])
    wanted, weights = plain_loop(name, first, gradients, evaluated=True), TrainedModel(str(folder / name)).weights
    assert difference(first, {key: weights.read(key) for key in wanted}, wanted) < 1e-4
    assert difference(first, last, wanted) > 0.1

    judge = Trainer(scored := tiny_config(folder, {"validation.enable": True, "training.steps": 1}, "scored"))
    judge.model_parts[0].load_state_dict(wanted)
    judge.optimizers.step = lambda: None
    judge.train()
    run = config_for(folder, name, "dp_shard=1", name)
    assert logged(run, "val_loss")[-1] == pytest.approx(logged(scored, "val_loss")[-1], rel=1e-5)


class SavesTheEnd(Callback):
    def after_step(self, trainer, result):
        if trainer.step == trainer.config.training.steps:
            trainer.checkpointer.save(trainer)


def test_a_last_checkpoint_of_weights_alone_has_those_of_eval_however_often_it_is_saved(tmp_path):
    name, more = OWN + "ScheduleFree", {"checkpoint.last_save_model_only": True, "validation.enable": True}
    trainer = Trainer(config_for(tmp_path, name, "dp_shard=1", "run", more), [watch := Watch(), SavesTheEnd()])
    trainer.train()
    wanted, saved = plain_loop(name, watch.first, watch.gradients, evaluated=True), TrainedModel(tmp_path / "run")
    assert difference(watch.first, {key: saved.read(key) for key in wanted}, wanted) < 1e-4
    assert difference(watch.first, trainer.model_parts[0].state_dict(), wanted) < 1e-4


def test_an_optimizer_that_couples_parameters_is_refused_only_where_no_rank_can_have_all(results, folder):
    name = OWN + "CoupledDecay"
    assert all("no pipeline stage has all" in str(message) for message in results["coupled in stages"])
    assert all("the limit is 1,000" in str(message) for message in results["coupled and large"])
    first, gradients, last, _ = train_in_two_halves([config_for(folder, name, "dp_shard=1", "coupled")] * 2)
    assert difference(first, last, plain_loop(name, first, gradients)) < 1e-4


def test_an_optimizer_that_leaves_its_shard_late_is_stopped(results):
    assert all("--optimizer.whole_tensors" in str(message) for message in results[OWN + "LateNorm"])


def test_a_group_takes_its_own_class_and_arguments_beside_a_built_in_one(tmp_path):
    group = {"pattern": "*.wq.weight", "name": "torch.optim.RMSprop", "args": {"alpha": 0.5}}
    config = config_for(tmp_path, "torch.optim.AdamW", "dp_shard=1", "run", {"optimizer.groups": [group]})
    config.optimizer.name = "AdamW"
    Trainer(config, [watch := Watch()]).train()
    wanted = plain_loop("torch.optim.AdamW", watch.first, watch.gradients, betas=(0.9, 0.95))
    queries = plain_loop("torch.optim.RMSprop", watch.first, watch.gradients, alpha=0.5)
    wanted |= {key: weight for key, weight in queries.items() if key.endswith(".wq.weight")}
    assert difference(watch.first, watch.last, wanted) < 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "Lion"}, "or package.Class"),
        ({"name": "torch.optim.Nadam"}, "did you mean NAdam"),
        ({"name": "os.system"}, "has no torch optimizer"),
        ({"name": "torch.optim.LBFGS"}, "fails on parameters like"),
        ({"name": "torch.optim.NAdam", "args": {"beta": 0.5}}, "correct optimizer.args"),
        ({"name": "torch.optim.NAdam", "args": {"lr": 0.5}}, "set optimizer.lr"),
        ({"name": "torch.optim.NAdam", "beta2": 0.5}, "from `args`"),
        ({"name": "torch.optim.NAdam", "beta2": 0.95}, "beta2 has no effect"),  # Our default, and not the class's.
        ({"name": "torch.optim.NAdam", "eps": 1e-8}, "eps has no effect"),
        ({"name": "torch.optim.Rprop", "weight_decay": 0.1}, "has no argument weight_decay"),
        ({"name": "torch.optim.Rprop", "groups": [{"pattern": "*", "weight_decay": 0.1}]}, "no argument weight_decay"),
        ({"name": "AdamW", "whole_tensors": True}, "is for a package.Class"),
        ({"name": "torch.optim.NAdam", "state_dtype": "bfloat16"}, "leave it at float32"),
        ({"name": "torch.optim.Rprop", "weight_decay": 0.5}, "has no argument weight_decay"),
        ({"name": "AdamW", "args": {"amsgrad": True}}, "is for a package.Class"),
        ({"name": OWN + "WithObject"}, "only pickle could save; take another"),
        ({"name": OWN + "Unseeded"}, "steps otherwise after a resume"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_first_step(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        Trainer(tiny_config(tmp_path, {f"optimizer.{key}": value for key, value in settings.items()}))


def test_the_stored_config_of_a_class_sets_no_key_that_the_user_did_not(tmp_path, cli):
    Trainer(tiny_config(tmp_path, {"optimizer.name": "torch.optim.Rprop", "training.steps": 1})).train()
    status, _, said = cli("train", tmp_path / "run/config.toml", "--training.steps", 2)
    assert status == 0 and "Resumed" in said


@pytest.mark.parametrize(("name", "size"), [("NAdam", 2), ("RMSprop", 1), ("Adafactor", (64 + 32) / (64 * 32))])
def test_the_plan_counts_the_state_of_the_class(name, size):
    group = {"name": f"torch.optim.{name}", "args": {}, "lr": 0.1, "weight_decay": 0.0}
    assert state_size(group, (64, 32)) == pytest.approx(size, abs=2e-3)
