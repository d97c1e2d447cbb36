"""A Llama that looks up what it would take long to learn: common n-grams, and repeats within the text."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.nn import (
    Attention,
    Block,
    Context,
    Decoder,
    DecoderArgs,
    FeedForward,
    Rotary,
    SequenceView,
    Sharding,
)

_PRIME, _MULTIPLIER, _SCRAMBLER = 2**31 - 1, 1_000_003, 48_271  # A polynomial hash, which stays inside int64.


@dataclass
class EfficientArgs(DecoderArgs):
    """Here an `ffn_dim` of 0 gives 2 x `dim`."""

    init_std: float = 0.3
    """Of the token embedding. The other matrices go by their width."""
    ngram_order: int = 0
    """The longest run of tokens that has an embedding; 1 for none. 0 gives 2, or 4 for a vocabulary of bytes."""
    ngram_slots: int = 0
    """Rows of the table into which those runs are hashed. 0 gives 256 x `dim`."""
    repeat_order: int = 3
    """The longest run of tokens that is searched for in the text so far; 0 for no search."""

    def complete(self) -> None:
        self.ffn_dim = self.ffn_dim or 2 * self.dim
        super().complete()
        for name in ("ngram_order", "ngram_slots", "repeat_order"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} = {getattr(self, name)} must be 0 or more")
        self.ngram_order = self.ngram_order or (4 if self.vocab_size < 512 else 2)
        self.ngram_slots = self.ngram_slots or 256 * self.dim


def hash_runs(tokens: Tensor, longest: int, sequence: SequenceView) -> Tensor:
    """Hashes the last 1, 2, ... `longest` tokens at each position of the whole sequence: [batch, seq, longest].

    The first hash is the token plus one, since zero stands for what lies before the document.
    """
    hashes = [tokens.long() + 1]
    for before in sequence.earlier(hashes[0], longest - 1):
        hashes.append((hashes[-1] * _MULTIPLIER + before) % _PRIME)
    return sequence.gather(torch.stack(hashes, dim=-1))


def find_repeats(hashes: Tensor, document_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """Finds the longest run that ends here and has occurred before in the document.

    Returns its length, and the hash of the token that followed it last time. Both are 0 where nothing repeats.
    """
    keys = hashes if document_ids is None else hashes + _PRIME * document_ids[..., None].long()
    keys, order = keys.sort(dim=1, stable=True)  # Each run now comes right after its previous occurrence.
    after_previous = torch.where(keys[:, 1:] == keys[:, :-1], order[:, :-1] + 1, 0)
    after_previous = torch.zeros_like(order).scatter(1, order[:, 1:], after_previous)
    length = (after_previous > 0).sum(-1)
    position = F.pad(after_previous, (1, 0)).gather(2, length[..., None])[..., 0]
    return length, torch.where(length > 0, hashes[..., 0].gather(1, position), 0)


class Lookups(nn.Module):
    """Embeddings of the last few tokens together, and of the token that came next when they last occurred."""

    def __init__(self, args: EfficientArgs) -> None:
        super().__init__()
        self.ngram_order, self.repeat_order = args.ngram_order, args.repeat_order
        if self.ngram_order > 1:
            self.ngrams = nn.Embedding(args.ngram_slots, args.dim)
        if self.repeat_order:
            self.followers = nn.Embedding(args.vocab_size + 1, args.dim)
            self.trust = nn.Embedding(args.repeat_order + 1, args.dim)  # A longer repeat is a better guide.

    def forward(self, x: Tensor, context: Context) -> Tensor:
        sequence = context.sequence
        hashes = hash_runs(context.tokens, max(self.ngram_order, self.repeat_order), sequence)
        for run in sequence.own(hashes, like=x).unbind(-1)[1 : self.ngram_order]:
            x = x + self.ngrams(run * _SCRAMBLER % _PRIME % self.ngrams.num_embeddings)
        if self.repeat_order:
            length, follower = find_repeats(hashes[..., : self.repeat_order], sequence.document_ids)
            x = x + self.trust(sequence.own(length, like=x)) * self.followers(sequence.own(follower, like=x))
        return x


class MixingFeedForward(FeedForward):
    """SwiGLU that also reads a learnt share of each feature of the position before."""

    def __init__(self, args: EfficientArgs) -> None:
        super().__init__(args.dim, args.ffn_dim)
        self.shares = nn.Parameter(torch.empty(args.dim))

    def forward(self, x: Tensor, context: Context) -> Tensor:  # type: ignore[override]
        (before,) = context.sequence.earlier(x, 1)
        return super().forward(torch.addcmul(x, self.shares, before))


class EfficientBlock(Block):
    """The first block has the lookups, because `embed` cannot read other positions in every layout."""

    def __init__(self, args: EfficientArgs, is_first: bool) -> None:
        attention = Attention(args.dim, args.n_heads, args.n_kv_heads, args.head_dim)
        super().__init__(args, attention, MixingFeedForward(args))
        self.lookups = Lookups(args) if is_first else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.lookups is not None:
            x = self.lookups(x, context)
        return super().forward(x, context)


class Efficient(Decoder):
    sharding = Sharding(
        column=("attention.wq", "attention.wk", "attention.wv", "feed_forward.w1", "feed_forward.w3"),
        row=("attention.wo", "feed_forward.w2"),
        divisible=("n_heads", "n_kv_heads"),
        whole_sequence=("lookups",),
    )

    def __init__(self, args: EfficientArgs) -> None:
        args.complete()
        blocks = (EfficientBlock(args, is_first=layer == 0) for layer in range(args.n_layers))
        super().__init__(args, blocks, Rotary(args.head_dim, args.rope_theta))

    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        """Whatever adds to the token's embedding or gives the logits starts at zero."""
        for name, parameter in self.named_parameters():
            if name.endswith(("norm.weight", "trust.weight")):
                nn.init.ones_(parameter)
            elif name == "tok_embeddings.weight":
                nn.init.normal_(parameter, std=self.args.init_std)
            elif name.split(".")[-2] in ("wq", "wk", "wv", "w1", "w3"):
                nn.init.normal_(parameter, std=(3 * self.args.dim) ** -0.5)
            else:
                nn.init.zeros_(parameter)
