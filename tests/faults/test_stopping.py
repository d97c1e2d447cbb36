import multiprocessing
import os
import signal
import subprocess
import threading
import time

import pytest

from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like.callback import Callback
from torchtitan_like.config.faults import STOP_SIGNALS
from torchtitan_like.engine.watchdog import describe_stacks
from torchtitan_like.runtime.signals import StopSignals
from torchtitan_like.trainer import Trainer


class SignalAt(Callback):
    def __init__(self, step, number):
        self.step, self.number = step, number

    def before_step(self, trainer):
        if trainer.step == self.step:
            signal.raise_signal(self.number)


def test_each_signal_finishes_the_step_and_saves_and_the_run_goes_on_unchanged(tmp_path):
    unbroken, config = (tiny_config(tmp_path, {"training.steps": 6}, run) for run in ("unbroken", "stopped"))
    Trainer(unbroken).train()
    for step, number in enumerate([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], start=2):
        trainer = Trainer(config, [SignalAt(step, number)])
        trainer.train()
        assert (trainer.step, trainer.stop_reason) == (step, number.name)
        assert (tmp_path / "stopped" / "checkpoint" / f"step-{step}").is_dir()
    Trainer(config).train()
    assert logged(config) == logged(unbroken)


def test_a_signal_to_every_process_of_the_job_spares_the_loaders_worker_until_the_run_is_saved(tmp_path):
    others, workers = set(multiprocessing.active_children()), []

    class SignalAll(SignalAt):
        def before_step(self, trainer):
            if trainer.step == self.step:
                workers.extend(set(multiprocessing.active_children()) - others)
                assert os.getpgid(workers[0].pid) != os.getpgid(0)
                subprocess.run(["sh", "-c", f"kill -TERM {workers[0].pid} {os.getpid()}"], check=True)
                workers[0].join(0.3)

        def on_train_end(self, trainer):
            assert workers[0].is_alive()
            workers[0].terminate()  # As the rank does when it exits.
            workers[0].join(10)
            assert workers[0].exitcode == 0

    Trainer(tiny_config(tmp_path, {"data.num_workers": 1}), [SignalAll(2, signal.SIGTERM)]).train()
    assert (tmp_path / "run" / "checkpoint" / "step-2").is_dir()


def test_the_time_limit_saves_and_says_how_to_go_on(tmp_path, cli):
    status, out, _ = cli("train", tiny_file(tmp_path), "--training.max_minutes", 1e-9)
    assert status == 0
    assert "Stopped at step 1 of 3 (training.max_minutes" in out and "same command" in out
    assert (tmp_path / "run" / "checkpoint" / "step-1").is_dir()
    status, out, _ = cli("train", tiny_file(tmp_path), "--training.max_minutes", 60, "--job.print_config")
    assert status == 0 and "Stopped" not in out
    assert "max_minutes = 60" in out and out.endswith(f"Results are in {tmp_path / 'run'}\n")


def test_a_second_ctrl_c_quits_but_an_echo_of_the_first_does_not():
    signals = StopSignals()
    signals.install()
    try:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        time.sleep(1)
        signal.raise_signal(signal.SIGTERM)
        assert signals.received == signal.SIGINT
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    finally:
        signals.restore()


def test_printing_cannot_fail_after_a_ctrl_c_that_also_ended_the_reader():
    signals, stdout, (reader, writer) = StopSignals(), os.dup(1), os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    signals.install()
    try:
        signal.raise_signal(signal.SIGINT)
        assert os.write(1, b"Saved") == 5
    finally:
        signals.restore()
        os.dup2(stdout, 1)


def test_a_trainer_leaves_no_handler_or_thread_behind_and_runs_in_any_thread(tmp_path):
    handlers, threads = [signal.getsignal(number) for number in STOP_SIGNALS], set(threading.enumerate())
    Trainer(tiny_config(tmp_path)).train()
    config = tiny_config(tmp_path, run="threaded")
    thread = threading.Thread(target=Trainer(config).train)
    thread.start()
    thread.join()
    assert len(logged(config)) == 3
    assert [signal.getsignal(number) for number in STOP_SIGNALS] == handlers
    assert set(threading.enumerate()) <= threads


def test_a_hang_report_gives_each_stack_once_and_the_odd_one_last():
    stacks = {**dict.fromkeys(range(1000), "  waiting\n"), 3: "  stuck\n", 998: None, 997: None}
    lines = [line for line in describe_stacks(stacks).splitlines() if line]
    assert lines[:3] == ["ranks 0-2, 4-996, 999:", "  waiting", "ranks 997-998:"]
    assert "gave no stack" in lines[3]
    assert lines[4:] == ["rank 3:", "  stuck"]
