import csv
import json
import sys
from pathlib import Path

import pytest
import tomli_w

from tests.snapshot.outside_model import seen, write_model
from tests.snapshot.projects import start_python, wait_until
from tests.tiny import logged, tiny_file
from torchtitan_like import load_config
from torchtitan_like.tools.sweep import runner, training
from torchtitan_like.tools.sweep.checks import parse_space
from torchtitan_like.tools.sweep.settings import load_sweep

VALIDATING = {"validation.enable": True, "validation.freq": 1, "validation.steps": 1}


def sweep_file(space, overrides=None, **settings):
    base = tiny_file(".", {**VALIDATING, **(overrides or {})})
    Path("sweep é.toml").write_text(
        tomli_w.dumps({"config": str(base), "folder": "a sweep", **settings, "space": space})
    )
    return "sweep é.toml"


def rows():
    return list(csv.DictReader(Path("a sweep/trials.csv").open()))


def test_a_sweep_killed_and_edited_midway_ends_with_its_trials_of_the_first_code(project, cli):
    write_model(project, "first")
    (project / "seen").mkdir()
    (project / "hold").touch()
    model = {"job.imports": ["my_model.py"], "model.name": "edited"}
    file = sweep_file({"model.args.rope_theta": [100, 200, 300]}, model, sampler="grid")
    first = start_python("-m", "torchtitan_like", "sweep", file)
    try:
        wait_until(lambda: len(seen(project)) == 2 or first.poll() is not None)
    finally:
        first.kill()
        first.wait()
        (project / "hold").unlink()
    write_model(project, "second")
    tiny_file(".", {"training.steps": 1})

    status, table, _ = cli("sweep", file)
    assert status == 0 and len(table.splitlines()) == 4
    assert set(seen(project)) == {f"first first {theta}" for theta in (100, 200, 300)}
    assert [row["state"] for row in rows()] == ["complete", "complete", "failed"]
    assert "ZeroDivisionError: a bug in the model" in rows()[2]["reason"]
    curves = [logged(load_config(f"a sweep/trials/00{number}/trial.toml"), "val_loss") for number in (0, 1)]
    assert [float(row["val_loss"]) for row in rows()[:2]] == [curve[2] for curve in curves]
    best = load_config("a sweep/best.toml")
    assert best.model.args["rope_theta"] == (100 if curves[0][2] <= curves[1][2] else 200)
    assert (project / "a sweep/sweep.png").read_bytes().startswith(b"\x89PNG")


def test_trials_of_two_ranks_give_the_run_that_best_toml_gives_alone(cli):
    file = sweep_file({"optimizer.lr": [0.01]}, sampler="grid", nproc=2)
    assert cli("sweep", file)[0] == 0
    assert json.loads(Path("a sweep/trials/000/provenance/launch-1.json").read_text())["hardware"]["ranks"] == 2
    assert cli("train", "a sweep/best.toml")[0] == 0
    alone = logged(load_config("a sweep/best.toml"), "val_loss")[-1]
    assert alone == pytest.approx(float(rows()[0]["val_loss"]), rel=1e-5)


def test_a_diverged_trial_is_recorded_as_such(cli):
    file = sweep_file({"optimizer.lr": [1e30]}, {"training.steps": 30}, sampler="grid")
    status, table, err = cli("sweep", file)
    assert status == 1 and "diverged" in table and "no trial completed" in err


# In place of `train`: logs a flat curve at the height of its learning rate. A poor one then waits to be stopped.
SCRIPTED_RUN = """
import json, shutil, sys, time
folder, height = sys.argv[1], float(sys.argv[2])
shutil.copy(f"{folder}/trial.toml", f"{folder}/config.toml")
with open(f"{folder}/metrics.jsonl", "w") as file:
    for step in (1, 2) if height > 5 else (1, 2, 3):
        print(json.dumps({"step": step, "loss": height, "val_loss": height}), file=file)
time.sleep(2 * (height == 9))
"""


@pytest.fixture
def scripted_runs(monkeypatch):
    real = training.Runs.command

    def command(self, params, folder):
        real(self, params, folder)
        return [sys.executable, "-c", SCRIPTED_RUN, str(folder), str(params["optimizer.lr"])]

    monkeypatch.setattr(training.Runs, "command", command)
    monkeypatch.setattr(training, "write_plot", lambda *_: None)
    monkeypatch.setattr(runner, "CURVE_SECONDS", 0)


@pytest.mark.parametrize(
    ("settings", "state"),
    [
        ({"pruner": "median"}, "pruned"),
        ({"pruner": "halving"}, "pruned"),
        ({"pruner": "median", "prune_after_steps": 3}, "failed"),
        ({"pruner": "median", "prune_after_trials": 3}, "failed"),
    ],
)
def test_a_trial_whose_curve_is_behind_is_stopped_when_the_rules_allow(cli, scripted_runs, settings, state):
    assert cli("sweep", sweep_file({"optimizer.lr": [2, 3, 9, 1]}, sampler="grid", **settings))[0] == 0
    assert [row["state"] for row in rows()] == ["complete", "complete", state, "complete"]
    assert ("behind" if state == "pruned" else "stopped from outside, near step 2 of 3") in rows()[2]["reason"]
    assert load_config("a sweep/best.toml").optimizer.lr == 1


LR = {"optimizer.lr": {"low": 1e-4, "high": 0.1}}


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        ({"optimizer.lrr": [1]}, {}, "did you mean optimizer.lr?"),
        ({"optimizer.lr": {"low": -1, "high": 1}}, {}, "includes -1, but optimizer.lr"),
        ({"optimizer.lr": {"low": 1, "high": 0.1}}, {}, "must be below"),
        ({"optimizer.lr": {"low": 0, "high": 1, "log": True}}, {}, "above 0"),
        ({"optimizer.lr": {"low": 0.1, "hihg": 1}}, {}, "did you mean high?"),
        ({"optimizer.lr": {"low": 0.1, "high": 1, "step": 0.4}}, {}, "do not end at 1"),
        ({"optimizer.lr": 0.1}, {}, "a list of choices"),
        ({"optimizer.name": {"low": 1, "high": 2}}, {}, "not a range"),
        ({**LR, "optimizer.name": ["AdamW", "Adamm"]}, {}, "'optimizer.name' includes Adamm"),
        ({"training.seq_len": {"low": 8, "high": 9.5}}, {}, "must be whole"),
        ({"model.args.depth": [1, 2]}, {}, "model.args.depth is not a field"),
        ({"model.args.n_heads": [4, 3]}, {}, "'model.args.n_heads' includes 3"),
        ({"model.args.n_layers": {"low": 1.0, "high": 4.0}}, {}, "expected int"),
        ({"model.args.rope_theta": {"low": 1, "high": 2}}, {}, "takes any number"),
        ({"parallelism.tensor_parallel_degree": [1, 2]}, {}, "includes 2"),
        ({"plugins.lora.rank": [2, 0]}, {}, "includes 0, but plugin lora"),
        ({"job.dump_folder": ["a"]}, {}, "cannot be searched"),
        (LR, {"set": {"training.stepz": 1}}, "did you mean training.steps?"),
        (LR, {"set": {"optimizer.lr": 1}}, "both set and searched"),
        (LR, {"set": {"training.dataset_path": "nowhere.txt"}}, "nowhere.txt"),
        (LR, {"set": {"validation.enable": False}}, "needs validation"),
        (LR, {"metric": "val_los"}, "did you mean val_loss?"),
        (LR, {"config": "debgu"}, "did you mean debug?"),
        (LR, {"trails": 3}, "did you mean trials?"),
        (LR, {"trials": 0}, "trials = 0"),
        (LR, {"devices": [99]}, "GPU 99"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(cli, space, settings, message):
    status, _, err = cli("sweep", sweep_file(space, **{"trials": 2, **settings}))
    assert status == 2 and message in err
    assert not Path("a sweep").exists()


def test_a_bad_combination_of_good_values_does_not_refuse_the_sweep(cli):
    file = sweep_file({"model.args.n_heads": [2, 4], "model.args.n_kv_heads": [2, 4]}, sampler="grid")
    assert cli("sweep", file, "--check")[:2] == (
        0,
        "The sweep can run: 4 trials over model.args.n_heads, model.args.n_kv_heads.\n",
    )


def test_a_file_means_the_same_however_it_is_typed_and_saved(project):
    lines = ["trials = 1e1", 'sampler = "Random"', "[set]", "training.steps = 5"]
    lines += ["[space.optimizer]", "weight_decay = {low=0, high=1}"]
    lines += ["[space.training.seq_len]", "low = 8", "high = 1e2"]
    (project / "lr.toml").write_bytes("\r\n".join(lines).encode("utf-16"))
    sweep = load_sweep("lr.toml")
    assert (sweep.trials, sweep.sampler, sweep.set) == (10, "random", {"training.steps": 5})
    kinds = {key: dimension.integer for key, dimension in parse_space(sweep).items()}
    assert kinds == {"optimizer.weight_decay": False, "training.seq_len": True}


def test_the_shipped_sweep_is_found_by_name_and_passes_its_checks(cli):
    tiny_file(".")
    assert cli("sweep", "lr", "--check", "--training.dataset_path", "corpus.jsonl", "--training.seq_len", 8)[0] == 0
