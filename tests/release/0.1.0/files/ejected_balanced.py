"""A whole recipe in one file: its config, its model and the training loop. Edit any of it.

    python THIS_FILE.py [--section.key value ...]
    torchrun --nproc_per_node 4 THIS_FILE.py [--section.key value ...]

`torchtitan-like eject CONFIG THIS_FILE.py --check` shows what has changed since, here and in the package.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# isort: split
from torchtitan_like import assembly, get_train_spec, hub, register_train_spec
from torchtitan_like.callback import Callback, StepResult
from torchtitan_like.checkpoint import Checkpointer, RunFolder, settle_config
from torchtitan_like.cli.eject import run_recipe
from torchtitan_like.config import JobConfig
from torchtitan_like.config.torchtitan import refuse_lacking
from torchtitan_like.errors import RunError
from torchtitan_like.faults import build_fault_callbacks
from torchtitan_like.hardware import GarbageCollection, compute_dtype, seed_step
from torchtitan_like.metrics import (
    Stopwatch,
    build_metrics_callbacks,
    build_metrics_processor,
)
from torchtitan_like.nn import MixtureOfExperts, Sharding
from torchtitan_like.nn.context import KVCache
from torchtitan_like.nn.masking import Masking
from torchtitan_like.nn.router import Router
from torchtitan_like.parallel import world
from torchtitan_like.parallel.dims import ParallelDims
from torchtitan_like.parallel.expert import balancing_callbacks
from torchtitan_like.parallel.gradients import Gradients
from torchtitan_like.parallel.layouts import wanted_layout
from torchtitan_like.plugins import plugin_callbacks
from torchtitan_like.protocols import Batch
from torchtitan_like.snapshot import Provenance, require_pinned
from torchtitan_like.step.batches import take_share
from torchtitan_like.step.validation import Validation
from torchtitan_like.train_spec import TrainSpec

# The config

CONFIG = """
[job]
dump_folder = "runs/balanced"

[model]
name = "qwen3"
flavor = "tiny_moe"

[model.args]
dim = 8
n_layers = 2
n_heads = 2
ffn_dim = 8
tie_embeddings = true
n_kv_heads = 1
n_experts = 4
top_k = 2
expert_dim = 8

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
    """Rotate [batch, seq, heads, dim]."""
    first, second = x.chunk(2, dim=-1)
    rotated = [torch.addcmul(first * cos, second, -sin), torch.addcmul(second * cos, first, sin)]
    return torch.cat(rotated, dim=-1).to(x.dtype)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        plain = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if plain and weight is not None and self.eps and not torch.compiler.is_compiling():
            return _FewPasses.apply(x, weight, self.eps)
        return F.rms_norm(x, self.normalized_shape, None if weight is None else weight.to(x.dtype), self.eps)


class _FewPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        products = (gradient * x).reshape(-1, x.shape[-1])
        along_x = (products @ weight).view_as(scale) * scale**3 / x.shape[-1]
        return (gradient * weight).mul_(scale).addcmul_(x, along_x, value=-1), scale.flatten() @ products, None


@dataclass
class Context:
    tokens: Tensor
    """[batch, seq]"""
    cos: Tensor
    sin: Tensor
    attend: Callable[..., Tensor]
    """`attend(q, k, v, scale=None)` on [batch, seq, heads, dim], with the causal and document masks applied."""
    cache: KVCache | None = None
    sample_weights: Tensor | None = None
    """[batch], in training: one over the loss's denominator, and 0 for samples that are only padding."""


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
        for name in ("dim", "n_layers", "n_heads", "norm_eps", "rope_theta", "init_std"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} = {getattr(self, name)} must be more than 0")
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

    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        """Norm gains are one, biases zero, and matrices normal; those that write to the residual shrink with depth."""
        for name, parameter in self.named_parameters():
            if parameter.ndim == 1:
                nn.init.constant_(parameter, 0.0 if name.endswith("bias") else 1.0)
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
    ) -> Tensor:
        past = cache.length if cache else 0
        if positions is None:
            positions = torch.arange(past, past + tokens.shape[1], device=tokens.device)[None]
        cos, sin = self.rotary(positions)
        context = Context(tokens, cos, sin, self.masking(tokens, document_ids, past), cache, sample_weights)
        hidden = self.embed(tokens)
        for block in self.layers:
            hidden = block(hidden, context)
        if cache:
            cache.length += tokens.shape[1]
        return self.head(hidden)


@dataclass
class MixtureArgs(DecoderArgs):
    """Each token goes to `top_k` of `n_experts`, of width `expert_dim`. With no experts, the model is dense."""

    n_experts: int = 0
    top_k: int = 2
    expert_dim: int = 0
    normalise_top_k: bool = True

    laptop_limits: ClassVar[dict[str, int]] = {"n_experts": 16, "top_k": 4, "expert_dim": 32}

    def complete(self) -> None:
        super().complete()
        self.require_not_negative("n_experts", "expert_dim")
        if self.n_experts:
            self.expert_dim = self.expert_dim or self.dim
            if not 1 <= self.top_k <= self.n_experts:
                raise ValueError(f"top_k = {self.top_k} must be from 1 to n_experts = {self.n_experts}")

    def require_not_negative(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) < 0:
                raise ValueError(f"{name} = {getattr(self, name)} must be 0 or more")


class MixtureDecoder(Decoder):
    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        super().init_weights(buffer_device)
        for balancing_state in self.buffers():
            balancing_state.zero_()


@dataclass(frozen=True)
class YarnScaling:
    """Named as in `config.json`. Rotations that turn `beta_fast` times in the original context stay as they are, and
    those that turn `beta_slow` times get `factor` times slower."""

    factor: float = 4.0
    original_max_position_embeddings: int = 4096
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def __post_init__(self) -> None:
        if self.factor < 1 or self.original_max_position_embeddings < 1 or not 0 < self.beta_slow < self.beta_fast:
            raise ValueError("factor and the original length must be 1 or more, and 0 < beta_slow < beta_fast")

    def gain(self, strength: float) -> float:
        """How much longer queries and keys get, to keep attention as sharp over more positions."""
        return 1 + 0.1 * strength * math.log(self.factor)


class YarnRotary(Rotary):
    """Without `yarn`, the same as `Rotary`."""

    def __init__(self, dim: int, theta: float, yarn: YarnScaling | None) -> None:
        super().__init__(dim, theta)
        self.gain = 1.0
        if yarn is not None:
            turns = yarn.original_max_position_embeddings / (2 * math.pi)
            fast, slow = (dim / 2 * math.log(turns / beta, theta) for beta in (yarn.beta_fast, yarn.beta_slow))
            self.scaling = _Ramp(max(math.floor(fast), 0), min(math.ceil(slow), dim - 1), yarn.factor)
            both = yarn.mscale and yarn.mscale_all_dim
            self.gain = yarn.gain(yarn.mscale) / yarn.gain(yarn.mscale_all_dim) if both else yarn.gain(1)

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = super().forward(positions)
        return cos * self.gain, sin * self.gain


@dataclass(frozen=True)
class _Ramp:
    """Slows the pairs of features from not at all at `first` to `factor` times at `last`."""

    first: int
    last: int
    factor: float

    def __call__(self, frequencies: Tensor) -> Tensor:
        pairs = torch.arange(len(frequencies), device=frequencies.device)
        slowed = ((pairs - self.first) / (self.last - self.first or 1)).clamp(0, 1)
        return torch.lerp(frequencies, frequencies / self.factor, slowed)


class Attention(nn.Module):
    """Head counts are read off the tensors, so the same code runs on a tensor-parallel share of the heads."""

    def __init__(
        self, dim: int, n_heads: int, n_kv_heads: int, head_dim: int, qk_norm_eps: float | None = None
    ) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.wq = nn.Linear(dim, n_heads * head_dim, bias=False)
        self.wk = nn.Linear(dim, n_kv_heads * head_dim, bias=False)
        self.wv = nn.Linear(dim, n_kv_heads * head_dim, bias=False)
        self.wo = nn.Linear(n_heads * head_dim, dim, bias=False)
        self.q_norm = RMSNorm(head_dim, qk_norm_eps) if qk_norm_eps else nn.Identity()
        self.k_norm = RMSNorm(head_dim, qk_norm_eps) if qk_norm_eps else nn.Identity()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.wq, self.wk, self.wv))
        q = rotate(self.q_norm(q), context.cos, context.sin)
        k = rotate(self.k_norm(k), context.cos, context.sin)
        if context.cache is not None:
            k, v = context.cache.extend(self, k, v)
        return self.wo(context.attend(q, k, v).flatten(2))

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward. A causal query meets half of the keys, in two products."""
        weights = sum(linear.weight.numel() for linear in (self.wq, self.wk, self.wv, self.wo))
        return 6 * (weights + self.wq.out_features * seq_len)


class FeedForward(nn.Module):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.w1 = nn.Linear(dim, hidden_dim, bias=False)  # gate
        self.w3 = nn.Linear(dim, hidden_dim, bias=False)  # up
        self.w2 = nn.Linear(hidden_dim, dim, bias=False)  # down

    def forward(self, x: Tensor, context: object = None) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class AuxiliaryLossRouter(Router):
    """Softmax scores, with the loss `coefficient * n_experts * sum(load * mean score)` of Switch Transformer.

    The load, in choices per token, is that of the step before. The loss is then a plain sum over tokens, whose gradient
    any pipeline stage can add by itself.
    """

    excess_load: Tensor

    def __init__(self, dim: int, n_experts: int, top_k: int, normalise: bool, coefficient: float) -> None:
        super().__init__(dim, n_experts, top_k, normalise)
        self.coefficient = coefficient
        # Scores add up to one, so the even part of the load has no gradient.
        self.register_buffer("excess_load", torch.zeros(n_experts))

    def add_auxiliary_gradient(self, gradient: Tensor, sample_weights: Tensor) -> Tensor:
        return gradient + sample_weights[:, None, None] * (self.coefficient * self.n_experts * self.excess_load)

    def rebalance(self, counts: Tensor) -> None:
        total = counts.sum()
        self.excess_load.copy_(self.top_k * (counts - total / self.n_experts) / total.clamp(min=1))


@dataclass
class Qwen3Args(MixtureArgs):
    norm_eps: float = 1e-6
    rope_theta: float = 1_000_000.0
    rope_scaling: YarnScaling | None = None
    aux_loss_weight: float = 1e-3
    """Of the balancing loss, which is a mean over the layers."""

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
        super().__init__(args, blocks, YarnRotary(args.head_dim, args.rope_theta, args.rope_scaling))


FLAVORS = {
    "debugmodel": Qwen3Args(
        n_layers=8,
        n_kv_heads=8,
        head_dim=128,
        ffn_dim=3072,
        tie_embeddings=True,
    ),
    "debugmodel_moe": Qwen3Args(
        n_layers=8,
        n_kv_heads=8,
        head_dim=128,
        ffn_dim=3072,
        n_experts=64,
        top_k=8,
        expert_dim=768,
    ),
    "tiny": Qwen3Args(
        dim=128,
        n_layers=4,
        n_heads=4,
        n_kv_heads=2,
        tie_embeddings=True,
    ),
    "tiny_moe": Qwen3Args(
        dim=128,
        n_layers=4,
        n_heads=4,
        n_kv_heads=2,
        n_experts=8,
        expert_dim=192,
        aux_loss_weight=0.01,
    ),
    "0.6B": Qwen3Args(
        dim=1024,
        n_layers=28,
        n_kv_heads=8,
        head_dim=128,
        ffn_dim=3072,
        vocab_size=151936,
        tie_embeddings=True,
    ),
    "1.7B": Qwen3Args(
        dim=2048,
        n_layers=28,
        n_kv_heads=8,
        head_dim=128,
        ffn_dim=6144,
        vocab_size=151936,
        tie_embeddings=True,
    ),
    "4B": Qwen3Args(
        dim=2560,
        n_layers=36,
        n_heads=32,
        n_kv_heads=8,
        head_dim=128,
        ffn_dim=9728,
        vocab_size=151936,
        tie_embeddings=True,
    ),
    "8B": Qwen3Args(
        dim=4096,
        n_layers=36,
        n_heads=32,
        n_kv_heads=8,
        head_dim=128,
        ffn_dim=12288,
        vocab_size=151936,
    ),
    "14B": Qwen3Args(
        dim=5120,
        n_layers=40,
        n_heads=40,
        n_kv_heads=8,
        head_dim=128,
        ffn_dim=17408,
        vocab_size=151936,
    ),
    "32B": Qwen3Args(
        dim=5120,
        n_layers=64,
        n_heads=64,
        n_kv_heads=8,
        head_dim=128,
        ffn_dim=25600,
        vocab_size=151936,
    ),
    "30B-A3B": Qwen3Args(
        dim=2048,
        n_layers=48,
        n_heads=32,
        n_kv_heads=4,
        head_dim=128,
        vocab_size=151936,
        n_experts=128,
        top_k=8,
        expert_dim=768,
    ),
    "235B-A22B": Qwen3Args(
        dim=4096,
        n_layers=94,
        n_heads=64,
        n_kv_heads=4,
        head_dim=128,
        vocab_size=151936,
        n_experts=128,
        top_k=8,
        expert_dim=1536,
    ),
}
SPEC = TrainSpec(
    model_cls=Qwen3,
    model_args=FLAVORS,
    state_dict_adapter=get_train_spec("qwen3").state_dict_adapter,
)
register_train_spec("qwen3", SPEC)


# The training loop


class Trainer:
    """Builds the run that a config describes, resumes it if it has checkpoints, and trains it.

    `Trainer(config).train()` is all that a script needs, in one process or under torchrun.
    """

    def __init__(self, config: JobConfig, callbacks: Sequence[Callback] = (), spec: TrainSpec | None = None) -> None:
        self.stored_config = config.model_copy(deep=True)  # Without the plugins' changes, which a rerun makes again.
        self.step = 0  # Steps done; during a step, the number of that step.
        self.tokens = 0  # Tokens in those steps, over all ranks.
        self.stop_reason: str | None = None  # Set on all ranks alike, it ends the loop after the current step.
        self._resources, self._closed = ExitStack(), False
        try:
            draft = self._plan(spec)
            self._build(draft)
            self._attach(callbacks)
            loaded = self.checkpointer.restore(self) | hub.import_weights(self)
            assembly.fill_weights(draft, self.model_parts, self.device, loaded)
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
        seed_step(training.seed, self.step, self.parallel_dims.rank, self.device)

        with self.stopwatch("data"):
            share = take_share(batches, batch_size, self.parallel_dims.size("batch"))
        with self.stopwatch("compute"):
            loss, max_rank_loss = self.runner.accumulate(share)
            self.gradients.finish()
            lr = float(next(iter(self.optimizers)).param_groups[0]["lr"])
            result = StepResult(loss, self.gradients.norm(), max_rank_loss, lr)
            self.call("before_update", result)
        with self.stopwatch("optimizer"):
            if not result.skipped:
                self.gradients.clip(result.grad_norm, training.max_norm)
                self.optimizers.step()
            self.lr_schedulers.step()
            self.optimizers.zero_grad()

        self.tokens += batch_size * training.seq_len
        return result

    def call(self, hook: str, *arguments: Any) -> None:
        """Run one hook of every callback."""
        for callback in self.callbacks:
            getattr(callback, hook)(self, *arguments)

    def close(self) -> None:
        """Release the run's folder, files and threads. `train` does so itself."""
        self._closed = True
        self._resources.close()

    def _plan(self, spec: TrainSpec | None) -> assembly.Draft:
        """Settle and check everything that needs no other rank, so that a mistake keeps none waiting."""
        refuse_lacking(self.stored_config)
        require_pinned(self.stored_config)
        layout = wanted_layout(self.stored_config.parallelism, world.size())
        self.parallel_dims = ParallelDims(**layout._asdict(), rank=world.rank())
        settle_config(self.stored_config, self.parallel_dims.size("batch"))
        draft = assembly.draft_model(self.stored_config, spec)
        self.config, self.spec, self.plugins = draft.config, draft.spec, draft.plugins
        self.tokenizer, self.model_args = draft.tokenizer, draft.model_args
        self.blueprint = draft.blueprint  # Unsplit, on the meta device.
        self.config.training.settle(self.parallel_dims.size("batch"))  # A plugin may have given the length in tokens.
        assembly.check_settings(self.spec, self.blueprint, self.config)
        assembly.layout_rules(self.spec, self.blueprint, self.model_args, self.config).check(layout, world.size())
        hub.check_import(self.config, self.spec, self.model_args, self.blueprint)
        return draft

    def _build(self, draft: assembly.Draft) -> None:
        """Join the other ranks and build each part of the run through the spec."""
        config, spec, dims = self.config, self.spec, self.parallel_dims
        self.device = world.join(config)
        dims.connect(self.device, compute_dtype(config.training.mixed_precision_param, self.device))
        self.run_folder = RunFolder(config, dims)
        self._resources.callback(self.run_folder.close)

        for_data = assembly.with_vocabulary(config, self.model_args)
        self.dataloader = spec.build_dataloader_fn(
            dp_world_size=dims.size("batch"), dp_rank=dims.index("batch"), tokenizer=self.tokenizer, job_config=for_data
        )
        world.wait_for_all()  # Preparing data may take longer than any collective would wait.

        self.runner = assembly.build_runner(draft, dims)
        self.model_parts = self.runner.parts
        self.gradients = Gradients(self.model_parts, self.blueprint, dims)
        self.optimizers = spec.build_optimizers_fn(self.model_parts, config.optimizer, dims)
        self.lr_schedulers = spec.build_lr_schedulers_fn(self.optimizers, config.lr_scheduler, config.training.steps)

        self.stopwatch = Stopwatch(self.device)
        self.metrics = (spec.build_metrics_processor_fn or build_metrics_processor)(config, dims, self.model_args)
        self._resources.callback(self.metrics.close)
        self.validator = assembly.build_validator(spec, for_data, self.tokenizer, self.runner, self.metrics)
        world.wait_for_all()

    def _attach(self, own_callbacks: Sequence[Callback]) -> None:
        """Guards come first, so that others see a skipped step; the checkpoint last, so that it saves their state."""
        self.checkpointer = Checkpointer(self.config, self.parallel_dims)
        self.callbacks: list[Callback] = [
            *build_fault_callbacks(self.config),
            *balancing_callbacks(self.blueprint),
            Provenance(),
            *plugin_callbacks(self.plugins, self),
            *own_callbacks,
            *build_metrics_callbacks(self.config),
            *([Validation(self.validator)] if self.validator else []),
            GarbageCollection(self.config.training.gc_freq),
            self.checkpointer,
        ]
        for callback in self.callbacks:
            self._resources.callback(callback.close)


if __name__ == "__main__":
    run_recipe(CONFIG, Trainer, __file__)

# What this file held when it was ejected, for `eject --check`. Leave these lines as they are.
# eject-format 1
# d51a99cf566d import math
# 59c5ade305ab import Callable
# f48a95373064 import Iterable
# d575ba43aaeb import Iterator
# 5fdc4bb546b0 import Sequence
# 55c1f0188049 import ExitStack
# 1d254d8201a9 import closing
# 90bbbc64f43b import dataclass
# 230bb43636cd import Any
# d97e3ee87b61 import ClassVar
# 4ae3ba85c627 import torch
# 890642cd1948 import F
# 425984082cb5 import Tensor
# 238faf5af7e4 import nn
# 019dc1925af7 import assembly
# a7195a11ed32 import get_train_spec
# 84c32df3520c import hub
# 29c0b2a0d757 import register_train_spec
# 87047b1d5d5e import Callback
# 96e067e08670 import StepResult
# e7b59dbe9743 import Checkpointer
# 10e742eb5d51 import RunFolder
# ecf4604060bb import settle_config
# bc114425e752 import run_recipe
# 21b332ec7288 import JobConfig
# 57a0a1f82259 import refuse_lacking
# e43437140052 import RunError
# 0d8eb9a4b4bb import build_fault_callbacks
# 021123695811 import GarbageCollection
# 4aedf68c9102 import compute_dtype
# 78be12b6f9f0 import seed_step
# 4d46b2c6c70a import Stopwatch
# b1d2a24762e9 import build_metrics_callbacks
# 6e1bb580dddc import build_metrics_processor
# 11446cb31fa0 import MixtureOfExperts
# 64fd9a63b70a import Sharding
# 5dfe30a77eda import KVCache
# 2b72c13bb076 import Masking
# c67e8bd14805 import Router
# 9c4f48ae212e import world
# c9e360b8437a import ParallelDims
# 59d39707874c import balancing_callbacks
# fdbe52cb8298 import Gradients
# 12047c7e0b8e import wanted_layout
# 9163d88da358 import plugin_callbacks
# a4b3754131b9 import Batch
# f1b7d1b2bc7d import Provenance
# 9ef4133a902f import require_pinned
# ae7b7a1af5b5 import take_share
# 2953db479578 import Validation
# 615d433d191d import TrainSpec
# 3bbe21edf058 CONFIG
# 03f2289f560a Rotary
# be2b4684c6bf Rotary.__init__
# 516b0a57c58f Rotary.forward
# 51f783c44590 rotate
# 8193c7b800b5 RMSNorm
# b46e0addd0fd RMSNorm.forward
# aa627c2709f4 _FewPasses
# 8cf26f291c44 _FewPasses.forward
# 678d06f1fd67 _FewPasses.backward
# d8a451c3bdc5 Context
# 492b4dd5da54 DecoderArgs
# 0bed602bbdf1 DecoderArgs.complete
# 55e89413e264 Block
# fe0dc264114c Block.__init__
# 4680da3a9146 Block.forward
# 4dde014f77f8 Decoder
# 8668e49098d9 Decoder.__init__
# f93bf45ffa4f Decoder.init_weights
# 47e5a6ac7a3b Decoder.embed
# 10bccd27eb38 Decoder.head
# f60c57025636 Decoder.forward
# bddd23bd5567 MixtureArgs
# 4c65a5c3fb4f MixtureArgs.complete
# 108c6652937e MixtureArgs.require_not_negative
# ab2bf306395b MixtureDecoder
# babc00a49ef3 MixtureDecoder.init_weights
# a1e4320be754 YarnScaling
# 265dd4eeecc3 YarnScaling.__post_init__
# 573c18e35224 YarnScaling.gain
# 006fd3147976 YarnRotary
# e7f1677a3cd3 YarnRotary.__init__
# 6cd43fa08ec1 YarnRotary.forward
# 5c475772b5e4 _Ramp
# 027ce1543f49 _Ramp.__call__
# 73953bb434e8 Attention
# a1dc223646db Attention.__init__
# 575d2b10d59a Attention.forward
# 4bd4554cfd7d Attention.flops_per_token
# abbdef93f992 FeedForward
# 0b8054892004 FeedForward.__init__
# 34562c63a760 FeedForward.forward
# 9d574a952cb6 AuxiliaryLossRouter
# 4c88a19daf72 AuxiliaryLossRouter.__init__
# 8e3f539a5079 AuxiliaryLossRouter.add_auxiliary_gradient
# 836f474ca73e AuxiliaryLossRouter.rebalance
# 24ba3b7bf533 Qwen3Args
# 42932046b8fd Qwen3Args.complete
# 76422742147d _feed_forward
# ab8454583bc9 Qwen3
# cb996042a3b1 Qwen3.__init__
# 9f0e34e193a1 FLAVORS
# 8a791c6a303f SPEC
# 98d9e528945c register_train_spec
# 4f86f56c17d0 Trainer
# 037f4d960a83 Trainer.__init__
# 79f74acb0746 Trainer.train
# fe7d5dbec8be Trainer.train_step
# 22131b1dddd0 Trainer.call
# 5bac74572893 Trainer.close
# 35caa2ae5cd1 Trainer._plan
# 0824be3c2540 Trainer._build
# 24984d150de7 Trainer._attach
# eda16820123a if __name__ == '__main__'
