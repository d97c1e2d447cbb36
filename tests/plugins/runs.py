"""Tiny runs with plugins, and what the tests read from them."""

import torch

from tests.tiny import tiny_config
from torchtitan_like import Callback, Trainer
from torchtitan_like.model.names import named_parameters, whole

LORA = {"plugins.lora.rank": 3, "plugins.lora.alpha": 12, "optimizer.lr": 0.02}
SAVING = {"checkpoint.enable": True, "checkpoint.interval": 1, "checkpoint.async_mode": "disabled"}
TOKENS = torch.arange(40, 64).view(2, 12)


def build(folder, settings, run="run", callbacks=()):
    return Trainer(tiny_config(folder, {"checkpoint.enable": False, **settings}, run), callbacks)


def train(folder, settings, run="run", callbacks=()):
    trainer = build(folder, settings, run, callbacks)
    trainer.train()
    return trainer


def weights_of(trainer):
    return {name: whole(p.detach()).clone() for name, p in named_parameters(trainer.model_parts).items()}


class History(Callback):
    """The weights at the start and after each step, and each step's gradients."""

    def __init__(self):
        self.weights, self.gradients = [], []

    def on_train_start(self, trainer):
        self.weights.append(weights_of(trainer))

    def before_update(self, trainer, result):
        parameters = named_parameters(trainer.model_parts)
        self.gradients.append({name: whole(p.grad).clone() for name, p in parameters.items() if p.grad is not None})

    def after_step(self, trainer, result):
        self.weights.append(weights_of(trainer))


class StopAfter(Callback):
    def __init__(self, step):
        self.step = step

    def after_step(self, trainer, result):
        if trainer.step == self.step:
            trainer.stop_reason = "the test resumes it"
