"""The default `pipelining_fn`, on torch's schedules."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.flops import flops_per_token
from torchtitan_like.model.info import Absent, blocks_of, sharding_of
from torchtitan_like.nn import Sharding
from torchtitan_like.parallel.fsdp import fsdp_modules
from torchtitan_like.parallel.rules import balance, count_stages, is_interleaved, plan_microbatches
from torchtitan_like.parallel.stage import Stage
from torchtitan_like.protocols import LossFunction, ParallelizeFn
from torchtitan_like.runtime.dims import ParallelDims


@dataclass
class Pipeline:
    """A torch schedule whose every stage gets the tokens, and whose last stage computes the loss by itself."""

    schedule: Any
    rows: int
    """The samples that one pass takes."""

    def step(self, *args: Tensor, **kwargs: Any) -> None:
        self.schedule.step(*args, **kwargs)

    def eval(self, *args: Tensor, **kwargs: Any) -> None:
        self.schedule.eval(*args, **kwargs)


def pipeline(
    model: nn.Module,
    parallel_dims: ParallelDims,
    job_config: JobConfig,
    device: torch.device,
    model_args: Any,
    parallelize_fn: ParallelizeFn,
    loss_fn: LossFunction,
) -> tuple[Pipeline, list[nn.Module], bool, bool]:
    """Stage i runs on pipeline rank i modulo the degree."""
    from torch.distributed import pipelining  # Slow to import, and most runs never need it.

    dims, config, seq_len = parallel_dims, job_config.parallelism, job_config.training.seq_len
    layers = stage_layers(model, job_config, dims.pp)
    size, number = plan_microbatches(job_config, dims.size("batch"), dims.pp)
    notice(f"Pipeline: {layers} layers by stage, {number} microbatches of {size}.")
    width = _hidden_width(model)
    check_forward(model, width)
    # A compiled or recomputed block is one node of the graph, which cannot give its two kinds of gradient apart.
    whole_backward = config.pipeline_parallel_schedule == "InterleavedZeroBubble" and (
        job_config.compile.enable is True or job_config.activation_checkpoint.mode != "none"
    )
    if whole_backward:
        notice("With compile or activation checkpointing, weight gradients cannot be put off to fill the bubble.")

    stages = []
    for index in range(dims.index("pp"), len(layers), dims.pp):
        part = parallelize_fn(cut_stage(model, layers, index), dims, job_config)
        dtype = dims.compute_dtype if fsdp_modules([part]) else torch.float32  # Autocast leaves the residual alone.
        first, last = index == 0, index == len(layers) - 1
        Stage(part, loss_fn, first, last, dtype)
        # Stated shapes spare a trial pass, which torch would repeat around each validation.
        tokens = torch.empty(size, seq_len // dims.cp, dtype=torch.long, device="meta")
        hidden = torch.empty(size, seq_len // dims.cp // dims.tp, width, dtype=dtype, device="meta", requires_grad=True)
        loss = torch.empty((), device="meta", requires_grad=True)
        stage = pipelining.PipelineStage(
            part,
            index,
            len(layers),
            device,
            input_args=tokens if first else hidden,
            output_args=loss if last else hidden,
            group=dims.get_mesh("pp").get_group(),
            dw_builder=(lambda: lambda: None) if whole_backward else None,
        )
        stages.append(stage)

    schedule = getattr(pipelining, f"Schedule{config.pipeline_parallel_schedule}")(
        stages if is_interleaved(config) else stages[0], number, loss_fn=lambda loss, _: loss.clone(), scale_grads=False
    )
    return Pipeline(schedule, size * number), [s.submod for s in stages], stages[0].is_first, stages[-1].is_last


def stage_layers(model: nn.Module, config: JobConfig, pp: int) -> list[int]:
    """The number of layers in each stage: as given, or balanced by FLOPs."""
    if config.parallelism.pipeline_parallel_stage_layers:
        return config.parallelism.pipeline_parallel_stage_layers
    sharding = _sharding(model)
    costs = [flops_per_token(block, None, config.training.seq_len) for block in blocks_of(model).values()]
    # The embedding does no arithmetic, but its gradient and update cost about one pass over its weights.
    embedding = _weights(model.get_submodule(sharding.embedding).parameters()) * 6 / config.training.seq_len
    head = _weights(model.get_submodule(sharding.output).parameters()) * 6
    return balance(costs, count_stages(config.parallelism, pp), embedding, head)


def cut_stage(model: nn.Module, layers: list[int], index: int) -> nn.Module:
    """A copy of the model with the same names, in which other stages' modules hold nothing."""
    sharding, start = _sharding(model), sum(layers[:index])
    blocks = list(blocks_of(model))
    first, last = {sharding.embedding, *sharding.before}, {sharding.output, *sharding.after}
    keep = set(blocks[start : start + layers[index]])
    keep |= first if index == 0 else set()
    if index == len(layers) - 1:  # Keeping a tied embedding too gives the shared weight one name on both stages.
        tied = set(model.get_submodule(sharding.output).parameters())
        keep |= last | {name for name in first if tied & set(model.get_submodule(name).parameters())}
    absent = {id(model.get_submodule(name)): Absent() for name in {*blocks, *first, *last} - keep}
    return copy.deepcopy(model, absent)


def check_forward(model: nn.Module, width: int) -> None:
    """Every stage runs `forward`, so anything it does to the hidden state itself would be done once in each.

    It is tried on the meta device, as a middle stage whose blocks only note what they are given.
    """
    blocks = list(blocks_of(model))
    part = cut_stage(model, [0, 0, len(blocks)], 1)
    states = [torch.empty(1, 2, width, device="meta", requires_grad=True)]

    def receive(name: str, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        others = [value for other in (*args, *kwargs.values()) for value in _members(other)]
        if hidden is not states[-1] or any(getattr(other, "requires_grad", False) for other in others):
            raise ConfigError(
                f"pipeline parallel needs {type(model).__name__}.forward to hand the hidden state on untouched and "
                f"once, but {name} gets more or something else; move that work into embed, a block or head"
            )
        states.append(hidden.clone())
        return states[-1]

    for name in blocks:
        vars(part.get_submodule(name))["forward"] = partial(receive, name)
    vars(part).update(embed=lambda *args, **kwargs: states[0], head=partial(receive, "head"))
    with torch.enable_grad():
        part(torch.zeros(1, 2, dtype=torch.long, device="meta"))


def _members(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value, *getattr(value, "__dict__", {}).values()]


def _sharding(model: nn.Module) -> Sharding:
    sharding = sharding_of(model)
    if sharding is None:
        raise ValueError(f"pipeline parallel needs {type(model).__name__}.sharding; see docs/parallelism.md")
    return sharding


def _weights(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _hidden_width(model: nn.Module) -> int:
    """The last dimension of what `embed` gives, found on the meta device."""
    part = cut_stage(model, [0, len(blocks_of(model))], 0)
    vars(part)["head"] = lambda hidden: hidden
    return part(torch.zeros(1, 2, dtype=torch.long, device="meta")).shape[-1]
