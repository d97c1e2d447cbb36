"""Arms, seeds and ladders. A trial logs a loss that follows from its config, in place of training."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.tools.sweep.test_sweep import rows, sweep_file
from torchtitan_like import load_config
from torchtitan_like.errors import ConfigError
from torchtitan_like.tools.sweep import runner, training
from torchtitan_like.tools.sweep.settings import load_sweep

SIZES = {f"dim-{dim}": {"model.args.dim": dim, "training.flops": 1e7 * dim**2} for dim in (16, 24, 32, 48)}


@pytest.fixture
def loss_is(monkeypatch):
    real = training.Runs.command

    def use(loss_of):
        def command(self, params, folder):
            real(self, params, folder)
            shutil.copy(folder / "trial.toml", folder / "config.toml")
            config = load_config(folder / "trial.toml")
            record = {"step": config.training.steps, "tokens": 1, "loss": loss_of(config), "val_loss": loss_of(config)}
            (folder / "metrics.jsonl").write_text(json.dumps(record) + "\n")
            return ["true"]

        monkeypatch.setattr(training.Runs, "command", command)

    monkeypatch.setattr(training.Sweep, "_pin_code", lambda sweep: sweep.study.folder.mkdir(exist_ok=True) or ({}, {}))
    monkeypatch.setattr(runner, "POLL_SECONDS", 0.002)
    return use


def test_the_mean_over_seeds_decides_and_not_the_luckiest(cli, loss_is):
    losses = {"AdamW": {7: 1.0, 8: 3.0, 9: 3.5}, "Muon": {7: 2.0, 8: 2.1, 9: 2.2}, "SGD": {7: 0.1, 8: None, 9: 0.1}}
    loss_is(lambda config: losses[config.optimizer.name][config.training.seed])
    arms = {name.lower(): {"optimizer": {"name": name}} for name in losses}
    file = sweep_file({}, {"training.seed": 7}, arms=arms, seeds=3)
    status, table, _ = cli("sweep", file)
    assert status == 0
    assert [line.split()[:5] for line in table.splitlines()[1:3]] == [
        ["3-5", "complete", "2.1", "0.1", "muon"],
        ["0-2", "complete", "2.5", "1.3229", "adamw"],
    ]
    assert table.splitlines()[3].split()[:3] == ["6-8", "failed", "sgd"]
    best = load_config("a sweep/best.toml")
    assert (best.optimizer.name, best.training.seed) == ("Muon", 7)
    groups = json.loads(cli("compare", "a sweep", "--json")[1])["groups"]
    assert [(group["name"], group["seeds"]) for group in groups] == [(name, [7, 8, 9]) for name in arms]
    status, _, err = cli("sweep", sweep_file({}, arms=arms, seeds=2))
    assert status == 2 and "another seeds" in err


def test_every_arm_and_seed_runs_each_drawn_point_also_when_the_sweep_is_continued(cli, loss_is, monkeypatch):
    loss_is(lambda config: config.optimizer.lr)
    monkeypatch.setattr(training, "write_plot", lambda *_: None)
    space = {"optimizer.lr": {"low": 0.1, "high": 1.0}, "optimizer.name": ["Muon", "AdamW"]}
    file = sweep_file(space, arms={"plain": {}, "tied": {"model.args.tie_embeddings": True}}, seeds=2, trials=1)
    assert cli("sweep", file)[0] == cli("sweep", file, "--trials", 2)[0] == 0
    configs = [load_config(f"a sweep/trials/00{row['trial']}/trial.toml") for row in rows()]
    points = [(config.optimizer.lr, config.optimizer.name) for config in configs]
    assert points == [points[0]] * 4 + [points[4]] * 4 and points[0] != points[4]
    found = [("tie_embeddings" in config.model.args, config.training.seed) for config in configs]
    assert found == [(False, 0), (False, 1), (True, 0), (True, 1)] * 2


def test_a_ladder_predicts_a_run_that_it_does_not_start(cli, loss_is, monkeypatch):
    def law(flops):
        return 1.5 + 80 * flops**-0.2

    loss_is(lambda config: law(config.training.flops) + config.optimizer.lr - 0.01)
    monkeypatch.setattr(training, "write_plot", lambda *_: None)
    predict = {"model.args.dim": 64, "training.flops": 1e11}
    file = sweep_file({"optimizer.lr": [0.5, 0.01]}, arms=SIZES, predict=predict, sampler="grid")
    status, out, _ = cli("sweep", file)
    found = json.loads(Path("a sweep/ladder.json").read_text())["prediction"]
    assert status == 0 and f"{found['value']:.4f}" in out and len(rows()) == 8
    assert found["value"] == pytest.approx(law(1e11), rel=1e-3) and found["interval"][0] < found["value"]
    config = load_config("a sweep/predicted.toml")
    assert (config.model.args["dim"], config.optimizer.lr, config.training.flops) == (64, 0.01, 1e11)


@pytest.mark.parametrize("place", ["disk", "memory://bucket"])
def test_no_two_runs_of_a_sweep_share_a_checkpoint_folder(cli, loss_is, monkeypatch, place):
    loss_is(lambda config: 1.0)
    monkeypatch.setattr(training, "write_plot", lambda *_: None)
    place = place if "://" in place else str(Path(place).resolve())
    assert cli("sweep", sweep_file({}, {"checkpoint.folder": place}, seeds=2))[0] == 0
    files = ["trials/000/trial.toml", "trials/001/trial.toml", "best.toml"]
    assert [load_config(f"a sweep/{file}").checkpoint.folder for file in files] == [
        f"{place}/a sweep/{name}" for name in ("trials/000", "trials/001", "best-000")
    ]


@pytest.mark.parametrize(
    ("metric", "task", "direction"),
    [
        ("loss/z_loss", {"path": "q.jsonl"}, "minimize"),
        ("train_loss/corpus", {"path": "q.jsonl"}, "minimize"),
        ("val_answer_bits_per_byte/q", {"path": "q.jsonl"}, "minimize"),
        ("val_acc/q", {"path": "q.jsonl"}, "maximize"),
        ("val_f1/mrpc", {"name": "glue"}, "maximize"),
        ("val_acc/qq", {"path": "q.jsonl"}, None),
        ("val_acc", {"path": "q.jsonl"}, None),
    ],
)
def test_terms_sources_and_tasks_can_rank_a_sweep_and_a_mistyped_one_is_refused(metric, task, direction):
    Path("q.jsonl").write_text('{"question": "a", "choices": ["b", "c"], "answer": 0}')
    settings = load_sweep(sweep_file({}, {"validation.tasks": [task]}, seeds=2, metric=metric))
    with nullcontext() if direction else pytest.raises(ConfigError, match="did you mean val_acc/q?"):
        assert training.Sweep(settings).settings.direction == direction


def test_a_sweep_on_preferences_wants_the_highest_accuracy():
    record = {"chosen": "a b", "rejected": "a c"}
    Path("pairs.jsonl").write_text("".join(json.dumps(record | {"prompt": str(n)}) + "\n" for n in range(40)))
    own = {"plugins.dpo.beta": 0.1, "training.dataset_path": "pairs.jsonl", "validation.enable": True}
    settings = load_sweep(sweep_file({}, own, seeds=2, metric="val_rewards/accuracy"))
    assert training.Sweep(settings).settings.direction == "maximize"


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        ({}, {"arms": {"a": {}, "b": {"model.args.n_heads": 3}}}, "arm b: model.args.n_heads"),
        ({"optimizer.lr": [1]}, {"arms": {"a": {"optimizer.lr": 2}}}, "a cannot set optimizer.lr"),
        ({"training.seed": [1, 2]}, {"seeds": 2}, "varies training.seed"),
        ({}, {"seeds": 2, "pruner": "median"}, "unlucky seeds"),
        ({}, {"seeds": 2, "trials": 5}, "there is none"),
        ({}, {"arms": dict(list(SIZES.items())[:3]), "predict": {}}, "needs 4 sizes"),
        ({}, {"arms": SIZES, "predict": {"model.args.dimm": 64}}, "predict: model.args.dimm"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(cli, space, settings, message):
    status, _, err = cli("sweep", sweep_file(space, sampler="grid", **settings))
    assert status == 2 and message in err and not Path("a sweep").exists()
