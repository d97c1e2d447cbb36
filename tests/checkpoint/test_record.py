"""A run owns its files, and only those; and what it began with holds."""

import dataclasses
import json
import shutil
from datetime import datetime
from pathlib import Path

import pytest

from tests.checkpoint.runs import SETTINGS, build, contents, listing, stop_at, train
from tests.tiny import tiny_config, tiny_file
from torchtitan_like import ConfigError, Trainer, get_train_spec, load_config, resolve
from torchtitan_like.checkpoint import open_checkpoint, stored_run
from torchtitan_like.checkpoint.migrate import record_of
from torchtitan_like.config import to_dict
from torchtitan_like.models.llama3.model import Llama


def steps(root):
    return sorted(int(path.name[5:]) for path in root.glob("step-*"))


def test_the_stored_run_is_read_once(finished, tmp_path, monkeypatch):
    reads, read = [], stored_run.StoredRun.read
    monkeypatch.setattr(stored_run.StoredRun, "read", lambda config: reads.append(1) or read(config))
    train(tmp_path, {"training.steps": 7})
    assert len(reads) == 1


@pytest.mark.parametrize("in_file", [None, 2])
def test_retention_holds_until_a_flag_or_an_edit_changes_it(tmp_path, cli, in_file):
    settings = {"checkpoint.interval": 1, "checkpoint.keep_latest_k": in_file}
    file, root = tiny_file(tmp_path, settings), tmp_path / "run/checkpoint"
    cli("train", file, "--training.steps", 11, "--checkpoint.keep_latest_k", 0)
    assert "Keeping the run's checkpoint.keep_latest_k = 0" in cli("train", file, "--training.steps", 12)[2]
    assert steps(root) == list(range(1, 13))
    cli("train", tiny_file(tmp_path, settings | {"checkpoint.keep_latest_k": 3}), "--training.steps", 13)
    assert steps(root) == [11, 12, 13]
    cli("train", file, "--training.steps", 14, "--checkpoint.keep_latest_k", 1)
    assert steps(root) == [14]


def test_a_run_keeps_its_base_and_refuses_another(tmp_path, unbroken):
    train(tmp_path, {"checkpoint.initial_load_path": str(unbroken.run)}, [stop_at(1)])
    with pytest.raises(ConfigError, match=f"began from {unbroken.run}"):
        build(tmp_path, {"checkpoint.initial_load_path": str(unbroken.run / "checkpoint/step-2")})
    train(tmp_path)
    assert open_checkpoint(tmp_path / "run").config.checkpoint.initial_load_path == str(unbroken.run)


def test_only_the_same_experiment_goes_on_from_another_dump_folder(tmp_path):
    shared = {"checkpoint.folder": str(tmp_path / "disk")}
    train(tmp_path, shared, [stop_at(2)], run="a")
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    before = contents(tmp_path / "disk")
    changes = [{"optimizer.lr": 0.5}, {"training.steps": 40}, {"checkpoint.load_step": 2}]
    for run, change in [*(("b", change) for change in changes), ("copy", changes[0])]:
        with pytest.raises(ConfigError, match="checkpoint.folder = .* holds another experiment"):
            build(tmp_path, shared | change, run=run)
    assert contents(tmp_path / "disk") == before

    assert train(tmp_path, shared, [stop_at(3)], run="b").checkpointer.resumed
    shutil.rmtree(tmp_path / "b")  # With its machine gone, it may also be extended.
    assert train(tmp_path, shared | {"training.steps": 8}, [stop_at(4)], run="c").checkpointer.resumed
    run_id = json.loads((tmp_path / "disk/run_record.json").read_text())["id"]
    assert train(tmp_path, shared | {"optimizer.lr": 0.5, "checkpoint.run_id": run_id}, run="d").checkpointer.resumed


def test_one_runs_dump_folder_is_not_anothers_checkpoint_folder_nor_the_other_way_round(finished, tmp_path):
    before = contents(tmp_path / "run")
    with pytest.raises(ConfigError, match="is a run's checkpoint folder"):
        build(tmp_path, run="run/checkpoint")
    with pytest.raises(ConfigError, match="is a run's dump folder"):
        build(tmp_path, {"checkpoint.folder": str(tmp_path / "run")}, run="other")
    assert contents(tmp_path / "run") == before


def test_a_users_status_file_is_not_written_over_by_a_run_that_has_begun(finished, tmp_path):
    (tmp_path / "run/status.json").write_text('{"state": "finished"}')
    with pytest.raises(ConfigError, match="status.json is not this run's"):
        build(tmp_path, {"training.steps": 7})


def test_an_earlier_releases_run_gets_a_record_and_its_checkpoints_stay_as_they_are(tmp_path, monkeypatch, cli):
    shutil.copytree(Path(__file__).parents[1] / "release/0.1.0/files", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    before = contents("runs/dense/checkpoint")
    assert cli("train", "runs/dense/config.toml", "--training.steps", 3)[0] == 0
    assert before.items() <= contents("runs/dense/checkpoint").items()
    record = record_of(open_checkpoint("runs/dense").run)
    began = json.loads(Path("runs/dense/provenance/launch-1.json").read_text())["time"]
    assert (record.rules, record.date) == (2, datetime.fromisoformat(began).astimezone().date())
    assert load_config("runs/dense/config.toml").training.steps == 3


def test_a_users_own_config_file_is_left_alone(tmp_path, cli):
    (tmp_path / "run").mkdir()
    own = tiny_file(tmp_path).rename(tmp_path / "run/config.toml")
    text = own.read_text()
    for flags in ([], ["--training.steps", 4]):
        assert cli("train", own, *flags)[0] == 0
    assert own.read_text() == text
    assert load_config(tmp_path / "run/config-resolved.toml").training.steps == 4


def test_a_stored_config_that_the_user_has_edited_is_theirs(finished, tmp_path):
    file = tmp_path / "run/config.toml"
    file.write_text(text := "# My notes\n" + file.read_text())
    train(tmp_path, {"training.steps": 7})
    assert file.read_text() == text


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoint/tokenizer/tokenizer.json", "run_record.json"])
def test_a_users_file_under_one_of_our_names_is_never_written_over(tmp_path, name):
    file = tmp_path / "run" / name
    file.parent.mkdir(parents=True)
    file.write_text('{"step": 1}\n')
    with pytest.raises(ConfigError, match="move it"):
        train(tmp_path)
    assert file.read_text() == '{"step": 1}\n'


def test_retention_deletes_only_what_a_save_wrote(finished, tmp_path):
    (finished / "step-2/notes.md").write_text("mine")
    (finished / "step-4").rename(tmp_path / "archive")
    (finished / "step-4").symlink_to(tmp_path / "archive")
    for last in (8, 10):
        train(tmp_path, {"training.steps": last, "checkpoint.keep_latest_k": 1})
    assert listing(finished / "step-2") == ["deleting", "notes.md"]
    assert open_checkpoint(tmp_path / "archive").step == 4 and steps(finished) == [2, 4, 10]


def test_no_command_puts_another_class_in_the_place_of_the_trained_one(tmp_path, cli):
    spec = dataclasses.replace(get_train_spec("llama3"), model_cls=type("Llama", (Llama,), {}))
    train(tmp_path, spec=spec)
    shutil.copytree(tmp_path / "run/checkpoint/step-2", tmp_path / "alone")
    for command in (["eval", "run"], ["generate", "alone"], ["export", "run", tmp_path / "out"]):
        status, _, err = cli(command[0], tmp_path / command[1], *command[2:])
        assert status == 2 and "the run trained Llama" in err and "the built-in Llama" in err
    with pytest.raises(ConfigError, match="the run trained Llama"):
        build(tmp_path, {"training.steps": 8})


def test_the_first_days_date_is_kept_by_a_resume_and_by_a_branch(finished, tmp_path):
    file = finished / "run_record.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"date": "2020-02-03"}))
    train(tmp_path, {"training.steps": 7})
    assert str(record_of(open_checkpoint(finished).run).date) == "2020-02-03"
    start = {**SETTINGS, "training.steps": 9, "checkpoint.initial_load_path": str(finished)}
    for only_weights in (False, True):
        run = resolve(tiny_config(tmp_path, start | {"checkpoint.initial_load_model_only": only_weights}, "new"))
        assert (str(stored_run.stored_run_of(run.config).record.date) == "2020-02-03") != only_weights


def test_the_mean_of_fine_tunes_of_unrelated_bases_gets_a_notice(tmp_path, unbroken, cli):
    train(tmp_path, {"training.seed": 1, "training.steps": 1}, run="base")
    for name, base in (("one", unbroken.run), ("two", tmp_path / "base")):
        train(tmp_path, {"checkpoint.initial_load_path": str(base), "training.steps": 1}, run=name)
    assert "do not line up" in cli("average", tmp_path / "one", tmp_path / "two", "--out", tmp_path / "mean")[2]
    assert "do not line up" not in cli("average", tmp_path / "one", unbroken.run, "--out", tmp_path / "akin")[2]


def test_training_changes_neither_of_the_two_configs_nor_the_given_one(tmp_path):
    given = tiny_config(tmp_path, SETTINGS | {"plugins.lora.rank": 2, "validation.enable": True})
    before, run = to_dict(given), resolve(given)
    trainer = Trainer(given)
    trainer.train()
    assert to_dict(given) == before
    assert to_dict(trainer.stored_config) == to_dict(run.stored_config)
    assert to_dict(trainer.config) == to_dict(run.config)
