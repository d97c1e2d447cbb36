"""Whole jobs, started as users start them. Each launch costs seconds, so each shows several things."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from tests.launch.jobs import CHECKOUT, free_port, run_train, wait_until, with_hooks
from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.trainer import Trainer

SETTINGS = {"training.steps": 8, "checkpoint.interval": 2, "checkpoint.async_mode": "disabled"}


WAITS = "last_call_timeout=10,keep_alive_interval=3"


def train(config):
    Trainer(config).train()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The losses of two ranks on one host."""
    config = tiny_config(tmp_path_factory.mktemp("unbroken"), SETTINGS)
    run_ranks(2, train, config)
    return logged(config)


def test_a_job_comes_back_from_a_killed_rank_and_saves_when_told_to_stop(tmp_path, unbroken):
    hooks = """
    def before_step(self, trainer):
        if (ATTEMPT, RANK, trainer.step) == (0, 1, 4):
            os.kill(os.getpid(), signal.SIGKILL)
        if (ATTEMPT, RANK, trainer.step) == (1, 0, 5):
            os.kill(os.getppid(), signal.SIGTERM)
            while not next(each for each in trainer.callbacks if each.name == "Stopping").signals.received:
                time.sleep(0.05)
    """
    config = tiny_file(tmp_path, SETTINGS | with_hooks(tmp_path, hooks))
    with run_train(tmp_path / "log", NGPU=2, MAX_RESTARTS=2, CONFIG_FILE=config.name) as launcher:
        status = launcher.wait()
    log = (tmp_path / "log").read_text()
    assert status == 75, log
    assert "rank 1 was killed by SIGKILL" in log and "restart 1 of 2" in log and "restart 2" not in log
    assert "Stopped at step 5 of 8 (SIGTERM)" in log and "Traceback" not in log
    assert (tmp_path / "run" / "checkpoint" / "step-5").is_dir()
    assert logged(tiny_config(tmp_path)) == unbroken[:5]


def test_a_spare_as_on_a_gpu_waits_with_its_data_open_and_its_device_unclaimed(tmp_path, cli, monkeypatch):
    hooks = """
    from torchtitan_like.data import opening
    from torchtitan_like.runtime import spare, world

    for module, name in [(opening, "_prepared"), (spare, "wait_for_turn"), (world, "claim_device")] * ATTEMPT:
        def noting(*arguments, call=getattr(module, name), name=name, **options):
            with (HERE / "calls").open("a") as file:
                print(name, file=file)
            return call(*arguments, **options)
        setattr(module, name, noting)

    def before_step(self, trainer):
        if (ATTEMPT, trainer.step) == (0, 3):
            while not (HERE / "calls").exists() or "wait_for_turn" not in (HERE / "calls").read_text():
                time.sleep(0.05)
            with (HERE / "calls").open("a") as file:
                print("stop", file=file)
            os.kill(os.getpid(), signal.SIGSTOP)
    """
    (memory := tmp_path / "memory").mkdir()
    settings = {"checkpoint.memory_interval": 1, "checkpoint.memory_folder": str(memory), "comm.heartbeat_seconds": 1}
    monkeypatch.chdir(CHECKOUT)
    monkeypatch.setenv("MAX_RESTARTS", "1")
    monkeypatch.setattr("torchtitan_like.launch.processes.ForkServer", lambda *_: None)
    config = tiny_file(tmp_path, settings | with_hooks(tmp_path, hooks))
    status, _, err = cli("train", config, "--from-environment", "--nproc", 1)
    assert status == 0, err
    assert "sent no heartbeat for 1 s" in err and "Resumed from step-2 in memory" in err
    assert (tmp_path / "calls").read_text().split() == ["_prepared", "wait_for_turn", "stop", "claim_device"]
    assert list(memory.iterdir()) == []


def test_an_error_on_one_rank_is_shown_and_not_its_peers_complaints(tmp_path, cli, monkeypatch):
    hooks = """
    def before_step(self, trainer):
        if (RANK, trainer.step) == (1, 2):
            raise KeyError("the real cause")
    """
    monkeypatch.chdir(CHECKOUT)
    status, _, err = cli("train", tiny_file(tmp_path, with_hooks(tmp_path, hooks)), "--nproc", 2)
    assert status == 1
    assert "error: rank 1 failed:" in err and err.endswith("KeyError: 'the real cause'\n")
    assert err.count("Traceback") == 1 and "Connection" not in err


def test_bad_input_found_by_the_ranks_gives_one_line_and_no_restart(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    monkeypatch.setenv("MAX_RESTARTS", "2")
    status, out, err = cli("train", tiny_file(tmp_path), "--from-environment", "--nproc", 2, "--model.name", "lama3")
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert "did you mean llama3" in err


def test_plain_torchrun_restarts_too_and_prints_a_failure_once(tmp_path, unbroken):
    hooks = """
    def before_step(self, trainer):
        if (ATTEMPT, trainer.step) == (0, 3):
            raise OSError("a passing fault")
    """
    config = tiny_file(tmp_path, SETTINGS | with_hooks(tmp_path, hooks))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*torchrun, *place, "-m", "torchtitan_like.train", "--job.config_file", config]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("OSError: a passing fault") == 1 and done.stdout.count("Results are in") == 1
    assert logged(tiny_config(tmp_path)) == unbroken


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torchrun always waits for 30 s")
def test_a_save_outlasts_plain_torchruns_patience(tmp_path):
    hooks = """
    def before_step(self, trainer):
        if (RANK, trainer.step) == (0, 1):
            (HERE / "training").touch()
            while not next(each for each in trainer.callbacks if each.name == "Stopping").signals.received:
                time.sleep(0.05)

    def on_checkpoint(self, trainer):
        while not (HERE / "torchrun-is-gone").exists():
            time.sleep(0.05)
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--shutdown-timeout=8"]
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    config = tiny_file(tmp_path, with_hooks(tmp_path, hooks))
    command = [*torchrun, *place, "-m", "torchtitan_like.train", "--job.config_file", config]
    with subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        wait_until((tmp_path / "training").exists, job)
        job.terminate()
        job.wait()
        (tmp_path / "torchrun-is-gone").touch()
        log = job.stdout.read()  # Ends when the last rank does.
    assert "forcefully exiting" in log and "Stopped at step 1 of 3 (SIGTERM)" in log and "error: " not in log, log
    assert (tmp_path / "run" / "checkpoint" / "step-1" / "manifest.json").exists()


def test_two_hosts_equal_one_and_the_job_goes_on_when_one_is_killed(tmp_path, unbroken):
    hooks = """
    def before_step(self, trainer):
        if trainer.step == 6 and trainer.parallel_dims.world_size == 2:
            (HERE / f"halfway-{RANK}").touch()
            while not (HERE / "killed").exists():
                time.sleep(0.05)
    """
    variables = {
        "CONFIG_FILE": tiny_file(tmp_path, SETTINGS | with_hooks(tmp_path, hooks)),
        "NGPU": 1,
        "NNODES": "1:2",
        "RDZV_ENDPOINT": f"127.0.0.1:{free_port()}",
    }
    with ExitStack() as stack:
        survivor, victim = (
            stack.enter_context(run_train(tmp_path / name, RDZV_CONF=f"is_host={is_host},{WAITS}", **variables))
            for name, is_host in [("survivor.log", 1), ("victim.log", 0)]
        )
        wait_until((tmp_path / "halfway-0").exists, survivor)
        assert logged(tiny_config(tmp_path)) == unbroken[:5]
        victim.send_signal(signal.SIGKILL)
        victim.wait()
        (tmp_path / "killed").touch()
        assert survivor.wait() == 0, (tmp_path / "survivor.log").read_text()
    assert "restart 1 of 3" in (tmp_path / "survivor.log").read_text()
    assert logged(tiny_config(tmp_path)) == pytest.approx(unbroken, rel=1e-5)  # Other batches would differ by 1e-2.


def test_restarts_that_are_asked_for_but_not_in_force_get_a_notice(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("MAX_RESTARTS", "2")
    status, _, err = cli("train", tiny_file(tmp_path))
    assert status == 0 and "MAX_RESTARTS is read only with --from-environment" in err
