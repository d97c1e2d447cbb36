import ast
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchtitan_like
from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import Trainer, load_config, train_spec
from torchtitan_like.cli import main
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.tools.eject import assemble, with_record
from torchtitan_like.tools.generate import load_model

ROOT = Path(torchtitan_like.__file__).parents[1]
OUR_RULES = f"--config={ROOT}/pyproject.toml"
SPECS = {
    "llama3": {"job.description": 'a \\n """ {b} é'},
    "deepseek_v3": {"model.args": {"dim": 32, "n_layers": 2}},
    "diffusion": {},
    "described": {"job.imports": ["tests.specs"]},
}


@pytest.fixture(scope="module")
def ejected(tmp_path_factory):
    """The config file and the ejected file of each spec. Only to be read."""
    folder, files = tmp_path_factory.mktemp("ejected"), {}
    for name, settings in SPECS.items():
        files[name] = tiny_file(folder, settings | {"model.name": name}, name), folder / f"{name}_recipe.py"
        assert main(["eject", *map(str, files[name])]) == 0
    return files


@pytest.fixture
def run_file(monkeypatch):
    """Run a file as `python` would, and forget the spec that it registers."""
    import tests.specs  # noqa: F401  Its specs must stay registered.

    monkeypatch.setattr(train_spec, "_registered", dict(train_spec._registered))

    def run(file, *arguments):
        monkeypatch.setattr(sys, "argv", [str(file), *map(str, arguments)])
        runpy.run_path(str(file), run_name="__main__")

    return run


def train(config):
    Trainer(config).train()


def edited(file, folder, *changes):
    text = file.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (folder / "edited_recipe.py").write_text(text)
    return folder / "edited_recipe.py"


@pytest.mark.parametrize("name", SPECS)
def test_the_file_takes_overrides_and_gives_the_losses_of_the_trainer(ejected, run_file, tmp_path, name):
    toml, file = ejected[name]
    ours, theirs = (load_config(toml, {"job.dump_folder": str(tmp_path / run), "optimizer.lr": 0.02}) for run in "ab")
    train(theirs)
    run_file(file, "--job.dump_folder", ours.job.dump_folder, "--optimizer.lr", 0.02)
    assert len(logged(ours)) == 3 and logged(ours) == logged(theirs)
    assert load_config(tmp_path / "a/config.toml").job.description == theirs.job.description


def test_under_torchrun_it_splits_its_own_copy_of_the_model(ejected, tmp_path):
    toml, file = ejected["llama3"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
    split = ["--parallelism.tensor_parallel_degree", "2", "--job.dump_folder"]
    subprocess.run([*torchrun, file, *split, tmp_path / "run"], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    run_ranks(2, train, config := load_config(toml, [*split, str(tmp_path / "trainer")]))
    assert logged(tiny_config(tmp_path)) == logged(config) != []


def test_edits_to_the_model_and_the_loop_take_effect_and_last_into_generate(ejected, run_file, tmp_path):
    changes = [("return self.output(self.norm(hidden))", "return self.output(self.norm(hidden)) * 0")]
    changes += [("self.tokens += batch_size * training.seq_len_at(self.step)", "self.tokens += 1")]
    run_file(edited(ejected["llama3"][1], tmp_path, *changes), "--job.dump_folder", tmp_path / "run")
    assert logged(tiny_config(tmp_path), "tokens") == [1, 2, 3]
    del train_spec._registered["llama3"]
    assert not load_model(tmp_path / "run")[0](torch.tensor([[1, 2]])).any()


@pytest.mark.parametrize(("action", "rules"), [("check", OUR_RULES), ("check", "--isolated"), ("format", OUR_RULES)])
def test_the_files_pass_ruff(ejected, action, rules):
    files = [file for _, file in ejected.values()]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "ruff",
            action,
            "--diff" if action == "format" else "--no-fix",
            "--no-cache",
            rules,
            *files,
        ],
        capture_output=True,
    )
    assert done.returncode == 0, done.stdout.decode()


def test_formatting_and_comments_do_not_count(ejected, cli, tmp_path):
    toml, file = ejected["llama3"]
    text = file.read_text().replace("[training]", "[training]  # mine").replace("A pre-norm residual", "My")
    text = ast.unparse(ast.parse(text)) + "\n" + text[text.index("# eject-format") :]
    (tmp_path / "mine.py").write_text(text, "utf-8-sig", newline="\r\n")
    assert cli("eject", toml, tmp_path / "mine.py", "--check")[0] == 0


def test_check_tells_your_edits_from_upstream_changes(ejected, cli, tmp_path):
    toml = ejected["llama3"][0]
    older = assemble(load_config(toml)).replace("self.step += 1", "self.step = self.step + 1")
    (tmp_path / "older.py").write_text(with_record(older.replace("F.silu(", "F.gelu(") + "\ndef gone(): pass\n"))
    mine = [("F.gelu(", "F.relu("), ("self.norm(hidden)", "hidden"), ("\nFLAVORS =", "\ndef mine(): pass\nFLAVORS =")]
    status, out, _ = cli("eject", toml, edited(tmp_path / "older.py", tmp_path, *mine), "--check")
    assert status == 1
    assert {line for line in out.splitlines() if line.endswith(("by you", "upstream"))} == {
        "Decoder.head: changed by you",
        "mine: added by you",
        "Trainer.train: changed upstream",
        "gone: removed upstream",
        "FeedForward.forward: changed by you, and changed upstream",
    }
    assert "-    return self.output(self.norm(hidden))\n+    return self.output(hidden)" in out


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (("class Trainer:", "class Trainer"), "line "),
        (("# eject-format 1", "# eject-format 2"), "upgrade"),
        (("# eject-format 1", ""), "did not write it"),
    ],
)
def test_a_file_that_cannot_be_checked_is_refused(ejected, cli, tmp_path, change, named):
    toml, file = ejected["llama3"]
    status, _, error = cli("eject", toml, edited(file, tmp_path, change), "--check")
    assert status == 2 and named in error


def test_eject_overwrites_nothing(cli, tmp_path):
    (tmp_path / "mine.py").write_text("mine")
    assert cli("eject", "debug", tmp_path / "mine.py")[0] == 2 and (tmp_path / "mine.py").read_text() == "mine"
