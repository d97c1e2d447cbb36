"""Qwen3-Next: three gated DeltaNet layers to each of gated attention, and experts beside a gated shared one."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.nn import (
    Attention,
    AuxiliaryLossRouter,
    Block,
    Context,
    FeedForward,
    MixtureArgs,
    MixtureDecoder,
    MixtureOfExperts,
    RMSNorm,
    Rotary,
    Sharding,
    YarnScaling,
    ZeroCentredRMSNorm,
    delta_rule,
    layer_kinds,
    rotate,
    short_convolution,
)
from torchtitan_like.nn.delta import delta_rule_flops


@dataclass
class Qwen3NextArgs(MixtureArgs):
    """The `linear_` fields are those of the DeltaNet layers."""

    norm_eps: float = 1e-6
    rope_theta: float = 10_000_000.0
    rope_scaling: YarnScaling | None = None
    rope_share: float = 0.25
    """The share of an attention head's features that are rotated."""
    layer_pattern: str = "LLLF"
    """Repeated over the layers: L is linear attention, which is DeltaNet, and F is full attention."""
    linear_key_heads: int = 0
    """The key heads of a DeltaNet layer. 0 takes `n_kv_heads`."""
    linear_value_heads: int = 0
    """Its value heads. 0 takes `linear_key_heads`."""
    linear_key_dim: int = 0
    """The width of its key heads. 0 takes `head_dim`."""
    linear_value_dim: int = 0
    """The width of its value heads. 0 takes `linear_key_dim`."""
    linear_taps: int = 4
    """The length of its short convolution."""
    shared_dim: int = 0
    """The width of the expert that every token goes to. 0 takes `expert_dim`."""
    aux_loss_weight: float = 1e-3
    """The weight of the balancing loss, which is a mean over the layers."""

    laptop_limits: ClassVar[dict[str, int]] = MixtureArgs.laptop_limits | {
        "linear_key_heads": 4,
        "linear_value_heads": 8,
        "linear_key_dim": 16,
        "linear_value_dim": 16,
        "shared_dim": 32,
    }

    def complete(self) -> None:
        super().complete()
        self.linear_key_heads = keys = self.linear_key_heads or self.n_kv_heads
        self.linear_value_heads = values = self.linear_value_heads or keys
        self.linear_key_dim = self.linear_key_dim or self.head_dim
        self.linear_value_dim = self.linear_value_dim or self.linear_key_dim
        self.shared_dim = self.shared_dim or self.expert_dim
        self.require_positive(*(name for name in vars(self) if name.startswith("linear_")))
        self.require_not_negative("shared_dim", "aux_loss_weight")
        if values % keys:
            raise ValueError(f"linear_key_heads = {keys} does not divide linear_value_heads = {values}; change one")
        if not 0 < (rotating := int(self.rope_share * self.head_dim)) <= self.head_dim or rotating % 2:
            raise ValueError(f"rope_share = {self.rope_share} must be an even number of a head's {self.head_dim}")
        layer_kinds(self.layer_pattern, "LF", self.n_layers)


class GatedDeltaNet(nn.Module):
    """As published, a projection's outputs are grouped by key head, which is where tensor parallel cuts them."""

    def __init__(self, args: Qwen3NextArgs) -> None:
        super().__init__()
        self.args, self.group = args, args.linear_value_heads // args.linear_key_heads
        key, value = args.linear_key_dim, self.group * args.linear_value_dim
        self.widths = [key, key, value]  # Of a group's query, key and values.
        groups, heads = args.linear_key_heads, args.linear_value_heads
        self.wqkvz = nn.Linear(args.dim, groups * 2 * (key + value), bias=False)
        self.wba = nn.Linear(args.dim, 2 * heads, bias=False)
        self.taps = nn.Parameter(torch.empty(groups * (2 * key + value), 1, args.linear_taps))
        self.log_rate = nn.Parameter(torch.empty(heads))
        self.step_bias = nn.Parameter(torch.empty(heads))
        self.norm = RMSNorm(args.linear_value_dim, args.norm_eps)
        self.w_out = nn.Linear(groups * value, args.dim, bias=False)

    def init_recurrence(self) -> None:
        """As in Mamba-2, the heads begin with memories of about one token to a thousand."""
        nn.init.normal_(self.w_out.weight, std=self.args.init_std / math.sqrt(2 * self.args.n_layers))
        nn.init.uniform_(self.taps, -(self.args.linear_taps**-0.5), self.args.linear_taps**-0.5)
        self.log_rate.uniform_(1, 16).log_()
        self.step_bias.uniform_(math.log(1e-3), math.log(0.1)).exp_().expm1_().log_()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        sequence, widths = context.sequence, [sum(self.widths), self.widths[-1]]
        qkv, gate = self.wqkvz(x).unflatten(-1, (-1, sum(widths))).split(widths, dim=-1)
        b, a = self.wba(x).float().unflatten(-1, (-1, 2, self.group)).unbind(-2)
        log_decay = -self.log_rate.float().exp().view(a.shape[2:]) * F.softplus(a + self.step_bias.view(a.shape[2:]))

        # From here to `to_positions`, a context-parallel rank has whole sequences, and a share of the groups.
        taps = sequence.own_heads(self.taps.view(-1, sum(self.widths), self.args.linear_taps))
        q, k, v = short_convolution(sequence.to_heads(qkv), taps, context, owner=(self, "taps")).split(
            self.widths, dim=-1
        )
        log_decay, strength = sequence.to_heads(torch.stack([log_decay, b.sigmoid()], dim=-1)).flatten(2, 3).unbind(-1)
        out = delta_rule(q, k, v.unflatten(-1, (self.group, -1)).flatten(2, 3), log_decay, strength, context, self)
        out = sequence.to_positions(out.unflatten(2, (-1, self.group)), like=gate)

        return self.w_out((self.norm(out).flatten(3) * F.silu(gate)).flatten(2))

    def flops_per_token(self, seq_len: int) -> int:
        args, weights = self.args, sum(linear.weight.numel() for linear in (self.wqkvz, self.wba, self.w_out))
        return 6 * weights + args.linear_value_heads * delta_rule_flops(args.linear_key_dim, args.linear_value_dim)


class GatedAttention(Attention):
    """`wq` gives each head's query, and after it a gate for that head's output."""

    def __init__(self, args: Qwen3NextArgs) -> None:
        super().__init__(args.dim, args.n_heads, args.n_kv_heads, args.head_dim)
        self.wq = nn.Linear(args.dim, 2 * args.n_heads * args.head_dim, bias=False)
        self.q_norm, self.k_norm = (ZeroCentredRMSNorm(args.head_dim, args.norm_eps) for _ in "qk")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, gate = self.wq(x).unflatten(-1, (-1, 2, self.head_dim)).unbind(-2)
        k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.wk, self.wv))
        q, k = rotate(self.q_norm(q), context.cos, context.sin), rotate(self.k_norm(k), context.cos, context.sin)
        if context.cache is not None:
            k, v = context.cache.extend(self, k, v)
        return self.wo((context.attend(q, k, v) * gate.sigmoid()).flatten(2))


class GatedFeedForward(FeedForward):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__(dim, hidden_dim)
        self.gate = nn.Linear(dim, 1, bias=False)

    def forward(self, x: Tensor, context: object = None) -> Tensor:
        return super().forward(x) * self.gate(x).sigmoid()


def _feed_forward(args: Qwen3NextArgs) -> nn.Module:
    if not args.n_experts:
        return FeedForward(args.dim, args.ffn_dim)
    coefficient = args.aux_loss_weight / args.n_layers
    router = AuxiliaryLossRouter(args.dim, args.n_experts, args.top_k, args.normalise_top_k, coefficient)
    mixture = MixtureOfExperts(router, args.dim, args.expert_dim, args.shared_dim)
    mixture.shared = GatedFeedForward(args.dim, args.shared_dim)
    mixture.active_weights += args.dim
    return mixture


def _block(args: Qwen3NextArgs, kind: str) -> Block:
    block = Block(args, GatedDeltaNet(args) if kind == "L" else GatedAttention(args), _feed_forward(args))
    block.attention_norm, block.ffn_norm = (ZeroCentredRMSNorm(args.dim, args.norm_eps) for _ in range(2))
    return block


class Qwen3Next(MixtureDecoder):
    sharding = Sharding(
        column=(*(f"attention.w{x}" for x in ("q", "k", "v", "qkvz", "ba")), "feed_forward.w1", "feed_forward.w3"),
        row=("attention.wo", "attention.w_out", "feed_forward.w2"),
        per_head=("attention.taps", "attention.log_rate", "attention.step_bias"),
        divisible=("n_heads", "n_kv_heads", "linear_key_heads"),
    )

    def __init__(self, args: Qwen3NextArgs) -> None:
        args.complete()
        blocks = (_block(args, kind) for kind in layer_kinds(args.layer_pattern, "LF", args.n_layers))
        rotary = Rotary(int(args.rope_share * args.head_dim), args.rope_theta, args.rope_scaling)
        super().__init__(args, blocks, rotary)
        self.norm = ZeroCentredRMSNorm(args.dim, args.norm_eps)

    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        super().init_weights(buffer_device)
        for module in self.modules():
            if isinstance(module, GatedDeltaNet):
                module.init_recurrence()
            elif isinstance(module, ZeroCentredRMSNorm):
                nn.init.zeros_(module.weight)
