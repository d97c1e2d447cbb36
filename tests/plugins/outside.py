"""Plugins as users would write them. Load them with `job.imports`."""

import torch
from torch import nn

from torchtitan_like import Callback, Plugin, register_plugin


class Pretrained(Plugin):
    """Gives a model with values, in bfloat16 as many are stored, and a buffer that no constructor makes."""

    def model_loader(self, spec, model_args, config):
        model = spec.model_cls(model_args)
        for index, parameter in enumerate(model.parameters()):
            parameter.data = pretrained_value(index, parameter.shape).bfloat16()
        model.register_buffer("marker", torch.tensor([4.5]))
        return model


def pretrained_value(index, shape):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(index)) / 8).bfloat16().float()


class NewNorm(Plugin):
    """Puts in a module with randomly drawn values, and doubles the learning rate."""

    def augmentation(self, model, config):
        model.norm = nn.LayerNorm(model.args.dim)
        nn.init.uniform_(model.norm.weight, 0.5, 1.5)
        config.optimizer.lr *= 2


class Scaled(Plugin):
    """Changes what the model computes, and none of its weights' names."""

    def augmentation(self, model, config):
        if self.configurations["scaled"] == "hook":
            model.norm.register_forward_hook(lambda module, inputs, output: 3 * output)
        elif self.configurations["scaled"] == "setting":
            model.norm.eps = 0.1
        else:
            config.optimizer.weight_decay = 0.0


class Journal(Callback):
    def __init__(self):
        self.events = []

    def on_train_start(self, trainer):
        self.events.append("start")

    def before_step(self, trainer):
        self.events.append(f"before {trainer.step}")

    def after_step(self, trainer, result):
        self.events.append(f"after {trainer.step}")

    def on_validation(self, trainer, metrics):
        self.events.append("validation")

    def on_checkpoint(self, trainer):
        self.events.append("checkpoint")

    def on_train_end(self, trainer):
        self.events.append("end")

    def state_dict(self):
        return {"events": self.events}

    def load_state_dict(self, state):
        self.events = state["events"]


class Journalling(Plugin):
    def callbacks(self, trainer):
        self.journal = Journal()
        return [self.journal]


register_plugin(Pretrained, configuration_and_paths=["pretrained"])
register_plugin(NewNorm, configuration_and_paths=["new_norm"])
register_plugin(Scaled, configuration_and_paths=["scaled"])
register_plugin(Journalling, configuration_or_paths=["journal"])
