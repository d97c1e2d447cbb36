"""A small transformer that learns as much as it can from few tokens. docs/recipe.md weighs its parts."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.nn import Attention, Block, Context, Decoder, DecoderArgs, KVCache, Rotary, Sharding

_PRIME, _MULTIPLIER, _SCRAMBLER = 2**31 - 1, 1_000_003, 48_271  # A polynomial hash, which stays inside int64.


@dataclass
class SpeedrunArgs(DecoderArgs):
    init_std: float = 0.5  # Of the token embedding. The other matrices go by their width.
    mixed_positions: int = 2  # How many earlier positions each sublayer mixes into its input.
    ngram_order: int = 4  # The longest run of tokens that has an embedding of its own.
    ngram_slots: int = 8192  # Rows of the table into which those runs are hashed.

    def complete(self) -> None:
        super().complete()
        for name, least in {"mixed_positions": 0, "ngram_order": 2, "ngram_slots": 1}.items():
            if getattr(self, name) < least:
                raise ValueError(f"{name} = {getattr(self, name)} must be {least} or more")


def earlier(x: Tensor, count: int, owner: nn.Module, cache: KVCache | None) -> list[Tensor]:
    """[batch, seq, ...] as it was 1, 2, ... `count` positions before, with zeros before the start."""
    length = x.shape[1]
    if cache is not None:
        x = cache.extend(owner, x)[0][:, -(length + count) :]
    x = F.pad(x, (0, 0) * (x.ndim - 2) + (length + count - x.shape[1], 0))
    return [x[:, count - back : count - back + length] for back in range(1, count + 1)]


class NGramEmbedding(nn.Embedding):
    """The sum of embeddings of the last 2, 3, ... tokens: spelling is looked up, and costs the blocks nothing."""

    def __init__(self, args: SpeedrunArgs) -> None:
        super().__init__(args.ngram_slots, args.dim)
        self.order = args.ngram_order

    def forward(self, tokens: Tensor, cache: KVCache | None = None) -> Tensor:
        code = tokens.long() + 1
        slots = []
        for before in earlier(code, self.order - 1, self, cache):
            code = (code * _MULTIPLIER + before) % _PRIME
            slots.append(code * _SCRAMBLER % _PRIME % self.num_embeddings)
        return F.embedding(torch.stack(slots), self.weight).sum(0)


class MixEarlier(nn.Module):
    """Adds a learnt share of each feature from the last few positions."""

    def __init__(self, args: SpeedrunArgs) -> None:
        super().__init__()
        self.shares = nn.Parameter(torch.empty(args.mixed_positions, 1, args.dim))

    def forward(self, x: Tensor, cache: KVCache | None) -> Tensor:
        shares = self.shares.unbind()
        for share, before in zip(shares, earlier(x, len(shares), self, cache), strict=True):
            x = torch.addcmul(x, share, before)
        return x


class MixingAttention(Attention):
    def __init__(self, args: SpeedrunArgs) -> None:
        super().__init__(args.dim, args.n_heads, args.n_kv_heads, args.head_dim, qk_norm_eps=args.norm_eps)
        self.mix = MixEarlier(args)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return super().forward(self.mix(x, context.cache), context)


class SquaredReLU(nn.Module):
    def __init__(self, args: SpeedrunArgs) -> None:
        super().__init__()
        self.mix = MixEarlier(args)
        self.w1 = nn.Linear(args.dim, args.ffn_dim, bias=False)
        self.w2 = nn.Linear(args.ffn_dim, args.dim, bias=False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        hidden = F.relu(self.w1(self.mix(x, context.cache)))
        return self.w2(hidden * hidden)


class Speedrun(Decoder):
    sharding = Sharding(
        column=("attention.wq", "attention.wk", "attention.wv", "feed_forward.w1"),
        row=("attention.wo", "feed_forward.w2"),
        divisible=("n_heads", "n_kv_heads"),
        before=("ngrams",),
        context_parallel=False,
    )

    def __init__(self, args: SpeedrunArgs) -> None:
        args.complete()
        blocks = (Block(args, MixingAttention(args), SquaredReLU(args)) for _ in range(args.n_layers))
        super().__init__(args, blocks, Rotary(args.head_dim, args.rope_theta))
        self.ngrams = NGramEmbedding(args)

    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        """Whatever adds to the residual stream or the logits starts at zero."""
        for name, parameter in self.named_parameters():
            if parameter.ndim == 1:
                nn.init.ones_(parameter)
            elif name == "tok_embeddings.weight":
                nn.init.normal_(parameter, std=self.args.init_std)
            elif name.split(".")[-2] in ("wq", "wk", "wv", "w1"):
                nn.init.normal_(parameter, std=(3 * self.args.dim) ** -0.5)
            else:
                nn.init.zeros_(parameter)

    def embed(self, tokens: Tensor, cache: KVCache | None = None) -> Tensor:
        return self.tok_embeddings(tokens) + self.ngrams(tokens, cache)

    def forward(self, tokens: Tensor, cache: KVCache | None = None) -> Tensor:  # type: ignore[override]
        """Takes no document ids: n-grams and mixing would reach across the masks."""
        past = cache.length if cache else 0
        cos, sin = self.rotary(torch.arange(past, past + tokens.shape[1], device=tokens.device)[None])
        context = Context(tokens, cos, sin, self.masking(tokens, None, past), cache)
        hidden = self.embed(tokens, cache)
        for layer in self.layers:
            hidden = layer(hidden, context)
        if cache:
            cache.length = past + tokens.shape[1]
        return self.head(hidden)
