"""`replay` finds an exact run's own bits again, leaves its folder alone, and says where a record is wrong."""

import json
import shutil

import pytest
import torch

from tests.exact.runs import AWKWARD
from tests.plugins.runs import StopAfter
from tests.tiny import tiny_config
from torchtitan_like import Callback, Trainer
from torchtitan_like.model.names import local

# Steps 1, 2, 4, 6 and 7 are logged, and 3, 6 and 7 saved.
RUN = AWKWARD | {"training.steps": 7, "metrics.log_freq": 2, "checkpoint.interval": 3, "model.args.n_layers": 2}


def trained(folder, settings=None, *callbacks):
    Trainer(tiny_config(folder, RUN | (settings or {})), callbacks).train()
    return folder / "run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("replay"))


def test_any_step_matches_in_any_layout_and_the_run_is_untouched(cli, run):
    def files():
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in run.rglob("*")}

    before, stages = files(), ["--nproc", 2, "--parallelism.pipeline_parallel_degree", 2]
    for arguments, words in [
        ([1], "the run's start, step 1 matches"),
        ([5], "of step 3, step 6, the first to be logged after step 5, matches"),
        ([7, *stages], "of step 6, step 7 matches"),
    ]:
        status, out, err = cli("replay", run, "--step", *arguments)
        assert status == 0 and words in out, out + err
    assert files() == before


class Corrupt(Callback):
    def before_update(self, trainer, result):
        if trainer.step == 3:
            local(next(trainer.model_parts[0].parameters()).detach()).view(torch.int32)[5, 0] ^= 64


def test_a_flipped_bit_is_found_at_the_first_logged_step_after_it(cli, tmp_path):
    run = trained(tmp_path, {"checkpoint.enable": False}, Corrupt())
    status, out, _ = cli("replay", run, "--step", 7)
    assert status == 1 and "first differs from the record at step 4" in out
    assert "fingerprint: logged" in out and "may have begun at step 3" in out


def test_a_logged_loss_is_compared_too(cli, run, tmp_path):
    log = shutil.copytree(run, tmp_path / "moved") / "metrics.jsonl"
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    lines[-1]["loss"] += 1e-9
    log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    (log.parent / "checkpoint/step-6/rank-00000.safetensors").write_bytes(b"")
    status, out, err = cli("replay", log.parent, "--step", 7)
    assert status == 1 and "of step 3" in out and "loss: logged" in out and "fingerprint" not in out
    assert "step-6 is damaged" in err


def test_a_step_is_replayed_as_its_own_launch_took_it(cli, tmp_path, monkeypatch):
    automatic, here = {"training.mixed_precision_param": "auto"}, torch.cpu.get_capabilities()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {**here, "amx_bf16": True})
    monkeypatch.setattr("torchtitan_like.runtime.device.WIDE", 0)
    trained(tmp_path, automatic, StopAfter(5))
    run = trained(tmp_path, automatic | {"optimizer.lr": 0.1, "checkpoint.exclude_from_loading": ["optimizer"]})
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": here.get("cpu_name", "CPU")})  # In float32.
    for status, _, err in (cli("replay", run, "--step", step) for step in (2, 6, 7)):
        assert status == 0 and "mixed_precision_param" not in err
    assert "settings changed after step 5" in cli("replay", run, "--step", 5)[2]
    status, out, _ = cli("replay", run, "--step", 6, "--training.local_batch_size", 1)
    assert status == 1 and "local_batch_size gives from 2 to 1" in out


@pytest.mark.parametrize("change", [{"training.steps": 9}, {"training.local_batch_size": 1}])
def test_a_launch_whose_checkpoints_are_gone_is_never_taken_for_a_difference(cli, tmp_path, change):
    trained(tmp_path, {"checkpoint.keep_latest_k": 1}, StopAfter(4))
    run = trained(tmp_path, {"checkpoint.keep_latest_k": 1} | change)
    assert cli("replay", run, "--step", 4)[0] == 0
    status, _, err = cli("replay", run, "--step", 6)
    assert status == 2 and f"changed its settings after step 4 ({next(iter(change))}" in err


def test_what_cannot_be_replayed_is_refused(cli, run, tmp_path):
    for arguments, words in [
        ([run, "--step", 8], "is 7"),
        ([run / "checkpoint", "--step", 1], "give a run's local dump folder"),
        ([run, "--step", 1, "--job.dump_folder", run], "replay sets job.dump_folder"),
        ([run, "--step", 1, "--nproc", 3, "--parallelism.pipeline_parallel_degree", 2], "the job has 3"),
        ([trained(tmp_path, {"training.exact": False, "training.steps": 1}), "--step", 1], "without training.exact"),
    ]:
        status, _, err = cli("replay", *arguments)
        assert status == 2 and words in err


def test_code_that_came_with_the_run_is_imported_only_when_named(cli, tmp_path):
    (tmp_path / "run").mkdir()
    (code := tmp_path / "run" / "extra.py").write_text("")
    run = trained(tmp_path, {"training.steps": 1, "job.imports": ["tests.specs", str(code)]})
    assert "came with the run" in cli("replay", run, "--step", 1)[2]
    assert cli("replay", run, "--step", 1, "--imports", "tests.specs", code)[0] == 0
