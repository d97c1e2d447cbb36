"""A spec's own optimizers resume whole, or are refused before the first step."""

import itertools
from dataclasses import replace

import pytest
import torch

from tests.tiny import tiny_config
from torchtitan_like import Callback, ConfigError, Trainer, get_train_spec
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.model.names import named_parameters, whole
from torchtitan_like.optim import OptimizersContainer
from torchtitan_like.runtime import world
from torchtitan_like.runtime.layouts import parse_layout


class Descent(torch.optim.Optimizer):
    """Plain descent times `factor`, in which each subclass keeps something in another place."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.sub_(p.grad * self.factor(group, p), alpha=group["lr"])


class InGroups(Descent):
    def factor(self, group, p):
        group["count"] += p is group["params"][0]
        group["scale"] = torch.tensor(1.0 + group["count"])
        return float(group["scale"])


class InAttributes(Descent):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self.calls, self.generator, self.sums = 0, torch.Generator().manual_seed(1), {}

    def factor(self, group, p):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0) + 1
        self.sums[p] = [self.sums.get(p, [0])[0] + p.grad.abs()]
        return self.sums[p][0] + torch.rand((), generator=self.generator) + self.calls / 50 + self.state["total"] / 50


class Lookahead(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        self.inner = torch.optim.Adam(parameters, lr)
        super().__init__(self.inner.param_groups, {})
        for p in self.param_groups[0]["params"]:
            self.state[p]["slow"] = p.detach().clone()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for p in self.param_groups[0]["params"]:
            p.copy_(self.state[p]["slow"].lerp_(p, 0.5))


class ByRow(Descent):
    def factor(self, group, p):
        squares = p.grad.square().mean(-1, keepdim=True) if p.ndim == 2 else p.grad.square()
        return (self.state[p].setdefault("rows", torch.zeros_like(squares)).add_(squares) + 1e-3).rsqrt()


class ByShard(Descent):
    def factor(self, group, p):
        return float(self.state[p].setdefault("norm", torch.zeros(())).add_(p.grad.to_local().norm()))


class ByWholeNorm(Descent):
    def factor(self, group, p):
        return 1 / sum(each.grad.norm() for each in group["params"])


class InClosure(Descent):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        counter = itertools.count(1)
        self.factor = lambda group, p: next(counter) / 100


class Stop(Callback):
    def after_step(self, trainer, result):
        trainer.stop_reason = "stop" if trainer.step == 2 else None


def build(folder, kind, run, settings=None, callbacks=()):
    def optimizers(parts, config, dims):
        return OptimizersContainer([kind(list(named_parameters(parts).values()), config.lr)])

    config = tiny_config(folder, {"optimizer.lr": 0.01, "training.steps": 4} | (settings or {}), run)
    return Trainer(config, callbacks, replace(get_train_spec("llama3"), build_optimizers_fn=optimizers))


def trained(*arguments, **options):
    trainer = build(*arguments, **options)
    trainer.train()
    return {name: whole(p.detach()).numpy() for name, p in named_parameters(trainer.model_parts).items()}


@pytest.mark.parametrize("kind", [InGroups, InAttributes, Lookahead, ByRow])
def test_a_resume_goes_on_as_the_unbroken_run(tmp_path, kind):
    trained(tmp_path, kind, "broken", callbacks=[Stop()])
    resumed, unbroken = trained(tmp_path, kind, "broken"), trained(tmp_path, kind, "whole")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_an_optimizer_that_copies_the_weights_gets_the_initial_ones(tmp_path):
    trainer = build(tmp_path, Lookahead, "run")
    (optimizer,) = trainer.optimizers
    assert all(torch.equal(optimizer.state[p]["slow"], p) for p in optimizer.param_groups[0]["params"])
    trainer.close()


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (InClosure, {}, "otherwise after a resume"),
        (lambda parameters, lr: InGroups(parameters[1:], lr), {}, "tok_embeddings.weight to no optimizer"),
        (lambda parameters, lr: InGroups(parameters, 0.5), {}, "optimizer.lr is set"),
        (InGroups, {"optimizer.weight_decay": 0.3}, "optimizer.weight_decay is set"),
        (InGroups, {"optimizer.state_dtype": "bfloat16"}, "optimizer.state_dtype is set"),
        (InGroups, {"optimizer.groups": [{"pattern": "layers.*", "lr_scale": 0.1}]}, "optimizer.groups is set"),
    ],
)
def test_what_cannot_be_relied_on_is_refused(tmp_path, kind, settings, message):
    with pytest.raises(ConfigError, match=message):
        build(tmp_path, kind, "run", settings)


def on_two_ranks(folder):
    found = {}
    for kind, first, second in ((ByRow, "dp_shard=2", "dp_shard=2"), (InGroups, "pp=2", "dp_shard=2")):
        trained(folder, kind, kind.__name__, parse_layout(first).overrides(), [Stop()])
        world.wait_for_all()
        found[kind] = trained(folder, kind, kind.__name__, parse_layout(second).overrides())
    with pytest.raises(ConfigError, match="tok_embeddings.weight/norm differs between ranks"):
        build(folder, ByShard, "local")
    with pytest.raises(ConfigError, match="a statistic over several parameters"):
        build(folder, ByWholeNorm, "stages", parse_layout("pp=2").overrides())
    return found


def test_sharded_state_resumes_and_a_ranks_own_is_refused(tmp_path):
    expected = {kind: trained(tmp_path, kind, f"whole-{kind.__name__}") for kind in (ByRow, InGroups)}
    torch.testing.assert_close(run_ranks(2, on_two_ranks, tmp_path)[0], expected)
