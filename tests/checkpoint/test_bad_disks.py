import errno
import itertools
import os
import resource
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from tests.checkpoint.runs import (
    At,
    assert_identical,
    build,
    contents,
    flip_byte,
    listing,
    live_state,
    saved_state,
    stop_at,
    train,
)
from tests.tiny import logged, tiny_file
from torchtitan_like import ConfigError
from torchtitan_like.checkpoint import catalog, open_checkpoint, writer
from torchtitan_like.errors import RunError
from torchtitan_like.runtime.store import Location

SHARD = "rank-00000.safetensors"
DAMAGE = {
    "flipped byte": (lambda step: flip_byte(step / SHARD), "does not match its checksum"),
    "truncated file": (lambda step: os.truncate(step / SHARD, 5000), "has 5000 of"),
    "missing shard": (lambda step: (step / SHARD).unlink(), f"{SHARD} is missing"),
    "missing manifest": (lambda step: (step / "manifest.json").unlink(), "manifest.json is missing"),
    "truncated manifest": (lambda step: os.truncate(step / "manifest.json", 99), "not valid JSON"),
    "flipped manifest": (lambda step: flip_byte(step / "manifest.json", -4), "does not match its checksum"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_set_aside_and_the_run_recovers(finished, tmp_path, unbroken, cli, kind):
    damage, message = DAMAGE[kind]
    assert cli("checkpoints", tmp_path / "run", "--check")[0] == 0
    damage(finished / "step-6")
    remains = {path.name: data for path, data in contents(finished / "step-6").items()}
    status, out, _ = cli("checkpoints", tmp_path / "run", "--check")
    assert status == 1 and message in out.splitlines()[-1] and out.count("good") == 2

    status, _, err = cli("train", tiny_file(tmp_path, {"training.steps": 6}))
    assert status == 0 and "step-6 is damaged" in err and message in err and f"from {finished}/step-4" in err
    assert {path.name: data for path, data in contents(finished / "aside-step-6-damaged").items()} == remains
    assert_identical(saved_state(finished / "step-6"), unbroken.state)
    assert "aside-step-6-damaged" in cli("checkpoints", finished)[1]


def test_with_no_good_checkpoint_the_run_stops_every_time(finished, tmp_path):
    for step, kind in zip((2, 4, 6), ("missing manifest", "flipped byte", "missing shard"), strict=True):
        DAMAGE[kind][0](finished / f"step-{step}")
    before = contents(tmp_path / "run")
    with pytest.raises(RunError, match=r"(?s)no good checkpoint.*step-6.*step-4.*step-2"):
        train(tmp_path, {"training.steps": 8})
    assert contents(tmp_path / "run") == before


def test_a_newer_format_is_refused_rather_than_set_aside(finished, tmp_path):
    manifest = finished / "step-6/manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(ConfigError, match="format version 3"):
        train(tmp_path)
    assert listing(finished) == ["step-2", "step-4", "step-6"]


def test_a_kill_between_any_two_file_operations_leaves_a_run_that_resumes(tmp_path, unbroken, monkeypatch):
    """A copy of the folder before each operation is what a kill at that instant would leave."""
    run, copies, lock = tmp_path / "run", {}, threading.Lock()
    settings = {"checkpoint.keep_latest_k": 1, "checkpoint.async_mode": "disabled"}

    def copying(operation):
        def wrapped(*arguments, **options):
            if lock.acquire(blocking=False):
                key = tuple(sorted(str(path) for path in (run / "checkpoint").glob("step-*/**/*")))
                key += tuple(listing(run / "checkpoint"))
                if key not in copies:
                    copies[key] = shutil.copytree(run, tmp_path / f"kill-{len(copies)}").name
                lock.release()
            return operation(*arguments, **options)

        return wrapped

    trainer = build(tmp_path, settings, [stop_at(4)])
    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "remove", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        patch.setattr(Location, "writing", copying(Location.writing))
        trainer.train()

    starts = []
    for name in copies.values():
        resumed = build(tmp_path, settings, run=name)
        starts.append(resumed.step)
        resumed.train()
        assert_identical(live_state(resumed), unbroken.state)
        assert logged(resumed.config) == unbroken.losses
        assert [each for each in listing(tmp_path / name / "checkpoint") if "unfinished" not in each] == ["step-6"]
    assert [step for step, _ in itertools.groupby(starts)] == [0, 2, 4] and len(starts) > 12


@contextmanager
def no_room():
    """The kernel refuses to let a file pass 50 KB, as a full disk would: part of a shard gets written."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda trainer: (
            trainer.checkpointer.wait(),
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1])),
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("mode", ["async", "disabled"])
def test_a_full_disk_is_reported_at_once_and_costs_no_checkpoint(tmp_path, unbroken, capsys, mode):
    settings, heard = {"checkpoint.keep_latest_k": 1, "checkpoint.async_mode": mode}, []
    listen = At(5, lambda trainer: (trainer.checkpointer.wait(), heard.append(capsys.readouterr().err)))
    with no_room() as fill, pytest.raises(RunError, match="2 saves in a row failed.*Step 2 is saved"):
        train(tmp_path, settings, [At(3, fill), listen])
    assert "Saving step 4 failed: cannot write" in heard[0]
    assert listing(tmp_path / "run/checkpoint") == ["step-2"]
    assert_identical(live_state(train(tmp_path, settings)), unbroken.state)


def test_a_run_outlives_a_failed_save_but_not_several_in_a_row(tmp_path, monkeypatch):
    def fill_at(steps):
        def write(target, tensors, real=writer.write_file):
            is_full = int(target.parent.name.removeprefix("step-")) in steps
            return real(Location.at("/dev/full") if is_full else target, tensors)

        return write

    once, always = fill_at({2, 4}), fill_at(range(2, 99))
    monkeypatch.setattr(writer, "write_file", once)
    settings = {"checkpoint.interval": 1, "checkpoint.max_failed_saves": 2}
    train(tmp_path, settings)
    assert listing(tmp_path / "run/checkpoint") == ["step-1", "step-3", "step-5", "step-6"]
    monkeypatch.setattr(writer, "write_file", always)
    trainer = build(tmp_path, settings, run="full")
    with pytest.raises(RunError, match="3 saves in a row failed.*No space left on device"):
        trainer.train()
    assert trainer.step == 4


def test_training_goes_on_during_a_save_which_still_holds_its_own_step(tmp_path, unbroken, monkeypatch):
    stepped, real = threading.Event(), writer.write_file
    monkeypatch.setattr(writer, "write_file", lambda *arguments: stepped.wait(60) and real(*arguments))
    train(tmp_path, callbacks=[At(3, lambda trainer: stepped.set())])
    step = "checkpoint/step-2"
    assert_identical(saved_state(tmp_path / "run" / step), saved_state(unbroken.run / step))
    direct = train(tmp_path, callbacks=[stop_at(2)], run="direct")
    assert_identical(saved_state(tmp_path / "run" / step), live_state(direct))


def test_retention_keeps_the_newest_and_every_nth(tmp_path):
    train(tmp_path, {"checkpoint.interval": 1, "checkpoint.keep_latest_k": 2, "checkpoint.keep_every": 3})
    assert listing(tmp_path / "run/checkpoint") == ["step-3", "step-5", "step-6"]
    assert catalog.expired([1, 2, 3], 0, None) == []


def test_retention_never_ends_a_run(tmp_path, monkeypatch, capfd):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(os, "rmdir", lambda path, real=os.rmdir, **_: (refuse if "step-" in str(path) else real)(path))
    train(tmp_path, {"checkpoint.keep_latest_k": 1})
    assert "step-2 stays for now" in capfd.readouterr().err
    assert open_checkpoint(tmp_path / "run").step == 6


def test_a_second_live_job_is_refused_until_the_first_dies(tmp_path):
    (tmp_path / "run").mkdir()
    take = "import fcntl, sys; file = open(sys.argv[1], 'a'); fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)"
    hold = f"{take}; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path / "run/.lock"], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(ConfigError, match="job.dump_folder.*in use by a live job"):
            build(tmp_path)
        other.kill()
    first = build(tmp_path, {"checkpoint.folder": str(tmp_path / "run-store")})
    with pytest.raises(ConfigError, match="job.dump_folder.*in use"):
        build(tmp_path)
    with pytest.raises(ConfigError, match="checkpoint.folder.*in use"):
        build(tmp_path, {"checkpoint.folder": str(tmp_path / "run-store")}, run="other")
    rival = subprocess.run([sys.executable, "-c", take, tmp_path / "run/.lock"], capture_output=True)
    assert b"BlockingIOError" in rival.stderr
    first.close()
    build(tmp_path).close()


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").write_text("")
    for key in ("job.dump_folder", "checkpoint.folder"):
        with pytest.raises(ConfigError, match=f"{key}: cannot write"):
            build(tmp_path, {key: str(tmp_path / "file/inside")})
    with pytest.raises(ConfigError, match="cannot use nosuch://x"):
        build(tmp_path, {"checkpoint.folder": "nosuch://x"})


def test_a_save_whose_file_is_removed_meanwhile_is_not_reported_as_done(tmp_path, monkeypatch, capfd):
    real = writer.write_file
    monkeypatch.setattr(writer, "write_file", lambda target, tensors: (real(target, tensors), target.remove())[0])
    with pytest.raises(RunError, match="would not load"):
        train(tmp_path, {"training.steps": 1})
    assert "Saved" not in capfd.readouterr().err
