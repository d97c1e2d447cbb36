"""`grow` keeps the function, the optimizer's state and the position in the data."""

import pytest
import torch

from tests.data.test_meaning import advice
from tests.families import DEEPSEEK, GPT_OSS
from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.engine.trained import TrainedModel

SMALL = {"optimizer.lr": 0.01, "lr_scheduler.decay_ratio": 0.0, "model.args.init_std": 0.2}
QWEN = {"model.name": "qwen3"}
GROWTHS = {
    "deeper and wider": ({}, {"n_layers": 3, "ffn_dim": 80}),
    "into experts": (QWEN, {"n_experts": 4}),
    "a mixture": (DEEPSEEK, {"n_layers": 4, "expert_dim": 40}),
    "with LoRA": ({"plugins.lora.rank": 2}, {"n_layers": 3}),
    "with a class": ({"optimizer.name": "torch.optim.Adafactor"}, {"ffn_dim": 80}),
}


def flags(args):
    return [f"--model.args.{key}={value}" for key, value in args.items()]


def logits_of(run):
    with torch.no_grad():
        return TrainedModel(run).build(torch.device("cpu"))(torch.arange(48).view(3, 16))


@pytest.mark.parametrize("name", GROWTHS)
def test_a_branch_from_a_grown_run_has_the_next_loss_of_the_small_one_and_trains_every_new_weight(tmp_path, cli, name):
    settings, args = GROWTHS[name]
    Trainer(tiny_config(tmp_path, SMALL | settings)).train()
    grown = tmp_path / "grown"
    assert cli("grow", tmp_path / "run", "--out", grown, *flags(args))[0] == 0
    torch.testing.assert_close(logits_of(grown), logits_of(tmp_path / "run"), rtol=1e-4, atol=1e-5)

    Trainer(longer := tiny_config(tmp_path, SMALL | settings | {"training.steps": 4})).train()
    branch = {"checkpoint.initial_load_path": str(grown), "checkpoint.initial_load_model_only": False}
    own = {key: value for key, value in settings.items() if key in ("model.name", "model.flavor", "optimizer.name")}
    own |= {"model.args": None, "training.steps": 6, "optimizer.weight_decay": 0.0}
    Trainer(config := tiny_config(tmp_path, SMALL | own | branch, "branch")).train()
    assert logged(config)[0] == pytest.approx(logged(longer)[3], rel=1e-5)
    before, after = open_checkpoint(grown), open_checkpoint(tmp_path / "branch")
    assert after.model_args | args == after.model_args
    for weight in (weight for weight in before.weight_names if before.read_weight(weight).ndim > 1):
        changed = (before.read_weight(weight) != after.read_weight(weight)).float().mean()
        assert changed > 0.5 or "embed" in weight or "experts" in weight, weight


def test_the_old_elements_keep_their_moments(tmp_path, cli):
    Trainer(tiny_config(tmp_path, SMALL)).train()
    cli("grow", tmp_path / "run", "--out", tmp_path / "grown", *flags({"n_layers": 3, "ffn_dim": 80}))
    small, large = open_checkpoint(tmp_path / "run"), open_checkpoint(tmp_path / "grown")
    assert large.names_under("optimizer/") == small.names_under("optimizer/")
    for key in (key for key in small.index if key.startswith("optimizer/")):
        old = small.read(key)
        assert torch.equal(large.read(key)[tuple(map(slice, old.shape))], old)
    assert large.read("optimizer/layers.0.feed_forward.w1.weight/exp_avg_sq")[48:].min() > 0


def test_what_would_change_the_function_is_refused_and_leaves_nothing(tmp_path, cli):
    Trainer(tiny_config(tmp_path, SMALL)).train()
    for args, message in [
        ({"dim": 64, "n_heads": 8}, "another function"),
        ({"n_layers": 3, "rope_theta": 5}, "another function"),
        ({"n_layers": 3, "rope_scaling": "{factor = 8.0}"}, "another function"),
        ({"n_layers": 1}, "no place for layers.1"),
        ({"ffn_dim": 8}, "would shrink"),
        ({"n_layers": 2}, "as large as it was"),
    ]:
        status, _, error = cli("grow", tmp_path / "run", "--out", tmp_path / "grown", *flags(args))
        assert status == 2 and message in error
    assert not [path for path in tmp_path.iterdir() if "grown" in path.name]


def test_another_window_is_noticed_though_short_sequences_would_not_show_it(tmp_path, cli):
    Trainer(tiny_config(tmp_path, SMALL | GPT_OSS | {"model.args.window": 70, "training.seq_len": 96})).train()
    status, _, error = cli("grow", tmp_path / "run", "--out", tmp_path / "grown", *flags({"n_layers": 4, "window": 80}))
    assert status == 2 and "another function" in error


def test_a_branch_whose_config_has_the_small_shape_is_told_what_to_set(tmp_path, cli):
    settings = SMALL | {"optimizer.groups": [{"pattern": "*.w1.weight", "name": "tests.optim.classes.Coupled"}]}
    Trainer(tiny_config(tmp_path, settings)).train()
    cli("grow", tmp_path / "run", "--out", tmp_path / "grown", *flags({"n_layers": 3}))
    assert not [key for key in open_checkpoint(tmp_path / "grown").index if "Instance/" in key]
    settings |= {"checkpoint.initial_load_path": str(tmp_path / "grown"), "checkpoint.initial_load_model_only": False}
    settings |= {"training.steps": 4}
    (fix,) = advice(lambda: Trainer(tiny_config(tmp_path, settings, "branch")))
    Trainer(config := tiny_config(tmp_path, settings | fix, "branch")).train()
    assert logged(config, "step") == [4]
