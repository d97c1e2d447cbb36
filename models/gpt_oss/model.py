"""gpt-oss: a window in every other layer, a sink for each head, biases throughout, and clamped experts."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchtitan_like.nn import (
    Attention,
    AuxiliaryLossRouter,
    Block,
    Experts,
    MixtureArgs,
    MixtureDecoder,
    MixtureOfExperts,
    Rotary,
    Sharding,
    YarnScaling,
    layer_kinds,
)
from torchtitan_like.nn.experts import grouped_linear


@dataclass(frozen=True)
class GptOssYarn(YarnScaling):
    truncate: bool = True
    """False lets the ramp begin and end between two pairs of features."""

    def ends(self, fast: float, slow: float) -> tuple[float, float]:
        return super().ends(fast, slow) if self.truncate else (fast, slow)


@dataclass
class GptOssArgs(MixtureArgs):
    rope_theta: float = 150_000.0
    rope_scaling: GptOssYarn | None = None
    n_experts: int = 32
    top_k: int = 4
    layer_pattern: str = "SF"
    """Repeated over the layers: S attends within a sliding window, and F in full."""
    window: int = 128
    """The keys that a query sees in a sliding window."""
    swiglu_alpha: float = 1.702
    """The slope of the sigmoid in the experts' gate."""
    swiglu_limit: float = 7.0
    """The value at which the inputs of that gate are clamped."""
    aux_loss_weight: float = 1e-3
    """The weight of the balancing loss, which is a mean over the layers."""

    def complete(self) -> None:
        if self.ffn_dim:
            raise ValueError(f"ffn_dim = {self.ffn_dim}, but every layer has experts; set expert_dim")
        super().complete()
        self.ffn_dim = 0
        self.require_positive("n_experts", "window", "swiglu_limit")
        self.require_not_negative("aux_loss_weight")
        layer_kinds(self.layer_pattern, "SF", self.n_layers)


class BiasedRouter(AuxiliaryLossRouter):
    def __init__(self, args: GptOssArgs) -> None:
        coefficient = args.aux_loss_weight / args.n_layers
        super().__init__(args.dim, args.n_experts, args.top_k, args.normalise_top_k, coefficient)
        self.bias = nn.Parameter(torch.empty(args.n_experts))

    def score(self, logits: Tensor) -> Tensor:
        return (logits + self.bias).softmax(-1)


class ClampedExperts(Experts):
    def __init__(self, args: GptOssArgs) -> None:
        super().__init__(args.n_experts, args.dim, args.expert_dim)
        self.alpha, self.limit = args.swiglu_alpha, args.swiglu_limit
        self.w1_bias = nn.Parameter(torch.empty(args.n_experts, args.expert_dim))
        self.w3_bias = nn.Parameter(torch.empty(args.n_experts, args.expert_dim))
        self.w2_bias = nn.Parameter(torch.empty(args.n_experts, args.dim))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        gate = grouped_linear(rows, self.w1, counts, self.w1_bias).clamp(max=self.limit)
        up = grouped_linear(rows, self.w3, counts, self.w3_bias).clamp(-self.limit, self.limit)
        return grouped_linear(gate * torch.sigmoid(self.alpha * gate) * (up + 1), self.w2, counts, self.w2_bias)


def _block(args: GptOssArgs, kind: str) -> Block:
    window = args.window if kind == "S" else None
    attention = Attention(args.dim, args.n_heads, args.n_kv_heads, args.head_dim, window=window, sinks=True, bias=True)
    mixture = MixtureOfExperts(BiasedRouter(args), args.dim, args.expert_dim)
    mixture.experts = ClampedExperts(args)
    return Block(args, attention, mixture)


class GptOss(MixtureDecoder):
    sharding = Sharding(
        column=("attention.wq", "attention.wk", "attention.wv"),
        row=("attention.wo",),
        per_head=("attention.sink_scores",),
        divisible=("n_heads", "n_kv_heads"),
    )

    def __init__(self, args: GptOssArgs) -> None:
        args.complete()
        blocks = (_block(args, kind) for kind in layer_kinds(args.layer_pattern, "SF", args.n_layers))
        super().__init__(args, blocks, Rotary(args.head_dim, args.rope_theta, args.rope_scaling))
