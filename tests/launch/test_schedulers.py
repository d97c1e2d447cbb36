"""Kubeflow's variables, a container's limits, and hosts that are drained."""

import signal
from contextlib import ExitStack

import pytest

from tests.launch.jobs import free_port, run_train, wait_until
from tests.tiny import tiny_file
from torchtitan_like.launch.draining import Stopped, go_on_or_stop
from torchtitan_like.launch.variables import read_launch
from torchtitan_like.runtime import cores

PET = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": "1234"}


def test_kubeflows_variables_make_one_job():
    launch = read_launch(PET | {"PET_NPROC_PER_NODE": "4"})
    assert (launch.nproc, list(launch.hosts), launch.rendezvous.port) == (4, [2], 1234)
    assert launch.rendezvous.options["is_host"] == "0"
    assert read_launch(PET | {"PET_NPROC_PER_NODE": "auto"}).nproc is None


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        (PET, [], "PET_NNODES=2 is read only with --from-environment"),
        ({"WORLD_SIZE": "4", "RANK": "1", "NGPU": "2"}, ["--from-environment"], "WORLD_SIZE=4 would be ignored"),
        ({"WORLD_SIZE": "2"}, [], "WORLD_SIZE=2 would be ignored"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, ["--nproc", "2"], "WORLD_SIZE=2 would be ignored"),
        ({"WORLD_SIZE": "2", "RANK": "0", "MAX_RESTARTS": "1"}, ["--from-environment"], "would be ignored"),
    ],
)
def test_a_pod_that_would_train_alone_is_refused(tmp_path, cli, monkeypatch, variables, flags, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    status, _, err = cli("train", tiny_file(tmp_path), *flags)
    assert status == 2 and message in err


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/pod/box",
            {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "max 100000", "pod/box/memory.max": "max"}
            | {"pod/memory.max": "9000", "pod/memory.current": "5000", "pod/memory.stat": "inactive_file 1000"},
        ),
        (
            "4:memory:/docker/hidden\n2:cpu,cpuacct:/docker/hidden",
            {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"}
            | {"memory/memory.limit_in_bytes": "9000", "memory/memory.usage_in_bytes": "4000"},
        ),
    ],
)
def test_a_containers_limits_are_heeded(tmp_path, monkeypatch, own, files):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    assert (cores.usable_cores(), cores.total_memory(), cores.available_memory()) == (1, 9000, 5000)


RANK = """
import os, pathlib, signal, sys, time
here = pathlib.Path(__file__).parent
if os.environ["WORLD_SIZE"] == "2":
    signal.signal(signal.SIGTERM, lambda *_: (here / "stop").touch())
    (here / f"ready{os.environ['RANK']}").touch()
    while not (here / "stop").exists():
        time.sleep(0.05)
    sys.exit(75)
"""


def test_a_job_of_fixed_size_stops_as_a_whole():
    with pytest.raises(Stopped) as stop:
        go_on_or_stop(read_launch(PET), ['{"signal": 0}', '{"signal": 15}'], host=0)
    assert not stop.value.job_goes_on


@pytest.mark.parametrize("drained", [1, 0], ids=["another host", "the endpoint's host"])
def test_an_elastic_job_goes_on_without_a_drained_host(tmp_path, drained):
    (tmp_path / "rank.py").write_text(RANK)
    variables = {"TRAIN_FILE": "rank.py", "NGPU": 1, "NNODES": "1:2", "MAX_RESTARTS": 0}
    variables["RDZV_ENDPOINT"] = f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        options = [f"is_host={int(host == 0)},last_call_timeout=8,keep_alive_interval=1" for host in range(2)]
        logs = [tmp_path / f"{host}.log" for host in range(2)]
        launchers = [
            stack.enter_context(run_train(log, **variables, RDZV_CONF=each))
            for log, each in zip(logs, options, strict=True)
        ]
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2, launchers[0])
        launchers[drained].send_signal(signal.SIGTERM)
        statuses = launchers[drained].wait(), launchers[1 - drained].wait()
        assert statuses == (75, 0), [log.read_text() for log in logs]
