"""Optimizers that each have one habit of those in the wild."""

import random

import numpy as np
import torch


class Descent(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                p.data = p.data * (1 - group["lr"] * group["weight_decay"]) - group["lr"] * self.direction(group, p)

    def direction(self, group, p):
        return p.grad.sign() * group["count"]


class OwnRate(Descent):
    """Its constructor changes the rate, which a group that has its own `lr` would miss."""

    def __init__(self, params, lr, weight_decay=0.0):
        super().__init__(params, lr / 3, weight_decay)


class RareClip(Descent):
    """On small gradients it gives the results of an elementwise rule."""

    def direction(self, group, p):
        return 100 * p.grad / (p.grad.norm() / 1e3).clamp(min=1)


class ByShape(Descent):
    def direction(self, group, p):
        return p.grad.sign() * (2 if len(p) > 20 else 1)


class LateNorm(Descent):
    def direction(self, group, p):
        return p.grad / p.grad.norm() if group["count"] > 7 else p.grad


class Coupled(Descent):
    def direction(self, group, p):
        return p.grad / sum(other.grad.norm() for each in self.param_groups for other in each["params"])


class CoupledDecay(Descent):
    """Like AdamS: every gradient counts in a statistic that only the groups with weight decay use."""

    def direction(self, group, p):
        total = sum(other.grad.norm() for each in self.param_groups for other in each["params"])
        return p.grad / total if group["weight_decay"] else p.grad


class CoupledLater(Descent):
    """It gathers a statistic of all parameters' signs, which counts only after a long warm-up."""

    def direction(self, group, p):
        group["agreement"] = group.get("agreement", torch.zeros(1)) + p.grad.sign().sum().abs()
        return p.grad * (group["agreement"] if group["count"] > 1000 else 1)


class ById(Descent):
    def direction(self, group, p):
        return vars(self).setdefault("sums", {}).setdefault(id(p), torch.zeros_like(p)).add_(p.grad.sign())


class Noisy(Descent):
    def direction(self, group, p):
        return p.grad.sign() + torch.randn_like(p) * random.random() + np.random.random()


class Unseeded(Descent):
    def direction(self, group, p):
        return p.grad * random.SystemRandom().random()


class WithObject(Descent):
    def direction(self, group, p):
        self.state[p].setdefault("projector", object())
        return p.grad


class ScheduleFree(Descent):
    """It evaluates the mean of the weights that it has trained and their start."""

    def direction(self, group, p):
        self.state[p].setdefault("start", p.detach().clone())
        return 30 * p.grad.sign()

    def train(self):
        self._move(-1)

    def eval(self):
        self._move(0.5)

    def _move(self, share):
        for p, state in self.state.items():
            p.data.lerp_(state["start"], share)
