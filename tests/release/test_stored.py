"""What a release wrote still opens, and gives the figures that the release got from it."""

import csv
import os
from pathlib import Path
from unittest.mock import ANY

import pytest

from tests.release import runs
from tests.release.conftest import each, read
from torchtitan_like.checkpoint.manifest import parse_manifest

pytestmark = pytest.mark.usefixtures("stored")

ROUNDING = {"loss": 1e-6, "val_loss": 1e-6, "grad_norm": 1e-5}
"""Relative. With PyTorch's and MKL's vector kernels switched off, losses moved by 1.1e-7 and norms by 8.1e-7."""
CORRECTED = {"shipped diffusion_debug": {"val_loss 3"}}
"""Figures that a release got wrong. Here the model attended to the padding of validation's last sample."""
EJECT_AGAIN = {"0.1.0", "2f84b1c"}
"""Releases from before docs/api.md, whose ejected files no longer run. CHANGELOG.md gives the upgrade step."""


def assert_same_figures(folder, recorded, wrong=()):
    expected = {key: pytest.approx(value, rel=ROUNDING[key.split()[0]]) for key, value in recorded.items()}
    assert runs.figures(folder) == expected | dict.fromkeys(wrong, ANY)


def train_as_recorded(release, name, *flags):
    training = read(release)["trainings"][name]
    assert runs.run([*training["command"], *flags]) == 0
    assert_same_figures(training["folder"], training["figures"], CORRECTED.get(name, ()))


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@each("trainings", "shipped")
def test_a_shipped_config_has_the_same_first_losses(release, name):
    train_as_recorded(release, name)


@each("trainings", "new-model")
def test_a_model_that_the_release_wrote_trains_with_the_same_losses(release, name):
    train_as_recorded(release, name)


@each("trainings", "ejected")
def test_an_ejected_file_trains_with_the_same_losses_or_its_successor_does(release, name, cli):
    if release.name in EJECT_AGAIN:
        file = Path(read(release)["trainings"][name]["command"][0])
        file.unlink()
        assert cli("eject", f"{name.split()[1]}.toml", file)[0] == 0
    train_as_recorded(release, name)


@each("trainings", "ejected")
def test_check_lists_the_users_edits_of_an_ejected_file(release, name, cli):
    name = name.split()[1]
    file = Path(f"ejected_{name}.py")
    file.write_text(file.read_text().replace("self.step += 1", "self.step += 2"))
    _, out, err = cli("eject", f"{name}.toml", file, "--check")
    assert [line.partition(":")[0] for line in out.splitlines() if "by you" in line] == ["Trainer.train"], out + err


def test_the_run_of_an_ejected_file_opens_and_resumes_with_a_new_file(release, cli):
    """Such a run differs from the stored one only in that it names the file among its imports."""
    manifest_file = Path("runs/dense/checkpoint/step-2/manifest.json")
    manifest = parse_manifest(manifest_file.read_bytes())
    manifest.run.config["job"]["imports"] = [os.path.abspath("ejected_dense.py")]
    manifest_file.write_bytes(manifest.to_bytes())
    assert cli("eject", "dense.toml", "new_recipe.py")[0] == 0

    assert runs.run(["export", "runs/dense", "exported", "--imports", "new_recipe.py"]) == 0
    assert runs.exported("exported")["norm"] == pytest.approx(read(release)["exports"]["dense"]["norm"])
    assert runs.run(["new_recipe.py", "--training.steps=5"]) == 0
    assert_same_figures("runs/dense", read(release)["trainings"]["resumed dense"]["figures"])
    assert Path("runs/dense/provenance/launch-2.json").exists()


@each("trainings", "resumed")
def test_a_stored_run_resumes_as_the_release_continued_it(release, name):
    folder = Path(read(release)["trainings"][name]["folder"])
    before = (folder / "metrics.jsonl").read_bytes()
    train_as_recorded(release, name)
    # A run that began again would reach the same losses, with other timings in its first lines.
    assert (folder / "metrics.jsonl").read_bytes().startswith(before)
    assert (folder / "provenance/launch-2.json").exists()


@each("exports")
def test_a_stored_run_is_whole_and_exports_the_same_weights(release, name, cli):
    status, out, err = cli("checkpoints", f"runs/{name}", "--check")
    assert status == 0 and "step-2" in out, out + err
    assert runs.run(["export", f"runs/{name}", "exported"]) == 0
    was, now = read(release)["exports"][name], runs.exported("exported")
    assert now["shapes"] == was["shapes"]
    assert now["projection"] == pytest.approx(was["projection"], abs=1e-6 * was["norm"])


def test_the_token_cache_is_used_as_it_is(release, monkeypatch):
    """A shard is found by its file's path and times, so `stat` answers as it did. Only the cache has the tokens."""
    corpus, real_stat, before = read(release)["corpus"], os.stat, contents("cache")
    recorded_path = corpus.pop("path")

    def stat(path, **options):
        if str(path) == recorded_path:
            return os.stat_result(real_stat("corpus.jsonl"), corpus)
        return real_stat(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    train_as_recorded(release, "resumed dense", "--data.cache_folder=cache", f"--training.dataset_path={recorded_path}")
    assert before.items() <= contents("cache").items()
    assert set(Path("cache").rglob("shard.json")) <= before.keys()


def test_a_snapshot_is_found_by_its_id(cli):
    before = contents("snapshots")
    Path("my_model/later.py").touch()
    status, out, err = cli("snapshot", "my_model", "--folder=snapshots", "--id=kept", "--reuse", "--list")
    assert (status, out.split()) == (0, ["__init__.py", "config.toml", "model.py"]), err
    assert contents("snapshots") == before


def test_a_sweep_continues_from_its_own_copy_of_the_code(release):
    """The trials run the released code, which must understand the configs that today's code writes for them."""
    before, recorded = contents("sweep/trials"), read(release)["sweep"]
    assert runs.run(["sweep", "sweep.toml"]) == 0
    rows = list(csv.DictReader(Path("sweep/trials.csv").read_text(encoding="utf-8").splitlines()))
    assert [row["state"] for row in rows] == ["complete"] * len(recorded), [row["reason"] for row in rows]
    assert before.items() <= contents("sweep/trials").items()
    assert len([path for path in Path("sweep/code").iterdir() if path.is_dir()]) == 1
    for trial, figures in recorded.items():
        assert_same_figures(f"sweep/trials/{trial}", figures)
