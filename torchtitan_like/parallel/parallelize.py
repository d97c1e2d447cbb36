"""The default `parallelize_fn` and `pipelining_fn`. Each way to split a model is imported when a run asks for it."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchtitan_like.capabilities import declares
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.kernels.own import has_own_products
from torchtitan_like.model.flops import width_of
from torchtitan_like.model.info import sharding_of
from torchtitan_like.parallel.rules import casts_alone, uses_fsdp
from torchtitan_like.protocols import LossFunction, ParallelizeFn
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.layouts import Layout

if TYPE_CHECKING:
    from torchtitan_like.parallel.casts import CastsInProducts, WeightCasts
    from torchtitan_like.parallel.pipeline import Pipeline


@declares("follows_sharding")
def parallelize(model: nn.Module, parallel_dims: ParallelDims, job_config: JobConfig) -> nn.Module:
    """Splits a model, or one pipeline stage of it, that is still on the meta device.

    Context parallel is not among the steps: the trainer applies it afterwards, whichever function split the model.
    """
    vars(model)["split_layout"] = parallel_dims.layout
    if parallel_dims.size("fsdp") > 1:
        from torchtitan_like.parallel.fsdp import wrap_gathered_weights

        wrap_gathered_weights(model, parallel_dims)
    if parallel_dims.ep > 1:
        from torchtitan_like.parallel.expert import apply_expert_parallel

        apply_expert_parallel(model, parallel_dims.get_mesh("ep"), parallel_dims.kind.exchange_waves)
    if parallel_dims.tp > 1:
        from torchtitan_like.parallel.axis_checks import ADD_SHARDING
        from torchtitan_like.parallel.tensor import apply_tensor_parallel

        if (sharding := sharding_of(model)) is None:
            name = type(model).__name__
            raise ConfigError(f"parallelism.tensor_parallel_degree = {parallel_dims.tp}, but {name} {ADD_SHARDING}")
        apply_tensor_parallel(model, sharding, parallel_dims.get_mesh("tp"))
    compiled = job_config.compile.enable is True and "model" in job_config.compile.components
    if not (compiled and parallel_dims.kind.is_accelerator):
        _note_idle_settings(parallel_dims, job_config)
    recompute = job_config.activation_checkpoint
    if compiled or recompute.mode != "none" or recompute.offload:
        from torchtitan_like.parallel.recompute import recompute_and_compile

        recompute_and_compile(model, parallel_dims, job_config, compiled)
    if uses_fsdp(parallel_dims, job_config):
        from torchtitan_like.parallel.fsdp import apply_fsdp

        apply_fsdp(model, parallel_dims, job_config)
    elif casts_alone(parallel_dims, job_config):
        from torchtitan_like.parallel.casts import WeightCasts

        WeightCasts(model, parallel_dims.compute_dtype)
    elif _casts_in_products(model, parallel_dims):
        from torchtitan_like.parallel.casts import CastsInProducts

        CastsInProducts(model)
    return model


@declares("takes_microbatches")
def pipeline(
    model: nn.Module,
    parallel_dims: ParallelDims,
    job_config: JobConfig,
    device: torch.device,
    model_args: Any,
    parallelize_fn: ParallelizeFn,
    loss_fn: LossFunction,
) -> tuple["Pipeline", list[nn.Module], bool, bool]:
    """Cuts a model into stages. Returns the schedule, this rank's stages, and whether it has the first and the last."""
    from torchtitan_like.parallel.pipeline import build_pipeline

    schedule = build_pipeline(model, parallel_dims, job_config, model_args, parallelize_fn, loss_fn)
    return schedule, list(schedule.parts.values()), 0 in schedule.parts, schedule.n_stages - 1 in schedule.parts


def _casts_in_products(model: nn.Module, dims: ParallelDims) -> bool:
    is_alone = dims.world_size == 1 and not dims.exact and not dims.kind.is_accelerator
    return is_alone and dims.compute_dtype == torch.bfloat16 and has_own_products(width_of(model))


def layout_of(model: nn.Module) -> Layout | None:
    """Returns the layout for which `parallelize` has split this model, if it has."""
    return vars(model).get("split_layout")


def _note_idle_settings(dims: ParallelDims, config: JobConfig) -> None:
    for key, is_set in {
        "parallelism.enable_async_tensor_parallel": config.parallelism.enable_async_tensor_parallel and dims.tp > 1,
        "compile.autotune": config.compile.autotune,
    }.items():
        if is_set:
            notice(f"{key} has no effect: it needs a GPU and compile.enable = true. The run is the same without it.")


def casts_of(model: nn.Module) -> "WeightCasts | CastsInProducts | None":
    """Returns what `parallelize` has given this model for mixed precision without FSDP, if anything."""
    return vars(model).get("weight_casts")
