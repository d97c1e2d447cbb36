"""The most memory that this rank has used, and what for."""

import bisect
import contextlib
import itertools
import resource
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from torchtitan_like.callback import TrainState
from torchtitan_like.model.names import local, named_parameters
from torchtitan_like.runtime.device import kind_of

SNAPSHOT_VERSION = 1
_DEVICE_CODES = {"cpu": 0, "cuda": 1}  # As in the profiler's traces.
Event = dict[str, Any]


def peak_memory(device: torch.device) -> tuple[int, int]:
    """Bytes in tensors and bytes reserved on a GPU. On a CPU, both are the process's resident memory."""
    if kind_of(device).is_accelerator:
        return torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
    resident = _peak_resident()
    return resident, resident


def _peak_resident() -> int:
    with contextlib.suppress(OSError, IndexError):  # On Linux, getrusage also counts the parent from before `exec`.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def snapshot(trainer: TrainState, trace: list[Event]) -> dict[str, Any]:
    """What stays between steps, and what the traced steps added to that at their peak."""
    states = (state for optimizer in trainer.optimizers for state in optimizer.state.values())
    tensors = (value for state in states for value in state.values() if isinstance(value, torch.Tensor))
    at_peak = allocated_at_peak(trace, trainer.device.type)
    return {
        "version": SNAPSHOT_VERSION,
        "step": trainer.step,
        "peak_memory_bytes": peak_memory(trainer.device)[0],
        "weight_bytes": sum(local(weight).nbytes for weight in named_parameters(trainer.model_parts).values()),
        "optimizer_bytes": sum(local(tensor).nbytes for tensor in tensors),
        "step_peak_bytes": at_peak.total(),
        "step_peak_bytes_by_operator": dict(at_peak.most_common()),
    }


def allocated_at_peak(trace: list[Event], device_type: str) -> Counter[str]:
    """The bytes that a trace allocated and still held at its peak, by the outermost operator that asked for them."""
    trace = sorted((event for event in trace if "ts" in event), key=lambda event: event["ts"])
    changes = [e for e in trace if e["name"] == "[memory]" and e["args"]["Device Type"] == _DEVICE_CODES[device_type]]
    totals = [0, *itertools.accumulate(event["args"]["Bytes"] for event in changes)]
    latest = {event["args"]["Addr"]: event for event in changes[: totals.index(max(totals))]}

    outermost: dict[Any, list[Event]] = {}  # By thread.
    for event in trace:
        if event.get("cat") == "cpu_op":
            earlier = outermost.setdefault(event["tid"], [])
            if not earlier or event["ts"] >= earlier[-1]["ts"] + earlier[-1]["dur"]:
                earlier.append(event)

    allocated: Counter[str] = Counter()
    for event in latest.values():
        if event["args"]["Bytes"] > 0:
            operators = outermost.get(event["tid"], [])
            index = bisect.bisect_right(operators, event["ts"], key=lambda operator: operator["ts"]) - 1
            inside = index >= 0 and event["ts"] <= operators[index]["ts"] + operators[index]["dur"]
            name = operators[index]["name"] if inside else "other"
            allocated[name.removeprefix("autograd::engine::evaluate_function: ")] += event["args"]["Bytes"]
    return allocated
