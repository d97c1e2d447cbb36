"""What a failure costs a job that copies its state to memory.

    python scripts/benchmark_recovery.py [restart] [compiled] [stopped] [copy] [goodput] [host]

restart   from SIGKILL of one of two ranks of a tiny model to the next finished step, and a cold start
compiled  the same with torch.compile, whose cache is filled
stopped   the same after SIGSTOP
copy      what a copy in memory at every step costs on a model of 101M parameters
goodput   the share of ten minutes that goes to steps that count, with a kill a minute; each step sleeps for a second
host      the steps lost with one of three hosts and its memory, with no checkpoint; needs root and iproute2

It exits 1 if a target is missed. Timings need a quiet machine.
"""

import argparse
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts import namespaces
from scripts.benchmark_checkpoint import MODEL
from scripts.live_job import ENDLESS, LiveJob, Note, logged_steps
from torchtitan_like.metrics import read_records

EVERY_STEP = {"checkpoint.memory_interval": 1}


def break_rank(job: LiveJob, launcher: Any, rank: int, number: signal.Signals) -> tuple[float, int, Note]:
    """The seconds until the next finished step, the finished steps that are lost, and that step's note."""
    pids, start = {note.pid for note in job.latest().values()}, time.time()
    os.kill(job.latest()[rank].pid, number)
    first = job.wait_for(launcher, lambda note: note.rank == 0 and note.pid not in pids)
    return first.time - start, job.steps_redone(pids), first


def restart(folder: Path, options: argparse.Namespace, more: Any = None, number: Any = signal.SIGKILL) -> bool:
    job = LiveJob(folder, "run", ENDLESS | EVERY_STEP | {"checkpoint.interval": 10} | (more or {}))
    for kills in (0, options.kills):  # The first launch fills the caches.
        shutil.rmtree(job.run, ignore_errors=True)
        start, results = time.time(), []
        with job.launched(NGPU=2) as launcher:
            cold = job.wait_for(launcher, lambda note: note.rank == 0).time - start
            for kill in range(kills):
                time.sleep(options.pause + random.random())
                results.append(break_rank(job, launcher, kill % 2, number)[:2])
            job.stop(launcher)
    seconds, redone = zip(*results, strict=True)
    middle = statistics.median(seconds)
    print(
        f"  a cold start takes {cold:.2f} s, and recovering {middle:.2f} s ({middle / cold:.0%}; "
        f"{min(seconds):.2f} to {max(seconds):.2f} s in {len(seconds)} tries), "
        f"with at most {max(redone)} steps redone"
    )
    return max(redone) <= 1 and (number != signal.SIGKILL or middle < cold / 5)


def compiled(folder: Path, options: argparse.Namespace) -> bool:
    return restart(folder, argparse.Namespace(**vars(options) | {"pause": 3 * options.pause}), {"compile.enable": True})


def stopped(folder: Path, options: argparse.Namespace) -> bool:
    return restart(folder, argparse.Namespace(**vars(options) | {"kills": 1}), number=signal.SIGSTOP)


def copy(folder: Path, options: argparse.Namespace) -> bool:
    """A copy is made between steps, so its time is taken there. The first two also claim their memory."""
    shape = {"model.args": MODEL, "training.seq_len": 512, "training.global_batch_size": 8, "training.steps": 9}
    settings = shape | {"training.mixed_precision_param": "auto", "checkpoint.enable": False} | EVERY_STEP
    job = LiveJob(folder, "run", settings)
    with job.launched(NGPU=1, MAX_RESTARTS=0) as launcher:
        launcher.wait()
    lines = read_records(job.run)[3:-1]
    seconds, whole = (statistics.median(line[f"{key}_seconds"] for line in lines) for key in ("checkpoint", "step"))
    cost = seconds / (whole - seconds)
    print(f"  a step of 4,096 tokens takes {whole - seconds:.2f} s, and a copy {seconds:.3f} s more ({cost:.1%})")
    return cost < 0.05


def goodput(folder: Path, options: argparse.Namespace) -> bool:
    """A step's time is an unbroken run's with no copies, so that their cost counts as lost too."""
    unbroken = LiveJob(folder, "unbroken", ENDLESS | {"checkpoint.enable": False})
    with unbroken.launched(NGPU=2, MAX_RESTARTS=0, STEP_SLEEP=1) as launcher:
        unbroken.wait_for(launcher, lambda note: note.step > 15)
    step = statistics.median(b.time - a.time for a, b in pairwise(note for note in unbroken.notes if note.rank == 0))

    job, draw = LiveJob(folder, "run", ENDLESS | EVERY_STEP), random.Random(0)
    with job.launched(NGPU=2, STEP_SLEEP=1) as launcher:
        first = job.wait_for(launcher, lambda note: note.step == 3)
        for minute in range(options.minutes):
            time.sleep(max(0, first.time + 60 * minute + draw.uniform(25, 35) - time.time()))
            break_rank(job, launcher, minute % 2, signal.SIGKILL)
        time.sleep(max(0, first.time + 60 * options.minutes - time.time()))
        job.refresh()
        last = job.wait_for(launcher, lambda note: True)
        job.stop(launcher)
    share = (last.step - first.step) * step / (last.time - first.time)
    print(
        f"  {last.step - first.step} steps in {last.time - first.time:.0f} s with {options.minutes} kills. "
        f"At an unbroken run's {step:.3f} s a step, {share:.1%} of the time counts"
    )
    return share >= 0.95


def host(folder: Path, options: argparse.Namespace, interval: int = 3) -> bool:
    """Rank 0's host goes, with no connection closed in good order."""
    job = LiveJob(folder, "run", ENDLESS | {"checkpoint.memory_interval": interval, "checkpoint.interval": 10**6})
    with ExitStack() as stack:
        hosts, launchers = stack.enter_context(namespaces.hosts(3)), []
        memories = [stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")) for _ in hosts]
        for each, memory in zip(hosts, memories, strict=True):
            rendezvous = f"is_host={int(each is hosts[-1])},last_call_timeout=5"
            places = {"RDZV_ENDPOINT": f"{hosts[-1].address}:29400", "RDZV_LOCAL_ADDR": each.address}
            variables = {"NGPU": 1, "NNODES": "2:3", "RDZV_CONF": rendezvous, "prefix": each.command([]), **places}
            launchers.append(stack.enter_context(job.launched("--checkpoint.memory_folder", memory, **variables)))
        job.wait_for(launchers[-1], lambda note: note.rank == 2 and note.step > 20)
        pids, start = {note.pid for note in job.notes}, time.time()
        hosts[0].lose()
        for left in Path(memories[0]).iterdir():
            shutil.rmtree(left)
        first = job.wait_for(launchers[-1], lambda note: note.pid not in pids)
        job.wait_for(launchers[-1], lambda note: note.step > first.step + 2 * interval)
        job.stop(launchers[-1])
    lost = job.steps_redone(pids)
    each_once = [step for step, *_ in logged_steps(job.run)] == list(range(1, job.notes[-1].step + 1))
    seconds = first.time - start
    print(f"  with a copy every {interval} steps, {lost} were redone, and the next was done {seconds:.0f} s later")
    return lost <= interval and each_once


def main() -> int:
    parts = {part.__name__: part for part in (restart, compiled, stopped, copy, goodput, host)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--kills", type=int, default=7, help="for restart and compiled")
    parser.add_argument("--pause", type=float, default=5, help="seconds between those")
    parser.add_argument("--minutes", type=int, default=10, help="for goodput")
    options, missed = parser.parse_args(), []
    if unknown := set(options.parts) - set(parts):
        parser.error(f"{min(unknown)} is none of {', '.join(parts)}")
    for name in options.parts or parts:
        print(name, flush=True)
        folder = Path(tempfile.mkdtemp(prefix="recovery-"))  # It stays after an error, for its logs.
        missed += [] if parts[name](folder, options) else [name]
        shutil.rmtree(folder)
    print(f"Missed: {', '.join(missed)}" if missed else "Every target is met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
