"""An outside optimizer in the trainer, beside the same class in a plain loop that is given the run's gradients."""

import inspect
from pydoc import locate

import torch

from tests.tiny import tiny_config
from torchtitan_like import Callback, Trainer
from torchtitan_like.model.names import named_parameters, whole
from torchtitan_like.runtime import world
from torchtitan_like.runtime.layouts import parse_layout

STEPS, WARMUP, RATE, DECAY = 8, 4, 1e-3, 0.05
SETTINGS = {"training.steps": STEPS, "training.max_norm": 0.0, "optimizer.lr": RATE, "data.num_workers": 0}
SETTINGS |= {"lr_scheduler.warmup_steps": WARMUP, "lr_scheduler.decay_ratio": 0.0, "faults.rise_factor": 1e6}


def takes_decay(name):
    return "weight_decay" in inspect.signature(locate(name).__init__).parameters


def config_for(folder, name, layout, run, more=None):
    own = {"optimizer.name": name, "optimizer.weight_decay": DECAY * takes_decay(name)}
    return tiny_config(folder, SETTINGS | own | parse_layout(layout).overrides() | (more or {}), run)


class Watch(Callback):
    """Keeps this stage's first and last weights and each step's gradients, or puts `given` ones in their place."""

    def __init__(self, stop_after=None, given=None):
        self.stop_after, self.given, self.gradients = stop_after, given, []

    def on_train_start(self, trainer):
        self.parameters = named_parameters(trainer.model_parts)
        self.first = {name: whole(p.detach()).clone() for name, p in self.parameters.items()}

    def before_update(self, trainer, result):
        for name, parameter in self.parameters.items() if self.given else ():
            parameter.grad = self.given[trainer.step - 1][name].clone()
        self.gradients.append({name: whole(p.grad).clone() for name, p in self.parameters.items()})

    def after_step(self, trainer, result):
        self.last = {name: whole(p.detach()).clone() for name, p in self.parameters.items()}
        if trainer.step == self.stop_after:
            trainer.stop_reason = "half way"


def train_in_two_halves(configs):
    """On each rank. Returns the first weights, the gradients, the last weights, and how many parameters had owners."""
    watches = Watch(stop_after=STEPS // 2), Watch()
    for config, watch in zip(configs, watches, strict=True):
        (trainer := Trainer(config, [watch])).train()
        world.wait_for_all()
    owned = sum(len(each.owners.owner) for each in trainer.optimizers if hasattr(each, "owners"))
    return watches[0].first, watches[0].gradients + watches[1].gradients, watches[1].last, owned


def of_all_stages(results):
    first, gradients, last = {}, [{} for _ in range(STEPS)], {}
    for own_first, own_gradients, own_last, _ in results:
        first, last = first | own_first, last | own_last
        gradients = [found | own for found, own in zip(gradients, own_gradients, strict=True)]
    return first, gradients, last


def plain_loop(name, first, gradients, evaluated=False, **args):
    weights = {key: torch.nn.Parameter(weight.clone()) for key, weight in first.items()}
    matrices, gains = ([p for p in weights.values() if (p.ndim > 1) == is_matrix] for is_matrix in (True, False))
    decay, none = ({"weight_decay": value} if takes_decay(name) else {} for value in (DECAY, 0.0))
    optimizer = locate(name)([{"params": matrices, **decay}, {"params": gains, **none}], lr=RATE, **decay, **args)
    getattr(optimizer, "train", lambda: None)()
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min(1, (done + 1) / WARMUP))
    for of_step in gradients:
        for key, weight in weights.items():
            weight.grad = of_step[key].clone()
        optimizer.step()
        schedule.step()
    if evaluated:
        optimizer.eval()
    return {key: weight.detach() for key, weight in weights.items()}


def difference(first, found, wanted):
    """The largest of any parameter, as a share of how far the plain loop has moved it, beyond float32's rounding."""
    gaps = {key: (found[key] - wanted[key]).norm() - 3e-7 * wanted[key].norm() for key in wanted}
    shares = [gap.clamp(min=0) / (wanted[key] - first[key]).norm().clamp(min=1e-12) for key, gap in gaps.items()]
    return float(torch.stack(shares).max())
