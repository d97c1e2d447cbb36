"""scripts/gpu_check.py, rehearsed on a CPU. torch.compile is switched off here, since it would take minutes."""

import json
import os
import subprocess
import sys
import time
import zipfile

from scripts import gpu_check
from tests.launch.jobs import CHECKOUT


def test_every_part_of_the_rehearsal_passes(tmp_path):
    command = [sys.executable, CHECKOUT / "scripts" / "gpu_check.py", "--device", "cpu", "--out", "my report"]
    command += ["--families", "qwen3_moe_debug", "--models", "1B", "--layouts", "dp_shard=2,ep=2", "--seconds", "0"]
    command += ["--peers", "transformers", "--limit", "600", "--parts", *gpu_check.PARTS]
    environment = os.environ | {"TORCH_COMPILE_DISABLE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    parts = json.loads((tmp_path / "my report" / "report.json").read_text())["parts"]
    assert {row["result"] for part, rows in parts.items() if part != "tests" for row in rows} == {"ok"}
    assert parts["tests"] and [len(parts[part]) for part in ("gradients", "resume", "speed", "verify")] == [6, 1, 2, 2]
    assert parts["speed"][1]["mfu"] > 0 and parts["peers"][0]["ours is faster by"] > 0
    assert "## The slowest kernels of 1B" in (tmp_path / "my report" / "report.md").read_text()


def crash(device, folder):
    os._exit(3)


def hang(device, folder):
    time.sleep(600)


def test_a_check_that_crashes_or_hangs_is_reported_and_stops_no_other(tmp_path):
    report = gpu_check.Report(tmp_path, "cpu", ["resume"], limit=600)
    report.run(gpu_check.Check("resume", "a|b", crash))
    report.limit = 0.01
    report.run(gpu_check.Check("resume", "slow", hang))
    text = (tmp_path / "report.md").read_text()
    assert report.faults() == 2 and r"| a\|b | FAILED | rank 0 died" in text and "did not finish within" in text
    assert zipfile.ZipFile(tmp_path / "logs.zip").namelist() == ["resume-a-b.log", "resume-slow.log"]
