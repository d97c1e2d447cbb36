"""A Llama in which each odd layer reuses the keys and values of the layer before it, and all mix in the first values.

torchtitan-like verify debug --job.imports examples/shared_keys.py --model.name shared_keys --model.flavor small
"""

from torch import Tensor, nn

from torchtitan_like import Sharding, TrainSpec, register_train_spec
from torchtitan_like.nn import Block, Context, Decoder, DecoderArgs, FeedForward, Rotary, Shared, rotate


class SharingAttention(nn.Module):
    def __init__(self, args: DecoderArgs, layer: int) -> None:
        super().__init__()
        self.head_dim, self.is_first, self.has_keys = args.head_dim, layer == 0, layer % 2 == 0
        self.wq = nn.Linear(args.dim, args.n_heads * args.head_dim, bias=False)
        self.wo = nn.Linear(args.n_heads * args.head_dim, args.dim, bias=False)
        if self.has_keys:
            self.wk, self.wv = (nn.Linear(args.dim, args.n_kv_heads * args.head_dim, bias=False) for _ in range(2))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        shared, heads = context.shared, (-1, self.head_dim)
        if self.has_keys:
            shared["keys"] = rotate(self.wk(x).unflatten(-1, heads), context.cos, context.sin)
            shared["values"] = self.wv(x).unflatten(-1, heads)
        if self.is_first:
            shared["first_values"] = shared["values"]
        q = rotate(self.wq(x).unflatten(-1, heads), context.cos, context.sin)
        k, v = shared["keys"].to(q.dtype), (shared["values"] + shared["first_values"]).to(q.dtype) / 2
        if context.cache is not None:
            k, v = context.cache.extend(self, k, v)
        return self.wo(context.attend(q, k, v).flatten(2))


class SharingBlock(Block):
    def __init__(self, args: DecoderArgs, layer: int, shared: Shared) -> None:
        super().__init__(args, SharingAttention(args, layer), FeedForward(args.dim, args.ffn_dim))
        self.shared = shared

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.shared.run(super().forward, x, context)


class SharedKeys(Decoder):
    sharding = Sharding(
        column=("attention.wq", "attention.wk", "attention.wv", "feed_forward.w1", "feed_forward.w3"),
        row=("attention.wo", "feed_forward.w2"),
        divisible=("n_heads", "n_kv_heads"),
    )

    def __init__(self, args: DecoderArgs) -> None:
        args.complete()
        shape = (args.n_kv_heads, args.head_dim)
        shared = Shared(keys=shape, values=shape, first_values=shape)
        blocks = [SharingBlock(args, layer, shared) for layer in range(args.n_layers)]
        super().__init__(args, blocks, Rotary(args.head_dim, args.rope_theta))
        self.shared = shared

    def embed(self, tokens: Tensor) -> Tensor:
        return self.shared.begin(super().embed(tokens))

    def head(self, hidden: Tensor) -> Tensor:
        return super().head(self.shared.end(hidden))


FLAVORS = {"small": DecoderArgs(dim=64, n_layers=4, n_heads=4, n_kv_heads=2)}
register_train_spec("shared_keys", TrainSpec(SharedKeys, FLAVORS))
