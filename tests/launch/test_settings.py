import pytest

from tests.tiny import tiny_file
from torchtitan_like.errors import ConfigError
from torchtitan_like.launch import launcher  # noqa: F401  Its imports need the Popen that a test takes away.
from torchtitan_like.launch.settings import Launch, Rendezvous
from torchtitan_like.launch.variables import first_slurm_host, read_launch

SLURM = {"SLURM_JOB_ID": "1230042", "SLURM_NNODES": "4", "SLURM_JOB_NODELIST": "gpu[03-05,07]", "SLURM_NODEID": "0"}


@pytest.fixture(autouse=True)
def no_scontrol(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))


def test_with_no_variables_or_empty_ones_a_job_takes_this_hosts_gpus():
    assert read_launch({}) == read_launch({"NGPU": "", "COMM_MODE": "", "NNODES": " "}) == Launch(nproc=None)


def test_torchtitans_own_train_file_means_ours():
    assert read_launch({"NGPU": "8\r", "TRAIN_FILE": "torchtitan.train"}) == Launch(nproc=8)


def test_an_elastic_job_restarts_by_default():
    launch = read_launch({"NNODES": "2:4", "RDZV_ENDPOINT": "[::1]:1234", "RDZV_CONF": "last_call_timeout=5"})
    assert (list(launch.hosts), launch.max_restarts) == ([2, 3, 4], 3)
    assert launch.rendezvous == Rendezvous("::1", 1234, "default", None, {"last_call_timeout": "5"})


def test_slurm_gives_the_hosts_and_where_they_meet_unless_the_user_does():
    first, second = read_launch(SLURM), read_launch({**SLURM, "SLURM_NODEID": "1"})
    assert list(first.hosts) == [4]
    assert (first.rendezvous, first.speaks) == (Rendezvous("gpu03", 20042, "1230042", None, {"is_host": "1"}), True)
    assert (second.rendezvous.options, second.speaks) == ({"is_host": "0"}, False)
    assert read_launch({**SLURM, "NNODES": "1"}).rendezvous is None
    assert read_launch({**SLURM, "SLURM_STEP_NUM_NODES": "1"}).rendezvous is None
    assert read_launch({**SLURM, "RDZV_ENDPOINT": "head:7"}).rendezvous == Rendezvous("head", 7, "1230042")


@pytest.mark.parametrize(
    ("nodes", "first"), [("a", "a"), ("a1,b[2-3]", "a1"), ("n[08,10-12],m1", "n08"), ("r[1-2]n[05-06]-ib", "r1n05-ib")]
)
def test_node_lists_are_read_without_scontrol(nodes, first):
    assert first_slurm_host(nodes) == first


def test_scontrol_is_believed_where_it_exists(tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\n[ "$*" = "show hostnames n[1-2]" ] && printf "one\\ntwo\\n"\n')
    (tmp_path / "scontrol").chmod(0o755)
    assert first_slurm_host("n[1-2]") == "one"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"NGPU": "0"}, "NGPU: '0' is not a whole number"),
        ({"NGPU": "two"}, "NGPU: 'two'"),
        ({"MAX_RESTARTS": "-1"}, "MAX_RESTARTS"),
        ({"NNODES": "4:2"}, "MIN:MAX"),
        ({"NNODES": "2"}, "set RDZV_ENDPOINT"),
        ({"NNODES": "2", "RDZV_ENDPOINT": "tcp://a:1"}, "HOST:PORT"),
        ({"NNODES": "2", "RDZV_ENDPOINT": "a:99999"}, "port"),
        ({"NNODES": "2", "RDZV_ENDPOINT": "a", "RDZV_CONF": "join_timout=3"}, "did you mean join_timeout"),
        ({"NNODES": "2", "RDZV_BACKEND": "etcd"}, "use c10d"),
        ({"COMM_MODE": "local_tensor"}, "fake_backend"),
        ({**SLURM, "SLURM_LOCALID": "1"}, "--ntasks-per-node=1"),
    ],
)
def test_a_bad_variable_is_named(variables, message):
    with pytest.raises(ConfigError, match=message):
        read_launch(variables)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"NGPU": "3"}, "tensor_parallel_degree = 2 needs 2 processes, but the job has 3"),
        ({"NNODES": "2:3", "RDZV_ENDPOINT": "localhost"}, "NNODES allows a job of 3 hosts"),
        ({"NGPU": "999999"}, "COMM_MODE=fake_backend"),
        ({"NGPU": "2", "LOG_RANK": "2,3"}, "would print nothing"),
        ({"NGPU": "1", "TRAIN_FILE": "no_such.module"}, "TRAIN_FILE=no_such.module"),
        ({"CONFIG_FILE": "absent.toml"}, "absent.toml"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_before_any_rank_starts(tmp_path, monkeypatch, cli, variables, message):
    config = tiny_file(tmp_path, {"parallelism.tensor_parallel_degree": 2})
    for name, value in {"CONFIG_FILE": str(config), **variables}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delattr("subprocess.Popen")
    status, _, err = cli("train", "--from-environment")
    assert status == 2 and message in err
