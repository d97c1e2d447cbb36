"""Activation checkpointing and compilation. Both replace a block's `forward`, which leaves its names alone."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from torchtitan_like.config.parallelism import ActivationCheckpoint
from torchtitan_like.console import notice
from torchtitan_like.kernels.own import COSTLY_OPERATORS
from torchtitan_like.parallel.rules import recomputation
from torchtitan_like.runtime import world
from torchtitan_like.runtime.cache import cache_root
from torchtitan_like.runtime.device import kind_of, missing_for_compile
from torchtitan_like.runtime.torch_private import (
    allow_many_graphs,
    costly_ops,
    parameters_as_read,
    reads_counts,
    redoing_elementwise,
)


def should_compile(setting: bool | str, flops_per_rank: float, device: torch.device) -> bool:
    if not setting or (setting == "auto" and flops_per_rank < kind_of(device).flops_that_pay):
        return False
    if missing := missing_for_compile(kind_of(device)):
        notice(f"Training without torch.compile, which needs {missing}.")
        return False
    # torch's default is under /tmp, which does not outlive a reboot or a container. Importing it fills the variable in.
    # Several hosts keep it: a home folder is on a network there, where ranks that compile at once break each other.
    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    is_default = folder is None or os.path.basename(folder).startswith("torchinductor_")
    if is_default and not world.has_several_hosts():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_root() / "compiled")
    return True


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
