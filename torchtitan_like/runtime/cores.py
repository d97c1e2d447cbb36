"""How many threads a process should use. Launchers need this before, or without, importing torch."""

import os

import psutil

THREADS_CHOSEN = "TORCHTITAN_LIKE_THREADS_CHOSEN"
"""Set by a launcher to say that OMP_NUM_THREADS is somebody's choice, and not torchrun's default of 1."""


def usable_cores() -> int:
    """Physical cores, or fewer if this process is confined to fewer."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
