"""Llamas with one oddity each, as `model.name = "quirky"` with the oddity's name as the flavor."""

from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from torchtitan_like import Sharding, TrainSpec, Traits, register_train_spec
from torchtitan_like.data import build_dataloader
from torchtitan_like.models.llama3.model import Llama, LlamaArgs
from torchtitan_like.models.qwen3.model import Qwen3, Qwen3Args
from torchtitan_like.nn import AuxiliaryLoss, Block, Context, Masking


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
    "distant": lambda x, context: before(x, 600),
    "stashing": lambda x, context: vars(context).setdefault("first", x),
    "whole_tokens": lambda x, context: x * context.tokens[..., None].cos(),
    "dropping": lambda x, context: F.dropout(x - x.mean(0), 0.1),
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
        if args.oddity == "stashing":
            self.layers[0] = MixingBlock(args, self.layers[0])
        self.masking = {"window_in_forward": WindowInForward, "window_in_build": WindowInBuild}.get(
            args.oddity, Masking
        )()

    def init_weights(self):
        super().init_weights()
        if self.args.oddity in MIXERS:
            self.layers[-1].mixer.gate.zero_()

    def head(self, hidden):
        return super().head(hidden + before(hidden) if self.args.oddity == "neighbour" else hidden).tanh()


class Twice(Llama):
    """Each block runs its layers a second time, with the same weights."""

    class Block(Block):
        def forward(self, x, context):
            return super().forward(super().forward(x, context), context)

    def __init__(self, args):
        super().__init__(args)
        for block in self.layers:
            block.__class__ = self.Block


class Sixth(Llama):
    """Its blocks differ only in a setting, which the flavor says how to keep, or in what `forward` gives them."""

    class Block(Block):
        def forward(self, x, context, mixes=False):
            return super().forward(x + before(x) if mixes or KEPT[self.oddity][1](self._setting) else x, context)

    def __init__(self, args):
        super().__init__(args)
        for number, block in enumerate(self.layers):
            block.__class__, block.oddity = self.Block, args.oddity
            block._setting = KEPT[args.oddity][0](number == 5)

    def forward(self, tokens, positions=None):
        positions = torch.arange(tokens.shape[1])[None] if positions is None else positions
        hidden, context = self.embed(tokens), Context(tokens, *self.rotary(positions), self.masking(tokens))
        for number, block in enumerate(self.layers):
            hidden = block(hidden, context, number == 5 and self.args.oddity == "argument")
        return self.head(hidden)


KEPT = {
    "object": (lambda mixes: SimpleNamespace(table={"mixes": mixes}), lambda kept: kept.table["mixes"]),
    "closure": (lambda mixes: lambda: mixes, lambda kept: kept()),
    "argument": (lambda mixes: None, bool),
}


class Plain(nn.Module):
    """With a recurrent layer, no `ends`, and a `head` that takes more than the hidden state."""

    sharding = Sharding(after=())

    def __init__(self, args):
        super().__init__()
        self.oddity, self.layers = args.oddity, nn.ModuleList(self.Block(args.dim) for _ in range(2))
        self.tok_embeddings, self.output = nn.Embedding(args.vocab_size, args.dim), nn.Linear(args.dim, args.vocab_size)

    class Block(nn.GRU):
        def __init__(self, dim):
            super().__init__(dim, dim, batch_first=True)

        def forward(self, x):
            return x + super().forward(x)[0]

    def init_weights(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.2)

    def embed(self, tokens):
        return self.tok_embeddings(tokens)

    def head(self, hidden, temperature=1.0):
        return self.output(hidden + (self.tok_embeddings.weight[0] if self.oddity == "borrowing" else 0)) / temperature

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in [*self.layers] * (1 + (self.oddity == "looped")):
            hidden = block(hidden)
        return self.head(hidden, 3.0).tanh() if self.oddity == "capped" else self.head(hidden, 3.0)


class Remembering(Plain):
    def __init__(self, args):
        super().__init__(args)
        self.register_buffer("mean", torch.zeros(args.dim))

    def embed(self, tokens):
        hidden = super().embed(tokens) - self.mean
        self.mean += hidden.detach().mean((0, 1)) / 2
        return hidden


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


def with_loss(loss, **more):
    return TrainSpec(Llama, PLAIN, build_loss_fn=lambda *_, **__: loss, **more)


def token_losses(logits, labels):
    return F.cross_entropy(logits.mT, labels, reduction="none")


def late_tokens(logits, labels):
    return token_losses(logits, labels)[:, 100:].sum()


def in_pairs(reduce):
    """Labels [rows, seq, 2], which no probe can make up."""
    loader = partial(build_dataloader, transform=lambda inputs, y, _: (inputs, torch.stack([y, y.roll(1)], dim=-1)))
    return with_loss(lambda x, y: reduce(sum(token_losses(x, y[:, :, k]) for k in (0, 1))), build_dataloader_fn=loader)


FLAVORS = {name: Args(oddity=name) for name in [*MIXERS, "neighbour", "window_in_forward", "window_in_build"]}
PLAIN = {"plain": LlamaArgs()}
for name, spec in {
    "quirky": TrainSpec(Odd, FLAVORS),
    "whole": TrainSpec(Whole, FLAVORS),
    "declared": TrainSpec(Declared, FLAVORS),
    "scaled": TrainSpec(Scaled, {"moe": Qwen3Args(n_experts=4, expert_dim=16)}),
    "penalised": TrainSpec(Penalised, PLAIN),
    "twice": TrainSpec(Twice, PLAIN),
    "sixth": TrainSpec(Sixth, {name: Args(oddity=name) for name in KEPT}),
    "gru": TrainSpec(Plain, {name: Args(oddity=name) for name in ("plain", "looped", "borrowing", "capped")}),
    "remembering": TrainSpec(Remembering, {"plain": Args()}),
    "mean": with_loss(lambda x, y: F.cross_entropy(x.mT, y)),
    "mean_of_each": with_loss(lambda x, y: token_losses(x, y).mean(1).sum()),
    "by_sample": with_loss(by_sample),
    "late_tokens": with_loss(late_tokens),
    "pairs": in_pairs(torch.sum),
    "mean_of_pairs": in_pairs(torch.mean),
}.items():
    register_train_spec(name, spec)
