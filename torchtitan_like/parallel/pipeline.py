"""The default `pipelining_fn`, on torch's schedules."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.model.flops import block_flops, module_flops
from torchtitan_like.model.info import ModelInfo, sharding_of, without
from torchtitan_like.model.passing import check_forward, token_shape
from torchtitan_like.model.ported import is_cut_by_name, stage_members
from torchtitan_like.nn import Sharding
from torchtitan_like.parallel.fsdp import fsdp_modules
from torchtitan_like.parallel.rules import (
    balance,
    count_stages,
    defers_weight_gradients,
    own_stages,
    plan_microbatches,
    splits_backward,
)
from torchtitan_like.parallel.stage import Stage, stage_by_name
from torchtitan_like.protocols import LossFunction, ParallelizeFn
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.torch_private import mend_older_stage


@dataclass
class Pipeline:
    """A torch schedule whose every stage gets the tokens, and whose last stage computes the loss by itself."""

    schedule: Any
    rows: int
    """The samples that one pass takes."""
    length: int = 0
    """The tokens of each that this rank gets."""
    schedule_for: Callable[[int], Any] | None = None

    def step(self, *args: Tensor, **kwargs: Any) -> None:
        self._fitting(kwargs).step(*args, **kwargs)

    def eval(self, *args: Tensor, **kwargs: Any) -> None:
        self._fitting(kwargs).eval(*args, **kwargs)

    def _fitting(self, inputs: dict[str, Any]) -> Any:
        """torch's schedule keeps its first shapes, so another length needs another one around the same parts."""
        length = inputs["tokens"].shape[1] if "tokens" in inputs else self.length
        if self.schedule_for and length != self.length:
            self.schedule, self.length = self.schedule_for(length), length
        return self.schedule


def pipeline(
    model: nn.Module,
    parallel_dims: ParallelDims,
    job_config: JobConfig,
    device: torch.device,
    model_args: Any,
    parallelize_fn: ParallelizeFn,
    loss_fn: LossFunction,
) -> tuple[Pipeline, list[nn.Module], bool, bool]:
    dims, config, seq_len = parallel_dims, job_config.parallelism, job_config.training.seq_len
    layers = stage_layers(model, job_config, dims.pp)
    size, number = plan_microbatches(job_config, dims.size("batch"), dims.pp)
    notice(f"Pipeline: {layers} layers by stage, {number} microbatches of {size}.")
    shape, name = token_shape(model), config.pipeline_parallel_schedule
    check_forward(model, shape)
    defers = defers_weight_gradients(name, job_config.compile.enable is True, job_config.activation_checkpoint.mode)
    whole_backward = splits_backward(name) and (dims.exact or not defers)
    if whole_backward:
        notice(
            "With compile, recomputation, training.exact or torch before 2.13, weight gradients cannot fill the bubble."
        )

    parts = {}
    for index in own_stages(name, len(layers), dims.pp, dims.index("pp")):
        part = parts[index] = parallelize_fn(cut_stage(model, layers, index), dims, job_config)
        if is_cut_by_name(model):
            stage_by_name(part, loss_fn, index == len(layers) - 1, _hidden_dtype(part, dims))
        else:
            Stage(part, loss_fn, index == 0, index == len(layers) - 1, _hidden_dtype(part, dims))
    schedule_for = partial(_schedule, parts, layers, (size, number), shape, whole_backward, job_config, dims, device)
    first = Pipeline(schedule_for(seq_len // dims.cp), size * number, seq_len // dims.cp, schedule_for)
    return first, list(parts.values()), 0 in parts, len(layers) - 1 in parts


def _hidden_dtype(part: nn.Module, dims: ParallelDims) -> torch.dtype:
    return dims.compute_dtype if fsdp_modules([part]) else torch.float32  # Autocast leaves the residual alone.


def _schedule(
    parts: dict[int, nn.Module],
    layers: list[int],
    microbatches: tuple[int, int],
    shape: tuple[int, ...],
    whole_backward: bool,
    job_config: JobConfig,
    dims: ParallelDims,
    device: torch.device,
    length: int,
) -> Any:
    from torch.distributed import pipelining  # Slow to import, and most runs never need it.

    config, (size, number), stages = job_config.parallelism, microbatches, []
    name = config.pipeline_parallel_schedule
    for index, part in parts.items():
        first, last, dtype = index == 0, index == len(layers) - 1, _hidden_dtype(part, dims)
        # Stated shapes spare a trial pass, which torch would repeat around each validation.
        tokens = torch.empty(size, length, dtype=torch.long, device="meta")
        hidden = torch.empty(size, length // dims.tp, *shape, dtype=dtype, device="meta", requires_grad=True)
        loss = torch.empty((), device="meta", requires_grad=True)
        # torch cannot put off the gradient of a weight that is used again further on, as later blocks use the head's.
        reuses = splits_backward(name) and ModelInfo(part).later_blocks
        stage = pipelining.PipelineStage(
            part,
            index,
            len(layers),
            device,
            input_args=tokens if first else hidden,
            output_args=loss if last else hidden,
            group=dims.get_group("pp"),
            dw_builder=_no_later_work if whole_backward or reuses else None,
        )
        stages.append(stage)
        mend_older_stage(stage)
        for method in ("get_local_bwd_output", "set_local_bwd_input"):
            setattr(stage, method, partial(_unless_evaluating, stage, getattr(stage, method)))

    return getattr(pipelining, f"Schedule{name}")(
        stages[0] if name in ("GPipe", "1F1B") else stages,
        number,
        loss_fn=lambda loss, _: loss.clone(),
        scale_grads=False,
    )


def _no_later_work() -> Callable[[], None]:
    """Given a `dw_builder`, torch takes the backward pass whole, and calls what that built for the weights' part."""
    return lambda: None


def _unless_evaluating(stage: Any, method: Callable[..., Any], *args: Any) -> Any:
    """Where a V turns, torch hands a gradient from stage to stage even in `eval`, and fails for lack of one."""
    return method(*args) if stage.has_backward else None


def stage_layers(model: nn.Module, config: JobConfig, pp: int) -> list[int]:
    """The number of layers in each stage: as given, or balanced by FLOPs."""
    if config.parallelism.pipeline_parallel_stage_layers:
        return config.parallelism.pipeline_parallel_stage_layers
    sharding = _sharding(model)
    seq_len = config.training.seq_len
    # The embedding does no arithmetic, but its gradient and update cost about one pass over its weights.
    embedding = _weights(model.get_submodule(sharding.embedding).parameters()) * 6 / seq_len
    head = _weights(model.get_submodule(sharding.output).parameters()) * 6
    head += sum(module_flops(block, seq_len) for block in ModelInfo(model).later_blocks.values())
    return balance(block_flops(model, seq_len), count_stages(config.parallelism, pp), embedding, head)


def cut_stage(model: nn.Module, layers: list[int], index: int) -> nn.Module:
    """A copy of the model with the same names, in which other stages' modules hold nothing."""
    info, start = ModelInfo(model), sum(layers[:index])
    keep = {*list(info.blocks)[start : start + layers[index]], *(info.first_stage if index == 0 else ())}
    keep.update(info.last_stage_with_ties if index == len(layers) - 1 else ())
    part = without(model, {*info.blocks, *info.first_stage, *info.last_stage} - keep)
    for name, member in stage_members(part, keep).items() if is_cut_by_name(model) else ():
        part.register_module(name, member)
    return part


def _sharding(model: nn.Module) -> Sharding:
    sharding = Sharding() if is_cut_by_name(model) else sharding_of(model)
    if sharding is None:
        raise ValueError(f"pipeline parallel needs {type(model).__name__}.sharding; see docs/parallelism.md")
    return sharding


def _weights(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
