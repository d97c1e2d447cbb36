"""The half of the chaos test that strikes a job under the real launcher from outside, with a copy at every step."""

import random
import shutil
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from scripts.live_job import GLANCE, LiveJob
from torchtitan_like.errors import RunError
from torchtitan_like.runtime.layouts import Layout

SETTINGS = {
    "checkpoint.memory_interval": 1,
    "checkpoint.interval": 4,
    "checkpoint.keep_latest_k": 2,  # One to damage, and one to fall back to.
    "comm.heartbeat_seconds": 1,
    "metrics.enable_tensorboard": False,
}
# How many of each a hundred faults have. The first of a run take each kind once.
KINDS = {
    "killed rank": 25,
    "kill in recovery": 35,
    "stopped rank": 12,
    "damaged copy": 16,
    "damaged checkpoint": 3,
    "lost memory": 3,
    "killed spare": 5,
    "killed job": 1,
}


class FaultInjector:
    """Raises when the job ends, restarts for no reason, or redoes more than a step although its copies were whole."""

    def __init__(self, job: LiveJob, memory: Path, layouts: list[Layout], draw: random.Random) -> None:
        self.job, self.memory, self.layouts, self.draw = job, memory, layouts, draw
        self.counts: Counter[str] = Counter()
        self._due: list[str] = []
        self._old: set[int] = set()  # Ranks that were struck, or were with one that was.
        self._recovery = 0.0  # The seconds that the latest took.
        self._may_redo_more = False

    def inject(self, faults: int) -> Counter[str]:
        """SIGTERM calls off all faults but the next."""
        drawn = self.draw.choices(list(KINDS), list(KINDS.values()), k=faults)
        self._due = [*KINDS, *drawn][:faults][::-1]
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_due", self._due[-1:]))
        while True:
            self.layout = self.draw.choice(self.layouts)
            flags = [text for key, value in self.layout.overrides().items() for text in (f"--{key}", value)]
            with self.job.launched(*flags, NGPU=self.layout.world_size) as self.launcher:
                if self._strike_launch():
                    self.job.stop(self.launcher)
                    break
                doomed = self._children()
            _outlast(doomed)
        signal.signal(signal.SIGTERM, before)
        hit = self.counts.total() - self.counts["killed job"]
        if (restarts := self.job.log.read_text().count("\nrestart ")) > hit:
            raise RunError(f"{hit} faults led to {restarts} restarts; see {self.job.log}")
        if left := list(self.memory.iterdir()):
            raise RunError(f"the job has left {left[0]} behind")
        return self.counts

    def _strike_launch(self) -> bool:
        """Whether all faults are dealt. If not, the next is the end of this launcher."""
        self._await_step()
        while self._due:
            kind = self._take()
            for _ in range(self.draw.randrange(2)):
                self.job.wait_for(self.launcher, lambda note: note.rank == 0)
            times = [note.time for note in self.job.refresh()[-20:] if note.rank == 0 and note.pid not in self._old]
            time.sleep(self.draw.uniform(0, (times[-1] - times[0]) / max(1, len(times) - 1) or 0.03))
            ranks = [psutil.Process(note.pid) for note in self.job.latest().values() if note.pid not in self._old]
            if kind == "killed spare":
                self._kill_spare(ranks)  # With a rank, or nothing would come of it.
            self._old |= {rank.pid for rank in ranks}
            if kind == "killed job":
                return False
            if kind in ("killed rank", "killed spare", "stopped rank"):
                self.draw.choice(ranks).send_signal(signal.SIGSTOP if kind == "stopped rank" else signal.SIGKILL)
            else:
                self._damage(kind, ranks)
            _outlast(ranks)
            while self._due and self._due[-1] == "kill in recovery":
                time.sleep(self.draw.uniform(0, self._recovery))
                self.launcher.suspend()  # So that it starts no spare, which would be taken for a rank.
                is_late = any(note.pid not in self._old for note in self.job.latest().values())
                ranks = self._children()[1:]
                self.launcher.resume()
                if is_late:
                    break
                if len(ranks) != self.layout.world_size:
                    time.sleep(GLANCE)
                    continue
                self._take(in_recovery=True)
                self.draw.choice(ranks).kill()
                known = self._old | {rank.pid for rank in ranks}
                # If it was still a spare, the launcher starts another, and the rest live on.
                while any(map(_is_alive, ranks)) and all(note.pid in known for note in self.job.latest().values()):
                    time.sleep(GLANCE)
                self._old |= {rank.pid for rank in ranks if not _is_alive(rank)}
            self._await_step()
        return True

    def _take(self, in_recovery: bool = False) -> str:
        kind = self._due.pop()
        if kind == "kill in recovery" and not in_recovery:
            kind = "killed rank"
        if kind == "damaged checkpoint":
            while len(self._checkpoints()) < 2:
                self.job.wait_for(self.launcher, lambda note: note.rank == 0)
        self.counts[kind] += 1
        print(f"fault {self.counts.total()}: {kind}, {self.layout}, step {self.job.notes[-1].step}", file=sys.stderr)
        return kind

    def _await_step(self) -> None:
        """Until every new rank has finished one."""
        start = time.monotonic()
        while sum(note.pid not in self._old for note in self.job.latest().values()) < self.layout.world_size:
            self.job.wait_for(self.launcher, lambda note: True)
        self._recovery = min(time.monotonic() - start, 2 * self._recovery or 0.5)
        redone = self.job.steps_redone(self._old)
        if redone > 1 and not self._may_redo_more:
            raise RunError(f"{redone} steps were redone; see {self.job.log}")
        self._may_redo_more = False
        self._old &= {note.pid for note in self.job.notes[-100:]}  # A long run sees process ids come round again.

    def _children(self) -> list[psutil.Process]:
        """The oldest first, which is the one that forks the others."""
        return sorted(filter(_is_alive, self.launcher.children()), key=lambda child: (child.create_time(), child.pid))

    def _kill_spare(self, ranks: list[psutil.Process]) -> None:
        while not (spares := [each for each in self._children()[1:] if each not in ranks]):
            self.job.wait_for(self.launcher, lambda note: True)
        with suppress(psutil.NoSuchProcess):
            self.draw.choice(spares).kill()

    def _checkpoints(self) -> list[Path]:
        folders = [path.parent for path in self.job.run.glob("checkpoint/step-*/manifest.json")]
        return sorted(folders, key=lambda folder: int(folder.name.removeprefix("step-")))

    def _damage(self, kind: str, ranks: list[psutil.Process]) -> None:
        """With the launcher held, so that the restart finds the damage done."""
        self.launcher.suspend()
        for rank in ranks:
            rank.kill()
        _outlast(ranks)
        copies = sorted(self.memory.glob("*/*-[01]"))
        if kind == "damaged copy":
            whole = [path.parent for path in sorted(self.memory.glob("*/*/manifest.json"), key=_written_at)]
            targets = whole[-self.draw.choice([1, 1, 2]) :]
        else:
            targets = self._checkpoints()[-1:] if kind == "damaged checkpoint" else []
            for copy in copies:
                shutil.rmtree(copy)
        for folder in targets:
            self._spoil(self.draw.choice(sorted(folder.iterdir())))
        self._may_redo_more = True
        self.launcher.resume()

    def _spoil(self, file: Path) -> None:
        data, how = bytearray(file.read_bytes()), self.draw.choice(["flip", "flip", "cut", "remove"])
        if how == "remove" or not data:
            file.unlink()
            return
        place = self.draw.randrange(len(data))
        data[place] ^= 1 << self.draw.randrange(8)
        file.write_bytes(data[:place] if how == "cut" else data)


def _written_at(path: Path) -> int:
    return path.stat().st_mtime_ns


def _outlast(processes: list[psutil.Process]) -> None:
    while any(map(_is_alive, processes)):
        time.sleep(GLANCE)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False
