"""The package as it is built and installed, used from outside the checkout. Nothing is downloaded."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.tiny import SETTINGS, write_corpus

CHECKOUT = Path(__file__).resolve().parents[1]
LINKED = ("models", "experiments", "train_configs")
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
NUMBERED_BY_DATE = ("fsspec", "packaging", "s3fs")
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


def brought_by(requirements):
    """The installed distributions that pip would bring for these requirements."""
    seen, waiting = set(), [(text, "") for text in requirements]
    while waiting:
        text, extra = waiting.pop()
        requirement = Requirement(text)
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            for name, extra in {(canonicalize_name(requirement.name), e) for e in ("", *requirement.extras)} - seen:
                seen.add((name, extra))
                waiting += [(text, extra) for text in metadata.requires(name) or ()]
    return [metadata.distribution(name) for name in {name for name, _ in seen}]


def install(wheel, prefix):
    """Make an environment with the wheel and links to its declared dependencies. The extras are not there."""
    venv.create(prefix, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", prefix]
    run(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel, cwd=prefix)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    for distribution in brought_by(PROJECT["dependencies"]):
        for top in {line.split(",")[0].split("/")[0] for line in distribution.read_text("RECORD").splitlines()}:
            if top != "__pycache__" and not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    return packages


def test_every_range_holds_the_tested_version_and_not_the_next_major_one():
    lines = (CHECKOUT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    pins = [line.split("==") for line in lines if not line.startswith("#")]
    tested = {canonicalize_name(name): Version(version) for name, version in pins}
    extras = [text for extra, texts in PROJECT["optional-dependencies"].items() if extra != "test" for text in texts]
    for requirement in map(Requirement, PROJECT["dependencies"] + extras):
        version = tested[canonicalize_name(requirement.name)]
        assert version in requirement.specifier, requirement
        assert requirement.name in NUMBERED_BY_DATE or f"{version.major + 1}.0" not in requirement.specifier, (
            requirement
        )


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
    assert not (packages / "transformers").exists()

    listed = run(command, "list", cwd=work)
    specs = [path.parent.name for name in LINKED[:2] for path in (CHECKOUT / name).glob("*/__init__.py")]
    configs = [path.stem for path in (CHECKOUT / "train_configs").glob("*.toml")]
    assert [name for name in specs + configs if f"\n  {name} " not in listed] == []
    assert "fails to load" not in listed

    smaller = [f"--{key}={value}" for key, value in SETTINGS.items()]
    printed = run(command, "train", *smaller, "--training.dataset_path", corpus, "--job.sample_tokens=4", cwd=work)
    assert "A sample from the trained model" in printed
    assert (work / "outputs/debug/checkpoint/step-3/manifest.json").is_file()
