"""A change that the user has asked for is never called divergence."""

import json
import random

from tests.checkpoint.runs import train
from torchtitan_like.checkpoint import open_checkpoint

FAST = {"optimizer.lr": 0.01, "checkpoint.interval": 1000, "metrics.log_freq": 1000, "model.args.n_layers": 1}


def corpus(path, texts):
    path.parent.mkdir()
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return {"training.dataset_path": str(path)}


def verdict(folder):
    return open_checkpoint(
        max(folder.glob("checkpoint/step-*"), key=lambda path: int(path.name[5:]))
    ).run.health.verdict


def test_a_branch_onto_harder_data_of_the_same_name_is_healthy(tmp_path):
    draw = random.Random(0)
    hard = corpus(tmp_path / "hard/train.jsonl", ["".join(draw.choices("abcdefgh", k=999)) for _ in range(9)])
    train(tmp_path, FAST | corpus(tmp_path / "easy/train.jsonl", ["abcd" * 999]) | {"training.steps": 50}, run="base")
    start = {"checkpoint.initial_load_path": str(tmp_path / "base"), "checkpoint.initial_load_model_only": False}
    train(tmp_path, FAST | hard | start | {"training.steps": 100})
    assert verdict(tmp_path / "run") == "healthy"


def test_a_rewarm_is_healthy(tmp_path):
    text = "".join(random.Random(0).choices("abcdefghijklmnop", k=150))
    settings = FAST | corpus(tmp_path / "few/train.jsonl", [text])
    train(tmp_path, settings | {"training.steps": 120})
    train(tmp_path, settings | {"training.steps": 155, "lr_scheduler.decay_ratio": 0.0, "optimizer.lr": 0.03})
    assert verdict(tmp_path / "run") == "healthy"
