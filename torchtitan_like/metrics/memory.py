"""The most memory that this rank has used."""

import contextlib
import resource
import sys
from pathlib import Path

import torch


def peak_memory(device: torch.device) -> tuple[int, int]:
    """Bytes in tensors and bytes reserved on a GPU. On a CPU, both are the process's resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
    resident = _peak_resident()
    return resident, resident


def _peak_resident() -> int:
    with contextlib.suppress(OSError, IndexError):  # On Linux, getrusage also counts the parent from before `exec`.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
