"""A Llama whose blocks begin with a short causal convolution.

torchtitan-like verify debug --job.imports examples/convolution.py --model.name convolution --model.flavor small
"""

import torch
from torch import Tensor, nn

from torchtitan_like import Sharding, TrainSpec, register_train_spec
from torchtitan_like.nn import Attention, Block, Context, Decoder, DecoderArgs, FeedForward, RMSNorm, Rotary


class Convolution(nn.Module):
    def __init__(self, dim: int, width: int = 4) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.empty(width, 1, dim))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """`earlier` reaches across ranks and into generation's cache, and stops at the start of a document."""
        shifted = [x, *context.sequence.earlier(x, len(self.taps) - 1)]
        return (torch.stack(shifted) * self.taps[:, None]).sum(0)


class ConvolutionBlock(Block):
    def __init__(self, args: DecoderArgs) -> None:
        attention = Attention(args.dim, args.n_heads, args.n_kv_heads, args.head_dim)
        super().__init__(args, attention, FeedForward(args.dim, args.ffn_dim))
        self.convolution_norm, self.convolution = RMSNorm(args.dim, args.norm_eps), Convolution(args.dim)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return super().forward(x + self.convolution(self.convolution_norm(x), context), context)


class Convolutional(Decoder):
    sharding = Sharding(
        column=("attention.wq", "attention.wk", "attention.wv", "feed_forward.w1", "feed_forward.w3"),
        row=("attention.wo", "feed_forward.w2"),
        divisible=("n_heads", "n_kv_heads"),
    )

    def __init__(self, args: DecoderArgs) -> None:
        args.complete()
        blocks = [ConvolutionBlock(args) for _ in range(args.n_layers)]
        super().__init__(args, blocks, Rotary(args.head_dim, args.rope_theta))


register_train_spec("convolution", TrainSpec(Convolutional, {"small": DecoderArgs(dim=64, n_layers=4, n_heads=4)}))
