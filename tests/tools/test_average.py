import pytest
import torch

from tests.tiny import tiny_config
from torchtitan_like import Callback, Trainer
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.errors import RunError
from torchtitan_like.tools.generate import load_model


def train(folder, name, settings=(), callbacks=()):
    settings = {"checkpoint.interval": 1, "optimizer.lr": 0.05, "validation.enable": True, **dict(settings)}
    Trainer(tiny_config(folder, settings, name), callbacks).train()
    return folder / name


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("average"), "run")


def assert_is_mean(out, places, shares):
    found, *parts = (load_model(place)[0].state_dict() for place in [out, *places])
    for name, weight in found.items():
        torch.testing.assert_close(weight, sum(share * part[name] for share, part in zip(shares, parts, strict=True)))


def test_the_weighted_mean_of_the_last_checkpoints_is_a_run_like_any_other(run, tmp_path, cli):
    out = tmp_path / "new/mean"
    assert cli("average", run, "--last", 2, "--weights", "1,3", "--out", out)[:2] == (0, f"{out}\n")
    assert_is_mean(out, [run / f"checkpoint/step-{step}" for step in (2, 3)], [0.25, 0.75])
    assert [path.name for path in out.parent.iterdir()] == ["mean"]
    for command in (["checkpoints", "--check"], ["eval"], ["generate", "--max-new-tokens", 2]):
        assert cli(command[0], out, *command[1:])[0] == 0
    assert "measure an average with `eval`" in cli("compare", run, out)[2]
    trainer = Trainer(tiny_config(tmp_path, {"checkpoint.initial_load_path": str(out)}))
    trainer.close()
    assert torch.equal(trainer.model_parts[0].output.weight, open_checkpoint(out).read_weight("output.weight"))


def test_adapters_are_merged_before_the_mean_is_taken(run, tmp_path, cli):
    tuned = train(tmp_path, "lora", {"checkpoint.initial_load_path": str(run), "plugins.lora.rank": 2})
    assert cli("average", run, tuned, "--out", tmp_path / "mean")[0] == 0
    assert_is_mean(tmp_path / "mean", [run, tuned], [0.5, 0.5])


class BlowUp(Callback):
    """Once, and to weights that are still finite."""

    def __init__(self, step):
        self.step = step

    def after_step(self, trainer, result):
        if trainer.step == self.step:
            self.step = None
            for parameter in trainer.model_parts[0].parameters():
                parameter.detach().mul_(30)


def test_a_mean_with_a_diverged_checkpoint_in_it_says_so_when_it_is_used(tmp_path, cli):
    with pytest.raises(RunError, match="diverged"):
        train(tmp_path, "run", callbacks=[BlowUp(3)])
    steps = [tmp_path / f"run/checkpoint/step-{step}" for step in (2, 3)]
    for name, weights, warns in [("both", "1,1", True), ("first", "1,0", False)]:
        assert cli("average", *steps, "--weights", weights, "--out", tmp_path / name)[0] == 0
        assert ("had diverged" in cli("export", tmp_path / name, tmp_path / f"{name}-exported")[2]) == warns


def test_what_has_no_mean_is_refused_and_nothing_is_written(run, tmp_path, cli):
    other = train(tmp_path, "other", {"model.args.rope_theta": 100, "training.steps": 1})
    for arguments, message in [
        ([run, other], "model.args.rope_theta from 500000.0 to 100.0"),
        ([run], "one checkpoint"),
        ([run, "--last", 4], "has only step-3, step-2, step-1"),
        ([run, "--last", 3, "--weights", 1, 2], "needs 3 numbers"),
        ([run, "--last", 2, "--weights", "1,nan"], "needs 2 numbers"),
    ]:
        status, _, err = cli("average", *arguments, "--out", tmp_path / "mean")
        assert status == 2 and message in err and not (tmp_path / "mean").exists()
    status, _, err = cli("average", run, "--last", 2, "--out", other)
    assert status == 2 and "is not an empty folder" in err
