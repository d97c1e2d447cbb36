"""The package as it is built and installed, used from outside the checkout. Nothing is downloaded."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from tests.tiny import SETTINGS, write_corpus

CHECKOUT = Path(__file__).resolve().parents[1]
LINKED = ("models", "experiments", "train_configs")
OUTSIDE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd):
    environment = OUTSIDE | {"TORCHTITAN_LIKE_CACHE": os.environ["TORCHTITAN_LIKE_CACHE"]}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(folder):
    """The wheel of the tree, as `pip install .` makes it, and the wheel of the source distribution."""
    source = folder / "source"
    for name in ("torchtitan_like", *LINKED):
        shutil.copytree(CHECKOUT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    for out, arguments in [("through_sdist", []), ("direct", ["--wheel"])]:
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / out, *arguments, source, cwd=folder)
    shutil.rmtree(source)
    return [next((folder / out).glob("*.whl")) for out in ("direct", "through_sdist")]


def install(wheel, prefix):
    """Make an environment with the wheel that borrows this one's libraries, but not its editable install."""
    venv.create(prefix, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", prefix]
    run(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel, cwd=prefix)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return packages


def test_a_wheel_holds_the_whole_package_and_nothing_else_and_trains(tmp_path):
    source = {
        Path("torchtitan_like", path.relative_to(top)).as_posix()
        for top, name in [(CHECKOUT / "torchtitan_like", "."), *((CHECKOUT, name) for name in LINKED)]
        for path in (top / name).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }
    wheels = build(tmp_path)
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            assert {name for name in archive.namelist() if ".dist-info/" not in name} == source

    prefix, work = tmp_path / "my énv", tmp_path / "work"
    packages, command = install(wheels[1], prefix), prefix / "bin" / "torchtitan-like"
    corpus = write_corpus(work / "corpus.jsonl")
    where = run(prefix / "bin" / "python", "-c", "import torchtitan_like as t; print(t.__path__[0])", cwd=work)
    assert Path(where.strip()).parent == packages

    listed = run(command, "list", cwd=work)
    specs = [path.parent.name for name in LINKED[:2] for path in (CHECKOUT / name).glob("*/__init__.py")]
    configs = [path.stem for path in (CHECKOUT / "train_configs").glob("*.toml")]
    assert [name for name in specs + configs if f"\n  {name} " not in listed] == []
    assert "fails to load" not in listed

    smaller = [f"--{key}={value}" for key, value in SETTINGS.items()]
    printed = run(command, "train", *smaller, "--training.dataset_path", corpus, "--job.sample_tokens=4", cwd=work)
    assert "A sample from the trained model" in printed
    assert (work / "outputs/debug/checkpoint/step-3/manifest.json").is_file()
