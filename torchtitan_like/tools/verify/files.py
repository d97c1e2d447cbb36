"""The files in which one run leaves its batches, gradients and weights for others to match."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from torchtitan_like.errors import RunError
from torchtitan_like.nn.images import Images
from torchtitan_like.protocols import Batch
from torchtitan_like.step.batches import images_of


def path_of(folder: Path, kind: str, step: int) -> Path:
    return folder / f"{kind}-{step}.safetensors"


def write(folder: Path, kind: str, step: int, tensors: dict[str, Tensor]) -> None:
    if kind == "result" and not all(value.isfinite() for value in tensors.values()):
        raise RunError(f"the loss or gradient of step {step} is not finite even in one process")
    save_file({name: x.detach().cpu().contiguous().clone() for name, x in tensors.items()}, path_of(folder, kind, step))


def write_batch(folder: Path, step: int, batch: Batch) -> None:
    write(folder, "batch", step, as_tensors(batch))


def read_batch(folder: Path, step: int) -> Batch:
    return as_batch(load_file(path_of(folder, "batch", step)))


def as_tensors(batch: Batch) -> dict[str, Tensor]:
    """A sample's images are named `images/ROW/NAME`. Even a batch without any has `images/`."""
    images = images_of(batch[0])
    tensors = {name: x for name, x in batch[0].items() if x is not images} | {"labels": batch[1]}
    if images is not None:
        tensors["images/"] = torch.zeros(len(images))
        for row, sample in enumerate(images.samples):
            tensors |= {f"images/{row}/{name}": x for name, x in sample.items()}
    return tensors


def as_batch(tensors: dict[str, Tensor]) -> Batch:
    inputs: dict[str, Any] = {name: x for name, x in tensors.items() if not name.startswith("images/")}
    if "images/" in tensors:
        inputs["images"] = Images(
            {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
            for prefix in (f"images/{row}/" for row in range(len(tensors["labels"])))
        )
    return inputs, inputs.pop("labels")
