"""The default `parallelize_fn`."""

from typing import Any

import torch
from torch import nn

from torchtitan_like.capabilities import declares
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.kernels.own import has_own_products
from torchtitan_like.model.contract import offered
from torchtitan_like.model.flops import width_of
from torchtitan_like.model.info import ModelInfo, has_head, mixtures_of, sharding_of
from torchtitan_like.parallel.casts import CastsInProducts, WeightCasts
from torchtitan_like.parallel.checks import ADD_SHARDING
from torchtitan_like.parallel.fsdp import apply_fsdp, wrap_gathered_weights
from torchtitan_like.parallel.recompute import wrap_blocks
from torchtitan_like.parallel.rules import casts_alone, uses_fsdp
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.runtime.torch_private import overlapping_options


@declares("follows_sharding")
def parallelize(model: nn.Module, parallel_dims: ParallelDims, job_config: JobConfig) -> nn.Module:
    """Splits a model, or one pipeline stage of it, that is still on the meta device.

    Context parallel is not among the steps: the trainer applies it afterwards, whichever function split the model.
    """
    vars(model)["split_layout"] = parallel_dims.layout
    if parallel_dims.size("fsdp") > 1:
        wrap_gathered_weights(model, parallel_dims)
    if parallel_dims.ep > 1:
        from torchtitan_like.parallel.expert import apply_expert_parallel

        apply_expert_parallel(model, parallel_dims.get_mesh("ep"), parallel_dims.kind.exchange_waves)
    if parallel_dims.tp > 1:
        from torchtitan_like.parallel.tensor import apply_tensor_parallel

        if (sharding := sharding_of(model)) is None:
            name = type(model).__name__
            raise ConfigError(f"parallelism.tensor_parallel_degree = {parallel_dims.tp}, but {name} {ADD_SHARDING}")
        apply_tensor_parallel(model, sharding, parallel_dims.get_mesh("tp"))
    compiled = job_config.compile.enable is True and "model" in job_config.compile.components
    kind = parallel_dims.kind
    info = ModelInfo(model)
    blocks = info.all_blocks or ({} if has_head(model) else {"": model})  # A stage may have only the head.
    options = _compile_options(model, parallel_dims, job_config, compiled)
    recompute, whole_blocks = job_config.activation_checkpoint, compiled and not mixtures_of(model)
    # Each number and size of images would be compiled anew.
    of_images = {name: block for name, block in blocks.items() if info.encodes_images(name)}
    of_text = {name: block for name, block in blocks.items() if name not in of_images}
    wrap_blocks(of_images, recompute, compiled=False)
    wrap_blocks(of_text, recompute, whole_blocks, parallel_dims.exact, options)
    if compiled and not whole_blocks:
        from torchtitan_like.parallel.expert import compile_around_experts

        experts_too = kind.is_accelerator and parallel_dims.compute_dtype == torch.bfloat16
        for block in of_text.values():
            compile_around_experts(block, options, experts_too)
    if recompute.offload:
        from torchtitan_like.parallel.offload import offload_inputs

        offload_inputs(of_text.values(), parallel_dims.device)
    if uses_fsdp(parallel_dims, job_config):
        apply_fsdp(model, parallel_dims, job_config)
    elif casts_alone(parallel_dims, job_config):
        WeightCasts(model, parallel_dims.compute_dtype)
    elif _casts_in_products(model, parallel_dims):
        CastsInProducts(model)
    return model


def _casts_in_products(model: nn.Module, dims: ParallelDims) -> bool:
    is_alone = dims.world_size == 1 and not dims.exact and not dims.kind.is_accelerator
    return is_alone and dims.compute_dtype == torch.bfloat16 and has_own_products(width_of(model))


def layout_of(model: nn.Module) -> Layout | None:
    """Returns the layout for which `parallelize` has split this model, if it has."""
    return vars(model).get("split_layout")


def _compile_options(model: nn.Module, dims: ParallelDims, config: JobConfig, compiled: bool) -> dict[str, Any]:
    options = {key: x for module in model.modules() for key, x in offered(module, "compile_options", {}).items()}
    overlaps = config.parallelism.enable_async_tensor_parallel and dims.tp > 1
    if compiled and dims.kind.is_accelerator:
        options |= overlapping_options(dims.get_mesh("tp")) if overlaps else {}
        return options | ({"max_autotune": True} if config.compile.autotune else {})
    for key, is_set in {
        "parallelism.enable_async_tensor_parallel": overlaps,
        "compile.autotune": config.compile.autotune,
    }.items():
        if is_set:
            notice(f"{key} has no effect: it needs a GPU and compile.enable = true. The run is the same without it.")
    return options
