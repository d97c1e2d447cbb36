"""The working half of setup.sh: `check EXTRAS` or `torch` for the running interpreter, or `install EXTRAS` into .venv.

It runs before anything is installed, so it uses the standard library alone.
"""

import fcntl
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
VENV = CHECKOUT / ".venv"
UNFINISHED = VENV / "unfinished"  # Exists during an install, and so after one that was cut short.


def requirements(extras: str) -> list[str]:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    found = list(project["dependencies"])
    for extra in filter(None, extras.split(",")):
        for requirement in project["optional-dependencies"][extra]:
            own = re.fullmatch(rf"{project['name']}\[(.*)\]", requirement)
            found += requirements(own[1]) if own else [requirement]
    return found


def is_met(requirement: str) -> bool:
    """Reads the name and the bounds `>=`, `<` and `!=X.*`, which are all that pyproject.toml uses."""

    def release(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]

    try:
        have = release(metadata.version(re.split(r"[^\w.-]", requirement)[0]))
    except metadata.PackageNotFoundError:
        return False
    if any(have[: len(left_out)] == left_out for left_out in map(release, re.findall(r"!=([\d.]+)", requirement))):
        return False
    bounds = re.findall(r"(>=|<) *([\d.]+)", requirement)
    return all((have >= release(bound)) == (relation == ">=") for relation, bound in bounds)


def is_ready(extras: str) -> bool:
    half_done = Path(sys.prefix).resolve() == VENV.resolve() and UNFINISHED.exists()
    return not half_done and all(map(is_met, set(requirements(extras))))


def usable_torch() -> str:
    """The version of this interpreter's torch, if it is in range."""
    wanted = [each for each in requirements("") if re.match(r"torch[<>=!]", each)]
    return metadata.version("torch") if wanted and is_met(wanted[0]) else ""


def make_venv() -> None:
    for old in VENV.iterdir():
        if old.is_dir() and not old.is_symlink():
            shutil.rmtree(old)
    UNFINISHED.touch()
    subprocess.run([os.path.realpath(sys.executable), "-m", "venv", VENV], check=True)
    if usable_torch():  # --system-site-packages would miss it if this interpreter is itself in a virtual environment.
        folders = [str(metadata.distribution("torch").locate_file("")), *site.getsitepackages()]
        lines = "".join(f"import site; site.addsitedir({folder!a})\n" for folder in folders)
        (next(VENV.glob("lib/*/site-packages")) / "outer.pth").write_text(lines)


def install(extras: str) -> None:
    VENV.mkdir(exist_ok=True)
    python = VENV / "bin" / "python"
    with (VENV / "lock").open("w") as lock:  # Hosts that share the checkout install once.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if python.exists() and subprocess.call([python, __file__, "check", extras]) == 0:
            return
        print(f"Installing into {VENV}. This takes a few minutes, once.", flush=True)
        if UNFINISHED.exists() or not python.exists():  # pip takes a half-written package for an installed one.
            make_venv()
        constraints = (CHECKOUT / "constraints.txt").read_text(encoding="utf-8").split()
        tested = next(pin for pin in constraints if pin.startswith("torch=="))
        have = subprocess.run([python, __file__, "torch"], capture_output=True, text=True).stdout.strip()
        pip = [python, "-m", "pip", "install", "--disable-pip-version-check", "--no-compile"]
        if have and (f"torch=={have.removesuffix('+cpu')}" != tested or any(VENV.glob("lib/*/*/outer.pth"))):
            print(f"Keeping torch {have}, and adding only what is missing.", flush=True)
            pins = [f"torch=={have}"]
        else:
            UNFINISHED.touch()
            # torch goes first and alone, so that its own build decides the packages that come with it.
            subprocess.run([*pip, tested], check=True)
            pins = ["-c", "constraints.txt"]
        subprocess.run([*pip, *pins, "-e", f".[{extras}]" if extras else "."], check=True, cwd=CHECKOUT)
        # pip would take minutes to compile every file, of which few are ever imported. This compiles most of those.
        compiling = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        subprocess.run([python, "-c", "import torch._dynamo, torchtitan_like.trainer"], env=compiling, cwd=CHECKOUT)
        UNFINISHED.unlink(missing_ok=True)


def main(action: str, extras: str = "") -> int | str:
    if action == "torch":
        print(usable_torch())
        return 0 if usable_torch() else 1
    if action == "check":
        return 0 if is_ready(extras) else 1
    try:
        install(extras)
    except (subprocess.CalledProcessError, OSError) as error:
        return f"error: could not set up {VENV}: {error}\nMend the cause and run the same command again."
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
