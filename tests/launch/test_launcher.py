"""The launcher's rules, with a TRAIN_FILE that starts quickly in place of the trainer."""

import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

from tests.launch.jobs import CHECKOUT, free_port, run_train, wait_until

PRELUDE = """
import os, pathlib, signal, sys, time
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
HERE = pathlib.Path(__file__).parent
"""


@pytest.fixture
def launch(tmp_path, monkeypatch, cli):
    def run(program, *arguments, **variables):
        (tmp_path / "program.py").write_text(PRELUDE + program)
        for name, value in {"TRAIN_FILE": tmp_path / "program.py", "NGPU": 2, **variables}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        return cli("train", "--from-environment", *arguments)

    return run


def test_train_file_gets_the_config_the_overrides_and_a_share_of_the_cores(launch, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("torchtitan_like.launch.launcher.usable_cores", lambda: 7)
    program = (
        "os.write(1, f\"{RANK}/{os.environ['WORLD_SIZE']} {os.environ['OMP_NUM_THREADS']} {sys.argv[1:]}\\n\".encode())"
    )
    before = dict(os.environ)
    status, out, err = launch(program, "--own.key", "$a b", CONFIG_FILE="my é.toml")
    arguments = ["--job.config_file", "my é.toml", "--own.key", "$a b"]
    assert (status, sorted(out.splitlines()), err) == (0, [f"0/2 3 {arguments}", f"1/2 3 {arguments}"], "")
    assert set(os.environ) - set(before) == {"TRAIN_FILE", "NGPU", "CONFIG_FILE"}


@pytest.mark.parametrize(
    ("ending", "status", "restarts", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", 1, 2, "error: rank 1 was killed by SIGKILL"),
        ("sys.exit(2)", 2, 0, "error: rank 1 exited with status 2"),
        ("os.kill(os.getpid(), signal.SIGTERM)", 1, 0, "error: SIGTERM ended rank 1"),
    ],
)
def test_only_failures_that_may_pass_are_restarted_and_no_rank_is_waited_for(launch, ending, status, restarts, message):
    program = f"if RANK == 1: {ending}\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\ntime.sleep(9999)"
    actual, _, err = launch(program, MAX_RESTARTS=2)
    assert (actual, err.count("\nrestart ")) == (status, restarts)
    assert err.splitlines()[-1].startswith(message)


@pytest.mark.parametrize(("number", "ranks_status"), [(signal.SIGTERM, 0), (signal.SIGUSR1, 0), (signal.SIGINT, 1)])
def test_a_signal_is_passed_on_a_slow_save_is_awaited_and_nothing_restarts(launch, tmp_path, number, ranks_status):
    def send():
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
        os.kill(os.getpid(), number)

    program = f"""
signal.pthread_sigmask(signal.SIG_BLOCK, [{number:d}])
(HERE / f"ready{{RANK}}").touch()
signal.sigwait([{number:d}])
time.sleep(1.5)
(HERE / f"saved{{RANK}}").touch()
sys.exit({ranks_status})
"""
    threading.Thread(target=send).start()
    status, _, err = launch(program, MAX_RESTARTS=2, TORCH_ELASTIC_SHUTDOWN_TIMEOUT=1)  # Stands for torchrun's 30 s.
    assert status == ranks_status and "restart" not in err
    assert len(list(tmp_path.glob("saved*"))) >= 2 - ranks_status


def test_a_host_that_asks_to_join_does_not_cut_a_save_short(launch, tmp_path, monkeypatch):
    monkeypatch.setattr(DynamicRendezvousHandler, "num_nodes_waiting", lambda _: (tmp_path / "saving").exists())
    program = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.kill(os.getppid(), signal.SIGTERM)
signal.sigwait([signal.SIGTERM])
(HERE / "saving").touch()
time.sleep(0.5)
"""
    assert launch(program, NGPU=1)[0] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
@pytest.mark.parametrize("victim", ["rank", "proxy"])
def test_under_plain_torchrun_a_rank_and_its_proxy_die_together(victim):
    program = "from torchtitan_like.runtime.parent import *; fork_behind_proxy(); print(os.getpid()); signal.pause()"
    command, environment = [sys.executable, "-uc", program], os.environ | {"TORCHELASTIC_RUN_ID": "job"}
    with subprocess.Popen(command, env=environment, cwd=CHECKOUT, stdout=subprocess.PIPE) as proxy:
        rank = psutil.Process(int(proxy.stdout.readline()))
        assert rank.pid != proxy.pid
        (rank if victim == "rank" else proxy).kill()
    assert proxy.returncode == -signal.SIGKILL
    wait_until(lambda: not is_alive(rank), seconds=30)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_ranks_die_with_a_killed_launcher(tmp_path):
    (tmp_path / "idle.py").write_text(PRELUDE + "(HERE / f'ready{RANK}').touch()\ntime.sleep(600)")
    with run_train(tmp_path / "log", NGPU=2, TRAIN_FILE="idle", CUDA_VISIBLE_DEVICES="") as launcher:
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2, launcher)
        ranks = psutil.Process(launcher.pid).children()
    assert len(ranks) == 2
    wait_until(lambda: not any(map(is_alive, ranks)), seconds=30)


def test_an_elastic_job_saves_and_takes_in_a_late_host_which_outlives_the_first(tmp_path):
    program = """
size = os.environ["WORLD_SIZE"]
if size == "1" and (HERE / "size2").exists():
    sys.exit(not (HERE / "killed").exists())
if size == "1":
    from torchtitan_like.runtime.heartbeat import report
    report(has_stepped=True)
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), (HERE / "saved").touch(), sys.exit(75)))
(HERE / f"size{size}").touch()
for _ in range(1200):
    time.sleep(0.5)
    if size == "1":
        report()  # A rank that has once reported must go on, or it counts as stopped.
"""
    (tmp_path / "program.py").write_text(PRELUDE + program)
    variables = {"TRAIN_FILE": "program.py", "NGPU": 1, "NNODES": "1:2", "MAX_RESTARTS": 1}
    variables |= {"RDZV_ENDPOINT": f"localhost:{free_port()}", "RDZV_CONF": "last_call_timeout=2"}
    with run_train(tmp_path / "first.log", **variables) as first:
        wait_until((tmp_path / "size1").exists, first)
        with run_train(tmp_path / "late.log", **variables) as late:
            wait_until((tmp_path / "size2").exists, late)
            assert (tmp_path / "saved").exists()
            (tmp_path / "killed").touch()
            first.kill()
            assert late.wait() == 0, (tmp_path / "late.log").read_text()
    assert "restart" not in (tmp_path / "first.log").read_text()
    assert "frame #" not in (tmp_path / "late.log").read_text()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
