"""Activation checkpointing and compilation. Both replace a block's `forward`, which leaves its names alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from torchtitan_like.config import JobConfig
from torchtitan_like.config.parallelism import ActivationCheckpoint
from torchtitan_like.kernels.own import COSTLY_OPERATORS
from torchtitan_like.model.contract import offered
from torchtitan_like.model.info import ModelInfo, has_head, mixtures_of
from torchtitan_like.parallel.rules import recomputation
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.torch_private.collectives import overlapping_options
from torchtitan_like.runtime.torch_private.compiler import (
    allow_many_graphs,
    costly_ops,
    parameters_as_read,
    reads_counts,
    redoing_elementwise,
)


def recompute_and_compile(model: nn.Module, dims: ParallelDims, config: JobConfig, compiled: bool) -> None:
    info, recompute = ModelInfo(model), config.activation_checkpoint
    blocks = info.all_blocks or ({} if has_head(model) else {"": model})  # A stage may have only the head.
    options = _compile_options(model, dims, config) if compiled else {}
    whole_blocks = compiled and not mixtures_of(model)
    # Each number and size of images would be compiled anew.
    of_images = {name: block for name, block in blocks.items() if info.encodes_images(name)}
    of_text = {name: block for name, block in blocks.items() if name not in of_images}
    wrap_blocks(of_images, recompute, compiled=False)
    wrap_blocks(of_text, recompute, whole_blocks, dims.exact, options)
    if compiled and not whole_blocks:
        from torchtitan_like.parallel.expert import compile_around_experts

        experts_too = dims.kind.is_accelerator and dims.compute_dtype == torch.bfloat16
        for block in of_text.values():
            compile_around_experts(block, options, experts_too)
    if recompute.offload:
        from torchtitan_like.parallel.offload import offload_inputs

        offload_inputs(of_text.values(), dims.device)


def _compile_options(model: nn.Module, dims: ParallelDims, config: JobConfig) -> dict[str, Any]:
    options = {key: x for module in model.modules() for key, x in offered(module, "compile_options", {}).items()}
    if dims.kind.is_accelerator and config.parallelism.enable_async_tensor_parallel and dims.tp > 1:
        options |= overlapping_options(dims.get_mesh("tp"))
    if dims.kind.is_accelerator and config.compile.autotune:
        options["max_autotune"] = True
    return options


def _keep_all(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def _keep_products(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with redoing_elementwise():
        return compiled(*args, **kwargs)


def _keep_input(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # Without a policy, the compiler keeps the results of collectives, such as tensor parallel's whole sequences.
    policy: Any = {"context_fn": _recomputing_contexts} if torch.compiler.is_compiling() else {}
    return checkpoint(_keep_all, block, *args, use_reentrant=False, **policy, **kwargs)


def _recomputing_contexts() -> Any:
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)


def _keep_costly(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(_keep_all, block, *args, use_reentrant=False, context_fn=_selective_contexts, **kwargs)


def _selective_contexts() -> Any:
    from torchtitan_like.parallel.selective_checkpoint import eager_contexts

    costly = {*costly_ops(), *COSTLY_OPERATORS}

    def keeps(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        return operator in costly or reads_counts(operator, args, kwargs)

    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        return CheckpointPolicy.MUST_SAVE if keeps(operator, args, kwargs) else CheckpointPolicy.PREFER_RECOMPUTE

    # In a graph that is being traced, torch's contexts only mark the nodes.
    return eager_contexts(keeps) if get_proxy_mode() is None else create_selective_checkpoint_contexts(policy)


def compile_forward(forward: Callable[..., Any], options: dict[str, Any] | None) -> Callable[..., Any]:
    """`forward` takes its module first. Alike modules share one graph."""
    allow_many_graphs()
    return partial(_on_local_parameters, torch.compile(forward, dynamic=False, options=options))


def _on_local_parameters(forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Tensor parallel's DTensors are unwrapped before the graph, since torch fails on them in a checkpointed one."""
    with parameters_as_read(block):
        return forward(block, *args, **kwargs)


def wrap_blocks(
    blocks: dict[str, nn.Module],
    config: ActivationCheckpoint,
    compiled: bool,
    exact: bool = False,
    options: dict[str, Any] | None = None,
) -> None:
    """`options` are torch.compile's.

    With `exact`, a recomputed block runs that same graph twice, since a graph that recomputes is fused otherwise.
    """
    ways: dict[str, Callable[..., Any]] = {"none": _keep_all, "selective": _keep_costly, "full": _keep_input}
    for index, block in enumerate(blocks.values()):
        forward = ways[recomputation(config.mode, config.selective_ac_option, index)]
        if compiled:
            runs_twice = exact and forward is not _keep_all
            traced = _keep_all if exact else forward
            forward = compile_forward(traced, options)
            if traced is _keep_all:
                forward = partial(_keep_products, forward)
            if runs_twice:
                forward = partial(checkpoint, forward, use_reentrant=False)
        if forward is not _keep_all:
            vars(block)["forward"] = partial(forward, block)
