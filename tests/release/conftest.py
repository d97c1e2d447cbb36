"""Every folder beside this file is the record of one release, written by scripts/record_release.py and never edited."""

import json
from pathlib import Path

import pytest

from tests.release.runs import copy_files

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/results.json"))


def read(release, name="results"):
    return json.loads((release / f"{name}.json").read_text(encoding="utf-8"))


def each(section, prefix=""):
    """Parametrize a test by `release`, and by the `name` of each recorded entry in a section of its results."""
    cases = [
        pytest.param(release, name, id=f"{release.name}-{name.replace(' ', '-')}")
        for release in RELEASES
        for name in read(release)[section]
        if name.startswith(prefix)
    ]
    assert cases
    return pytest.mark.parametrize(("release", "name"), cases)


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """Work in a copy of the files that the release stored."""
    copy_files(release / "files", tmp_path)
    monkeypatch.chdir(tmp_path)
