"""scripts/gpu_check.py, rehearsed on a CPU. torch.compile is switched off here, since it would take minutes."""

import json
import os
import subprocess
import sys
import time

from scripts import gpu_check
from tests.launch.jobs import CHECKOUT


def test_every_part_of_the_rehearsal_passes(tmp_path):
    command = [sys.executable, CHECKOUT / "scripts" / "gpu_check.py", "--device", "cpu", "--out", "my report"]
    command += ["--families", "qwen3_moe_debug", "--models", "MoE", "--layouts", "dp_shard=2,ep=2"]
    environment = os.environ | {"TORCH_COMPILE_DISABLE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    parts = json.loads((tmp_path / "my report" / "report.json").read_text())["parts"]
    assert {row["result"] for part, rows in parts.items() if part != "tests" for row in rows} == {"ok"}
    assert parts["tests"] and [len(parts[part]) for part in ("gradients", "resume", "speed", "verify")] == [8, 1, 5, 1]
    assert all(row["mfu"] > 0 and row["times compiled transformers"] > 0 for row in parts["speed"])
    assert "| MoE ours compiled | ok |" in (tmp_path / "my report" / "report.md").read_text()


def crash(device, folder):
    os._exit(3)


def test_a_check_that_crashes_or_finds_no_time_is_reported_and_stops_no_other(tmp_path):
    (tmp_path / "logs").mkdir()
    report = gpu_check.Report(tmp_path, "cpu", ["resume"])
    for seconds in (600, -1):
        report.run(gpu_check.Check("resume", "a|b", crash), time.monotonic() + seconds)
    text = (tmp_path / "report.md").read_text()
    assert report.faults() == 2 and r"| a\|b | FAILED | rank 0 died" in text and "| not run |" in text
