"""A transformer that sees both ways, and predicts the tokens that are masked in its input."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.nn import Attention, Block, Decoder, DecoderArgs, FeedForward, Rotary, Sharding

MASK = -1
"""The id of a masked token. It lies outside every vocabulary, so any tokenizer will do."""


@dataclass
class DiffusionArgs(DecoderArgs):
    sample_block: int = 32
    """The number of tokens that the sampler fills in at a time."""
    sample_passes: int = 32
    """The most passes that it takes for them."""
    sample_context: int = 96
    """The most earlier tokens that it shows the model."""

    def complete(self) -> None:
        super().complete()
        for name in ("sample_block", "sample_passes", "sample_context"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} = {getattr(self, name)} must be 1 or more")


class BidirectionalAttention(Attention):
    def flops_per_token(self, seq_len: int) -> int:
        """A query also meets the half of the keys that a causal one does not."""
        return super().flops_per_token(seq_len) + 6 * self.wq.out_features * seq_len


class MaskedDiffusion(Decoder):
    """The logits at a position are for that position's own token, not the next."""

    mask_token_id = MASK
    sharding = Sharding(
        column=("attention.wq", "attention.wk", "attention.wv", "feed_forward.w1", "feed_forward.w3"),
        row=("attention.wo", "feed_forward.w2"),
        divisible=("n_heads", "n_kv_heads"),
        before=("mask_embedding",),
    )

    def __init__(self, args: DiffusionArgs) -> None:
        args.complete()
        heads = (args.n_heads, args.n_kv_heads, args.head_dim)
        blocks = (
            Block(args, BidirectionalAttention(args.dim, *heads), FeedForward(args.dim, args.ffn_dim))
            for _ in range(args.n_layers)
        )
        super().__init__(args, blocks, Rotary(args.head_dim, args.rope_theta), causal=False)
        self.mask_embedding = nn.Embedding(1, args.dim)
        self.block, self.passes, self.context = args.sample_block, args.sample_passes, args.sample_context

    def embed(self, tokens: Tensor) -> Tensor:
        known = self.tok_embeddings(tokens.clamp(min=0))
        return torch.where((tokens == MASK)[..., None], self.mask_embedding.weight, known)

    @torch.no_grad()
    def generate(self, prompt: Tensor, max_new_tokens: int, pick: Callable[[Tensor], Tensor]) -> Tensor:
        """The prompt [1, n] followed by the new tokens. `pick` draws ids from logits."""
        tokens, end = prompt, prompt.shape[1] + max_new_tokens
        while tokens.shape[1] < end:
            filled = self.fill(F.pad(tokens[:, -self.context :], (0, self.block), value=MASK), pick)
            tokens = torch.cat([tokens, filled[:, -self.block :]], dim=1)
        return tokens[:, :end]

    @torch.no_grad()
    def fill(self, tokens: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
        """Replace every `MASK` in [1, seq]. Each pass keeps its draws at the places where the model is surest."""
        tokens = tokens.clone()
        for passes_left in range(self.passes, 0, -1):
            (places,) = (tokens[0] == MASK).nonzero(as_tuple=True)
            if not len(places):
                break
            logits = self(tokens)[0, places].float()
            surest = logits.softmax(-1).amax(-1).topk(-(-len(places) // passes_left)).indices
            tokens[0, places[surest]] = pick(logits[surest])
        return tokens
