"""A run small enough for any test: a two-layer Llama on a few kilobytes of made-up text."""

import json
import random
from pathlib import Path

from torchtitan_like.config import config_from_dict, to_toml
from torchtitan_like.config.overrides import set_key

SETTINGS = {
    "model.args.dim": 32,
    "model.args.n_layers": 2,
    "model.args.n_heads": 4,
    "model.args.n_kv_heads": 2,
    "model.args.ffn_dim": 48,
    "training.steps": 3,
    "training.seq_len": 16,
    "training.local_batch_size": 4,
    "training.global_batch_size": 4,
    "training.device": "cpu",
    "training.mixed_precision_param": "float32",
    "lr_scheduler.warmup_steps": 1,
    "metrics.log_freq": 1,
    "metrics.enable_tensorboard": False,
}


def write_corpus(path, documents=60, seed=0):
    """JSON Lines of uneven documents. Call it from one process, before ranks start."""
    path = Path(path)
    if not path.exists():
        draw = random.Random(seed)
        words = ["the", "loss", "falls", "on", "every", "rank", "and", "step", "é"]
        texts = [" ".join(draw.choices(words, k=draw.randint(1, 14))) for _ in range(documents)]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def tiny_config(folder, overrides=None, run="run"):
    """The config of the run `folder/run`, with overrides by dotted key. None removes a key."""
    corpus = write_corpus(Path(folder) / "corpus.jsonl")
    paths = {"job.dump_folder": str(Path(folder) / run), "training.dataset_path": str(corpus)}
    raw = {}
    for key, value in {**SETTINGS, **paths, **(overrides or {})}.items():
        set_key(raw, key, value)
    return config_from_dict(raw)


def tiny_file(folder, overrides=None, run="run"):
    """`tiny_config` as a TOML file, for commands."""
    path = Path(folder) / f"{run}.toml"
    path.write_text(to_toml(tiny_config(folder, overrides, run)))
    return path


def logged(config, key="loss"):
    """One figure of every line of the run's metrics.jsonl that has it."""
    lines = (Path(config.job.dump_folder) / "metrics.jsonl").read_text().splitlines()
    return [record[key] for record in map(json.loads, lines) if key in record]
