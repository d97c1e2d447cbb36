"""Blocks that share tensors under recomputation, and the FLOPs of what a pass calls."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.metrics.test_flops import counted_by_torch
from tests.tiny import logged, tiny_config
from torchtitan_like import ConfigError, Trainer, get_train_spec, resolve
from torchtitan_like.model.flops import flops_per_token
from torchtitan_like.models.llama3.model import Llama, LlamaArgs
from torchtitan_like.nn import Attention, Block, RMSNorm

ELSEWHERE = {}


def previous(table, block, x):
    before, table["x"] = x if block.number == 0 else table["x"], x
    return before


def first_by_absence(block, x, context):
    if not hasattr(context, "first"):
        context.first = x
        return x
    return x.lerp(context.first, x.sigmoid())


def first(block, x, context):
    if block.number == 0:
        context.first = x
    return context.first


def skips(block, x, context):
    stack = vars(context).setdefault("stack", [])
    return stack.pop() if block.number >= 2 else stack.append(x) or x


READS = {
    "context": lambda block, x, context: previous(vars(context), block, x),
    "object": lambda block, x, context: previous(block.common, block, x),
    "global": lambda block, x, context: previous(ELSEWHERE, block, x),
    "absence": first_by_absence,
    "stack": skips,
    "first": first,
}


def sharing(folder, kind, mode, can_be_probed=True, run="run"):
    class Reading(Block):
        def forward(self, x, context):
            if not (can_be_probed or self.ffn_norm.weight.requires_grad):
                raise NotImplementedError("only on the real model")
            return super().forward(x + 0.5 * READS[kind](self, x, context), context)

    def build(args):
        model, common = Llama(args), {}
        for number, block in enumerate(model.layers):
            block.__class__, block.number, block.common = Reading, number, common
        return model

    settings = {"model.args.n_layers": 4, "activation_checkpoint.mode": mode, "checkpoint.enable": False}
    return tiny_config(folder, settings, run), replace(get_train_spec("llama3"), model_cls=build)


@pytest.mark.parametrize("kind", [kind for kind in READS if kind != "first"])
def test_a_block_that_reads_what_has_since_changed_is_not_recomputed(tmp_path, kind):
    config, spec = sharing(tmp_path, kind, "selective")
    with pytest.raises(ConfigError, match=r"layers\.\d \(Reading\) gives another result when it is recomputed"):
        resolve(config, spec=spec)


def test_a_model_that_cannot_be_probed_is_tried_on_its_first_batch(tmp_path):
    config, spec = sharing(tmp_path, "context", "full", can_be_probed=False)
    with pytest.raises(ConfigError, match="gives another result when it is recomputed"):
        Trainer(config, spec=spec).train()


@pytest.mark.parametrize("can_be_probed", [True, False])
def test_one_that_reads_what_stays_is_recomputed_rightly(tmp_path, can_be_probed):
    norms = []
    for mode in ("none", "full"):
        config, spec = sharing(tmp_path, "first", mode, can_be_probed, mode)
        Trainer(config, spec=spec).train()
        norms.append(logged(config, "grad_norm"))
    assert norms[1] == pytest.approx(norms[0], rel=1e-6)


class Looping(Block):
    def forward(self, x, context):
        for _ in range(3):
            x = super().forward(x, context)
        return x


class Twice(Attention):
    def forward(self, x, context):
        return super().forward(super().forward(x, context), context)


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.unused = nn.Parameter(torch.randn(16, 16)), nn.Linear(16, 16)

    def forward(self, x, context):
        q = F.linear(F.linear(x, self.weight), self.weight)
        return (q @ q.mT).tril() @ x


CHANGES = {
    "inside": lambda model: [setattr(block, "__class__", Looping) for block in model.layers],
    "listed": lambda model: model.layers.extend(list(model.layers) * 2),
    "subclass": lambda model: setattr(model.layers[0].attention, "__class__", Twice),
    "by hand": lambda model: setattr(model.layers[1], "attention", ByHand()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_flops_are_those_of_what_a_pass_calls(change, monkeypatch):
    monkeypatch.delattr(RMSNorm, "forward")  # Its backward pass sums by a matrix product, which torch would count.
    model = Llama(LlamaArgs(dim=16, n_layers=4, n_heads=4, vocab_size=50))
    CHANGES[change](model)
    assert flops_per_token(model, None, 20) == counted_by_torch(model, 20)
