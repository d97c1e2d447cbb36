"""What import-linter cannot see."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torchtitan_like
from tests.tiny import tiny_file
from torchtitan_like.model.contract import MEMBERS

ROOT = Path(torchtitan_like.__file__).parent
SOURCES = {str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in ROOT.rglob("*.py")}


def files_with(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text)}


def test_the_package_uses_no_mock():
    assert files_with("unittest") == set()


def test_only_two_files_choose_by_the_kind_of_device():
    choosing = files_with(r"\.is_cuda|\.is_cpu|\.type [=!]= \"(cuda|cpu)")
    assert choosing == {"runtime/device.py", "nn/kernels.py"}


def test_the_contracts_page_has_every_member():
    page = (Path(__file__).parents[1] / "docs" / "contract.md").read_text(encoding="utf-8")
    assert [name for name in sorted(MEMBERS) if f"`{name}" not in page] == []


TRAINING = """
import importlib.util
import json, os, sys
from torchtitan_like.cli import main
from torchtitan_like.train_spec import get_train_spec, shipped_families

allocator = os.environ.get("PYTORCH_ALLOC_CONF")
for name in set(shipped_families()) - {"transformers"}:
    get_train_spec(name)
assert main(["train", sys.argv[1]]) == 0
print(json.dumps({"modules": list(sys.modules), "allocator": allocator}))
"""


@pytest.fixture(scope="module")
def after_training(tmp_path_factory):
    settings = {"training.steps": 1, "validation.enable": True, "validation.fraction": 0.3, "data.num_workers": 0}
    command = [sys.executable, "-c", TRAINING, tiny_file(tmp_path_factory.mktemp("imports"), settings)]
    environment = {name: value for name, value in os.environ.items() if name != "PYTORCH_ALLOC_CONF"}
    return json.loads(subprocess.check_output(command, env=environment, cwd=ROOT.parent).splitlines()[-1])


OPTIONAL = {
    "": "tools hub snapshot compat",
    "checkpoint": "dcp from_torchtitan hosts memory peers restore",
    "data": "cleaning dataset images migration remarks resuming saved_step source_checks streaming transforms workers",
    "data.encoding": "byte_counts chat chat_template dropped library outside pairs ranks tokenizer_files",
    "data.listing": "folders hub_files once remote urls",
    "data.ordering": "examples mix unseen",
    "data.preparing": "examples in_place remembered repair scan",
    "data.reading": "csv_files ids tables token_files webdataset",
    "engine": "causality hf_model own_optimizers teachers trained",
    "launch": "agent draining forks launcher other_hosts processes spawn variables",
    "metrics": "gpus profiler",
    "step.objective": "sequences teaching",
    "optim": "muon outside scaling",
    "model": "frozen_flops image_cost layout_traits rerun",
    "parallel": "axis_checks branching casts context exact expert fsdp offload pipeline recompute schedule tensor",
    "runtime": "collectives exact_threads torch_private.collectives torch_private.compiler torch_private.fsdp",
    "step": "audit exact gathering pipelined reference scoring tasks teacher",
    "plugins": "dpo ema float8 freeze lora sample watch",
}
"""By their folder, the modules that a run imports only if its config asks for their feature."""


def test_training_a_shipped_model_imports_no_optional_module(after_training):
    ours = [
        ".".join(filter(None, ["torchtitan_like", folder, name]))
        for folder, names in OPTIONAL.items()
        for name in names.split()
    ]
    assert [name for name in ours if not importlib.util.find_spec(name)] == []
    assert {*ours, "transformers", "huggingface_hub", "optuna"} & set(after_training["modules"]) == set()


def test_a_gpus_allocator_is_configured_before_anything_can_start_cuda(after_training):
    assert after_training["allocator"] == "expandable_segments:True"
