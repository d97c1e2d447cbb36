import json
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.snapshot.outside_model import seen, write_model
from tests.snapshot.projects import commit_all, git, start_python, write
from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import ConfigError, Trainer, load_config
from torchtitan_like.engine import require_pinned
from torchtitan_like.redact import redact_command
from torchtitan_like.snapshot import pin, snapshot_of_run
from torchtitan_like.snapshot.contents import PACKAGE


def test_every_rank_of_a_restart_runs_the_code_of_the_first_launch(project, tmp_path):
    write_model(tmp_path / "lab", "first")
    write(project, {"notes.py": "before", "seen/.keep": ""})
    commit_all(project)
    (project / "seen/.keep").unlink()
    settings = {"job.snapshot": True, "job.imports": ["../lab/my_model.py"], "model.name": "edited"}
    file = tiny_file(".", {**settings, "training.steps": 1})
    assert start_python("-m", "torchtitan_like", "train", file).wait() == 0
    write_model(tmp_path / "lab", "second")
    write(project, {"notes.py": "after"})
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
    train = ("-m", "torchtitan_like.train", "--job.config_file", file, "--training.steps", "2")
    assert start_python(*torchrun, *train).wait() == 0
    assert seen(project) == ["first first 500000"] * 3
    assert logged(load_config(file), "step") == [1, 2]
    assert "after" not in (project / "run/provenance/launch-2.project.diff").read_text()


def where_python_finds(snapshot, *modules):
    script = f"import importlib.util as u; print(*(u.find_spec(name).origin for name in {modules}), sep='\\n')"
    found = subprocess.run([sys.executable, "-c", script], env=snapshot.environment(), capture_output=True, text=True)
    return [Path(line).resolve().relative_to(snapshot.path).as_posix() for line in found.stdout.splitlines()]


def test_the_package_its_models_and_named_modules_come_from_the_copy(project):
    write(project, {"mine/__init__.py": "", "private/spec.py": "", ".gitignore": "private", "big/config.json": ""})
    settings = {"job.imports": ["mine", "private/spec.py"], "distillation.teacher": "big"}
    snapshot = snapshot_of_run(tiny_config(".", settings))
    assert where_python_finds(snapshot, "torchtitan_like.models.llama3", "mine", "spec") == [
        ".outside/package/torchtitan_like/models/llama3/__init__.py",
        "mine/__init__.py",
        "private/spec.py",
    ]
    assert "corpus.jsonl" not in snapshot.files and "big/config.json" not in snapshot.files


@pytest.mark.skipif(not (PACKAGE / "models").is_symlink(), reason="needs the checkout")
def test_a_copy_of_this_checkout_keeps_its_links_inside_the_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(PACKAGE.parent)
    snapshot = snapshot_of_run(tiny_config(tmp_path))
    assert where_python_finds(snapshot, "torchtitan_like.models.llama3") == ["models/llama3/__init__.py"]


def test_a_run_keeps_its_copy_when_moved_and_takes_nobody_elses_unasked(project):
    write(project, {"model.py": "old"})
    shared = {"job.snapshot": True, "job.snapshot_folder": "memory://test_runs"}
    first = pin(tiny_config(".", shared))
    write(project, {"model.py": "new"})
    shutil.move("run", "moved")
    assert pin(tiny_config(".", shared, run="moved")) == first
    with pytest.raises(ConfigError, match="job.snapshot_reuse"):
        pin(tiny_config(".", shared))
    assert pin(tiny_config(".", {**shared, "job.snapshot_reuse": True})) == first


def test_the_command_takes_a_queued_runs_copy_ahead_of_it(project, cli):
    write(project, {"model.py": "at submission"})
    file = tiny_file(".", {"job.snapshot": True})
    status, location, _ = cli("snapshot", "--config", file)
    write(project, {"model.py": "later"})
    assert status == 0 and snapshot_of_run(load_config(file)).location == location.strip()
    assert Path(location.strip(), "model.py").read_text() == "at submission"


def test_a_trainer_in_a_process_of_live_code_refuses_a_snapshot(project):
    with pytest.raises(ConfigError, match="job.snapshot cannot work"):
        Trainer(tiny_config(".", {"job.snapshot": True}))


def test_snapshot_settings_without_a_snapshot_get_a_notice(project, capfd):
    require_pinned(tiny_config(".", {"job.snapshot_folder": "copies"}))
    assert "job.snapshot_folder has no effect without --job.snapshot" in capfd.readouterr().err


def test_each_launch_records_its_origin_and_no_secret(project, monkeypatch):
    write(project, {"model.py": "old\n", "keys.py": "\n"})
    commit_all(project)
    write(project, {"model.py": "new\n", "keys.py": "key = 'hf_verysecret'\n", "draft.py": ""})
    monkeypatch.setenv("HF_TOKEN", "hf_verysecret")
    monkeypatch.setenv("ANYTHING", "some-value-of-mine")
    monkeypatch.setattr(sys, "orig_argv", ["python", "--training.dataset_path", "https://me:verysecret@host/a"])
    for steps in (1, 1, 2):
        Trainer(tiny_config(".", {"training.steps": steps})).train()
    folder = project / "run/provenance"
    first, second = (json.loads(path.read_text()) for path in sorted(folder.glob("*.json")))
    assert (first["first_step"], second["first_step"]) == (1, 2)
    assert first["command"][-1] == "https://***@host/a"
    assert first["packages"]["torch"] == version("torch") and first["hardware"]["ranks"] == 1
    state = first["git"]["project"]
    assert state["commit"] == git(project, "rev-parse", "HEAD").strip() and "draft.py" in state["untracked"]
    git(project, "checkout", ".")
    git(project, "apply", folder / state["diff"])
    assert (project / "model.py").read_text() == "new\n"
    everything = "".join(path.read_text() for path in folder.glob("*") if "package" not in path.name)
    assert "verysecret" not in everything and "some-value-of-mine" not in everything


def test_secret_flags_and_signed_urls_are_hidden_and_token_counts_are_not():
    command = [
        "--plugins.x.api_key",
        "abc",
        "--hub-token=abc",
        "--training.tokens",
        "9",
        "https://h/a?X-Signature=abc&n=1",
    ]
    assert redact_command(command) == [
        *("--plugins.x.api_key", "***", "--hub-token=***", "--training.tokens", "9"),
        "https://h/a?X-Signature=***&n=1",
    ]
