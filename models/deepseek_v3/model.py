"""DeepSeek-V3: latent attention, shared and routed experts, and balancing by a bias instead of a loss."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from torchtitan_like.nn import (
    BiasRouter,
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
    rotate,
)

LATENT_NORM_EPS = 1e-6  # Fixed in `transformers`, whatever the other norms use.


@dataclass
class DeepSeekV3Args(MixtureArgs):
    """A query or key has `head_dim` features without positions and `rope_dim` with them."""

    norm_eps: float = 1e-6
    rope_dim: int = 64
    """The rotary features of a query or key, which come on top of its `head_dim` others."""
    v_head_dim: int = 0
    """The width of a head's values. 0 takes `head_dim`."""
    q_lora_rank: int = 0
    """The width to which queries are compressed. 0 projects them directly."""
    kv_lora_rank: int = 512
    """The width to which keys and values are compressed."""
    rope_interleave: bool = True
    """Pair neighbouring rotary features, as the published weights do."""
    rope_scaling: YarnScaling | None = None
    n_dense_layers: int = 1
    """The number of leading layers that have no experts."""
    n_shared_experts: int = 1
    """The number of experts that every token goes to."""
    n_groups: int = 1
    """The number of groups that the routed experts form."""
    top_groups: int = 1
    """A token's experts come from this many of the groups."""
    route_scale: float = 1.0
    """A factor on the routed experts' weights."""
    bias_update_rate: float = 1e-3
    """How far an expert's balancing bias moves in a step."""
    mtp_layers: int = 0
    """Blocks for multi-token prediction, each of which predicts one token further ahead."""
    mtp_weight: float = 0.3
    """The weight of the mean loss of those blocks."""
    score_function: Literal["sigmoid", "softmax"] = "sigmoid"
    """How the router turns its logits into scores."""

    laptop_limits: ClassVar[dict[str, int]] = MixtureArgs.laptop_limits | {
        "rope_dim": 8,
        "v_head_dim": 16,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "n_dense_layers": 1,
        "n_groups": 4,
        "top_groups": 2,
    }

    def complete(self) -> None:
        super().complete()
        self.require_not_negative("v_head_dim", "q_lora_rank", "n_dense_layers", "n_shared_experts", "bias_update_rate")
        self.v_head_dim = self.v_head_dim or self.head_dim
        self.require_not_negative("mtp_layers", "mtp_weight")
        self.require_positive("rope_dim", "kv_lora_rank", "n_experts", "n_groups", "top_groups", "route_scale")
        if self.rope_dim % 2:
            raise ValueError(f"rope_dim = {self.rope_dim} must be even, since rotary embeddings turn pairs")
        if self.n_kv_heads != self.n_heads:
            raise ValueError(f"n_kv_heads = {self.n_kv_heads}, but latent attention has a key for each head; remove it")
        group, rest = divmod(self.n_experts, self.n_groups)
        if rest or group < 2:
            raise ValueError(f"n_groups = {self.n_groups} must cut {self.n_experts} experts evenly, 2 or more each")
        if self.top_groups > self.n_groups or self.top_groups * group < self.top_k:
            least = -(-self.top_k // group)
            raise ValueError(f"top_groups = {self.top_groups} must be from {least} to n_groups = {self.n_groups}")


class LatentAttention(nn.Module):
    """Keys and values are expanded from one small vector for each token, and all heads share the key's rotary part."""

    def __init__(self, args: DeepSeekV3Args) -> None:
        super().__init__()
        self.args, heads, key_dim = args, args.n_heads, args.head_dim + args.rope_dim
        if args.q_lora_rank:
            self.wq_a = nn.Linear(args.dim, args.q_lora_rank, bias=False)
            self.q_norm = RMSNorm(args.q_lora_rank, LATENT_NORM_EPS)
            self.wq_b = nn.Linear(args.q_lora_rank, heads * key_dim, bias=False)
        else:
            self.wq = nn.Linear(args.dim, heads * key_dim, bias=False)
        self.wkv_a = nn.Linear(args.dim, args.kv_lora_rank + args.rope_dim, bias=False)
        self.kv_norm = RMSNorm(args.kv_lora_rank, LATENT_NORM_EPS)
        self.wkv_b = nn.Linear(args.kv_lora_rank, heads * (args.head_dim + args.v_head_dim), bias=False)
        self.wo = nn.Linear(heads * args.v_head_dim, args.dim, bias=False)
        yarn = args.rope_scaling
        self.scale = key_dim**-0.5 * (yarn.gain(yarn.mscale_all_dim) ** 2 if yarn else 1.0)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        args = self.args
        q = self.wq_b(self.q_norm(self.wq_a(x))) if args.q_lora_rank else self.wq(x)
        q, q_rotary = _split_heads(q, args.head_dim, args.rope_dim)
        latent, k_rotary = self.wkv_a(x).split([args.kv_lora_rank, args.rope_dim], dim=-1)
        latent, k_rotary = self.kv_norm(latent), self._rotate(k_rotary[:, :, None], context)[:, :, 0]
        options = {"gathered": True} if context.sequence.context_split else {}
        if options:  # The latents are a small part of the keys and values that they give.
            whole = context.sequence.gather(torch.cat([latent, k_rotary], dim=-1))
            latent, k_rotary = whole.split([args.kv_lora_rank, args.rope_dim], dim=-1)
        k, v = _split_heads(self.wkv_b(latent), args.head_dim, args.v_head_dim)
        q = torch.cat([q, self._rotate(q_rotary, context)], dim=-1)
        k = torch.cat([k, k_rotary[:, :, None].expand(*k.shape[:-1], -1)], dim=-1)
        if context.cache is not None:
            k, v = context.cache.extend(self, k, v)
        return self.wo(context.attend(q, k, v, self.scale, **options).flatten(2))

    def _rotate(self, x: Tensor, context: Context) -> Tensor:
        """Published weights pair neighbouring features. Queries and keys are reordered alike, which no score shows."""
        if self.args.rope_interleave:
            x = x.unflatten(-1, (-1, 2)).mT.flatten(-2)
        return rotate(x, context.cos, context.sin)

    def qk_clip_powers(self) -> dict[str, list[float]]:
        """All heads share the key's rotary part, so the query's takes the whole factor. Values take none."""
        args, halves = self.args, [0.5] * self.args.head_dim
        query = "wq_b" if args.q_lora_rank else "wq"
        return {query: halves + [1.0] * args.rope_dim, "wkv_b": halves + [0.0] * args.v_head_dim}

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward. A causal query meets half of the keys and values."""
        args, weights = self.args, sum(weight.numel() for weight in self.parameters() if weight.ndim == 2)
        return 6 * weights + 3 * args.n_heads * (args.head_dim + args.rope_dim + args.v_head_dim) * seq_len


def _split_heads(x: Tensor, *widths: int) -> tuple[Tensor, ...]:
    return x.unflatten(-1, (-1, sum(widths))).split(widths, dim=-1)


class SoftmaxBiasRouter(BiasRouter):
    def score(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)


def _feed_forward(args: DeepSeekV3Args, layer: int) -> nn.Module:
    if layer < args.n_dense_layers:
        return FeedForward(args.dim, args.ffn_dim)
    router = (BiasRouter if args.score_function == "sigmoid" else SoftmaxBiasRouter)(
        args.dim,
        args.n_experts,
        args.top_k,
        args.normalise_top_k,
        args.route_scale,
        rate=args.bias_update_rate,
        n_groups=args.n_groups,
        top_groups=args.top_groups,
    )
    return MixtureOfExperts(router, args.dim, args.expert_dim, args.n_shared_experts * args.expert_dim)


class PredictionBlock(Block):
    """Joins a position's hidden state to the embedding of the token that it predicts, to predict the next one too."""

    def __init__(self, args: DeepSeekV3Args) -> None:
        super().__init__(args, LatentAttention(args), _feed_forward(args, args.n_dense_layers))
        self.embedding_norm, self.hidden_norm, self.norm = (RMSNorm(args.dim, args.norm_eps) for _ in range(3))
        self.join = nn.Linear(2 * args.dim, args.dim, bias=False)
        self.vocab_size = args.vocab_size

    def forward(self, x: Tensor, context: Context, embedded: Tensor) -> Tensor:  # type: ignore[override]
        joined = self.join(torch.cat([self.embedding_norm(embedded), self.hidden_norm(x)], dim=-1))
        return self.norm(super().forward(joined.to(x.dtype), context))

    def flops_per_token(self, seq_len: int) -> int:
        """With its own pass through the model's output layer."""
        inner = sum(module.flops_per_token(seq_len) for module in (self.attention, self.feed_forward))  # type: ignore[operator]
        return inner + 6 * (self.join.weight.numel() + self.join.out_features * self.vocab_size)


class DeepSeekV3(MixtureDecoder):
    sharding = Sharding(
        column=("attention.wq", "attention.wq_b", "attention.wkv_b", "feed_forward.w1", "feed_forward.w3"),
        row=("attention.wo", "feed_forward.w2"),
        divisible=("n_heads",),
    )

    def __init__(self, args: DeepSeekV3Args) -> None:
        args.complete()
        blocks = (Block(args, LatentAttention(args), _feed_forward(args, layer)) for layer in range(args.n_layers))
        super().__init__(args, blocks, Rotary(args.rope_dim, args.rope_theta, args.rope_scaling))
        if args.mtp_layers:  # Only the terms of mtp.py run these, on the last stage, which so needs the embedding too.
            self.mtp = nn.ModuleList(PredictionBlock(args) for _ in range(args.mtp_layers))
            self.sharding = replace(
                self.sharding, later_blocks=("mtp",), after=(*self.sharding.after, "tok_embeddings")
            )
