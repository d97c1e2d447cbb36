"""The shell scripts. Slurm and pip are stand-ins here, which note how they were called."""

import os
import shutil
import signal
import subprocess
import sys
import venv

import pytest
from packaging.requirements import Requirement

from scripts.environment import is_met, metadata
from tests.launch.jobs import CHECKOUT, wait_until

FAKE_PIP = """\
import os, pathlib, sys, sysconfig
with open(os.environ["CALLS"], "a") as calls:
    print(*sys.argv[3:], file=calls)
if "-e" in sys.argv:
    info = pathlib.Path(sysconfig.get_path("purelib"), "absent_thing-2.1.dist-info")
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Name: absent-thing\\nVersion: 2.1+cpu\\n")
    sys.exit(int(os.environ.get("PIP_STATUS", 0)))
"""
# An environment without the real pip is far quicker to make.
WITHOUT_PIP = "import venv; venv.EnvBuilder._setup_pip = lambda *_: None"


def executable(path, text):
    path.write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "my clôné"
    shutil.copytree(CHECKOUT / "scripts", folder / "scripts")
    (folder / "pyproject.toml").write_text(
        '[project]\nname = "x"\ndependencies = ["pydantic>=2"]\n'
        '[project.optional-dependencies]\ntest = ["x[more]"]\nmore = ["absent-thing>=2,<3"]\n'
    )
    (folder / "constraints.txt").write_text("# Tested versions.\ntorch==2.13.0\n")
    return folder


def set_up(checkout, extras, **variables):
    script = 'set -euo pipefail; source "$0" "$1"; echo "$PYTHON"'
    command = ["bash", "-c", script, checkout / "scripts" / "setup.sh", extras]
    environment = {**os.environ, "PYTHON": sys.executable, "CALLS": str(checkout / "calls"), **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, cwd="/")


def test_set_up_takes_a_python_that_has_everything(checkout):
    assert set_up(checkout, "").stdout == f"{sys.executable}\n"
    assert not (checkout / ".venv").exists()


def test_set_up_installs_once_and_redoes_an_install_that_was_cut_short(checkout):
    (checkout / "pyproject.toml").write_text((checkout / "pyproject.toml").read_text().replace('"pydantic>=2"', ""))
    (checkout / "pip.py").write_text(FAKE_PIP)
    (checkout / "sitecustomize.py").write_text(WITHOUT_PIP)
    failed = set_up(checkout, "test", PIP_STATUS="1")
    assert failed.returncode == 1 and "could not set up" in failed.stderr and "Traceback" not in failed.stderr
    for _ in range(2):
        assert set_up(checkout, "test").stdout == f"{checkout}/.venv/bin/python\n"
    calls = (checkout / "calls").read_text().replace("--no-compile ", "").splitlines()
    assert calls == ["torch==2.13.0", "-c constraints.txt -e .[test]"] * 2


@pytest.mark.parametrize(("version", "kept"), [("2.11.0+cu130", True), ("2.13.0", True), ("2.10.0+cu128", False)])
def test_set_up_keeps_a_torch_that_is_in_range(checkout, version, kept):
    (checkout / "pyproject.toml").write_text('[project]\nname = "x"\ndependencies = ["torch>=2.11", "absent-thing"]')
    (checkout / "pip.py").write_text(FAKE_PIP)
    (checkout / "sitecustomize.py").write_text(WITHOUT_PIP)
    venv.create(image := checkout / "image", symlinks=True)
    (info := next(image.glob("lib/*/site-packages")) / f"torch-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    (checkout / "bin").mkdir()  # So that no other Python is found.
    for tool in ("bash", "dirname"):
        (checkout / "bin" / tool).symlink_to(shutil.which(tool))
    found = set_up(checkout, "", PYTHON=str(image / "bin" / "python"), PATH=str(checkout / "bin"))
    assert found.stdout == f"{checkout}/.venv/bin/python\n", found.stderr
    calls = (checkout / "calls").read_text().replace("--no-compile ", "").splitlines()
    assert calls == ([f"torch=={version} -e ."] if kept else ["torch==2.13.0", "-c constraints.txt -e ."])


@pytest.mark.parametrize(
    ("warned", "status", "requeued"),
    [(True, 0, True), (True, 1, True), (True, 2, False), (False, 0, False), (False, 1, False)],
)
def test_the_slurm_template_requeues_after_the_save_and_only_when_time_ran_out(checkout, warned, status, requeued):
    calls = checkout / "calls"
    executable(checkout / "scontrol", 'echo "scontrol $*" >> calls')
    executable(
        checkout / "srun",
        f"trap 'sleep 0.2; echo saved >> calls; exit {status}' USR1\n"
        f'echo "srun $*" >> calls\nwhile {str(warned).lower()}; do sleep 0.05; done\nexit {status}',
    )
    variables = {"PYTHON": sys.executable, "SLURM_JOB_ID": "7", "PATH": f"{checkout}:{os.environ['PATH']}"}
    job = subprocess.Popen(["bash", "scripts/train.sbatch", "--a.b", "1"], env=os.environ | variables, cwd=checkout)
    if warned:
        wait_until(calls.exists, job)
        job.send_signal(signal.SIGUSR1)
    assert job.wait(60) == status
    expected = [
        "srun --ntasks-per-node=1 ./run_train.sh --a.b 1",
        *["saved"] * warned,
        *["scontrol requeue 7"] * requeued,
    ]
    assert calls.read_text().splitlines() == expected


@pytest.mark.parametrize("version", ["2.10.1", "2.13.0+cpu", "2.14.1", "2.16.0", "2.17.0"])
def test_set_up_reads_a_range_as_pip_does(monkeypatch, version):
    monkeypatch.setattr(metadata, "version", lambda name: version)
    wanted = "torch>=2.11,!=2.14.*,<2.17"
    assert is_met(wanted) == (version in Requirement(wanted).specifier)
