"""A whole recipe in one file: its config, its model and the training loop. Edit any of it.

    python THIS_FILE.py [--section.key value ...]
    torchrun --nproc_per_node 4 THIS_FILE.py [--section.key value ...]

`torchtitan-like eject CONFIG THIS_FILE.py --check` shows what has changed since, here and in the package.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# isort: split
from torchtitan_like import engine, get_train_spec, register_train_spec
from torchtitan_like.callback import Callback, StepResult
from torchtitan_like.cli.eject import run_recipe
from torchtitan_like.config import JobConfig
from torchtitan_like.errors import RunError
from torchtitan_like.nn import Sharding
from torchtitan_like.nn.context import KVCache
from torchtitan_like.nn.decoder import Ends
from torchtitan_like.nn.kernels import kernels_for
from torchtitan_like.nn.masking import Masking
from torchtitan_like.nn.sequence import SequenceView
from torchtitan_like.protocols import Batch
from torchtitan_like.train_spec import TrainSpec

# The config

CONFIG = """
[job]
dump_folder = "runs/dense"

[model]
name = "llama3"

[model.args]
dim = 8
n_layers = 2
n_heads = 2
ffn_dim = 8
tie_embeddings = true

[training]
steps = 2
seq_len = 16
local_batch_size = 2
global_batch_size = 4
dataset_path = "corpus.jsonl"
device = "cpu"
mixed_precision_param = "float32"

[optimizer]
lr = 0.02

[lr_scheduler]
warmup_steps = 1
total_steps = 8

[compile]
enable = false

[validation]
enable = true
fraction = 0.1
steps = 1

[metrics]
log_freq = 1
enable_tensorboard = false
"""


# The model


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3.1's longer context: slow rotations get `factor` times slower, fast ones stay, and the rest blend."""

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    def __call__(self, frequencies: Tensor) -> Tensor:
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept)


class Rotary(nn.Module):
    """Angles are computed from the positions on each call: no buffer to initialise, and no longest sequence."""

    def __init__(self, dim: int, theta: float, scaling: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.dim, self.theta, self.scaling = dim, theta, scaling

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [batch or 1, seq, 1, dim / 2], in float32."""
        exponents = torch.arange(0, self.dim, 2, device=positions.device, dtype=torch.float32) / self.dim
        frequencies = 1.0 / self.theta**exponents
        if self.scaling is not None:
            frequencies = self.scaling(frequencies)
        angles = positions[:, :, None, None] * frequencies
        return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate [batch, seq, heads, dim], or as many of its first features as there are angles for."""
    pairs = cos.shape[-1]
    first, second, *rest = (
        x.chunk(2, dim=-1) if x.shape[-1] == 2 * pairs else x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    )
    rotated = [torch.addcmul(first * cos, second, -sin), torch.addcmul(second * cos, first, sin)]
    return torch.cat([*rotated, *rest], dim=-1).to(x.dtype)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return kernels_for(x.device).rms_norm(x, self.normalized_shape, self.weight, self.eps)


@dataclass
class Context:
    tokens: Tensor
    """[batch, seq]"""
    cos: Tensor
    sin: Tensor
    attend: Callable[..., Tensor]
    """`attend(q, k, v, scale=None, window=None, sinks=None)` on [batch, seq, heads, dim], from `Masking`."""
    cache: KVCache | None = None
    sample_weights: Tensor | None = None
    """[batch], in training: one over the loss's denominator, and 0 for samples that are only padding."""
    sequence: SequenceView = field(init=False)
    """For blocks that read other positions without attention."""

    def __post_init__(self) -> None:
        self.sequence = getattr(self.attend, "sequence", None) or SequenceView()
        if cache := self.cache:  # Every pass gathers in the same order, so a call's number names its store.
            calls = itertools.count()
            self.sequence = replace(self.sequence, with_past=lambda x: cache.extend(next(calls), x)[0])


class Attention(nn.Module):
    """Head counts are read off the tensors, so the same code runs on a tensor-parallel share of the heads."""

    def __init__(
        self,
        dim: int,
        n_heads: int,
        n_kv_heads: int,
        head_dim: int,
        qk_norm_eps: float | None = None,
        *,
        window: int | None = None,
        sinks: bool = False,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.head_dim, self.key_window = head_dim, window
        self.wq = nn.Linear(dim, n_heads * head_dim, bias=bias)
        self.wk = nn.Linear(dim, n_kv_heads * head_dim, bias=bias)
        self.wv = nn.Linear(dim, n_kv_heads * head_dim, bias=bias)
        self.wo = nn.Linear(n_heads * head_dim, dim, bias=bias)
        self.q_norm = RMSNorm(head_dim, qk_norm_eps) if qk_norm_eps else nn.Identity()
        self.k_norm = RMSNorm(head_dim, qk_norm_eps) if qk_norm_eps else nn.Identity()
        self.sink_scores = nn.Parameter(torch.empty(n_heads)) if sinks else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.wq, self.wk, self.wv))
        q = rotate(self.q_norm(q), context.cos, context.sin)
        k = rotate(self.k_norm(k), context.cos, context.sin)
        if context.cache is not None:
            k, v = context.cache.extend(self, k, v)
        options = {"window": self.key_window, "sinks": self.sink_scores}
        return self.wo(context.attend(q, k, v, **{name: x for name, x in options.items() if x is not None}).flatten(2))

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward. A causal query meets half of the keys, or its window, in two products."""
        weights = sum(linear.weight.numel() for linear in (self.wq, self.wk, self.wv, self.wo))
        window = min(self.key_window or seq_len, seq_len)
        return 6 * (weights + self.wo.in_features * (2 * window - window**2 // max(seq_len, 1)))


@dataclass
class DecoderArgs:
    """The shape of a decoder. A 0 is filled in from the other fields, and the vocabulary from the tokenizer."""

    dim: int = 256
    n_layers: int = 6
    n_heads: int = 16
    n_kv_heads: int = 0
    head_dim: int = 0
    ffn_dim: int = 0
    vocab_size: int = 0
    tie_embeddings: bool = False
    norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    init_std: float = 0.02

    def complete(self) -> None:
        """Fill in the zeros and refuse impossible shapes. The trainer calls this once overrides are applied."""
        self.require_positive("dim", "n_layers", "n_heads", "norm_eps", "rope_theta", "init_std")
        for name in ("n_kv_heads", "head_dim", "ffn_dim", "vocab_size"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} = {getattr(self, name)} must be more than 0, or 0 for the default")
        if not self.head_dim and self.dim % self.n_heads:
            raise ValueError(f"n_heads = {self.n_heads} does not divide dim = {self.dim}; change one, or set head_dim")
        self.n_kv_heads = self.n_kv_heads or self.n_heads
        self.head_dim = self.head_dim or self.dim // self.n_heads
        self.ffn_dim = self.ffn_dim or 3 * self.dim
        if self.n_heads % self.n_kv_heads:
            raise ValueError(f"n_kv_heads = {self.n_kv_heads} does not divide n_heads = {self.n_heads}; change one")
        if self.head_dim % 2:
            raise ValueError(f"head_dim = {self.head_dim} must be even, since rotary embeddings turn pairs")

    def require_positive(self, *names: str) -> None:
        for name in names:
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} = {getattr(self, name)} must be more than 0")


class Block(nn.Module):
    """A pre-norm residual block."""

    def __init__(self, args: DecoderArgs, attention: nn.Module, feed_forward: nn.Module) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(args.dim, args.norm_eps)
        self.attention = attention
        self.ffn_norm = RMSNorm(args.dim, args.norm_eps)
        self.feed_forward = feed_forward

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.attention(self.attention_norm(x), context)
        return x + self.feed_forward(self.ffn_norm(x), context)


_WHOLE_MODEL = Ends()


class Decoder(nn.Module):
    """Tokens [batch, seq] in, logits [batch, seq, vocabulary] out."""

    def __init__(self, args: DecoderArgs, blocks: Iterable[nn.Module], rotary: Rotary, causal: bool = True) -> None:
        super().__init__()
        self.args = args
        self.rotary = rotary
        self.masking = Masking(causal)
        self.tok_embeddings = nn.Embedding(args.vocab_size, args.dim)
        self.layers = nn.ModuleList(blocks)
        self.norm = RMSNorm(args.dim, args.norm_eps)
        self.output = nn.Linear(args.dim, args.vocab_size, bias=False)
        if args.tie_embeddings:
            self.output.weight = self.tok_embeddings.weight
        windows = [getattr(module, "key_window", None) for module in self.modules() if isinstance(module, Attention)]
        self.masking.windows = tuple(dict.fromkeys(windows or [None]))

    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        """Gains are one, biases and sinks zero, and matrices normal, smaller where they write to the residual."""
        for name, parameter in self.named_parameters():
            if parameter.ndim == 1 or (".experts." in name and name.endswith("bias")):
                nn.init.constant_(parameter, 0.0 if name.endswith(("bias", "sink_scores")) else 1.0)
            else:
                residual = not {"wo", "w2"}.isdisjoint(name.split("."))
                depth = (2 * self.args.n_layers) ** 0.5 if residual else 1.0
                nn.init.normal_(parameter, std=self.args.init_std / depth)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.tok_embeddings(tokens)

    def head(self, hidden: Tensor) -> Tensor:
        return self.output(self.norm(hidden))

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        document_ids: Tensor | None = None,
        cache: KVCache | None = None,
        sample_weights: Tensor | None = None,
        ends: Ends = _WHOLE_MODEL,
        **extra_inputs: Tensor,
    ) -> Tensor:
        """`embed` gets any extra inputs by name, and the `positions` if it names them."""
        past = cache.length if cache else 0
        if positions is None:
            positions = torch.arange(past, past + tokens.shape[1], device=tokens.device)[None]
        cos, sin = self.rotary(positions)
        context = Context(tokens, cos, sin, self.masking(tokens, document_ids, past), cache, sample_weights)
        if "positions" in inspect.signature(self.embed).parameters:
            extra_inputs["positions"] = positions
        hidden = ends.enter(self.embed, tokens, **extra_inputs)
        for block in self.layers:  # Those of other pipeline stages hand the hidden state on untouched.
            hidden = block(hidden, context)
        if cache:
            cache.length += tokens.shape[1]
        return ends.leave(self.head, hidden, context)


class FeedForward(nn.Module):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.w1 = nn.Linear(dim, hidden_dim, bias=False)  # gate
        self.w3 = nn.Linear(dim, hidden_dim, bias=False)  # up
        self.w2 = nn.Linear(hidden_dim, dim, bias=False)  # down

    def forward(self, x: Tensor, context: object = None) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


@dataclass
class LlamaArgs(DecoderArgs):
    rope_theta: float = 500_000.0
    rope_scaling: Llama3Scaling | None = None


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


FLAVORS = {
    "debugmodel": LlamaArgs(),
    "1B": LlamaArgs(
        dim=2048,
        n_layers=16,
        n_heads=32,
        n_kv_heads=8,
        ffn_dim=8192,
        vocab_size=128256,
        tie_embeddings=True,
        rope_scaling=Llama3Scaling(factor=32.0),
    ),
    "3B": LlamaArgs(
        dim=3072,
        n_layers=28,
        n_heads=24,
        n_kv_heads=8,
        ffn_dim=8192,
        vocab_size=128256,
        tie_embeddings=True,
        rope_scaling=Llama3Scaling(factor=32.0),
    ),
    "8B": LlamaArgs(
        dim=4096,
        n_layers=32,
        n_heads=32,
        n_kv_heads=8,
        ffn_dim=14336,
        vocab_size=128256,
        rope_scaling=Llama3Scaling(),
    ),
    "70B": LlamaArgs(
        dim=8192,
        n_layers=80,
        n_heads=64,
        n_kv_heads=8,
        ffn_dim=28672,
        vocab_size=128256,
        rope_scaling=Llama3Scaling(),
    ),
    "405B": LlamaArgs(
        dim=16384,
        n_layers=126,
        n_heads=128,
        n_kv_heads=8,
        ffn_dim=53248,
        vocab_size=128256,
        rope_scaling=Llama3Scaling(),
    ),
}
SPEC = TrainSpec(
    model_cls=Llama,
    model_args=FLAVORS,
    state_dict_adapter=get_train_spec("llama3").state_dict_adapter,
)
register_train_spec("llama3", SPEC)


# The training loop


class Trainer:
    """Builds the run that a config describes, resumes it if it has checkpoints, and trains it.

    `Trainer(config).train()` is all that a script needs, in one process or under torchrun.
    """

    def __init__(self, config: JobConfig, callbacks: Sequence[Callback] = (), spec: TrainSpec | None = None) -> None:
        engine.require_pinned(config)
        # Before any rank waits, so that a mistake keeps none waiting.
        run = engine.resolve(config, engine.world.size(), spec, trains_here=True)
        self.config, self.stored_config, self.spec, self.plugins = run.config, run.stored_config, run.spec, run.plugins
        self.tokenizer, self.model_args, self.blueprint = run.tokenizer, run.model_args, run.blueprint
        self.step = 0  # Steps done; during a step, the number of that step.
        self.tokens = 0  # Tokens in those steps, over all ranks.
        self.stop_reason: str | None = None  # Set on all ranks alike, it ends the loop after the current step.
        self._resources, self._closed = ExitStack(), False
        try:
            self._build(run)
            self._attach(callbacks)
            loaded = self.checkpointer.restore(self) | engine.import_weights(self)
            engine.fill_weights(run, self.model_parts, self.device, loaded)
        except BaseException:
            self.close()
            raise

    def train(self) -> None:
        """Run the remaining steps, then release everything."""
        if self._closed:
            raise RunError("this Trainer has ended; build a new one, which resumes from the run's last checkpoint")
        with closing(self):
            self.call("on_train_start")
            batches = iter(self.dataloader)
            while self.step < self.config.training.steps and self.stop_reason is None:
                self.step += 1
                self.call("before_step")
                result = self.train_step(batches)
                self.call("after_step", result)
            self.call("on_train_end")

    def train_step(self, batches: Iterator[Batch]) -> StepResult:
        training = self.config.training
        batch_size = training.batch_size_at(self.step)
        engine.seed_step(training.seed, self.step, self.parallel_dims.rank, self.device)

        with self.stopwatch("data"):
            share = engine.take_share(batches, batch_size, self.parallel_dims.size("batch"))
        with self.stopwatch("compute"):
            loss, max_rank_loss = self.runner.accumulate(share)
            self.gradients.finish()
            lr = float(next(iter(self.optimizers)).param_groups[0]["lr"])
            result = StepResult(loss, self.gradients.norm(), max_rank_loss, lr, terms=self.runner.terms)
            self.call("before_update", result)
        with self.stopwatch("optimizer"):
            if not result.skipped:
                self.gradients.clip(result.grad_norm, training.max_norm)
                self.optimizers.step()
            self.lr_schedulers.step()
            self.optimizers.zero_grad()

        self.tokens += batch_size * training.seq_len_at(self.step)
        return result

    def call(self, hook: str, *arguments: Any) -> None:
        """Run one hook of every callback."""
        for callback in self.callbacks:
            getattr(callback, hook)(self, *arguments)

    def close(self) -> None:
        """Release the run's folder, files and threads. `train` does so itself."""
        self._closed = True
        self._resources.close()

    def _build(self, run: engine.ResolvedRun) -> None:
        """Join the other ranks and build each part of the run through the spec."""
        config, spec = self.config, self.spec
        engine.warm_up(run)
        self.parallel_dims = dims = engine.join(config, run.layout)
        self.device, self.run_folder = dims.device, engine.RunFolder(config, dims)
        self._resources.callback(self.run_folder.close)

        self.dataloader = spec.build_dataloader_fn(
            dp_world_size=dims.size("batch"), dp_rank=dims.index("batch"), tokenizer=self.tokenizer, job_config=config
        )
        engine.check_loader(config, self.dataloader)
        engine.world.wait_for_all()  # Preparing data may take longer than any collective would wait.

        self.runner = engine.build_runner(run, dims)
        self.model_parts = self.runner.parts
        self.gradients = engine.Gradients(self.model_parts, self.blueprint, dims)
        self.optimizers = engine.build_optimizers(run, self.model_parts, dims)
        self.lr_schedulers = spec.build_lr_schedulers_fn(self.optimizers, config.lr_scheduler, config.training.steps)

        self.stopwatch = engine.Stopwatch(self.device)
        self.metrics = (spec.build_metrics_processor_fn or engine.build_metrics_processor)(config, dims, run.model_args)
        self._resources.callback(self.metrics.close)
        self.validator = engine.build_validator(spec, config, self.tokenizer, self.runner, self.metrics)
        engine.world.wait_for_all()

    def _attach(self, own_callbacks: Sequence[Callback]) -> None:
        """The checkpoint comes last, so that it saves the others' state."""
        self.checkpointer = engine.Checkpointer(self.config, self.parallel_dims)
        self.callbacks = [*engine.build_callbacks(self, self.plugins, own_callbacks, self.validator), self.checkpointer]
        for callback in self.callbacks:
            self._resources.callback(callback.close)


if __name__ == "__main__":
    run_recipe(CONFIG, Trainer, __file__)

# What this file held when it was ejected, for `eject --check`. Leave these lines as they are.
# eject-format 1
# af52caaeed32 import inspect
# e7e1fa7d15ad import itertools
# d51a99cf566d import math
# 59c5ade305ab import Callable
# f48a95373064 import Iterable
# d575ba43aaeb import Iterator
# 5fdc4bb546b0 import Sequence
# 55c1f0188049 import ExitStack
# 1d254d8201a9 import closing
# 90bbbc64f43b import dataclass
# 8d6d04fa8352 import field
# 55053eddbe81 import replace
# 230bb43636cd import Any
# 4ae3ba85c627 import torch
# 890642cd1948 import F
# 425984082cb5 import Tensor
# 238faf5af7e4 import nn
# 15686ad29895 import engine
# a7195a11ed32 import get_train_spec
# 29c0b2a0d757 import register_train_spec
# 87047b1d5d5e import Callback
# 96e067e08670 import StepResult
# bc114425e752 import run_recipe
# 21b332ec7288 import JobConfig
# e43437140052 import RunError
# 64fd9a63b70a import Sharding
# 5dfe30a77eda import KVCache
# 33775e736dc7 import Ends
# 350e21516d35 import kernels_for
# 2b72c13bb076 import Masking
# c6ff6e9140e5 import SequenceView
# a4b3754131b9 import Batch
# 615d433d191d import TrainSpec
# 7041418c46b8 CONFIG
# 93df9016ca53 Llama3Scaling
# d3b1f40f13b5 Llama3Scaling.__call__
# 03f2289f560a Rotary
# be2b4684c6bf Rotary.__init__
# 516b0a57c58f Rotary.forward
# 587462f95645 rotate
# 8193c7b800b5 RMSNorm
# 25bd38d4ba08 RMSNorm.forward
# 1236e781e2ae Context
# 8a89e839fb9e Context.__post_init__
# 73953bb434e8 Attention
# ed6440a4aa1c Attention.__init__
# 798d0d31dd8f Attention.forward
# 66d7ae107eb5 Attention.flops_per_token
# 492b4dd5da54 DecoderArgs
# 29b103cfcad4 DecoderArgs.complete
# 43317dad7514 DecoderArgs.require_positive
# 55e89413e264 Block
# fe0dc264114c Block.__init__
# 4680da3a9146 Block.forward
# c8ec2939b1dd _WHOLE_MODEL
# 4dde014f77f8 Decoder
# b73f6e38e0c7 Decoder.__init__
# 7d4360541d92 Decoder.init_weights
# 47e5a6ac7a3b Decoder.embed
# 10bccd27eb38 Decoder.head
# 411e91e66b20 Decoder.forward
# abbdef93f992 FeedForward
# 0b8054892004 FeedForward.__init__
# 34562c63a760 FeedForward.forward
# c50375186525 LlamaArgs
# 8c15285db336 Llama
# a10afc2aca28 Llama.__init__
# 6ffa6ad10394 FLAVORS
# 405fc36566e4 SPEC
# 33cfa19a8210 register_train_spec
# 4f86f56c17d0 Trainer
# 676f0c973866 Trainer.__init__
# 79f74acb0746 Trainer.train
# 3c18f2fb48b2 Trainer.train_step
# 22131b1dddd0 Trainer.call
# 5bac74572893 Trainer.close
# 5571db61dd6f Trainer._build
# 5d9f9ea26037 Trainer._attach
# eda16820123a if __name__ == '__main__'
