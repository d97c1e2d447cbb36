"""A model under one layout, as numbers: its units with their traces and weights, and which rank has which."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import nn

from torchtitan_like.config import JobConfig
from torchtitan_like.model.flops import flops_per_token
from torchtitan_like.model.info import blocks_of, has_head
from torchtitan_like.optim.groups import parameter_groups
from torchtitan_like.parallel.expert import mixtures_of
from torchtitan_like.parallel.fsdp import uses_fsdp
from torchtitan_like.parallel.pipeline import stage_layers
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.tools.plan.job import Job
from torchtitan_like.tools.plan.trace import EMBED, HEAD, Pass, Trace, block_kinds, one_of_each_kind, trace


class Weights(NamedTuple):
    """Elements on one rank: `whole` and `trained` while FSDP has them gathered, and the rest between uses."""

    whole: float = 0
    trained: float = 0
    experts: float = 0
    shard: float = 0
    trained_shard: float = 0
    optimizer: float = 0


@dataclass(frozen=True, eq=False)
class Unit:
    """The embedding, one kind of block, or the head with the loss."""

    name: str
    forward: Pass
    backward: Pass
    weights: Weights
    thinning: float
    """The share of the traced weights that expert parallel leaves on a rank."""
    linear_flops: float
    attention_flops: float
    routed: int
    """The experts to which each token goes."""
    expert_flops: float
    """Their part of `linear_flops`."""


class Run(NamedTuple):
    """Alike neighbours in a stage."""

    unit: Unit
    recompute: str
    repeats: int


class Setting(NamedTuple):
    """What is left to choose once the layout is given."""

    rows: int
    microbatches: int
    recompute: str
    every: int | str
    schedule: str
    layers: tuple[int, ...]


class Anatomy:
    """What all layouts of a job share. Traces are made when first needed."""

    def __init__(self, job: Job) -> None:
        self.job, self.model, self.config = job, job.draft.blueprint, job.draft.config
        self.kinds = block_kinds(self.model)
        self.short = one_of_each_kind(self.model)
        self.chunks_loss = has_head(self.model)
        self.trace = cache(self._trace)
        self.units = cache(self._units)
        self.experts = {p for mixture in mixtures_of(self.model) for p in mixture.experts.parameters()}
        groups = parameter_groups([self.model], self.config.optimizer, ParallelDims())
        self.states = {p: 2 if "Adam" in g["name"] else bool(g["momentum"]) for g in groups for p in g["params"]}
        self._layers: dict[int, tuple[int, ...]] = {}

    def layers(self, config: JobConfig, pp: int, stages: int) -> tuple[int, ...]:
        if stages not in self._layers:
            self._layers[stages] = tuple(stage_layers(self.model, config, pp)) if pp > 1 else (len(self.kinds),)
        return self._layers[stages]

    @cached_property
    def members(self) -> dict[str, dict[str, nn.Parameter]]:
        """Each unit's parameters. One that the embedding and the head share is in both."""
        members: dict[str, dict[str, nn.Parameter]] = {EMBED: {}, HEAD: {}}
        for kind in set(self.kinds.values()):
            members[kind] = dict(self.model.get_submodule(kind).named_parameters(prefix=kind))
        inside = tuple(f"{name}." for name in self.kinds)
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if not name.startswith(inside):
                owner = self.model.get_submodule(name.rpartition(".")[0])
                members[EMBED if isinstance(owner, nn.Embedding) else HEAD][name] = parameter
        return members

    @cached_property
    def work(self) -> dict[str, tuple[float, float, int, float]]:
        """For one token in each unit: the last four fields of `Unit`."""
        seq_len, blocks = self.config.training.seq_len, blocks_of(self.model)
        work: dict[str, tuple[float, float, int, float]] = {EMBED: (0, 0, 0, 0)}
        for kind in set(self.kinds.values()):
            linear, total = (flops_per_token(blocks[kind], None, length) for length in (0, seq_len))
            mixtures = mixtures_of(blocks[kind])
            weights = sum(p.numel() / len(p) * m.router.top_k for m in mixtures for p in m.experts.parameters())
            work[kind] = linear, total - linear, sum(m.router.top_k for m in mixtures), 6 * weights
        in_blocks = sum(sum(work[kind][:2]) for kind in self.kinds.values())
        return work | {HEAD: (max(0, flops_per_token(self.model, None, seq_len) - in_blocks), 0, 0, 0)}

    def _trace(self, tp: int, cp: int, autocast: bool) -> Trace:
        return trace(self.job, self.short, tp, cp, autocast)

    def _units(self, tp: int, cp: int, ep: int, fsdp: int, autocast: bool) -> tuple[dict[str, Unit], Weights]:
        """Also the weights that the embedding and the head share."""
        traced = self.trace(tp, cp, autocast)

        def weigh(names: Iterable[tuple[str, nn.Parameter]]) -> Weights:
            each = []
            for name, p in names:
                is_split, trains = p in self.experts and ep > 1, p.requires_grad
                shape, ranks = list(traced.shapes[name]) or [1], fsdp * tp // ep if is_split else fsdp
                shape[0] //= ep if is_split else 1
                if not (p in self.experts and shape[1] % ranks == 0):  # FSDP pads every rank to the same rows.
                    shape[0] += -shape[0] % ranks
                whole = math.prod(shape)
                shard = whole / ranks
                each.append(
                    (whole, whole * trains, whole * is_split, shard, shard * trains, shard * self.states.get(p, 0))
                )
            return Weights(*map(sum, zip(*each, strict=True)))

        units = {}
        for name, members in self.members.items():
            weights = weigh(members.items())
            sizes = [(traced.shapes[member].numel(), p in self.experts) for member, p in members.items()]
            thinning = sum(size / ep**split for size, split in sizes) / sum(size for size, _ in sizes) if sizes else 1
            forward, backward = traced.passes[name, "forward"], traced.passes[name, "backward"]
            units[name] = Unit(name, forward, backward, weights, thinning, *self.work[name])
        embedded = set(self.members[EMBED].values())
        return units, weigh((name, p) for name, p in self.members[HEAD].items() if p in embedded)


class Split:
    def __init__(self, anatomy: Anatomy, layout: Layout) -> None:
        self.anatomy, self.job, self.config = anatomy, anatomy.job, anatomy.config
        self.dims = dims = ParallelDims(**layout._asdict())
        self.sharded = uses_fsdp(dims, self.config)
        policy = self.config.parallelism.fsdp_reshard_after_forward
        self.reshards = self.sharded and (policy == "always" or (policy == "default" and dims.pp == 1))
        autocast = not self.sharded and self.job.dtype != torch.float32
        self.units, self.tied = anatomy.units(dims.tp, dims.cp, dims.ep, dims.size("fsdp"), autocast)
        self.hidden = anatomy.trace(dims.tp, dims.cp, autocast).hidden
        self.tokens_per_row = self.config.training.seq_len // dims.cp

    def ranks(self, setting: Setting) -> dict[int, list[list[Run]]]:
        """The stages of each pipeline rank, but for one like an earlier rank, which has more in flight."""
        plans = _ranks(
            tuple(self.anatomy.kinds.values()), setting.layers, self.dims.pp, setting.recompute, setting.every
        )
        return {
            rank: [[Run(self.units[name], *rest) for name, *rest in stage] for stage in stages]
            for stages, rank in plans.items()
        }

    def weights(self, stages: list[list[Run]]) -> Weights:
        terms = [[value * run.repeats for value in run.unit.weights] for stage in stages for run in stage]
        if self.dims.pp == 1:
            terms.append([-value for value in self.tied])
        return Weights(*map(sum, zip(*terms, strict=True)))


@cache
def _ranks(kinds: tuple[str, ...], layers: tuple[int, ...], pp: int, mode: str, every: int | str) -> dict[tuple, int]:
    def recompute(index: int) -> str:
        if mode == "selective" and isinstance(every, int):
            return "full" if (index + 1) % every == 0 else "none"
        return mode

    stages = []
    for number, (start, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(layers)])):
        blocks = ((kind, recompute(index)) for index, kind in enumerate(kinds[start:end]))
        runs = [(*block, len(list(group))) for block, group in itertools.groupby(blocks)]
        stages.append(
            (*[(EMBED, "none", 1)] * (number == 0), *runs, *[(HEAD, "none", 1)] * (number == len(layers) - 1))
        )
    return {tuple(stages[rank::pp]): rank for rank in reversed(range(pp))}
