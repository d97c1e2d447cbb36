"""Made-up images and records, and a run's data without its model."""

import io
import json

import numpy as np
from PIL import Image

from tests.tiny import tiny_config
from torchtitan_like.data import build_dataloader, build_tokenizer
from torchtitan_like.engine.model_args import resolve_model_args
from torchtitan_like.train_spec import get_train_spec

VISION = {
    "model.name": "vision",
    "model.args.image_size": 8,
    "model.args.patch_size": 4,
    "model.args.vit_dim": 8,
    "model.args.vit_heads": 2,
    "model.args.vit_ffn_dim": 12,
    "training.dataset_path": None,
    "training.seq_len": 32,
}
"""An image takes 4 tokens."""


def picture(seed, size=(12, 9)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def as_bytes(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def saved(folder, seed, size=(12, 9)):
    picture(seed, size).save(folder / f"{seed}.png")
    return f"{seed}.png"


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def captions(folder, count=12):
    """Record n has n % 3 images."""
    records = [
        {"text": f"number {n}", "images": [saved(folder, 10 * n + k) for k in range(n % 3)]} for n in range(count)
    ]
    return write_records(folder / "captions.jsonl", records)


def vision_config(folder, *sources, run="run", **settings):
    """A source is a path, or its table. Settings have `__` for a dot."""
    tables = [source if isinstance(source, dict) else {"path": source} for source in sources]
    tables = [table | {"path": str(table["path"])} for table in tables]
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    return tiny_config(folder, VISION | {"data.sources": tables} | settings, run)


def loader_of(config, tokenizer=None, ranks=1, rank=0):
    if tokenizer is None:
        resolve_model_args(get_train_spec("vision"), config, tokenizer := build_tokenizer(config))
    return build_dataloader(dp_world_size=ranks, dp_rank=rank, tokenizer=tokenizer, job_config=config)
