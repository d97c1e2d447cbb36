"""Telling a rank that has stopped from one that is only slow, and naming a host that is."""

import os
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from tests.launch.jobs import CHECKOUT, wait_until
from torchtitan_like.launch.processes import Processes, Silence
from torchtitan_like.metrics.stragglers import Stragglers

PATIENCE = 0.2
PROGRAM = """
import ctypes, os, signal, time
from torchtitan_like.runtime import heartbeat
heartbeat.start({patience})
{before}
heartbeat.report(is_ready=True)
{then}
"""
STEPPED = "heartbeat.report(has_stepped=True)"
SLEEP_WITH_THE_LOCK = "ctypes.PyDLL(None).sleep(600)"


@pytest.mark.skipif(sys.platform != "linux", reason="needs the states of threads")
@pytest.mark.parametrize(
    ("before", "then", "has_stopped"),
    [
        pytest.param("", "os.kill(os.getpid(), signal.SIGSTOP)", True, id="stopped"),
        pytest.param(STEPPED, SLEEP_WITH_THE_LOCK, True, id="frozen"),
        pytest.param("", SLEEP_WITH_THE_LOCK, False, id="loading a driver"),
        pytest.param(STEPPED, "time.sleep(600)", False, id="waiting for a compiler or a save"),
        pytest.param(STEPPED, "sum(range(10**15))", False, id="computing with the lock"),
    ],
)
def test_only_a_rank_that_is_silent_and_idle_has_stopped(before, then, has_stopped):
    command = [sys.executable, "-c", PROGRAM.format(patience=PATIENCE, before=before, then=then)]
    rank = Processes(command, os.environ | {"PYTHONPATH": str(CHECKOUT)}).start({"LOCAL_RANK": "0"}, {})
    with closing(rank):
        try:
            wait_until(lambda: rank.listen() and "is_ready" in rank.reported, rank.process)
            if has_stopped:
                wait_until(rank.has_stopped, rank.process, seconds=60)
            for _ in range(0 if has_stopped else 20):
                time.sleep(PATIENCE / 5)
                assert not rank.has_stopped()
        finally:
            rank.kill()


def test_time_in_which_the_launcher_was_suspended_is_no_silence(monkeypatch):
    silence, later = Silence(), time.monotonic() + 3600
    monkeypatch.setattr("time.monotonic", lambda: later)
    assert 0 < silence.note(was_heard=False) < 1


@pytest.mark.parametrize(
    ("lines", "named"),
    [
        ([[1, 1, 3, 5]] * 12, "rank 3 held them up, lately with 1.67 times"),
        ([[1, 1, 3, 3]] * 12, None),  # The second stage has more work.
        ([[1, 2, 3, 3]] * 4 + [[1, 1, 3, 3]] + [[1, 2, 3, 3]] * 4, None),
        ([[0.01, 0.02, 3, 3]] * 12, None),
    ],
)
def test_a_host_is_named_once_when_it_is_steadily_slower_than_its_stage(capfd, lines, named):
    dims = SimpleNamespace(world_size=4, pp=2, rank=3, device="cpu", all_reduce=lambda tensor, axis: tensor)
    stragglers = Stragglers(dims)
    for seconds in lines:
        stragglers.note(torch.tensor(seconds, dtype=torch.float64), 6.0)
    said = " ".join(capfd.readouterr().err.split())
    assert said.count(f"The host {os.uname().nodename} is steadily slower") == bool(named) and (named or "") in said
