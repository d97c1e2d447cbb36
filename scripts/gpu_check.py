"""Check and measure the trainer on this machine's GPU, from a checkout and with no network.

    python scripts/gpu_check.py --out DIR [--parts tests gradients resume speed verify] [--minutes 8.5]
    python scripts/gpu_check.py --out DIR --device cpu      # A rehearsal at toy size.

Each check has a process of its own, so one that fails, crashes or hangs stops no other. DIR/report.md and
DIR/report.json are rewritten after each, and DIR/logs holds what each printed.
"""

import argparse
import json
import os
import platform
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


import torch

from scripts import gpu_parts
from scripts.gpu_parts import Row
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime.cores import usable_cores
from torchtitan_like.runtime.device import device_name, device_type

VERSION = 1
PARTS = {
    "tests": "The tests that need a GPU.",
    "gradients": "The relative difference from a CPU's float32 gradient, for the same weights and batch.",
    "resume": "A run that is saved, ended and resumed, beside one that goes straight through.",
    "speed": "Whole steps with AdamW, on random tokens. Memory is the peak of tensors, or on a CPU of the process.",
    "verify": "`verify` on each axis.",
}
TARGETS = {"mfu": 0.5, "times compiled transformers": 1.3}  # For the 1B Llama, compiled, on an H100.


class Check(NamedTuple):
    part: str
    name: str
    function: Callable[..., list[Row]]
    """It gets the device, an empty folder and the `arguments`."""
    arguments: tuple[Any, ...] = ()


def checks_of(options: argparse.Namespace, device: str) -> list[Check]:
    checks = [Check("tests", "pytest", gpu_parts.tests), Check("resume", "resume", gpu_parts.resume)]
    for family in options.families:
        checks += [Check("gradients", f"{family} {way}", gpu_parts.gradients, (family, way)) for way in gpu_parts.WAYS]
    checks.sort(key=lambda check: check.name.endswith("compiled"))  # What is quick goes first.
    for model in options.models:
        checks += [Check("speed", f"{model} {side}", gpu_parts.speed, (model, side)) for side in gpu_parts.SIDES]
        checks.append(Check("speed", f"{model} plan", gpu_parts.estimate, (model,)))
    if device == "cpu" or torch.cuda.device_count() > 1:
        checks.append(Check("verify", "verify", gpu_parts.verify, (options.layouts,)))
    return [check for check in checks if check.part in options.parts]


class Report:
    def __init__(self, folder: Path, device: str, parts: list[str]) -> None:
        self.folder, self.device, self.began, self._lock = folder, device, time.monotonic(), threading.Lock()
        self.rows: dict[str, list[Row]] = {part: [] for part in PARTS if part in parts}
        self.machine = run_ranks(1, _machine, device)[0]
        self._write()

    def run(self, check: Check, deadline: float) -> None:
        start = time.monotonic()
        log = self.folder / "logs" / (re.sub(r"\W+", "-", f"{check.part} {check.name}") + ".log")
        with tempfile.TemporaryDirectory() as folder:
            try:
                rows = [{"check": check.name, "result": "not run", "why": "no time was left; raise --minutes"}]
                if deadline > start:
                    rows = run_ranks(1, _logged, check, log, self.device, Path(folder), timeout=deadline - start)[0]
            except (ConfigError, RunError) as error:
                with log.open("a", encoding="utf-8") as file:
                    print(error, file=file)
                why = "it ran out of time" if time.monotonic() >= deadline else str(error).strip().splitlines()[-1]
                rows = [{"check": check.name, "result": "FAILED", "why": f"{why[:200]} (see logs/{log.name})"}]
        with self._lock:
            self.rows[check.part] += [{"check": check.name, "result": "ok"} | row for row in rows]
            self._write()
        results = sorted({row.get("result", "ok") for row in rows})
        print(f"{check.part}: {check.name}: {', '.join(results)} ({time.monotonic() - start:.0f} s)", flush=True)

    def faults(self) -> int:
        return sum(row["result"] in ("FAILED", "not run") for rows in self.rows.values() for row in rows)

    def _write(self) -> None:
        speeds = {row["check"]: row for row in self.rows.get("speed", ()) if "tokens/s" in row}
        for name, row in speeds.items():
            if peer := speeds.get(f"{name.split()[0]} transformers compiled"):
                row["times compiled transformers"] = row["tokens/s"] / peer["tokens/s"]
        seconds = round(time.monotonic() - self.began)
        whole = {"version": VERSION, "machine": self.machine, "seconds": seconds, "parts": self.rows}
        (self.folder / "report.json").write_text(json.dumps(whole, indent=2) + "\n", encoding="utf-8")

        text = ["# GPU check", ", ".join(f"{key} {value}" for key, value in self.machine.items()) + "."]
        text.append(f"After {seconds} s, {self.faults()} checks have failed or not run.")
        if self.device == "cpu":
            text.append("This is a rehearsal on a CPU, at toy size. Its figures say nothing about a GPU.")
        for part, rows in self.rows.items():
            text += [f"## {part}", PARTS[part], _table(rows) if rows else "Nothing has run."]
            if part == "speed" and self.device != "cpu":
                targets = " and ".join(f"{key} {value}" for key, value in TARGETS.items())
                text.append(f"On an H100, the targets for `1B ours compiled` are {targets}.")
        (self.folder / "report.md").write_text("\n\n".join(text) + "\n", encoding="utf-8")


def _table(rows: list[Row]) -> str:
    def cell(value: Any) -> str:
        return f"{value:{',.0f' if value >= 1000 else '.3g'}}" if isinstance(value, float) else str(value)

    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(key, "")) for key in columns] for row in rows)]
    return "\n".join("| " + " | ".join(re.sub(r"[|<`*\[]", r"\\\g<0>", x) for x in line) + " |" for line in lines)


def _machine(device: str) -> dict[str, Any]:
    found = {"device": device_name(torch.device(device)), "GPUs": torch.cuda.device_count(), "cores": usable_cores()}
    found |= {"Python": platform.python_version(), "torch": str(torch.__version__)}
    return found | {
        name: each.version for name in ("transformers", "triton") for each in metadata.distributions(name=name)
    }


def _logged(check: Check, log: Path, device: str, folder: Path) -> list[Row]:
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if check.part != "speed":  # These run side by side.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        torch.set_num_threads(1)
    return check.function(device, folder, *check.arguments)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--families", nargs="+", choices=gpu_parts.FAMILIES, default=gpu_parts.FAMILIES)
    parser.add_argument("--models", nargs="+", choices=gpu_parts.MODELS, default=list(gpu_parts.MODELS))
    parser.add_argument("--layouts", nargs="+", default=[], help="for verify (default: each axis)")
    parser.add_argument("--minutes", type=float, help="for all but verify, which gets as many again (default: 8.5)")
    options = parser.parse_args()
    try:
        device = device_type(options.device)
        (options.out / "logs").mkdir(parents=True, exist_ok=True)
    except ConfigError:
        parser.error("torch sees no GPU; --device cpu rehearses the checks")
    except OSError as error:
        parser.error(f"--out {options.out}: {error.strerror}")
    if options.minutes is not None and not 0 < options.minutes <= 1440:
        parser.error("--minutes must be above 0, and at most 1440")

    seconds = 60 * (options.minutes or (8.5 if device == "cuda" else 120))
    checks, report = checks_of(options, device), Report(options.out.resolve(), device, options.parts)
    end = report.began + seconds
    untimed = [check for check in checks if check.part != "verify" and check.function is not gpu_parts.speed]
    with ThreadPoolExecutor(max(1, min(12, usable_cores() - 1))) as pool:
        share = 0.45 if "speed" in options.parts else 1
        list(pool.map(lambda check: report.run(check, report.began + share * seconds), untimed))
    for check in (check for check in checks if check not in untimed):
        report.run(check, time.monotonic() + seconds if check.part == "verify" else end)
    print(f"{report.faults()} checks failed or did not run. The report is {options.out / 'report.md'}.")
    return 1 if report.faults() else 0


if __name__ == "__main__":
    sys.exit(main())
