"""Llamas with one oddity each, as `model.name = "quirky"` with the oddity's name as the flavor."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn

from torchtitan_like import TrainSpec, Traits, register_train_spec
from torchtitan_like.models.llama3.model import Llama, LlamaArgs
from torchtitan_like.models.qwen3.model import Qwen3, Qwen3Args
from torchtitan_like.nn import AuxiliaryLoss, Block, Masking


def before(x, count=1):
    return F.pad(x, (0, 0, count, 0))[:, :-count]


def pooled_in_threes(x):
    return F.avg_pool1d(x.mT, 3, ceil_mode=True).repeat_interleave(3, dim=-1).mT[:, : x.shape[1]]


MIXERS = {
    "recurrent": lambda x, context: x.cumsum(1) / 4,
    "far": lambda x, context: before(x, 9),
    "peeking": lambda x, context: before(x.flip(1)).flip(1),
    "pooling": lambda x, context: pooled_in_threes(x),
    "counting": lambda x, context: x * torch.arange(x.shape[1])[:, None].cos(),
    "rolling": lambda x, context: x.roll(1, dims=0),
    "detached": lambda x, context: before(x.detach()),
    "gathering": lambda x, context: context.sequence.own(context.sequence.gather(x).cumsum(1), like=x) / 4,
    "unprobeable": lambda x, context: x if context.sample_weights is not None else 1 / 0,
}


@dataclass
class Args(LlamaArgs):
    oddity: str = ""


class Mixer(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.kind, self.gate = args.oddity, nn.Parameter(torch.empty(1, args.dim))

    def forward(self, x, context):
        return self.gate * MIXERS[self.kind](x, context)


class MixingBlock(Block):
    def __init__(self, args, like):
        super().__init__(args, like.attention, like.feed_forward)
        self.mixer = Mixer(args)

    def forward(self, x, context):
        return super().forward(x + self.mixer(x, context), context)


class WindowInForward(Masking):
    def forward(self, tokens, document_ids=None, past=0):
        attend = self.build(range(tokens.shape[1]), tokens.shape[1], None, tokens.device)
        attend.is_causal, attend.mask = False, torch.ones(tokens.shape[1], tokens.shape[1]).tril().triu(-3).bool()
        return attend


class WindowInBuild(Masking):
    def build(self, queries, n_keys, document_ids, device):
        return super().build(queries, n_keys, document_ids, device, window=4)


class Odd(Llama):
    """Only the last block has the mixer, and its gate starts at zero."""

    def __init__(self, args):
        super().__init__(args)
        if args.oddity in MIXERS:
            self.layers[-1] = MixingBlock(args, self.layers[-1])
        self.masking = {"window_in_forward": WindowInForward, "window_in_build": WindowInBuild}.get(
            args.oddity, Masking
        )()

    def init_weights(self):
        super().init_weights()
        if self.args.oddity in MIXERS:
            self.layers[-1].mixer.gate.zero_()

    def head(self, hidden):
        return super().head(hidden + before(hidden) if self.args.oddity == "neighbour" else hidden).tanh()


class Whole(Odd):
    sharding = replace(Odd.sharding, whole_sequence=("mixer",))


class Declared(Odd):
    traits = Traits(causal=False, separate_documents=True)


class Scaled(Qwen3):
    def __init__(self, args):
        super().__init__(args)
        self.register_buffer("embed_scale", torch.tensor(args.dim**0.5))
        self.layers[0].feed_forward.router.register_buffer("left_empty", torch.empty(9))

    def embed(self, tokens):
        return super().embed(tokens) * self.embed_scale


class PenalisedBlock(Block):
    def __init__(self, args, like):
        super().__init__(args, like.attention, like.feed_forward)
        self.penalty = AuxiliaryLoss("size")

    def forward(self, x, context):
        x = super().forward(x, context)
        return self.penalty(x, x.square().sum(-1), context.sample_weights, weight=0.5)


class Penalised(Llama):
    def __init__(self, args):
        super().__init__(args)
        self.layers = nn.ModuleList(PenalisedBlock(args, like) for like in self.layers)


def by_sample(logits, labels):
    """A sum over samples, but not over positions."""
    return F.cross_entropy(logits.mT, labels, reduction="none").sum(1).add(1).log().sum()


FLAVORS = {name: Args(oddity=name) for name in [*MIXERS, "neighbour", "window_in_forward", "window_in_build"]}
PLAIN = {"plain": LlamaArgs()}
for name, spec in {
    "quirky": TrainSpec(Odd, FLAVORS),
    "whole": TrainSpec(Whole, FLAVORS),
    "declared": TrainSpec(Declared, FLAVORS),
    "scaled": TrainSpec(Scaled, {"moe": Qwen3Args(n_experts=4, expert_dim=16)}),
    "penalised": TrainSpec(Penalised, PLAIN),
    "mean": TrainSpec(Llama, PLAIN, build_loss_fn=lambda *_, **__: lambda x, y: F.cross_entropy(x.mT, y)),
    "by_sample": TrainSpec(Llama, PLAIN, build_loss_fn=lambda *_, **__: by_sample),
}.items():
    register_train_spec(name, spec)
