"""Specs as users would write them outside the package, sound and broken. Load them with `job.imports`."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torchtitan_like import Sharding, TrainSpec, get_train_spec, register_train_spec
from torchtitan_like.data import build_dataloader
from torchtitan_like.nn import Masking
from torchtitan_like.parallel.parallelize import parallelize


@dataclass
class Args:
    dim: int = 32
    n_layers: int = 2
    n_heads: int = 4
    n_kv_heads: int = 4
    ffn_dim: int = 48
    vocab_size: int = 0


class Mixer(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(dim, dim) for _ in range(4))

    def forward(self, x, attend):
        return self.o(attend(*(f(x).unflatten(-1, (-1, 8)) for f in (self.q, self.k, self.v))).flatten(2))


class Layer(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.ln1, self.ln2, self.mixer = nn.LayerNorm(args.dim), nn.LayerNorm(args.dim), Mixer(args.dim)
        self.mlp = nn.Sequential(nn.Linear(args.dim, args.ffn_dim), nn.GELU(), nn.Linear(args.ffn_dim, args.dim))
        self.gain = nn.Parameter(torch.empty(1))

    def forward(self, x, attend):
        x = x + self.mixer(self.ln1(x), attend)
        return x + self.gain * self.mlp(self.ln2(x))


class ScaledEmbedding(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * 1.5


class Plain(nn.Module):
    """Unlike Llama: biases, learned positions, a scaled embedding, capped logits, a tie and a constructed buffer."""

    def __init__(self, args):
        super().__init__()
        self.words = ScaledEmbedding(
            args.vocab_size, args.dim, padding_idx=195
        )  # The first byte of an accented letter.
        self.places = nn.Embedding(256, args.dim)
        self.stack = nn.ModuleDict({str(i): Layer(args) for i in range(args.n_layers)})
        self.final, self.logits = nn.LayerNorm(args.dim), nn.Linear(args.dim, args.vocab_size)
        self.logits.weight = self.words.weight
        self.masking = Masking()
        self.register_buffer("scale", torch.tensor(args.dim**0.5), persistent=False)

    def init_weights(self, buffer_device=None):
        for name, parameter in self.named_parameters():
            nn.init.trunc_normal_(parameter, std=0.1)
            if parameter.ndim == 1 and "bias" not in name:
                nn.init.uniform_(parameter, 0.5, 1.5)

    def embed(self, tokens, positions):
        return self.words(tokens) * self.scale + self.places(positions)

    def head(self, hidden):
        return 5 * torch.tanh(self.logits(self.final(hidden)) / 5)

    def forward(self, tokens, positions=None):
        hidden = self.embed(
            tokens, torch.arange(tokens.shape[1], device=tokens.device) if positions is None else positions
        )
        attend = self.masking(tokens)
        for layer in self.stack.values():
            hidden = layer(hidden, attend)
        return self.head(hidden)


class Described(Plain):
    sharding = Sharding(
        column=("mixer.q", "mixer.k", "mixer.v", "mlp.0"),
        row=("mixer.o", "mlp.2"),
        divisible=("n_heads",),
        blocks="stack",
        embedding="words",
        output="logits",
        before=("places",),
        after=("final",),
    )


class Bigram(nn.Module):
    """The least that a model can be."""

    def __init__(self, args):
        super().__init__()
        self.embed, self.head = nn.Embedding(args.vocab_size, args.dim), nn.Linear(args.dim, args.vocab_size)

    def init_weights(self):
        self.embed.reset_parameters()
        self.head.reset_parameters()

    def forward(self, tokens):
        return self.head(self.embed(tokens)) / 2


@dataclass
class GPTArgs:
    n_embd: int = 1536
    n_layer: int = 3
    n_head: int = 6
    vocab_size: int = 300
    dropout: float = 0.1


class GPT(nn.Module):
    """Functional dropout, a mask that is no buffer, and frozen, unused and one-element parameters."""

    def __init__(self, args):
        super().__init__()
        width = args.n_embd
        blocks = [nn.TransformerEncoderLayer(width, args.n_head, width, args.dropout) for _ in range(args.n_layer)]
        self.body = nn.ModuleDict({"wte": nn.Embedding(args.vocab_size, width), "h": nn.ModuleList(blocks)})
        self.lm_head, self.unused = nn.Linear(width, args.vocab_size), nn.Linear(1, 1)
        self.body.h[0].requires_grad_(False)
        self.mask = torch.ones(64, 64).triu(1).bool()

    def init_weights(self):
        for parameter in self.parameters():
            parameter.data.normal_(std=0.1)

    def forward(self, tokens):
        hidden = self.body.wte(tokens.T)
        for block in self.body.h:
            hidden = block(hidden, self.mask[: len(hidden), : len(hidden)])
        return self.lm_head(hidden.transpose(0, 1))


class RankInit(Bigram):
    def init_weights(self):
        super().init_weights()
        self.head.bias.add_(dist.get_rank() if dist.is_initialized() else 0)


def mask_unevenly(inputs, labels, generator):
    """Each sample trains its own share of its tokens, and some train none."""
    dropped = torch.rand(labels.shape, generator=generator) < 1.2 * torch.rand((), generator=generator)
    return inputs, labels.masked_fill(dropped, -100)


def weigh_tokens(inputs, labels, generator):
    weights = torch.rand(labels.shape, generator=generator)
    return {**inputs, "loss_weights": weights, "loss_denominator": weights.sum()}, labels


def smoothed_loss(job_config, parallel_dims):
    def loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum", label_smoothing=0.1)

    return loss


class RankStream:
    """A loader whose data depends on the number of ranks."""

    def __init__(self, dp_world_size, dp_rank, tokenizer, job_config):
        self.shape = (job_config.training.local_batch_size, job_config.training.seq_len + 1)
        self.rank, self.served = dp_rank, 0

    def __iter__(self):
        while True:
            self.served += 1
            tokens = torch.randint(
                256, self.shape, generator=torch.Generator().manual_seed(self.served * 99 + self.rank)
            )
            yield {"input": tokens[:, :-1]}, tokens[:, 1:]

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


def stock_torch(model, parallel_dims, job_config):
    """torch's own styles, and FSDP with its default of averaging."""
    if parallel_dims.tp > 1:
        plan = {
            "tok_embeddings": RowwiseParallel(input_layouts=Replicate()),
            "layers.*.attention.w[qkv]": ColwiseParallel(),
            "layers.*.attention.wo": RowwiseParallel(),
            "output": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
        }
        parallelize_module(model, parallel_dims.get_mesh("tp"), plan)
    if parallel_dims.size("loss") > 1:
        for module in [*model.layers, [model.norm, model.output], model]:
            fully_shard(module, mesh=parallel_dims.get_mesh("fsdp"))
    return model


def stock_ddp(model, parallel_dims, job_config):
    from torch.distributed._composable.replicate import replicate

    if parallel_dims.tp > 1:
        raise NotImplementedError("no tensor parallel")
    return replicate(model, device_mesh=parallel_dims.get_mesh("loss")) if parallel_dims.size("loss") > 1 else model


def scaled_by_degree(model, parallel_dims, job_config):
    def scale(module, args, output):
        return output * parallel_dims.world_size - output.detach() * (parallel_dims.world_size - 1)

    model.tok_embeddings.register_forward_hook(scale)
    return parallelize(model, parallel_dims, job_config)


llama = get_train_spec("llama3")
uneven = partial(build_dataloader, transform=mask_unevenly)
flavors = {"tiny": Args()}
for name, spec in {
    "uneven": replace(llama, build_dataloader_fn=uneven),
    "weighted": replace(llama, build_dataloader_fn=partial(build_dataloader, transform=weigh_tokens)),
    "described": TrainSpec(Described, flavors, build_dataloader_fn=uneven, build_loss_fn=smoothed_loss),
    "plain": TrainSpec(Plain, flavors),
    "gpt": TrainSpec(GPT, {"big": GPTArgs()}, build_dataloader_fn=RankStream),
    "bigram": TrainSpec(model_cls=Bigram, model_args=flavors),
    "stock_torch": replace(llama, parallelize_fn=stock_torch, pipelining_fn=None, build_dataloader_fn=RankStream),
    "stock_ddp": replace(llama, parallelize_fn=stock_ddp),
    "scaled_by_degree": replace(llama, parallelize_fn=scaled_by_degree),
    "missing_all_reduce": replace(llama, parallelize_fn=lambda model, parallel_dims, job_config: model),
    "rank_init": TrainSpec(RankInit, flavors),
}.items():
    register_train_spec(name, spec)
