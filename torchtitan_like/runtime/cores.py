"""The cores and the memory that a process may use, also in a container. Launchers need this without torch."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

THREADS_CHOSEN = "TORCHTITAN_LIKE_THREADS_CHOSEN"
"""Set by a launcher to say that OMP_NUM_THREADS is somebody's choice, and not torchrun's default of 1."""
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Count the physical cores, or fewer if this process is confined to fewer or has a quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed, cpu_quota() or allowed)


def share_cores() -> None:
    """Keep this thread, and those that it starts, from interrupting a running thread when they wake up.

    With more ranks than cores, gloo's network thread would interrupt the thread that holds its lock, and then spin.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # A sandbox may forbid it.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def cpu_quota() -> int | None:
    """Return the container's quota in whole cores. More threads than that would all be paused in each period."""
    quotas = []
    for group in _cgroups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():
            quotas.append(max(1, int(words[0]) // int(words[1])))
    return min(quotas, default=None)


def total_memory(with_swap: bool = False) -> int:
    swap = psutil.swap_memory().total if with_swap else 0
    most = psutil.virtual_memory().total + swap
    for group in _cgroups("memory"):
        limit = _number(group, "memory.max", "memory.limit_in_bytes") + min(swap, _number(group, "memory.swap.max"))
        most = min(most, limit, _number(group, "memory.memsw.limit_in_bytes"))
    return int(most)


def available_memory() -> int:
    """Return the bytes that are still free. Files in `/dev/shm` count as used, and cached files do not."""
    most = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        used, words = _number(group, "memory.current", "memory.usage_in_bytes"), _words(group / "memory.stat")
        counts = dict(zip(words[::2], words[1::2], strict=False))
        cached = sum(int(counts.get(f"total_{key}", counts.get(key, 0))) for key in ("active_file", "inactive_file"))
        limit = _number(group, "memory.max", "memory.limit_in_bytes")
        most = min(most, limit - (used - cached if used < math.inf else 0))
    return int(max(0, most))


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's control group and those above it, in version 1 or 2."""
    with suppress(OSError):
        for _, names, path in (line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()):
            if not names or controller in names.split(","):
                own = Path(path.lstrip("/"))
                yield from (_CGROUPS / (controller if names else "") / each for each in (own, *own.parents))


def _words(file: Path) -> list[str]:
    with suppress(OSError):
        return file.read_text().split()
    return []


def _number(group: Path, *names: str) -> float:
    """Read the first number in any of these files, or return infinity where there is no limit."""
    return next((int(word) for name in names for word in _words(group / name) if word.isdecimal()), math.inf)
