"""Finds out why a layout cannot run a model and config, before any rank waits on another."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import nn

from torchtitan_like.config import JobConfig
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import ModelInfo, mixtures_of
from torchtitan_like.model.probes import Probes
from torchtitan_like.parallel.rules import largest_batch, uses_fsdp
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.layouts import Layout, degree_problem, nearest_layouts

if TYPE_CHECKING:
    from torchtitan_like.parallel.axis_checks import AxisRules


@dataclass
class ModelToSplit:
    """What every rule reads. A spec's own `parallelize_fn` or `pipelining_fn` answers for the axes that it splits."""

    model: nn.Module
    model_args: Any
    config: JobConfig
    probes: Probes
    own_parallelize: bool = False
    own_pipeline: bool = False
    can_pipeline: bool = True

    @cached_property
    def info(self) -> ModelInfo:
        return ModelInfo(self.model)


@dataclass
class LayoutRules(ModelToSplit):
    """All that a layout must satisfy. The rules for single axes are in `axes`."""

    objective_problem: Callable[[Layout], str | None] = lambda layout: None
    teachers: Mapping[str, "LayoutRules"] = field(default_factory=dict)

    @cached_property
    def axes(self) -> "AxisRules":
        from torchtitan_like.parallel.axis_checks import AxisRules

        return AxisRules(**{each.name: getattr(self, each.name) for each in fields(ModelToSplit)})

    def problem(self, layout: Layout, world_size: int | None = None) -> str | None:
        return next(self.problems(layout, world_size), None)

    def problems(self, layout: Layout, world_size: int | None = None) -> Iterator[str]:
        """Yields the first problem of each axis, and then those of the layout as a whole."""
        if problem := degree_problem(layout, world_size or layout.world_size):
            yield problem
            return
        if max(layout.tp, layout.cp, layout.pp, layout.ep) > 1:
            yield from self.axes.problems(layout)
        if not self.own_parallelize and self._scalars and uses_fsdp(ParallelDims(*layout), self.config):
            yield f"{self._scalars[0]} is a scalar, which FSDP cannot shard; give it the shape (1,)"
        if layout.dp_replicate * layout.dp_shard * layout.cp > 1 and self._varying_block:
            yield (
                f"{self.info.name} calls {self._varying_block} only in some passes, and FSDP needs all ranks to call "
                "the same blocks; call it always, and branch inside it"
            )
        mode = self.config.activation_checkpoint.mode
        if mode != "none" and self.probes.trait("recomputable", layout.pp > 1).holds is False:
            yield f"activation_checkpoint.mode = {mode!r}, but {self.probes.objection('recomputable', layout.pp > 1)}"
        if problem := self._samples(layout) or self.objective_problem(layout):
            yield problem
        yield from self._teachers(layout)

    def _teachers(self, layout: Layout) -> Iterator[str]:
        """A teacher takes the student's layout, but balances its own stages, and need have no experts."""
        for place, rules in self.teachers.items():
            config = self.config.model_copy(deep=True)
            config.parallelism.pipeline_parallel_stage_layers, config.activation_checkpoint.mode = None, "none"
            if problem := replace(rules, config=config).problem(
                layout if mixtures_of(rules.model) else layout._replace(ep=1)
            ):
                yield f"in the teacher {place}, {problem}"

    def _samples(self, layout: Layout) -> str | None:
        training, largest = self.config.training, largest_batch(self.config)
        is_cut = layout.dp_replicate * layout.dp_shard * layout.pp > 1 or largest > training.local_batch_size
        if is_cut and self.probes.trait("separate_samples").holds is False:
            whole = f"take the batch whole, on one data rank and stage with training.local_batch_size = {largest}"
            return f"{self.probes.objection('separate_samples')}, or {whole}"
        return None

    @cached_property
    def _varying_block(self) -> str | None:
        return None if self.own_parallelize else self.probes.varying_block()

    @cached_property
    def _scalars(self) -> list[str]:
        return [name for name, parameter in self.model.named_parameters() if parameter.ndim == 0]

    def check(self, layout: Layout, world_size: int) -> None:
        if problem := self.problem(layout, world_size):
            raise ConfigError(problem + nearest_layouts(layout, world_size, lambda other: not self.problem(other)))
