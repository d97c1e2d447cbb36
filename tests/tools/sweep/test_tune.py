"""The runner, through `tune`, whose trials start in a few hundredths of a second."""

import csv
import importlib
import json
import math
import os
import signal
import sys
from pathlib import Path

import optuna
import psutil
import pytest

from tests.snapshot.projects import start_python, wait_until
from torchtitan_like import ConfigError, tune
from torchtitan_like.tools.sweep import process, runner
from torchtitan_like.tools.sweep.settings import Search
from torchtitan_like.tools.sweep.space import parse_dimension
from torchtitan_like.tools.sweep.study import Study

LINE = {"x": {"low": -4.0, "high": 4.0}}


def quick(objective, space=LINE, **settings):
    return tune(objective, space, **{"folder": "search", "snapshot": False, "parallel": 2, **settings})


def test_tpe_closes_in_on_the_minimum():
    target = 1.5
    result = quick(lambda params: (params["x"] - target) ** 2, trials=24, parallel=1)
    assert [trial.number for trial in result.trials] == list(range(24))
    assert result.best_value == min(trial.value for trial in result.trials) == (result.best_params["x"] - target) ** 2
    early, late = (sorted(trial.value for trial in part)[4] for part in (result.trials[:8], result.trials[-8:]))
    assert late < early / 2


def test_a_grid_visits_each_point_once_with_the_values_as_given():
    space = {
        "n": {"low": 2, "high": 4, "step": 2},
        "kind": [1, True, [1, 2]],
        "p": {"low": 0.1, "high": 0.3, "step": 0.2},
    }
    result = quick(lambda params: params["n"] * params["p"], space, sampler="grid", direction="maximize")
    expected = [{"n": n, "kind": kind, "p": p} for kind in space["kind"] for n in (2, 4) for p in (0.1, 0.3)]
    assert json.dumps([trial.params for trial in result.trials]) == json.dumps(expected)
    assert result.best_value == 4 * 0.3


def test_each_kind_of_range_is_drawn_from_as_declared():
    given = {
        "log": {"low": 1e-6, "high": 1, "log": True},
        "line": {"low": 0.0, "high": 1},
        "int": {"low": 1, "high": 3},
    }
    space = {name: parse_dimension(name, each) for name, each in given.items()}
    study = Study(Search(folder="search", trials=40, sampler="random"), space, {})
    study.open({})
    draws = [study.params(study.add()) for _ in range(40)]
    assert 10 < sum(draw["log"] < 1e-3 for draw in draws) < 30
    assert 10 < sum(draw["line"] < 0.5 for draw in draws) < 30
    assert {repr(draw["int"]) for draw in draws} == {"1", "2", "3"}
    assert study.add() is None


def test_a_bad_trial_is_recorded_with_its_reason_and_the_rest_go_on(project):
    def objective(params):
        actions = {"raises": lambda: 1 / 0, "exits": sys.exit, "dies": lambda: os.kill(os.getpid(), signal.SIGKILL)}
        results = {"nan": math.nan, "inf": -math.inf, "none": None, "=text": "0.5", "bool": False, "good": 2}
        return actions.get(params["how"], lambda: results[params["how"]])()

    reasons = {
        **dict.fromkeys(["nan", "inf", "none", "=text", "bool"], "not a finite number"),
        **{"raises": "ZeroDivisionError", "exits": "without returning", "dies": "SIGKILL"},
    }
    result = quick(objective, {"how": [*reasons, "good"]}, sampler="grid")
    for trial in result.trials[:-1]:
        assert trial.state == "failed" and reasons[trial.params["how"]] in trial.reason
    assert (result.best_params, result.best_value) == ({"how": "good"}, 2)
    rows = list(csv.DictReader((project / "search/trials.csv").open()))
    assert (rows[3]["how"], rows[-1]["value"]) == ("'=text", "2.0")


def test_trials_run_side_by_side_each_in_its_own_process_with_its_own_gpu(project, monkeypatch):
    monkeypatch.setattr("torchtitan_like.tools.sweep.function.visible_gpus", lambda: ["4", "5", "6"])

    def objective(params):
        Path(f"gpu-{os.environ['CUDA_VISIBLE_DEVICES']}").touch()
        wait_until(lambda: len(list(Path().glob("gpu-*"))) == 2)
        return os.getpid()

    result = quick(objective, trials=2, devices=[0, 2])
    assert len({os.getpid(), *(trial.value for trial in result.trials)} - {None}) == 3
    assert sorted(path.name for path in project.glob("gpu-*")) == ["gpu-4", "gpu-6"]


def test_each_trial_gets_as_many_gpus_as_it_has_ranks():
    search = Search(folder="search", parallel=2)
    assert [share["CUDA_VISIBLE_DEVICES"] for share in process.share_machine(search, 2, list("0123"))] == ["0,1", "2,3"]
    with pytest.raises(ConfigError, match="need 4 GPUs, and there are 3"):
        process.share_machine(search, 2, list("012"))


def test_a_search_that_is_continued_draws_what_an_unbroken_one_would():
    def objective(params):
        return params["x"]

    quick(objective, trials=2, sampler="random", storage="sqlite")
    continued = quick(objective, trials=4, sampler="random", storage="sqlite")
    unbroken = quick(objective, trials=4, sampler="random", folder="other")
    assert [trial.value for trial in continued.trials] == [trial.value for trial in unbroken.trials]
    assert len({trial.value for trial in continued.trials}) == 4


def test_a_folder_is_never_continued_as_another_search(project):
    quick(lambda params: 1, trials=1)
    with pytest.raises(ConfigError, match="another objective"):
        quick(lambda params: 2, trials=1)
    with pytest.raises(ConfigError, match="another space"):
        quick(lambda params: 1, {"x": [1, 2]}, trials=1)
    journal = project / "search/study.journal"
    journal.write_text(journal.read_text().replace('"version":2', '"version":3'))
    with pytest.raises(ConfigError, match="version 3; upgrade"):
        quick(lambda params: 1, trials=1)
    journal.unlink()
    with pytest.raises(ConfigError, match="trials of another study"):
        quick(lambda params: 1, trials=1)


def test_editing_a_module_in_the_middle_changes_no_trial(project, monkeypatch):
    (project / "edited.py").write_text("VALUE = 1\n")
    monkeypatch.syspath_prepend(project)
    importlib.invalidate_caches()

    def objective(params):
        import edited

        Path("edited.py").write_text("VALUE = 1000\n")
        return edited.VALUE

    assert [trial.value for trial in tune(objective, LINE, trials=2).trials] == [1, 1]


SCRIPT = """
import os, sys, time
from pathlib import Path
from torchtitan_like import tune

def objective(params):
    with open("calls", "a") as calls:
        print(params["x"], os.getpid(), file=calls)
    while params["x"] >= 2 and Path("hold").exists():
        time.sleep(0.02)
    return params["x"]

result = tune(objective, {"x": range(6)}, 6, 2, sys.argv[1], sampler="grid", storage=sys.argv[2], snapshot=False)
print([(trial.state, trial.value) for trial in result.trials])
"""
ALL_SIX = f"{[('complete', float(x)) for x in range(6)]}\n"


@pytest.fixture
def start(project):
    (project / "script.py").write_text(SCRIPT)
    (project / "hold").touch()
    (project / "calls").touch()
    started = []

    def start(folder="search", storage="journal"):
        started.append(start_python("script.py", folder, storage))
        return started[-1]

    yield start
    for each in started:
        each.kill()


def calls():
    return [tuple(map(int, line.split())) for line in Path("calls").read_text().splitlines()]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_search_ends_with_exactly_the_trials_asked_for(project, start, how):
    first = start()
    wait_until(lambda: len(calls()) == 4)
    first.send_signal(how)
    assert first.wait() != 0
    if sys.platform == "linux":
        wait_until(lambda: all(is_gone(pid) for _, pid in calls()))
    (project / "hold").unlink()
    assert start().communicate()[0] == ALL_SIX
    assert sorted(x for x, _ in calls()) == [0, 1, 2, 2, 3, 3, 4, 5]


def test_two_machines_share_a_study_and_run_each_trial_once(project, start):
    url = f"sqlite:///{project}/shared.db"
    machines = [start("a/search", url), start("b/search", url)]
    wait_until(lambda: len(calls()) == 6)
    (project / "hold").unlink()
    assert [machine.communicate()[0] for machine in machines] == [ALL_SIX, ALL_SIX]
    assert sorted(x for x, _ in calls()) == list(range(6))
    assert optuna.load_study(study_name="search", storage=url).best_params == {"x": 0}


def test_a_silent_machines_trial_is_taken_over_with_its_values(monkeypatch):
    def objective(params):
        return params["x"]

    def die(self):
        self.study.set_owner(self.study.add(), {"place": "elsewhere", "runner": "gone"})
        raise KeyboardInterrupt(self.study.params(0)["x"])

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as died:
        patch.setattr(runner.Sweeper, "run", die)
        quick(objective, trials=1)
    monkeypatch.setattr(runner, "SILENCE_SECONDS", 1.5)
    assert [trial.value for trial in quick(objective, trials=1).trials] == [died.value.args[0]]


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        ({"x": (0, 1)}, {}, "a range or two choices"),
        ({"x": [object()]}, {}, "choices are numbers"),
        ({}, {}, "the space is empty"),
        (LINE, {"trials": None}, "trials is missing"),
        (LINE, {"sampler": "grid"}, "a range with a step"),
        (LINE, {"smapler": "grid"}, "did you mean sampler"),
        (LINE, {"pruner": "median"}, "no curve"),
        (LINE, {"storage": "nonsense://user:hunter2@"}, "cannot open the storage nonsense://\\*\\*\\*@"),
    ],
)
def test_bad_settings_are_refused(project, space, settings, message):
    with pytest.raises(ConfigError, match=message):
        quick(lambda params: 0, space, **{"trials": 1, **settings})
    assert not (project / "search").exists()
