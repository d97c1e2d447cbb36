"""Calls a spec's `pipelining_fn`, and wraps what it returns for the runner."""

from torch import nn

from torchtitan_like.engine.unsplit import UnsplitModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.ported import is_cut_by_name
from torchtitan_like.parallel.pipeline import Pipeline, frees_weights
from torchtitan_like.parallel.pipeline_rules import splits_backward
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.step.objective.total import Objective
from torchtitan_like.step.pipelined import OwnScheduleModel, PipelinedModel, ScheduleLoss
from torchtitan_like.step.split_model import SplitModel
from torchtitan_like.step.stage import Stage, StageWithEnds


def split_into_stages(whole: nn.Module, unsplit: UnsplitModel, dims: ParallelDims, objective: Objective) -> SplitModel:
    spec, loss_fn = unsplit.spec, ScheduleLoss(objective)
    assert spec.pipelining_fn is not None  # `resolve` has refused a pipeline without one.
    stage_class = Stage if is_cut_by_name(whole) else StageWithEnds
    schedule, parts, has_first, has_last = spec.pipelining_fn(
        whole, dims, unsplit.config, dims.device, unsplit.model_args, spec.parallelize_fn, loss_fn
    )
    if not isinstance(schedule, Pipeline):
        _check_own_schedule(schedule, parts)
        vars(schedule)["scale_grads"] = False  # By default, torch's schedules divide by the number of microbatches.
        return OwnScheduleModel(parts, dims, [], schedule, has_first, has_last, loss_fn=loss_fn)
    if schedule.loss_fn is not loss_fn:
        raise ConfigError("the spec's pipelining_fn gives the default one another loss_fn; use build_loss_fn for that")
    stages = [
        stage_class(part, index == 0, index == schedule.n_stages - 1, schedule.hidden_dtype(index))
        for index, part in schedule.parts.items()
    ]
    return PipelinedModel(parts, dims, stages, schedule, has_first, has_last)


def _check_own_schedule(schedule: object, parts: list[nn.Module]) -> None:
    names = [cls.__name__.removeprefix("Schedule") for cls in type(schedule).__mro__]
    if any(map(splits_backward, names)) and any(map(frees_weights, parts)):
        raise ConfigError(
            f"torch's {names[0]} loses the gradients of weights that FSDP frees after the forward pass; set "
            'parallelism.fsdp_reshard_after_forward = "never", or use the default pipelining_fn'
        )
