"""Measure and check the trainer on this machine's GPU, from a checkout and with no network.

    python scripts/gpu_check.py --out DIR                   # Our speed, with a profile by kernel.
    python scripts/gpu_check.py --out DIR --parts speed peers    # Beside torchtitan 0.2.2 and transformers.
    python scripts/gpu_check.py --out DIR --parts tests resume gradients verify
    python scripts/gpu_check.py --out DIR --device cpu      # A rehearsal at toy size.

Each check has a process and a time limit of its own, so one that fails, crashes or hangs stops no other.
DIR/report.md, DIR/report.json and DIR/logs.zip, which holds what each check printed, are written after each.
"""

import argparse
import itertools
import json
import os
import platform
import re
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


import torch

from scripts import gpu_parts, gpu_runs, gpu_speed
from scripts.gpu_speed import Row
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime.cores import usable_cores
from torchtitan_like.runtime.device import device_name, device_type

VERSION = 2
PARTS = {
    "speed": "Whole steps with AdamW. The last four columns are the kernels' time in one profiled step.",
    "peers": "The same steps in other trainers.",
    "tests": "The tests that need a GPU.",
    "resume": "A run that is saved, ended and resumed, beside one that goes straight through.",
    "gradients": "The relative difference from a CPU's float32 gradient, for the same weights and batch.",
    "verify": "`verify` on each axis, where there are several GPUs.",
}
PEERS = {"torchtitan": ("1B", "experts", "1.7B"), "transformers": ("1B",)}
KERNELS_SHOWN = 25


class Check(NamedTuple):
    part: str
    name: str
    function: Callable[..., list[Row]]
    """It gets the device, an empty folder and the `arguments`."""
    arguments: tuple[Any, ...] = ()
    threads: int | None = None
    """For computing and compiling. Unset: all."""


def timed_checks(options: argparse.Namespace) -> list[Check]:
    checks = [Check("speed", "ceilings", gpu_speed.ceilings, (options.seconds / 2,))]
    checks += [Check("speed", name, gpu_speed.speed, (name, "ours", options.seconds)) for name in options.models]
    for peer in options.peers:
        names = [name for name in options.models if name in PEERS[peer]]
        checks += [Check("peers", f"{name} {peer}", gpu_speed.speed, (name, peer, options.seconds)) for name in names]
    return checks


def untimed_checks(options: argparse.Namespace) -> list[Check]:
    """They run side by side, the slowest first."""
    checks = [Check("tests", "pytest", gpu_parts.tests, threads=2), Check("resume", "resume", gpu_parts.resume, (), 1)]
    for way, masks, family in itertools.product(reversed(gpu_parts.WAYS), (True, False), options.families):
        name = f"{family} {way}, with document masks" if masks else f"{family} {way}"
        checks.append(Check("gradients", name, gpu_parts.gradients, (family, way, masks), threads=1))
    return checks


class Report:
    def __init__(self, folder: Path, device: str, parts: list[str], limit: float) -> None:
        self.folder, self.device, self.limit = folder, device, limit
        self.began, self._lock = time.monotonic(), threading.Lock()
        self.rows: dict[str, list[Row]] = {part: [] for part in PARTS if part in parts}
        self.machine = run_ranks(1, _machine, device)[0]
        (folder / "logs.zip").unlink(missing_ok=True)
        self._write()

    def run(self, check: Check) -> None:
        if check.part not in self.rows:
            return
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, re.sub(r"\W+", "-", f"{check.part} {check.name}") + ".log")
            try:
                rows = run_ranks(1, _logged, check, log, self.device, timeout=self.limit)[0]
            except (ConfigError, RunError) as error:
                with log.open("a", encoding="utf-8") as file:
                    print(error, file=file)
                rows = [{"result": "FAILED", "why": f"{str(error).strip().splitlines()[-1][:200]} (see {log.name})"}]
            with self._lock, zipfile.ZipFile(self.folder / "logs.zip", "a", zipfile.ZIP_DEFLATED) as archive:
                archive.write(log, log.name)
                self.rows[check.part] += [{"check": check.name, "result": "ok"} | row for row in rows]
                self._write()
        results = sorted({row.get("result", "ok") for row in rows}) or ["ok"]
        print(f"{check.part}: {check.name}: {', '.join(results)} ({time.monotonic() - start:.0f} s)", flush=True)

    def faults(self) -> int:
        return sum(row["result"] == "FAILED" for rows in self.rows.values() for row in rows)

    def _write(self) -> None:
        ours = {row["check"]: row for row in self.rows.get("speed", ()) if "tokens/s" in row}
        for row in self.rows.get("peers", ()):
            if "tokens/s" in row and (own := ours.get(row["check"].split()[0])):
                row["ours is faster by"] = own["tokens/s"] / row["tokens/s"]
        seconds = round(time.monotonic() - self.began)
        whole = {"version": VERSION, "machine": self.machine, "seconds": seconds, "parts": self.rows}
        (self.folder / "report.json").write_text(json.dumps(whole, indent=2) + "\n", encoding="utf-8")

        text = ["# GPU check", ", ".join(f"{key} {value}" for key, value in self.machine.items()) + "."]
        text.append(f"After {seconds} s, {self.faults()} checks have failed.")
        if self.device == "cpu":
            text.append("This is a rehearsal on a CPU, at toy size. Its figures say nothing about a GPU.")
        for part, rows in self.rows.items():
            text += [f"## {part}", PARTS[part], _table(rows) if rows else "Nothing has run."]
        for row in (row for rows in self.rows.values() for row in rows if row.get("kernels")):
            text += [f"## The slowest kernels of {row['check']}", _table(row["kernels"][:KERNELS_SHOWN])]
        (self.folder / "report.md").write_text("\n\n".join(text) + "\n", encoding="utf-8")


def _table(rows: list[Row]) -> str:
    def cell(value: Any) -> str:
        return f"{value:{',.0f' if value >= 1000 else '.3g'}}" if isinstance(value, float) else str(value)[:240]

    columns = list(dict.fromkeys(key for row in rows for key in row if key != "kernels"))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(key, "")) for key in columns] for row in rows)]
    return "\n".join("| " + " | ".join(re.sub(r"[|<`*\[]", r"\\\g<0>", x) for x in line) + " |" for line in lines)


def _machine(device: str) -> dict[str, Any]:
    found = {"device": device_name(torch.device(device)), "GPUs": torch.cuda.device_count(), "cores": usable_cores()}
    found |= {"Python": platform.python_version(), "torch": str(torch.__version__)}
    return found | {
        name: each.version for name in ("transformers", "triton") for each in metadata.distributions(name=name)
    }


def _logged(check: Check, log: Path, device: str) -> list[Row]:
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if check.threads:
        from torch._inductor import config

        config.compile_threads = check.threads
        torch.set_num_threads(check.threads)
    (folder := log.with_name("work")).mkdir()
    return check.function(device, folder, *check.arguments)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["speed"])
    parser.add_argument("--models", nargs="+", choices=gpu_runs.SHAPES, default=["1B", "experts", "packed", "hybrid"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--families", nargs="+", choices=gpu_parts.FAMILIES, default=list(gpu_parts.FAMILIES))
    parser.add_argument("--layouts", nargs="+", default=[], help="for verify (default: each axis)")
    parser.add_argument("--seconds", type=float, default=20, help="for which each model is timed (default: 20)")
    parser.add_argument("--limit", type=float, default=240, help="the seconds that one check may take (default: 240)")
    options = parser.parse_args()
    try:
        device = device_type(options.device)
        options.out.mkdir(parents=True, exist_ok=True)
    except ConfigError:
        parser.error("torch sees no GPU; --device cpu rehearses the checks")
    except OSError as error:
        parser.error(f"--out {options.out}: {error.strerror}")
    if not 0 <= options.seconds < options.limit <= 86_400:
        parser.error("--limit must be above --seconds, and at most 86400")

    report = Report(options.out.resolve(), device, options.parts, options.limit)
    share = max(1, usable_cores() // len(options.models))
    ahead = [Check("speed", f"{name} compiling", gpu_speed.compile_ahead, (name,), share) for name in options.models]
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(report.run, ahead))
        for check in timed_checks(options):
            report.run(check)
        list(pool.map(report.run, untimed_checks(options)))
    if device == "cpu" or torch.cuda.device_count() > 1:
        report.run(Check("verify", "verify", gpu_parts.verify, (options.layouts,)))
    print(f"{report.faults()} checks failed. The report is {options.out / 'report.md'}.")
    return 1 if report.faults() else 0


if __name__ == "__main__":
    sys.exit(main())
