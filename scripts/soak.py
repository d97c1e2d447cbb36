"""Trains a tiny model for a long time, and fails if memory, step time, open files or threads grow.

Logging, TensorBoard, validation and checkpoints with retention are all on, and the data goes through many epochs. Step
time is CPU time, so other work on the machine matters little. The first window warms up and is not judged.
"""

import argparse
import contextlib
import gc
import io
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from torchtitan_like import Callback, Trainer, load_config
from torchtitan_like.callback import StepResult
from torchtitan_like.cli.parser import positive_int
from torchtitan_like.data.preparing.store import _opened
from torchtitan_like.launch.spawn import run_ranks

WINDOWS = 10
SETTINGS = {
    "model.args": {"dim": 32, "n_layers": 2, "n_heads": 2},
    "training.dataset_path": str(Path(__file__).resolve().parents[1] / "docs" / "*.md"),
    "training.seq_len": 32,
    "training.global_batch_size": 4,
    "training.device": "cpu",
    "compile.enable": False,
    "checkpoint.interval": 200,
    "checkpoint.keep_latest_k": 2,
    "validation.freq": 200,
    "validation.fraction": 0.2,
}


@dataclass
class Window:
    step: int
    milliseconds: float
    mebibytes: float
    objects: int
    files: int
    threads: int


class Gauge(Callback):
    """Medians over each window, since a save in progress holds memory and a thread for a while."""

    def __init__(self, length: int) -> None:
        self.length, self.process = length, psutil.Process()
        self.windows: list[Window] = []
        self.readings: list[tuple[float, float, int]] = []
        self.last = time.process_time()

    def after_step(self, trainer: Trainer, result: StepResult) -> None:
        seconds, process = time.process_time() - self.last, self.process
        self.readings.append((seconds * 1e3, process.memory_info().rss / 2**20, process.num_threads()))
        if trainer.step % self.length == 0:
            milliseconds, mebibytes, threads = map(statistics.median_low, zip(*self.readings, strict=True))
            self.readings.clear()
            _opened.cache_clear()  # It holds a bounded number of files, and opens each at its first use.
            gc.collect()
            objects, files = len(gc.get_objects()), process.num_fds()
            self.windows.append(Window(trainer.step, milliseconds, mebibytes, objects, files, threads))
        self.last = time.process_time()


def soak(folder: str, steps: int) -> list[Window]:
    gauge = Gauge(steps // WINDOWS)
    config = load_config("debug", SETTINGS | {"job.dump_folder": folder, "training.steps": steps})
    with contextlib.redirect_stderr(io.StringIO()):
        Trainer(config, [gauge]).train()
    return gauge.windows


def growth(windows: list[Window]) -> list[str]:
    """What grew from the three windows after the first to the last three."""
    faults = []
    for name, factor, margin in [
        ("milliseconds", 1.2, 0),
        ("mebibytes", 1, 5),
        ("objects", 1, 1000),
        ("files", 1, 0),
        ("threads", 1, 0),
    ]:
        early, late = (statistics.median(getattr(w, name) for w in part) for part in (windows[1:4], windows[-3:]))
        if late > early * factor + margin:
            faults.append(f"{name} grew from {early:.6g} to {late:.6g}")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive_int, default=20_000)
    parser.add_argument("--nproc", type=positive_int, default=1, help="more than one shards the model")
    options = parser.parse_args()
    if options.steps < WINDOWS:
        parser.error(f"--steps must be {WINDOWS} or more")
    with tempfile.TemporaryDirectory() as folder:
        if options.nproc == 1:
            ranks = [soak(folder, options.steps)]
        else:
            ranks = run_ranks(options.nproc, soak, folder, options.steps, timeout=600 + options.steps)
    faults = []
    for rank, windows in enumerate(ranks):
        print(f"\nrank {rank}\n   step  ms/step      MiB  objects  files  threads")
        for w in windows:
            print(f"{w.step:7} {w.milliseconds:8.2f} {w.mebibytes:8.1f} {w.objects:8} {w.files:6} {w.threads:8}")
        faults += [f"rank {rank}: {fault}" for fault in growth(windows)]
    print("\n" + ("\n".join(faults) or "Flat."))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
