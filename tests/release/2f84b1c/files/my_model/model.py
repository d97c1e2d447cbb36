"""Plain single-device PyTorch. An export carries this file, so let it import only torch and torchtitan_like.nn."""

from dataclasses import dataclass

from torch import Tensor, nn

from torchtitan_like.nn import Attention, Context, Decoder, DecoderArgs, FeedForward, RMSNorm, Rotary, Sharding


@dataclass
class MyModelArgs(DecoderArgs):
    """Each field, here or in DecoderArgs, can be set as --model.args.FIELD."""

    residual_scale: float = 1.0


class MyModelBlock(nn.Module):
    def __init__(self, args: MyModelArgs) -> None:
        super().__init__()
        self.residual_scale = args.residual_scale
        self.attention_norm = RMSNorm(args.dim, args.norm_eps)
        self.attention = Attention(args.dim, args.n_heads, args.n_kv_heads, args.head_dim)
        self.ffn_norm = RMSNorm(args.dim, args.norm_eps)
        self.feed_forward = FeedForward(args.dim, args.ffn_dim)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """`x` is [batch, seq, dim], and may be a slice of the sequence: let positions meet only in attention."""
        x = x + self.residual_scale * self.attention(self.attention_norm(x), context)
        return x + self.residual_scale * self.feed_forward(self.ffn_norm(x))


class MyModelModel(Decoder):
    """Decoder brings the embedding, the head, `forward` and `init_weights`."""

    sharding = Sharding(
        column=("attention.wq", "attention.wk", "attention.wv", "feed_forward.w1", "feed_forward.w3"),
        row=("attention.wo", "feed_forward.w2"),
        divisible=("n_heads", "n_kv_heads"),
    )

    def __init__(self, args: MyModelArgs) -> None:
        args.complete()
        blocks = [MyModelBlock(args) for _ in range(args.n_layers)]
        super().__init__(args, blocks, Rotary(args.head_dim, args.rope_theta))
