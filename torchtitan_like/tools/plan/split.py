"""A model under one layout, as numbers: its segments with their traces and weights, and which rank has which."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import nn

from torchtitan_like.config import JobConfig
from torchtitan_like.config.optim import BUILT_IN
from torchtitan_like.engine.objective import build_objective
from torchtitan_like.model.flops import flops_per_token, module_flops, sparsity_of
from torchtitan_like.model.image_cost import image_cost
from torchtitan_like.model.info import ModelInfo, blocks_of, mixtures_of
from torchtitan_like.optim.groups import parameter_groups
from torchtitan_like.optim.outside.trial import state_size
from torchtitan_like.parallel.pipeline import stage_layers
from torchtitan_like.parallel.pipeline_rules import own_stages
from torchtitan_like.parallel.rules import (
    casts_alone,
    casts_weights,
    expert_shard_dim,
    keeps_casts,
    recomputation,
    reshards,
    uses_fsdp,
)
from torchtitan_like.runtime.device import kind_of
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.tools.plan.job import PlannedJob
from torchtitan_like.tools.plan.trace import EMBED, HEAD, Pass, Trace, block_kinds, one_of_each_kind, trace


class Elements(NamedTuple):
    """Elements on one rank: `whole` and `trained` while FSDP has them gathered, and the rest between uses."""

    whole: float = 0
    trained: float = 0
    experts: float = 0
    shard: float = 0
    trained_shard: float = 0
    optimizer: float = 0


@dataclass(frozen=True, eq=False)
class Segment:
    """The embedding, one kind of block, or the head with the loss."""

    name: str
    forward: Pass
    backward: Pass
    weights: Elements
    kept_share: float
    """The share of the traced weights that expert parallel leaves on a rank."""
    linear_flops: float
    attention_flops: float
    routed: int
    """The experts to which each token goes."""
    expert_flops: float
    """Their part of `linear_flops`."""


class Stretch(NamedTuple):
    """A run of neighbouring segments in a stage that are all alike."""

    segment: Segment
    recompute: str
    repeats: int
    images: float = 0
    """The bytes for each row that an image encoder keeps for the backward pass."""


class Setting(NamedTuple):
    """What is left to choose once the layout is given."""

    rows: int
    microbatches: int
    recompute: str
    """A mode of `activation_checkpoint`, or `offload`."""
    every: int | str
    schedule: str
    layers: tuple[int, ...]


class ModelCosts:
    """What all layouts of a job share. Traces are made when first needed."""

    def __init__(self, job: PlannedJob) -> None:
        self.job, self.model, self.config = job, job.run.blueprint, job.run.config
        self.kinds, self.later = block_kinds(self.model), tuple(ModelInfo(self.model).later_blocks)
        self.short = one_of_each_kind(self.model)
        self.info, self.kind, eager = ModelInfo(self.model), kind_of(job.device_type), self.config.model_copy(deep=True)
        eager.compile.enable = False
        objective = build_objective(job.run, eager, ParallelDims())
        self.chunks_loss = self.info.has_head and "head" not in objective.unchunked
        self.head_passes = len({("head", None), *((term.head, term.hidden) for term in objective.terms.values())})
        objective.compiled = self.config.compile.enable is not False and "loss" in self.config.compile.components
        self.fuses_loss = objective.is_fusable(self.kind)
        compiling = self.config.compile
        self.compiles_blocks = self.kind.is_accelerator and compiling.enable is True and "model" in compiling.components
        self.sparsity = sparsity_of(self.model)
        self.casts_weights = casts_weights(self.kind, job.dtype, self.model)
        self.trace = cache(self._trace)
        self.segments = cache(self._segments)
        self.experts = {p for mixture in mixtures_of(self.model) for p in mixture.experts.parameters()}
        groups = parameter_groups([self.model], self.config.optimizer, ParallelDims())
        size = 0.5 if self.config.optimizer.state_dtype == "bfloat16" else 1  # Of one number, against a float32.
        numbers = {p: 2 if "Adam" in g["name"] else bool(g["momentum"]) for g in groups for p in g["params"]}
        self.states = {parameter: size * count for parameter, count in numbers.items()}
        for group in (group for group in groups if group["name"] not in BUILT_IN):
            by_shape = {shape: state_size(group, shape) for shape in {p.shape for p in group["params"]}}
            self.states |= {parameter: by_shape[parameter.shape] for parameter in group["params"]}
        self._layers: dict[int, tuple[int, ...]] = {}
        self.image = image_cost(self.model)
        self.images_in_a_row = max(1, self.config.training.seq_len // self.image.tokens) if self.image.tokens else 0
        """A plan does not read the data, so it takes every row to be full of them."""

    def layers(self, config: JobConfig, pp: int, stages: int) -> tuple[int, ...]:
        if stages not in self._layers:
            self._layers[stages] = tuple(stage_layers(self.model, config, pp)) if pp > 1 else (len(self.kinds),)
        return self._layers[stages]

    @cached_property
    def members(self) -> dict[str, dict[str, nn.Parameter]]:
        """Each segment's parameters. One that the embedding and the head share is in both."""
        members: dict[str, dict[str, nn.Parameter]] = {EMBED: {}, HEAD: {}}
        for kind in {*self.kinds.values(), *self.later}:
            members[kind] = dict(self.model.get_submodule(kind).named_parameters(prefix=kind))
        inside = tuple(f"{name}." for name in (*self.kinds, *self.later))
        first = tuple(
            f"{name}." for name in (self.info.first_stage if self.info.sharding else self.info.of_type(nn.Embedding))
        )
        both = tuple(f"{name}." for name in self.info.last_stage if name in self.info.first_stage)
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if not name.startswith(inside):
                members[EMBED if name.startswith(first) or self.info.encodes_images(name) else HEAD][name] = parameter
            if name.startswith(both):
                members[HEAD][name] = parameter
        return members

    @cached_property
    def work(self) -> dict[str, tuple[float, float, int, float]]:
        """For one token in each segment: the last four fields of `Segment`."""
        seq_len, blocks = self.config.training.seq_len, blocks_of(self.model) | self.info.later_blocks
        first = (
            self.model.get_submodule(name)
            for name in self.info.first_stage
            if self.info.sharding and not self.info.encodes_images(name)
        )
        embedding = sum(module_flops(module, seq_len) for module in first)
        work: dict[str, tuple[float, float, int, float]] = {EMBED: (embedding, 0, 0, 0)}
        for kind in {*self.kinds.values(), *self.later}:
            linear, total = (flops_per_token(blocks[kind], None, length) for length in (0, seq_len))
            mixtures = mixtures_of(blocks[kind])
            weights = sum(p.numel() / len(p) * m.top_k for m in mixtures for p in m.experts.parameters())
            work[kind] = linear, total - linear, sum(m.top_k for m in mixtures), 6 * weights
        in_blocks = embedding + sum(sum(work[kind][:2]) for kind in (*self.kinds.values(), *self.later))
        return work | {HEAD: (max(0, flops_per_token(self.model, None, seq_len) - in_blocks), 0, 0, 0)}

    def _trace(self, tp: int, cp: int, autocast: bool) -> Trace:
        return trace(self.job, self.short, tp, cp, autocast)

    def _segments(self, tp: int, cp: int, ep: int, fsdp: int, autocast: bool) -> tuple[dict[str, Segment], Elements]:
        """Also the weights that the embedding and the head share."""
        traced = self.trace(tp, cp, autocast)

        def weigh(names: Iterable[tuple[str, nn.Parameter]]) -> Elements:
            each = []
            for name, p in names:
                is_split, trains = p in self.experts and ep > 1, p.requires_grad
                shape, ranks = list(traced.shapes[name]) or [1], fsdp * tp // ep if is_split else fsdp
                shape[0] //= ep if is_split else 1
                cut = expert_shard_dim(shape[0], shape[1], ranks) if p in self.experts else 0
                shape[cut] += -shape[cut] % ranks  # FSDP pads every rank to the same size.
                whole = math.prod(shape)
                shard = whole / ranks
                each.append(
                    (whole, whole * trains, whole * is_split, shard, shard * trains, shard * self.states.get(p, 0))
                )
            return Elements(*map(sum, zip(*each, strict=True)))

        segments = {}
        for name, members in self.members.items():
            weights = weigh({p: (member, p) for member, p in members.items()}.values())  # A tied weight counts once.
            sizes = [(traced.shapes[member].numel(), p in self.experts) for member, p in members.items()]
            kept_share = sum(size / ep**split for size, split in sizes) / sum(size for size, _ in sizes) if sizes else 1
            forward, backward = traced.passes[name, "forward"], traced.passes[name, "backward"]
            segments[name] = Segment(name, forward, backward, weights, kept_share, *self.work[name])
        # Each tensor- and context-parallel rank encodes all of a row's images.
        encoding = tp * cp * self.images_in_a_row * self.image.flops / self.config.training.seq_len
        segments[EMBED] = replace(segments[EMBED], linear_flops=segments[EMBED].linear_flops + encoding)
        embedded = set(self.members[EMBED].values())
        return segments, weigh({p: (name, p) for name, p in self.members[HEAD].items() if p in embedded}.values())


class Split:
    def __init__(self, costs: ModelCosts, layout: Layout) -> None:
        self.costs, self.job, self.config, self.layout = costs, costs.job, costs.config, layout
        self.dims = dims = ParallelDims(**layout._asdict())
        dims.casts_weights = costs.casts_weights
        self.sharded, self.casts_alone = uses_fsdp(dims, self.config), casts_alone(dims, self.config)
        self.has_copies = self.sharded or self.casts_alone
        """Whether the passes compute with copies of the weights in the job's precision."""
        self.reshards = (
            self.sharded and reshards(self.config.parallelism, dims.pp) and not keeps_casts(dims, self.config)
        )
        autocast = not self.has_copies and self.job.dtype != torch.float32
        self.segments, self.tied = costs.segments(dims.tp, dims.cp, dims.ep, dims.size("fsdp"), autocast)
        self.hidden = costs.trace(dims.tp, dims.cp, autocast).hidden
        self.tokens_per_row = self.config.training.seq_len // dims.cp

    def ranks(self, setting: Setting) -> dict[int, list[list[Stretch]]]:
        """Returns each pipeline rank's stages. A rank that is like an earlier one holds less, and is left out."""
        kinds, layers = (*self.costs.kinds.values(), *self.costs.later), list(setting.layers)
        layers[-1] += len(self.costs.later)
        plans = _ranks(kinds, tuple(layers), self.dims.pp, setting.recompute, setting.every, setting.schedule)
        image = self.costs.image
        kept = image.kept if setting.recompute == "none" or not self.costs.info.towers else image.kept_if_recomputed
        images = {EMBED: self.costs.images_in_a_row * (self.job.dtype.itemsize * kept + 4 * image.pixel_values)}
        return {
            rank: [
                [Stretch(self.segments[name], mode, count, images.get(name, 0)) for name, mode, count in stage]
                for stage in stages
            ]
            for stages, rank in plans.items()
        }

    def weights(self, stages: list[list[Stretch]]) -> Elements:
        terms = [[value * run.repeats for value in run.segment.weights] for stage in stages for run in stage]
        if self.dims.pp == 1:
            terms.append([-value for value in self.tied])
        return Elements(*map(sum, zip(*terms, strict=True)))


@cache
def _ranks(
    kinds: tuple[str, ...], layers: tuple[int, ...], pp: int, mode: str, every: int | str, schedule: str
) -> dict[tuple, int]:
    stages = []
    for number, (start, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(layers)])):
        blocks = ((kind, recomputation(mode, every, index)) for index, kind in enumerate(kinds[start:end]))
        runs = [(*block, len(list(group))) for block, group in itertools.groupby(blocks)]
        if number == 0:
            runs.insert(0, (EMBED, "none", 1))
        if number == len(layers) - 1:
            runs.append((HEAD, "none", 1))
        stages.append(tuple(runs))
    own = {rank: own_stages(schedule, len(stages), pp, rank) for rank in reversed(range(pp))}
    return {tuple(stages[index] for index in indices): rank for rank, indices in own.items()}
