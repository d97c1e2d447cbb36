"""What import-linter cannot see."""

import re
from collections import defaultdict
from pathlib import Path

import torchtitan_like
from torchtitan_like import released
from torchtitan_like.model.contract import MEMBERS

ROOT = Path(torchtitan_like.__file__).parent
SOURCES = {str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in ROOT.rglob("*.py")}


def files_with(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text)}


def test_each_class_name_means_one_thing():
    homes = defaultdict(list)
    for name, text in SOURCES.items():
        for found in re.findall(r"(?m)^class ([A-Z]\w*)", text):
            homes[found].append(name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


def test_the_package_uses_no_old_path_and_no_mock():
    assert files_with(rf"torchtitan_like\.({'|'.join(map(re.escape, released.MODULES))})\b|unittest") == set()


def test_only_two_files_choose_by_the_kind_of_device():
    choosing = files_with(r"\.is_cuda|\.is_cpu|\.type [=!]= \"(cuda|cpu)")
    assert choosing == {"runtime/device.py", "nn/kernels.py"}


def test_the_contracts_page_has_every_member():
    page = (Path(__file__).parents[1] / "docs" / "contract.md").read_text(encoding="utf-8")
    assert [name for name in sorted(MEMBERS) if f"`{name}" not in page] == []
