"""The working half of setup.sh: `check EXTRAS` for the running interpreter, or `install EXTRAS` into .venv.

It runs before anything is installed, so it uses the standard library alone.
"""

import fcntl
import os
import re
import shutil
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


def install(extras: str) -> None:
    VENV.mkdir(exist_ok=True)
    python = VENV / "bin" / "python"
    with (VENV / "lock").open("w") as lock:  # Hosts that share the checkout install once.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if python.exists() and subprocess.call([python, __file__, "check", extras]) == 0:
            return
        print(f"Installing into {VENV}. This takes a few minutes, once.", flush=True)
        if UNFINISHED.exists() or not python.exists():  # pip takes a half-written package for an installed one.
            for old in VENV.iterdir():
                if old.is_dir() and not old.is_symlink():
                    shutil.rmtree(old)
            UNFINISHED.touch()
            subprocess.run([os.path.realpath(sys.executable), "-m", "venv", VENV], check=True)
        UNFINISHED.touch()
        constraints = (CHECKOUT / "constraints.txt").read_text(encoding="utf-8").split()
        pip = [python, "-m", "pip", "install", "--disable-pip-version-check", "--no-compile"]
        # torch goes first and alone, so that its own build decides the packages that come with it.
        subprocess.run([*pip, next(pin for pin in constraints if pin.startswith("torch=="))], check=True)
        package = f".[{extras}]" if extras else "."
        subprocess.run([*pip, "-c", "constraints.txt", "-e", package], check=True, cwd=CHECKOUT)
        # pip would take minutes to compile every file, of which few are ever imported. This compiles most of those.
        compiling = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        subprocess.run([python, "-c", "import torch._dynamo, torchtitan_like.trainer"], env=compiling, cwd=CHECKOUT)
        UNFINISHED.unlink()


def main(action: str, extras: str) -> int | str:
    if action == "check":
        return 0 if is_ready(extras) else 1
    try:
        install(extras)
    except (subprocess.CalledProcessError, OSError) as error:
        return f"error: could not set up {VENV}: {error}\nMend the cause and run the same command again."
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
