"""Outages, second jobs, `status` and `request`, on a store that is a folder behind a URL."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from tests.checkpoint.runs import (
    At,
    assert_identical,
    build,
    contents,
    listing,
    live_state,
    saved_state,
    stop_at,
    train,
)
from tests.launch.jobs import CHECKOUT, wait_until
from tests.tiny import logged, tiny_file
from torchtitan_like import ConfigError
from torchtitan_like.checkpoint import saver
from torchtitan_like.errors import RunError
from torchtitan_like.runtime import live
from torchtitan_like.runtime.store import Location

ON_STORE = {"checkpoint.folder": "flaky://run"}


@pytest.fixture
def store(tmp_path, monkeypatch):
    class Disk(LocalFileSystem):
        cachable, is_down, failures = False, False, 0

        def _strip_protocol(self, path):
            if Disk.is_down or Disk.failures:
                Disk.failures = max(0, Disk.failures - 1)
                raise ConnectionError("the store is away")
            return super()._strip_protocol(path)

    class Flaky(DirFileSystem):
        protocol, cachable, async_impl = "flaky", False, False

        def __init__(self, **_):
            super().__init__(root, disk)

    disk, root = Disk(), str(tmp_path / "store")
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    monkeypatch.setattr(live, "BEAT_SECONDS", 0.1)
    return Disk


def test_a_short_outage_at_the_last_save_or_at_a_resume_is_waited_out(store, tmp_path, unbroken, monkeypatch):
    monkeypatch.setenv("TORCHTITAN_LIKE_RETRY_SECONDS", "60")
    monkeypatch.setattr(live.StatusWriter, "_collect_requests", lambda *_: None)
    monkeypatch.setattr(live, "BEAT_SECONDS", 2)
    train(tmp_path, ON_STORE, [stop_at(3), At(3, lambda _: setattr(store, "failures", 3))])
    assert "step-3" in listing(tmp_path / "store/run")
    store.failures = 2
    assert_identical(live_state(train(tmp_path, ON_STORE)), unbroken.state)


def test_a_run_tries_once_more_before_it_gives_up(store, tmp_path):
    def set_down(step, value):
        return At(step, lambda trainer: (trainer.checkpointer.wait(), setattr(store, "is_down", value)))

    train(tmp_path, ON_STORE | {"checkpoint.interval": 1}, [set_down(2, True), set_down(5, False)])
    assert [name for name in listing(tmp_path / "store/run") if "step" in name] == ["step-1", "step-5", "step-6"]


def test_the_last_resort_is_the_local_disk_from_which_the_same_command_goes_on(store, tmp_path, unbroken):
    with pytest.raises(RunError, match=f"Step 3 is saved in {tmp_path}/run/unsent-checkpoint/step-3"):
        train(tmp_path, ON_STORE, [stop_at(3), At(3, lambda _: setattr(store, "is_down", True))])
    assert saved_state(tmp_path / "run/unsent-checkpoint")
    store.is_down = False
    resumed = build(tmp_path, ON_STORE)
    assert resumed.step == 3 and not (tmp_path / "run/unsent-checkpoint").exists()
    resumed.train()
    assert logged(resumed.config) == unbroken.losses


def test_a_store_that_hangs_does_not_keep_the_last_save_from_the_disk(store, tmp_path, monkeypatch):
    on_disk, hangs = tmp_path / "run/unsent-checkpoint/step-3/manifest.json", threading.Event()
    answer = store._strip_protocol

    def answer_once_it_is_on_the_disk(self, path):
        if hangs.is_set():
            wait_until(on_disk.exists, seconds=20)
            hangs.clear()
        return answer(self, path)

    monkeypatch.setattr(store, "_strip_protocol", answer_once_it_is_on_the_disk)
    monkeypatch.setattr(saver, "_FIRST_TRY_SECONDS", 0.1)
    train(tmp_path, ON_STORE, [At(2, lambda _: hangs.set()), stop_at(3)])  # Step 2's save hangs too.
    assert saved_state("flaky://run/step-3") and not on_disk.exists()


def test_a_copy_of_a_live_jobs_folder_has_no_job(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "BEAT_SECONDS", 0.01)
    folder = Location.at(tmp_path / "run")
    beacon = live.StatusWriter([folder], live.Status(ranks=[live.RankProcessId(rank=0, host="here", pid=os.getppid())]))
    beacon._write(folder / live.LIVE)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert live.live_job(folder) and not live.live_job(Location.at(tmp_path / "copy"))


def test_the_history_follows_the_run_from_machine_to_machine(store, tmp_path, unbroken):
    settings = ON_STORE | {"metrics.enable_tensorboard": True}
    for run, last in (("a", 2), ("b", 4), ("a", 6)):
        config = train(tmp_path, settings, [stop_at(last)], run=run).config
        assert logged(config) == unbroken.losses[:last]
    assert len(listing(tmp_path / "a/tb")) == len(list(tmp_path.glob("a/provenance/*.json"))) == 3
    assert (tmp_path / "store/run/history/metrics.jsonl").read_text() == (tmp_path / "a/metrics.jsonl").read_text()


def test_a_run_at_a_url_with_a_password_resumes_and_stores_it_nowhere(store, tmp_path, monkeypatch):
    flaky = fsspec.get_filesystem_class("flaky")
    monkeypatch.setattr(flaky, "_strip_protocol", classmethod(lambda _, url: url.rpartition("@host/")[2]))
    for last in (1, 2):
        assert train(tmp_path, {"checkpoint.folder": "flaky://me:DUMMY@host/run"}, [stop_at(last)]).step == last
    assert not [path for path, data in contents(tmp_path).items() if b"DUMMY" in data]


def test_a_second_job_at_a_url_is_refused_and_one_that_was_taken_for_dead_writes_no_more(store, tmp_path, monkeypatch):
    def second_job(trainer):
        trainer.checkpointer.wait()
        with pytest.raises(ConfigError, match="checkpoint.folder: flaky://run is in use by a live job"):
            build(tmp_path, ON_STORE, run="b")
        with monkeypatch.context() as patch:
            patch.setattr(live, "live_job", lambda _: None)  # As if the first had been frozen.
            patch.setattr(live.StatusWriter, "_other_job", lambda *_: None)
            train(tmp_path, ON_STORE | {"checkpoint.interval": 5}, [stop_at(3)], run="b")

    with pytest.raises(RunError, match="another job has taken over"):
        train(tmp_path, ON_STORE, [At(3, second_job)], run="a")
    assert [name for name in listing(tmp_path / "store/run") if "step" in name] == ["step-2", "step-3"]


def test_status_and_requests_reach_a_job_through_its_store(store, tmp_path, cli):
    seen = {}

    def ask(*kinds):
        def action(trainer):
            trainer.checkpointer.wait()
            seen[trainer.step] = json.loads(cli("status", "flaky://run", "--json")[1])
            assert [cli("request", "flaky://run", kind)[0] for kind in kinds] == [0] * len(kinds)
            wait_until(lambda: not Location.at("flaky://run/.requests").names())
            time.sleep(0.05)

        return action

    settings = ON_STORE | {"checkpoint.interval": 100, "validation.enable": True, "validation.fraction": 0.2}
    trainer = train(tmp_path, settings, [At(2, ask("save", "validate")), At(4, ask("stop"))])
    assert [name for name in listing(tmp_path / "store/run") if "step" in name] == ["step-3", "step-5"]
    assert len(logged(trainer.config, "val_loss")) == 1
    assert seen[4]["ranks"] == [{"rank": 0, "host": socket.gethostname(), "pid": os.getpid()}]
    assert (seen[4]["state"], seen[4]["step"], seen[4]["health"]) == ("running", 3, "healthy")
    assert seen[4]["seconds_left"] == pytest.approx(3 / seen[4]["steps_per_second"])
    for place in (tmp_path / "run", "flaky://run"):
        status = json.loads(cli("status", place, "--json")[1])
        assert (status["state"], status["step"], status["last_checkpoint"]) == ("stopped", 5, 5)
    assert "no live job" in cli("request", tmp_path / "run", "save")[2]


def test_status_tells_how_a_run_ended(finished, tmp_path, cli):
    assert "finished" in cli("status", finished / "step-2")[1]
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, {"training.steps": 9}, [At(7, lambda _: 1 / 0)])
    assert "failed (division by zero)" in cli("status", tmp_path / "run")[1]
    for name in ("status.json", "run_record.json", "checkpoint/run_record.json"):  # As an earlier release left it.
        (tmp_path / "run" / name).unlink()
    assert json.loads(cli("status", tmp_path / "run", "--json")[1])["step"] == 6


SCRIPT = """
import shutil, signal, sys
from torchtitan_like import Callback, Trainer, load_config

class Signal(Callback):
    def before_step(self, trainer):
        folder = trainer.config.job.dump_folder
        shutil.copy(f"{folder}/.live.json", f"{folder}/at-step-1.json")
        signal.raise_signal(signal.SIGTERM)

Trainer(load_config(sys.argv[1]), [Signal()]).train()
print("the script goes on")
"""


def test_a_script_that_a_signal_ends_does_not_look_finished(tmp_path, cli):
    command = [sys.executable, "-c", SCRIPT, tiny_file(tmp_path)]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (75, "the script goes on\n"), done.stderr
    assert json.loads(cli("status", tmp_path / "run", "--json")[1])["state"] == "stopped"
    (tmp_path / "run/at-step-1.json").rename(tmp_path / "run" / live.LIVE)  # As a kill would have left it.
    (tmp_path / "run" / live.STATUS).unlink()
    assert json.loads(cli("status", tmp_path / "run", "--json")[1])["state"] == "failed"


def test_compare_names_the_first_step_whose_fingerprints_differ(tmp_path, unbroken, cli):
    train(tmp_path, {"data.skip_steps": [4]})
    assert "first differ at step 4; they were equal at step 3" in cli("compare", unbroken.run, tmp_path / "run")[1]
