"""Short runs, and the state that they end in, for the checkpoint tests."""

from pathlib import Path

import numpy as np
import torch

from tests.tiny import tiny_config
from torchtitan_like import Trainer
from torchtitan_like.callback import Callback
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.model.names import named_parameters, named_weights, whole

SETTINGS = {"training.steps": 6, "checkpoint.interval": 2}


class At(Callback):
    """Calls `action(trainer)` after one step, before that step is saved."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, trainer, result):
        if trainer.step == self.step:
            self.action(trainer)


def stop_at(step):
    return At(step, lambda trainer: setattr(trainer, "stop_reason", "a test"))


class Average(Callback):
    """A running average of each weight, which is sharded as the weight is, and a count."""

    def __init__(self):
        self.count, self.means = 0, {}

    def attach(self, weights):
        self.means = {name: torch.zeros_like(weight.detach()) for name, weight in weights.items()}

    def on_train_start(self, trainer):
        if not self.means:
            self.attach(named_weights(trainer.model_parts))

    def after_step(self, trainer, result):
        self.count += 1
        for name, weight in named_weights(trainer.model_parts).items():
            self.means[name].lerp_(weight.detach(), 0.5)

    def state_dict(self):
        return {"count": self.count, "means": self.means}

    def load_state_dict(self, state):
        self.count, self.means = state["count"], state["means"]


def build(folder, overrides=None, callbacks=(), run="run", spec=None):
    return Trainer(tiny_config(folder, {**SETTINGS, **(overrides or {})}, run), callbacks, spec)


def train(folder, overrides=None, callbacks=(), run="run", spec=None):
    trainer = build(folder, overrides, callbacks, run, spec)
    trainer.train()
    return trainer


def live_state(trainer):
    """This stage's whole weights and optimizer state, gathered without the checkpoint's reader or writer."""
    tensors = {f"model/{name}": weight for name, weight in named_weights(trainer.model_parts).items()}
    for name, parameter in named_parameters(trainer.model_parts).items():
        for optimizer in trainer.optimizers:
            tensors |= {f"optimizer/{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    return {key: whole(tensors[key].detach()).numpy().copy() for key in sorted(tensors)}


def saved_state(place):
    saved = open_checkpoint(place)
    return {key: saved.read(key).numpy() for key in saved.index if key.startswith(("model/", "optimizer/"))}


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    assert [key for key in expected if not np.array_equal(actual[key], expected[key])] == []


def listing(folder):
    return sorted(
        path.name
        for path in Path(folder).iterdir()
        if path.name not in ("tokenizer", "run_record.json", ".lock", "imported.json")
    )


def contents(folder):
    """Every file of a run, except the lock and the record of each launch."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.name != ".lock" and "provenance" not in path.parts}


def flip_byte(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
