"""`new-model`, and the examples of docs/extending.md, run as they are written there."""

import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from tests.tiny import write_corpus
from torchtitan_like import get_train_spec, load_config, models, train_spec

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text().partition("## Eject the loop")[0]
SHORT = ["--training.steps=2", "--training.seq_len=16", "--validation.enable=false", "--job.sample_tokens=0"]
SHORT += ["--training.dataset=none", "--training.dataset_path=corpus.jsonl", "--metrics.enable_tensorboard=false"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(train_spec, "_registered", dict(train_spec._registered))
    write_corpus("corpus.jsonl")


def install(project, monkeypatch):
    """Leave what pip would: the module on the path, beside its metadata."""
    settings = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    info = project / "wide_llama-0.1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {settings['name']}\nVersion: {settings['version']}\n")
    ((group, points),) = settings["entry-points"].items()
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, points.items())]))
    monkeypatch.syspath_prepend(project.resolve())


def test_the_examples_of_the_page_run(cli, monkeypatch):
    for name, text in re.findall(r"this as `(.+?)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    extra = {"train": SHORT, "verify": [*SHORT, "--layout", "tp=2", "--checks=none"]}
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines():
        program, command, *arguments = shlex.split(line)
        if program == "pip":
            install(Path(arguments[0]), monkeypatch)
        else:
            status, out, err = cli(command, *arguments, *extra.get(command, ()))
            assert status == 0, f"{line}\n{out}{err}"
    trained = {path.parts[1] for path in Path().glob("outputs/*/checkpoint/step-2")}
    assert trained == {"my_model", "looped", "bigram", "wide"}


def test_in_a_checkout_the_model_goes_into_models_and_is_found_by_name(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path / "models")])
    status, out, _ = cli("new-model", "block")
    assert status == 0 and "torchtitan-like train models/block/config.toml" in out
    assert not load_config("models/block/config.toml").job.imports
    assert get_train_spec("block").model_cls.__name__ == "BlockModel"


def test_a_folder_with_quotes_stays_text_in_the_config_and_the_commands(cli):
    _, out, _ = cli("new-model", "quoted", "--folder", 'it\'s "$é"')
    assert load_config(shlex.split(out.splitlines()[1])[-1]).job.imports == ['it\'s "$é"/quoted']


@pytest.mark.parametrize("name", ["My-Model", "../up", "class", "", "x" * 41, "llama3", "taken"])
def test_a_bad_or_taken_name_is_refused_and_nothing_is_written(cli, tmp_path, name):
    Path("taken").mkdir()
    status, _, err = cli("new-model", name)
    assert status == 2 and name in err
    assert {path.name for path in tmp_path.rglob("*")} == {"corpus.jsonl", "taken"}
