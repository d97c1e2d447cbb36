"""Attention with a window in every other layer, and a learnt sink for each head.

torchtitan-like verify debug --job.imports examples/windows.py --model.name windows --model.flavor small
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchtitan_like import Sharding, TrainSpec, register_train_spec
from torchtitan_like.nn import Block, Context, Decoder, DecoderArgs, FeedForward, Rotary, rotate


@dataclass
class Args(DecoderArgs):
    window: int = 32


class SinkAttention(nn.Module):
    """`nn.Attention(window=..., sinks=True)` does the same."""

    def __init__(self, args: Args, window: int | None) -> None:
        super().__init__()
        self.head_dim, self.window, width = args.head_dim, window, args.n_heads * args.head_dim
        self.wq, self.wk, self.wv = (nn.Linear(args.dim, width, bias=False) for _ in range(3))
        self.wo = nn.Linear(width, args.dim, bias=False)
        self.sinks = nn.Parameter(torch.empty(args.n_heads))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.wq, self.wk, self.wv))
        q, k = rotate(q, context.cos, context.sin), rotate(k, context.cos, context.sin)
        if context.cache is not None:
            k, v = context.cache.extend(self, k, v)
        return self.wo(context.attend(q, k, v, window=self.window, sinks=self.sinks).flatten(2))


class Windows(Decoder):
    sharding = Sharding(
        column=("attention.wq", "attention.wk", "attention.wv", "feed_forward.w1", "feed_forward.w3"),
        row=("attention.wo", "feed_forward.w2"),
        per_head=("attention.sinks",),
        divisible=("n_heads",),
    )

    def __init__(self, args: Args) -> None:
        args.complete()
        windows = [None if layer % 2 else args.window for layer in range(args.n_layers)]
        blocks = [Block(args, SinkAttention(args, window), FeedForward(args.dim, args.ffn_dim)) for window in windows]
        super().__init__(args, blocks, Rotary(args.head_dim, args.rope_theta))


register_train_spec("windows", TrainSpec(Windows, {"small": Args(dim=64, n_layers=4, n_heads=4)}))
