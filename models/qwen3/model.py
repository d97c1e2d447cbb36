"""Qwen3: a Llama with normalised queries and keys, whose feed-forward layers may be mixtures of experts."""

from dataclasses import dataclass

from torch import nn

from torchtitan_like.nn import (
    Attention,
    AuxiliaryLossRouter,
    Block,
    FeedForward,
    MixtureArgs,
    MixtureDecoder,
    MixtureOfExperts,
    Rotary,
    Sharding,
    YarnScaling,
)


@dataclass
class Qwen3Args(MixtureArgs):
    norm_eps: float = 1e-6
    rope_theta: float = 1_000_000.0
    rope_scaling: YarnScaling | None = None
    aux_loss_weight: float = 1e-3
    """The weight of the balancing loss, which is a mean over the layers."""

    def complete(self) -> None:
        super().complete()
        self.require_not_negative("aux_loss_weight")


def _feed_forward(args: Qwen3Args) -> nn.Module:
    if not args.n_experts:
        return FeedForward(args.dim, args.ffn_dim)
    coefficient = args.aux_loss_weight / args.n_layers
    router = AuxiliaryLossRouter(args.dim, args.n_experts, args.top_k, args.normalise_top_k, coefficient)
    return MixtureOfExperts(router, args.dim, args.expert_dim)


class Qwen3(MixtureDecoder):
    sharding = Sharding(
        column=("attention.wq", "attention.wk", "attention.wv", "feed_forward.w1", "feed_forward.w3"),
        row=("attention.wo", "feed_forward.w2"),
        divisible=("n_heads", "n_kv_heads"),
    )

    def __init__(self, args: Qwen3Args) -> None:
        args.complete()
        heads = (args.n_heads, args.n_kv_heads, args.head_dim)
        blocks = (
            Block(args, Attention(args.dim, *heads, qk_norm_eps=args.norm_eps), _feed_forward(args))
            for _ in range(args.n_layers)
        )
        super().__init__(args, blocks, Rotary(args.head_dim, args.rope_theta, args.rope_scaling))
