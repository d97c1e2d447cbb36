"""Running a recorded command and reading its results, alike for the release that is recorded and for today's code."""

import json
import os
import runpy
import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from torchtitan_like import train_spec
from torchtitan_like.cli import main

FIGURES = ("loss", "grad_norm", "val_loss")


def copy_files(source, target):
    """A working copy of what a release stored."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    for archive in list(Path(target).rglob("*.tar.xz")):
        with tarfile.open(archive) as tar:
            tar.extractall(archive.parent, filter="data")
        archive.unlink()


def run(command):
    """The exit status of `COMMAND ...` or `FILE.py ...`. The specs and modules that it brings are forgotten."""
    with mock.patch.dict(train_spec._registered), mock.patch.object(sys, "path", list(sys.path)):
        try:
            if not command[0].endswith(".py"):
                return main(command)
            with mock.patch.object(sys, "argv", command):
                runpy.run_path(command[0], run_name="__main__")
            return 0
        finally:
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(os.getcwd() + os.sep):
                    del sys.modules[name]


def figures(folder):
    """From a run's metrics.jsonl, as `{"loss 1": 5.6, ...}`."""
    records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {f"{key} {record['step']}": record[key] for record in records for key in FIGURES if key in record}


def exported(folder):
    """One number for all weights of an export, which changes with any name, shape, value or order of values."""
    weights = {name: value for file in Path(folder).glob("*.safetensors") for name, value in load_file(file).items()}
    values = torch.cat([weights[name].double().flatten() for name in sorted(weights)])
    return {
        "shapes": {name: list(weights[name].shape) for name in sorted(weights)},
        "projection": float(values @ torch.arange(len(values), dtype=torch.float64).cos()),
        "norm": float(values.norm()),
    }
