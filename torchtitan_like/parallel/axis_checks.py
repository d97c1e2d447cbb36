"""What a model and a config need for each axis: tensor, context, pipeline and expert parallel."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from torch import nn

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.contract import offered, own_objection
from torchtitan_like.model.ends import check_forward, token_shape
from torchtitan_like.model.info import ModelInfo, accepts, blocks_of, find_module, maskings_of, mixtures_of, sharding_of
from torchtitan_like.model.ported import is_cut_by_name
from torchtitan_like.nn import Sharding
from torchtitan_like.parallel.checks import ModelToSplit
from torchtitan_like.parallel.pipeline_rules import (
    count_stages,
    is_interleaved,
    is_v_shaped,
    least_microbatches,
    plan_microbatches,
)
from torchtitan_like.runtime.layouts import KEYS, Layout, divisors

ADD_SHARDING = (
    "has no `sharding`. Give it `embed` and `head` methods that its `forward` calls, and "
    "`sharding = Sharding(column=..., row=...)` (see docs/contract.md); without them it trains under FSDP"
)


class AxisRules(ModelToSplit):
    """The rules for one axis at a time. Their methods yield the end of a message that begins `parallelism.KEY = 2`."""

    def problems(self, layout: Layout) -> Iterator[str]:
        """Yields the first problem of each axis."""
        axes = {"tp": self._tensor, "cp": self._context, "pp": self._pipeline, "ep": self._expert}
        for axis, problems in axes.items():
            if (degree := getattr(layout, axis)) > 1:
                own = own_objection(self.model, KEYS[axis], degree, self.config.training.lengths[-1])
                if problem := f", but {own}" if own else next(problems(layout), None):
                    yield f"parallelism.{KEYS[axis]} = {degree}{problem}"

    def check_stages(self, layout: Layout) -> None:
        """Refuses a model or a batch that cannot be cut for the layout's pipeline."""
        if problem := next(self._pipeline(layout), None):
            raise ConfigError(f"parallelism.{KEYS['pp']} = {layout.pp}{problem}")

    def _table(self, *fields: str) -> Iterator[str]:
        """Yields the faults in the model's `sharding`."""
        name, sharding = type(self.model).__name__, sharding_of(self.model)
        if sharding is None or not (offered(self.model, "embed") and offered(self.model, "head")):
            yield f", but {name} {ADD_SHARDING}"
            return
        for part in ("blocks", "embedding", "output", *fields):
            entries = getattr(sharding, part)
            for entry in [entries] if isinstance(entries, str) else entries:
                if find_module(self.model, entry) is None:
                    yield f", but {name}.sharding.{part} names {entry!r}, which the model does not have"

    def _tensor(self, layout: Layout) -> Iterator[str]:
        if not self.own_parallelize:
            yield from self._table("towers", "later_blocks")
            faults = _region_faults(self.info, self.info.sharding or Sharding())
            yield from (f", but {type(self.model).__name__}.sharding{fault}" for fault in faults)
        if sharding := sharding_of(self.model):
            args = self.model_args
            read: Any = args.get if isinstance(args, Mapping) else partial(getattr, args)
            counts = {name: read(name, None) for name in sharding.divisible}
            for name in (name for name, count in counts.items() if not isinstance(count, int)):
                yield f", but sharding.divisible names {name!r}, which is not a whole number among the model's args"
            for name, count in counts.items():
                if count % layout.tp:
                    fits = [str(d) for d in divisors(count) if all(other % d == 0 for other in counts.values())]
                    yield f" does not divide the model's {name} = {count}; use {' or '.join(fits)}"
        for seq_len in (each for each in self.config.training.lengths if each % (layout.tp * layout.cp)):
            yield f" splits the sequence, so training.seq_len = {seq_len} must be a multiple of {layout.tp * layout.cp}"
        if not self.own_parallelize:
            yield from self._repeated_losses(tuple(f"{name}." for name in self.info.whole_sequence))
            if objection := self.probes.objection("tensor_parallel"):
                yield f", but {objection}"

    def _repeated_losses(self, whole: tuple[str, ...] = ()) -> Iterator[str]:
        """Each token must reach an `AuxiliaryLoss` on one rank only."""
        blocks = tuple(f"{name}." for name in self.info.blocks | self.info.later_blocks)
        for name in self.info.auxiliary_losses:
            if name.startswith(whole) or not name.startswith(blocks):
                yield (
                    f", but several ranks would add {name} for the same tokens; move it into a block, "
                    "outside the modules that get the whole sequence"
                )

    def _context(self, layout: Layout) -> Iterator[str]:
        name, sharding = type(self.model).__name__, sharding_of(self.model)
        if sharding is None and not offered(self.model, "objection"):  # With that, it has been asked and agrees.
            yield f", but {name} {ADD_SHARDING}"
        elif sharding and not sharding.context_parallel:
            yield f", but {name} mixes positions outside attention (its sharding says context_parallel=False)"
        if not accepts(self.model, "positions") or not maskings_of(self.model):
            yield f" needs {name}.forward to take `positions`, and to attend through torchtitan_like.nn.Masking"
        for seq_len in (each for each in self.config.training.lengths if each % (2 * layout.cp)):
            chunks = 2 * layout.cp
            yield f" cuts a sequence into {chunks} chunks; training.seq_len = {seq_len} must be a multiple of {chunks}"
        yield from self._repeated_losses()
        if objection := self.probes.objection("context_parallel", self.config.data.document_masking):
            yield f", but {objection}"

    def _pipeline(self, layout: Layout) -> Iterator[str]:
        if not self.can_pipeline:
            yield ", but the spec's pipelining_fn is None"
        if self.own_pipeline:
            return
        if not (by_name := is_cut_by_name(self.model)):
            yield from self._table("before", "after", "towers", "later_blocks")
        elif self.info.last_stage_with_ties != self.info.last_stage:
            yield f", but {self.info.name} ties its head to its embedding, and {ADD_SHARDING}"
        yield from self._unplaced_parameters()
        config, n_layers = self.config.parallelism, len(blocks_of(self.model))
        by_hand, schedule = config.pipeline_parallel_stage_layers, config.pipeline_parallel_schedule
        stages = count_stages(config, layout.pp)
        if by_hand and sum(by_hand) != n_layers:
            yield f": pipeline_parallel_stage_layers adds up to {sum(by_hand)}, but the model has {n_layers} layers"
        fixed = layout.pp * (2 if is_v_shaped(schedule) else 1)
        if stages % layout.pp or (stages != fixed and not is_interleaved(config)):
            wanted = f"a multiple of {layout.pp}" if is_interleaved(config) else fixed
            yield f" with {schedule} needs {wanted} entries in pipeline_parallel_stage_layers, not {stages}"
        if not by_hand and stages > n_layers + 2:
            yield f" with {schedule} makes {stages} stages, too many for {n_layers} layers, an embedding and a head"
        size, number = plan_microbatches(self.config, layout.dp_replicate * layout.dp_shard, layout.pp)
        if size > self.config.training.local_batch_size:
            yield f": pipeline_parallel_microbatch_size = {size} is more than training.local_batch_size; lower it"
        if number < (needed := least_microbatches(schedule, layout.pp)):
            least = needed * size * layout.dp_replicate * layout.dp_shard
            yield f" needs {needed} microbatches and would get {number}; raise training.global_batch_size to {least}"
        if is_v_shaped(schedule) and self._ends_share_weights():
            yield f" with {schedule} would put two copies of the embedding on one rank; use InterleavedZeroBubble"
        if self._forward_fault:
            yield f": {self._forward_fault}"
        if (holds := self.probes.trait("pipeline_parallel").holds) is False or (by_name and not holds):
            yield f", but {self.probes.objection('pipeline_parallel')}"

    def _ends_share_weights(self) -> bool:
        first, last = (
            {weight for name in names for weight in self.model.get_submodule(name).parameters()}
            for names in (self.info.first_stage, self.info.last_stage)
        )
        return bool(first & last)

    @cached_property
    def _forward_fault(self) -> str | None:
        try:
            check_forward(self.model, token_shape(self.model))
        except ConfigError as error:
            return str(error)
        return None

    def _unplaced_parameters(self) -> Iterator[str]:
        sharding = sharding_of(self.model) or Sharding()
        homes = (sharding.blocks, *self.info.first_stage, *self.info.last_stage)
        blocks: dict[nn.Parameter, str] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if not name.startswith(tuple(f"{home}." for home in homes)) and name not in self.info.image_encoder:
                yield f", but no stage would own {name}; name its module in sharding.before or sharding.after"
            if name.startswith(f"{sharding.blocks}."):
                block = name.removeprefix(f"{sharding.blocks}.").split(".")[0]
                if blocks.setdefault(parameter, block) != block:
                    yield f", but blocks share {name}, and only the embedding and the head can share across stages"

    def _expert(self, layout: Layout) -> Iterator[str]:
        counts = [mixture.n_experts for mixture in mixtures_of(self.model)]
        if not counts and not self.own_parallelize:
            yield ", but the model has no experts"
        if counts and (count := math.gcd(*counts)) % layout.ep:
            yield f" does not divide the model's {count} experts; use {' or '.join(map(str, divisors(count)))}"


def _region_faults(info: ModelInfo, sharding: Sharding) -> Iterator[str]:
    """A column-parallel linear needs a row-parallel one after it, in a submodule of the block that holds both."""
    model, regions = info.model, tuple(f"{name}." for name in info.regions)
    if not isinstance(find_module(model, sharding.embedding), nn.Embedding):
        yield ".embedding must name an nn.Embedding"
    if not isinstance(find_module(model, sharding.output), nn.Linear):
        yield ".output must name an nn.Linear"
    for entry in sharding.whole_sequence:
        whole = [f"{name}." for name in info.in_blocks([entry]) if name not in info.regions]  # Blocks may differ.
        if not whole or any(name.startswith(r) or r.startswith(name) for name in whole for r in regions):
            yield f".whole_sequence names {entry!r}, which must be a module of a block that is not split"
    for name in info.per_head:
        if not name.startswith(regions):
            yield f".per_head names {name}, which is in no module that holds a linear of .row"
    for block in (info.blocks | info.later_blocks).values():
        columns = [name for name in sharding.column if find_module(block, name) is not None]
        own = {name.rpartition(".")[0] for name in sharding.row if find_module(block, name) is not None}
        if not info.regions or "" in own:
            yield ".row must name linears inside submodules of a block, such as attention.wo"
        for name in columns:
            if not any(name.startswith(f"{region}.") for region in own):
                yield f".column names {name!r}, but .row names no linear of the same submodule"
        for region in own:
            if not any(name.startswith(f"{region}.") for name in columns):
                yield f".row names a linear of {region!r}, but .column names none"
