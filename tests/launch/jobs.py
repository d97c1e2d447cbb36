"""Real launchers as child processes, and a module for `job.imports` that makes their ranks misbehave on cue."""

import os
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        assert process is None or process.poll() is None, f"the job ended early, with status {process.returncode}"
        time.sleep(0.05)


@contextmanager
def run_train(log, *arguments, **variables):
    """run_train.sh in the folder of `log`, which takes all its output."""
    environment = os.environ | {"PYTHON": sys.executable} | {name: str(value) for name, value in variables.items()}
    with log.open("w") as file:
        command = [CHECKOUT / "run_train.sh", *map(str, arguments)]
        process = subprocess.Popen(command, env=environment, cwd=log.parent, stdout=file, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def with_hooks(folder, hooks):
    """Overrides that add a callback with these methods to every rank's trainer. `RANK` and `ATTEMPT` are defined."""
    path = folder / "trouble.py"
    path.write_text(_TROUBLE.format(hooks=textwrap.indent(textwrap.dedent(hooks), "    ")))
    return {"job.imports": [str(path)]}


_TROUBLE = """
import os, pathlib, signal, time
from torchtitan_like import Trainer
from torchtitan_like.callback import Callback

RANK, ATTEMPT = int(os.environ.get("RANK", 0)), int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
HERE = pathlib.Path(__file__).parent

class Trouble(Callback):
{hooks}

def train_with_trouble(trainer, train=Trainer.train):
    trainer.callbacks.append(Trouble())
    train(trainer)

Trainer.train = train_with_trouble
"""
