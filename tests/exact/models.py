"""Outside models with all that could make bits depend on the layout, and some that cannot be exact."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import specs
from torchtitan_like import TrainSpec, register_train_spec
from torchtitan_like.runtime import world


class NoisyLayer(specs.Layer):
    def forward(self, x, attend):
        return F.dropout(super().forward(x, attend), 0.2, self.training)


class Noisy(specs.Described):
    """Dropout in the embedding, the blocks and the head, and initial weights from a factorisation."""

    def __init__(self, args):
        super().__init__(args)
        self.stack = nn.ModuleDict({str(i): NoisyLayer(args) for i in range(args.n_layers)})

    def init_weights(self, buffer_device=None):
        super().init_weights()
        nn.init.orthogonal_(self.places.weight)

    def embed(self, tokens, positions):
        return F.dropout(super().embed(tokens, positions), 0.2, self.training)

    def head(self, hidden):
        return super().head(F.dropout(hidden, 0.2, self.training))


class SkipLayer(specs.Layer):
    def forward(self, x, attend, first):
        return super().forward(x + first.sin(), attend) + first / 3


class Skips(specs.Plain):
    """Every block reads the embedding twice."""

    def __init__(self, args):
        super().__init__(args)
        self.stack = nn.ModuleDict({str(i): SkipLayer(args) for i in range(args.n_layers)})

    def forward(self, tokens):
        hidden = first = self.embed(tokens, torch.arange(tokens.shape[1], device=tokens.device))
        for layer in self.stack.values():
            hidden = layer(hidden, self.masking(tokens), first)
        return self.head(hidden)


class Counting(specs.Bigram):
    def __init__(self, args):
        super().__init__(args)
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, tokens):
        self.seen += tokens.sum()
        return super().forward(tokens)


class Reentrant(specs.Bigram):
    def forward(self, tokens):
        hidden = self.embed(tokens)
        return checkpoint(self.head, hidden, use_reentrant=True) + checkpoint(self.head, -hidden, use_reentrant=True)


class WideLayer(specs.Layer):
    def forward(self, x, attend):
        return super().forward(x.to(self.gain.dtype), attend).float()


class WideResidual(specs.Described):
    def __init__(self, args):
        super().__init__(args)
        self.stack = nn.ModuleDict({str(i): WideLayer(args) for i in range(args.n_layers)})

    def head(self, hidden):
        return super().head(hidden.to(self.final.weight.dtype))


class Rounds(specs.Bigram):
    """The same function on every rank, rounded in another way."""

    def forward(self, tokens):
        return super().forward(tokens) * (1 + 2 * world.rank()) / (1 + 2 * world.rank())


for model in (Noisy, Skips, Counting, Reentrant, WideResidual, Rounds):
    register_train_spec(model.__name__.lower(), TrainSpec(model, specs.flavors))
register_train_spec("rank_stream", TrainSpec(specs.Bigram, specs.flavors, build_dataloader_fn=specs.RankStream))
