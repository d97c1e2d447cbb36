"""Copies of the state in memory. A temporary folder stands for each host's, and an exception for a kill."""

import errno
import shutil
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.checkpoint.runs import At, assert_identical, build, flip_byte, live_state, stop_at, train
from tests.checkpoint.test_frozen import adapted_spec
from tests.tiny import logged, write_corpus
from torchtitan_like import ConfigError
from torchtitan_like.checkpoint.peers import PeerServer
from torchtitan_like.config.faults import LAUNCHER_REPORTS
from torchtitan_like.errors import RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime import world


class KilledError(Exception):
    pass


def die(trainer):
    raise KilledError


def killed(folder, step, settings, callbacks=(), **options):
    """At the end of a step, before it is copied."""
    with pytest.raises(KilledError):
        train(folder, settings, [*callbacks, At(step, die)], **options)


@pytest.fixture
def memory(tmp_path, monkeypatch):
    monkeypatch.setenv(LAUNCHER_REPORTS, "1")  # So a restart may come.
    (tmp_path / "memory").mkdir()
    return tmp_path / "memory"


@pytest.fixture
def settings(memory):
    return {"checkpoint.memory_interval": 1, "checkpoint.memory_folder": str(memory), "checkpoint.interval": 3}


@pytest.mark.parametrize(
    ("more", "step"),
    [
        ({}, 5),
        ({"checkpoint.memory_interval": 2}, 4),
        ({"checkpoint.memory_interval": 2, "checkpoint.interval": 5}, 5),
        ({"checkpoint.enable": False}, 5),
    ],
)
def test_a_restart_takes_the_newest_state_and_the_end_frees_it(tmp_path, memory, settings, unbroken, more, step):
    killed(tmp_path, 6, settings | more)
    resumed = build(tmp_path, settings | more)
    assert resumed.step == step
    resumed.train()
    assert_identical(live_state(resumed), unbroken.state)
    assert logged(resumed.config) == unbroken.losses
    assert list(memory.iterdir()) == []


@pytest.mark.parametrize("name", ["rank-00000.safetensors", "manifest.json"])
@pytest.mark.parametrize(("turns", "step"), [("0", 4), ("1", 5), ("[01]", 3)])
def test_a_damaged_copy_gives_way_to_the_one_before_and_then_the_disk(tmp_path, memory, settings, name, turns, step):
    killed(tmp_path, 6, settings)
    for path in memory.glob(f"*/*-{turns}/{name}"):
        flip_byte(path, -40)
    with closing(build(tmp_path, settings)) as resumed:
        assert resumed.step == step


def test_copies_never_bring_back_what_the_user_has_left_behind(tmp_path, settings):
    killed(tmp_path, 6, settings)
    killed(tmp_path, 4, settings | {"checkpoint.load_step": 3})
    with closing(build(tmp_path, settings)) as gone_back:
        assert gone_back.step == 3
    killed(tmp_path, 6, settings)
    train(tmp_path, {"optimizer.lr": 1e-5}, [stop_at(4)])
    with closing(build(tmp_path, settings)) as after_a_job_without_copies:
        assert after_a_job_without_copies.step == 4
    killed(tmp_path, 6, settings)
    shutil.rmtree(tmp_path / "run")
    with closing(build(tmp_path, settings)) as deleted:
        assert deleted.step == 0


def test_a_copy_of_ruined_weights_does_not_trap_the_run(tmp_path, settings, unbroken):
    ruin = At(4, lambda trainer: next(trainer.model_parts[0].parameters()).data.fill_(float("nan")))
    killed(tmp_path, 5, settings, [ruin])
    with pytest.raises(RunError, match="Step 3 is the last healthy"):
        train(tmp_path, settings)
    assert_identical(live_state(train(tmp_path, settings)), unbroken.state)


def test_frozen_weights_come_back_with_a_copy(tmp_path, settings):
    killed(tmp_path, 3, settings, spec=adapted_spec())
    resumed = build(tmp_path, settings, spec=adapted_spec())
    assert resumed.step == 2
    resumed.train()
    assert_identical(live_state(resumed), live_state(train(tmp_path, run="unbroken", spec=adapted_spec())))


def test_the_next_job_reclaims_a_killed_jobs_memory_and_spares_a_live_ones(tmp_path, memory, settings):
    killed(tmp_path, 3, settings)
    (left,) = memory.iterdir()
    with closing(build(tmp_path, settings, run="live")):
        (live,) = memory.iterdir()
        train(tmp_path, settings, run="third")
        assert list(memory.iterdir()) == [live] != [left]


def test_too_little_memory_is_refused_before_the_first_step(tmp_path, memory, settings, monkeypatch):
    killed(tmp_path, 3, settings)
    taken = sum(path.stat().st_size for path in memory.glob("*/*/*.safetensors"))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0.9 * taken))
    with pytest.raises(ConfigError, match="memory_interval needs .* kB in .*memory.*--shm-size"):
        train(tmp_path, settings, [At(1, die)], run="second")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=taken))
    killed(tmp_path, 1, settings, run="second")


def test_memory_that_fills_up_later_does_not_end_the_run(tmp_path, settings, unbroken, monkeypatch, capfd):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.posix_fallocate", refuse)
    assert_identical(live_state(train(tmp_path, settings)), unbroken.state)
    assert capfd.readouterr().err.count("No space left") == 1


def test_a_host_takes_files_only_from_its_job_and_only_into_its_folder(tmp_path, memory):
    (tmp_path / "file").write_text("state")
    with closing(PeerServer(memory)) as server:
        for peer, name in [(server.peer._replace(secret=bytes(32)), "a-0/manifest.json"), (server.peer, "../other")]:
            with pytest.raises(ConnectionError):
                peer.send(name, tmp_path / "file")
        server.peer.send("b-1/manifest.json", tmp_path / "file")
    assert [path.read_text() for path in memory.glob("*/*")] == ["state"] and not (tmp_path / "other").exists()


def on_hosts(folder, hosts, layout, step):
    """The step and state that the ranks start from, and the state a step before their end."""
    (memory := folder / hosts[world.rank()]).mkdir(exist_ok=True)
    settings = {"checkpoint.memory_interval": 1, "checkpoint.memory_folder": str(memory), "checkpoint.interval": 100}
    states = []
    trainer = build(folder, settings | layout | {"training.global_batch_size": 6}, [At(step, die)])
    start = trainer.step, live_state(trainer)
    trainer.callbacks.insert(0, At(step - 1, lambda trainer: states.append(live_state(trainer))))
    trainer.callbacks.insert(0, At(step, lambda trainer: world.wait_for_all()))
    with pytest.raises(KilledError):
        trainer.train()
    return *start, states[0]


def test_a_lost_host_costs_no_state_in_any_layout(tmp_path, monkeypatch):
    monkeypatch.setenv(LAUNCHER_REPORTS, "1")
    write_corpus(tmp_path / "corpus.jsonl")
    *_, state = run_ranks(3, on_hosts, tmp_path, "abc", {}, 3)[0]
    shutil.rmtree(tmp_path / "a")
    split = {"parallelism.tensor_parallel_degree": 2}
    step, restored, state_after = run_ranks(2, on_hosts, tmp_path, "cb", split, 4)[0]
    assert step == 2
    assert_identical(restored, state)
    shutil.rmtree(tmp_path / "c")
    step, restored, _ = on_hosts(tmp_path, "b", {}, 5)
    assert step == 3 and not list(tmp_path.glob("run/checkpoint/step-*"))
    assert_identical(restored, state_after)
