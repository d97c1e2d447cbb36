"""Routing and balancing in one process, against loops written out by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from tests.families import DEEPSEEK, QWEN3_MOE
from tests.tiny import logged, tiny_config
from torchtitan_like import ConfigError, Trainer, engine
from torchtitan_like.callback import Callback
from torchtitan_like.nn import AuxiliaryLossRouter, BiasRouter, Context, MixtureOfExperts, Router
from torchtitan_like.parallel.expert import load_figures
from torchtitan_like.runtime.layouts import Layout

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module


def context(sample_weights=None):
    return Context(None, None, None, None, sample_weights=sample_weights)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(("width", "autocast"), [(16, False), (13, False), (16, True), (13, True)])
def test_a_mixture_equals_a_loop_over_its_tokens_and_an_idle_expert_gets_zeros(device, width, autocast):
    mixture = randomised(MixtureOfExperts(BiasRouter(8, 5, 2, True, 1.0, rate=0.1), 8, width)).to(device)
    mixture.router.expert_bias[1] = -10
    x, experts = torch.randn(1, 19, 8, device=device), mixture.experts
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        out = mixture(x, context())
    rows = [
        sum(w * experts.w2[e] @ (F.silu(experts.w1[e] @ token) * (experts.w3[e] @ token)) for w, e in zip(*chosen))  # noqa: B905
        for token, *chosen in zip(x[0], *(tensor[0] for tensor in mixture.router(x)), strict=True)
    ]
    found, wanted = (
        torch.autograd.grad(y.square().sum(), list(mixture.parameters())) for y in (out, torch.stack(rows))
    )
    for actual, expected in zip(found, wanted, strict=True):
        assert (actual - expected).norm() < (5e-2 if autocast else 1e-5) * expected.norm()
    assert not found[-1][1].any()


def test_only_real_tokens_of_a_training_pass_count_and_only_once():
    router, x = randomised(Router(8, 4, 2)), torch.randn(3, 7, 8)
    sample_weights = torch.tensor([0.1, 0.0, 0.1])
    with torch.no_grad():
        choices = router(x, sample_weights)[1]
    assert router.counts is None
    checkpoint(router, x, sample_weights, use_reentrant=False)[0].square().sum().backward()
    assert router.counts.tolist() == choices[[0, 2]].flatten().bincount(minlength=4).tolist()


def test_the_auxiliary_gradient_is_that_of_the_loss_in_transformers_when_the_load_repeats():
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    router, x = randomised(AuxiliaryLossRouter(8, 6, 2, True, coefficient=0.3)), torch.randn(2, 9, 8)
    router.rebalance(router(x)[1].flatten().bincount(minlength=6))
    (found,) = torch.autograd.grad(0 * router(x, torch.full((2,), 1 / 18))[0].sum(), router.weight)
    loss = 0.3 * load_balancing_loss_func((F.linear(x, router.weight).flatten(0, 1),), 6, 2)
    torch.testing.assert_close(found, torch.autograd.grad(loss, router.weight)[0], rtol=1e-4, atol=1e-7)


def test_the_bias_moves_by_a_fixed_step_towards_an_even_load():
    router = BiasRouter(8, 4, 2, True, 1.0, rate=0.25)
    router.rebalance(torch.tensor([9, 4, 3, 0]))
    assert router.expert_bias.tolist() == [-0.25, 0, 0.25, 0.25]


def test_load_is_logged_relative_to_an_even_share():
    figures = load_figures([torch.tensor([6, 2, 0, 0]), torch.tensor([2, 2, 2, 2])])
    assert figures == {"expert_load/max": 3, "expert_load/mean_max": 2, "expert_load/min": 0, "expert_load/idle": 2}


@pytest.mark.parametrize(("family", "strength"), [(QWEN3_MOE, "aux_loss_weight"), (DEEPSEEK, "bias_update_rate")])
def test_balancing_evens_the_load(tmp_path, family, strength):
    settings = family | {"training.steps": 25, "optimizer.lr": 3e-3, "checkpoint.enable": False}
    free = tiny_config(tmp_path, settings | {f"model.args.{strength}": 0}, "free")
    balanced = tiny_config(tmp_path, settings)
    for config in (free, balanced):
        Trainer(config).train()
    assert sum(logged(balanced, "expert_load/mean_max")[-8:]) < 0.85 * sum(logged(free, "expert_load/mean_max")[-8:])


def test_a_skipped_step_leaves_no_trace_in_the_bias(tmp_path):
    class SkipFirst(Callback):
        def before_update(self, trainer, result):
            result.skipped = trainer.step == 1

        def after_step(self, trainer, result):
            router = trainer.model_parts[0].layers[1].feed_forward.router
            seen.append((bool(router.expert_bias.any()), router.counts))

    seen = []
    Trainer(tiny_config(tmp_path, DEEPSEEK | {"training.steps": 2}), [SkipFirst()]).train()
    assert seen == [(False, None), (True, None)]


@pytest.mark.parametrize("autocast", [False, True])
def test_fake_tensors_are_routed_without_being_read(autocast):
    with FakeTensorMode(), torch.autocast("cpu", enabled=autocast):
        mixture = MixtureOfExperts(Router(8, 4, 2), 8, 16)
        mixture(torch.empty(2, 5, 8), context(torch.ones(2))).sum().backward()
    assert mixture.experts.w2.grad.shape == (4, 8, 16)


def test_an_expert_degree_that_does_not_divide_the_experts_is_refused(tmp_path):
    rules = engine.resolve(tiny_config(tmp_path, QWEN3_MOE)).rules
    with pytest.raises(
        ConfigError, match="expert_parallel_degree = 3 does not divide the model's 8 experts; use 1 or 2"
    ):
        rules.check(Layout(dp_shard=3, ep=3), 3)
