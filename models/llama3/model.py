"""Llama 3: grouped-query attention, rotary positions, SwiGLU and RMSNorm."""

from dataclasses import dataclass

from torchtitan_like.nn import (
    Attention,
    Block,
    Decoder,
    DecoderArgs,
    FeedForward,
    Llama3Scaling,
    Rotary,
    Sharding,
    YarnScaling,
)


@dataclass
class LlamaArgs(DecoderArgs):
    rope_theta: float = 500_000.0
    rope_scaling: Llama3Scaling | YarnScaling | None = None


class Llama(Decoder):
    sharding = Sharding(
        column=("attention.wq", "attention.wk", "attention.wv", "feed_forward.w1", "feed_forward.w3"),
        row=("attention.wo", "feed_forward.w2"),
        divisible=("n_heads", "n_kv_heads"),
    )

    def __init__(self, args: LlamaArgs) -> None:
        args.complete()
        blocks = (
            Block(
                args,
                Attention(args.dim, args.n_heads, args.n_kv_heads, args.head_dim),
                FeedForward(args.dim, args.ffn_dim),
            )
            for _ in range(args.n_layers)
        )
        super().__init__(args, blocks, Rotary(args.head_dim, args.rope_theta, args.rope_scaling))
