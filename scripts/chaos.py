"""Break a run again and again, and check that it still ends where an unbroken run does.

    python scripts/chaos.py [--faults 1000 | --kills 50] [--seed 0] [--layouts changing|same|both|alone]

--faults  A job with copies in memory runs under the launcher, and is struck from outside by fault_injection.py.
          Changing layouts use training.exact. With both, each gets half of the faults. Alone is a single rank.
--kills   A job that has only its disk gets a SIGKILL during start-up, a step, a save or retention. To hit windows that
          last a millisecond, the victim counts the file operations of that phase, and at one sets a short random fuse.
"""

import argparse
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts import fault_injection
from scripts.live_job import ENDLESS, TINY, LiveJob, logged_steps, write_corpus
from torchtitan_like import JobConfig, Trainer, load_config
from torchtitan_like.callback import Callback
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime import world
from torchtitan_like.runtime.layouts import Layout, parse_layout

LAYOUTS = ["dp_shard=1", "dp_shard=2", "dp_shard=3", "dp_replicate=2", "tp=2", "pp=2", "cp=2", "dp_shard=2,tp=2"]
EXACT_LAYOUTS = ["dp_shard=1", "dp_shard=2", "dp_shard=3", "dp_replicate=2", "pp=2"]
EXACT = {"training.exact": True, "training.local_batch_size": 2, "faults.audit_every": 5}
FIXED: dict[str, list[str | None]] = {
    "changing": [None],
    "same": ["dp_shard=2"],
    "both": [None, "dp_shard=2"],
    "alone": ["dp_shard=1"],
}
TOLERANCE = 1e-4  # Relative, for each parameter.
SETTINGS = {
    **TINY,
    "checkpoint.interval": 2,
    "checkpoint.keep_latest_k": 1,  # So that one wrong deletion loses the run.
    "validation.enable": False,
    "metrics.enable_tensorboard": False,
}
# For each phase, about how many events it has in a launch, and the longest fuse in seconds.
PHASES = {"start-up": (14, 0.05), "step": (4, 0.02), "save": (20, 0.002), "retention": (8, 0.001)}
FILE_EVENTS = {"open", "os.listdir", "os.mkdir", "os.remove", "os.rename", "os.rmdir"}
MOST_STEPS = 8  # A launch that is still alive after so many is killed there.


@dataclass
class Killer(Callback):
    phase: str
    events_left: int
    fuse: float
    rank: int
    note: Path
    """Takes the phase, just before the kill, to tell it from a launch that failed."""
    first_step: int | None = None
    newest_folder: int = 0

    def on_train_start(self, trainer: Trainer) -> None:
        self.first_step = self.newest_folder = trainer.step

    def before_step(self, trainer: Trainer) -> None:
        if trainer.step == min((self.first_step or 0) + MOST_STEPS, trainer.config.training.steps):
            self.kill("step")
        self.count("step")

    def on_file_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in FILE_EVENTS or not str(arguments[0]).startswith(str(self.note.parent / "killed")):
            return
        if self.first_step is None:
            self.count("start-up")
        elif (folder := re.search(r"step-(\d+)", str(arguments[0]))) and event != "os.listdir":
            self.newest_folder = max(self.newest_folder, int(folder[1]))
            self.count("save" if int(folder[1]) == self.newest_folder else "retention")

    def count(self, phase: str) -> None:
        if phase == self.phase and world.rank() == self.rank:
            self.events_left -= 1
            if self.events_left == 0 and self.fuse:
                threading.Timer(self.fuse, self.kill, [phase]).start()
            elif self.events_left == 0:
                self.kill(phase)

    def kill(self, phase: str) -> None:
        with self.note.open("a") as file:
            file.write(f"{phase}\n")
        os.kill(os.getpid(), signal.SIGKILL)


def draw_killer(draw: random.Random, phase: str, layout: Layout, note: Path) -> Killer:
    events, fuse = PHASES[phase]
    rank = draw.randrange(layout.world_size) if phase in ("step", "save") else 0  # Rank 0 alone tidies and deletes.
    if phase == "save" and rank != 0:
        events //= 4  # It only writes its shard.
    return Killer(phase, draw.randint(1, events), draw.choice([0, draw.uniform(0, fuse)]), rank, note)


def train(config: JobConfig, killer: Killer | None) -> None:
    with open(f"{config.job.dump_folder}.log", "a") as log:
        os.dup2(log.fileno(), 2)
    if killer:
        sys.addaudithook(killer.on_file_event)
    Trainer(config, [killer] if killer else []).train()


def launch(run: Path, steps: int, layout: Layout, killer: Killer | None = None, settings: Any = None) -> None:
    places = {"job.dump_folder": str(run), "training.dataset_path": str(run.parent / "corpus.txt")}
    own = {**SETTINGS, **(settings or {}), **places, **layout.overrides(), "training.steps": steps}
    run_ranks(layout.world_size, train, load_config({}, own), killer, timeout=7200)


def newest_checkpoint(run: Path) -> int:
    manifests = run.glob("checkpoint/step-*/manifest.json")
    return max((int(path.parent.name.removeprefix("step-")) for path in manifests), default=0)


def kill_repeatedly(run: Path, steps: int, layouts: list[Layout], kills: int, draw: random.Random) -> Counter[str]:
    """Raises when a launch ends in any other way, or leaves less progress than it found."""
    phases: Counter[str] = Counter()
    note, saved = run.parent / "note", 0
    for number in range(kills):
        layout = draw.choice(layouts)
        try:
            launch(run, steps, layout, draw_killer(draw, list(PHASES)[number % len(PHASES)], layout, note))
        except RunError:
            if not note.exists():
                raise
        phase = (note.read_text().split() or ["step"])[0]
        note.unlink()
        phases[phase] += 1
        before, saved = saved, newest_checkpoint(run)
        print(f"kill {number + 1}: {layout}, in {phase}; step {saved} is saved", file=sys.stderr)
        if saved < before:
            raise RunError(f"the checkpoint of step {before} was lost")
    return phases


def worst_difference(run: Path, reference: Path) -> float:
    ours, theirs = open_checkpoint(run), open_checkpoint(reference)
    pairs = [(ours.read_weight(name), theirs.read_weight(name)) for name in theirs.weight_names]
    return torch.stack([(got - wanted).norm() / wanted.norm() for got, wanted in pairs]).max().item()


def survives(folder: Path, fixed: str | None, kills: int, seed: int) -> bool:
    draw, steps, killed = random.Random(seed), 2 * kills + MOST_STEPS, folder / "killed"
    write_corpus(folder / "corpus.txt")
    layouts = [parse_layout(text) for text in ([fixed] if fixed else LAYOUTS)]
    launch(folder / "unbroken", steps, layouts[0])
    phases = kill_repeatedly(killed, steps, layouts, kills, draw)
    launch(killed, steps, draw.choice(layouts))

    difference = worst_difference(killed, folder / "unbroken")
    each_once = [step for step, *_ in logged_steps(killed)] == list(range(1, steps + 1))
    print(
        f"{fixed or 'changing layouts'}: {kills} kills in {steps} steps "
        f"({', '.join(f'{phases[phase]} {phase}' for phase in PHASES)}); no restart failed; worst relative difference "
        f"of a weight {difference:.2g}; metrics.jsonl {'has' if each_once else 'DOES NOT have'} every step once"
    )
    return each_once and difference <= (0 if fixed else TOLERANCE)


def weathers(folder: Path, fixed: str | None, faults: int, seed: int) -> bool:
    layouts = [parse_layout(text) for text in ([fixed] if fixed else EXACT_LAYOUTS)]
    settings = {"lr_scheduler.total_steps": ENDLESS["training.steps"], **({} if fixed else EXACT)}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        job = LiveJob(
            folder, "struck", ENDLESS | settings | fault_injection.SETTINGS | {"checkpoint.memory_folder": memory}
        )
        counts = fault_injection.FaultInjector(job, Path(memory), layouts, random.Random(seed)).inject(faults)
    steps, unbroken = newest_checkpoint(job.run), folder / "unbroken"
    launch(unbroken, steps, layouts[0], settings=settings | {"checkpoint.interval": steps})
    difference, same_log = worst_difference(job.run, unbroken), logged_steps(job.run) == logged_steps(unbroken)
    kinds = ", ".join(f"{counts[kind]} {kind}" for kind in fault_injection.KINDS)
    print(
        f"{fixed or 'changing layouts'}: {counts.total()} faults in {steps} steps "
        f"({kinds}); worst relative difference of a weight "
        f"{difference:.2g}; metrics.jsonl {'has' if same_log else 'DOES NOT have'} every step once, with the unbroken "
        "run's loss and fingerprint"
    )
    return same_log and difference == 0


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("--faults", type=int)
    amount.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layouts", choices=FIXED, default="both")
    options = parser.parse_args(arguments)
    halves = FIXED[options.layouts]
    for half, fixed in enumerate(halves):
        folder = Path(tempfile.mkdtemp(prefix="chaos-"))
        try:
            if options.faults:
                passed = weathers(folder, fixed, (options.faults + half) // len(halves), options.seed)
            else:
                passed = survives(folder, fixed, options.kills, options.seed)
        except (ConfigError, RunError) as error:
            passed = False
            print(f"error: {error}", file=sys.stderr)
        if not passed:
            print(f"FAILED; the runs and their logs are in {folder}")
            return 1
        shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
