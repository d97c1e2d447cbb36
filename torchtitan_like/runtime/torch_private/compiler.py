"""The private interfaces of torch.compile, and of selective checkpointing."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def allow_many_graphs() -> None:
    """Blocks share a function, with a graph for each kind, mode and batch. Past torch's 8, they would run eagerly."""
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, 64)


def vary_first_dimension(x: Tensor) -> None:
    """One compiled graph will serve all of its sizes."""
    torch._dynamo.mark_dynamic(x, 0)


@contextmanager
def parameters_as_read(root: nn.Module) -> Iterator[None]:
    """For a while, store under each parameter's name what reading that attribute gives."""
    stored = [(module, name, tensor) for module in root.modules() for name, tensor in module._parameters.items()]
    try:
        for module, name, _ in stored:
            module._parameters[name] = getattr(module, name)
        yield
    finally:
        for module, name, tensor in stored:
            module._parameters[name] = tensor


def compiling_for_one_thread() -> AbstractContextManager[Any]:
    """torch 2.11's cache would otherwise give code that was compiled for more."""
    from torch._inductor import config

    return config.patch({"cpp.threads": 1})


def redoing_elementwise() -> Any:
    """Graphs that are compiled meanwhile redo elementwise results in the backward pass's fused loops.

    A memory budget would too, but under autocast it counts weights as saved, and then redoes attention and products.
    """
    from torch._functorch import config

    bans = "used_far_apart", "long_fusible_chains", "materialized_backward"
    return config.patch({f"ban_recompute_{name}": False for name in bans})


def costly_ops() -> list[Any]:
    """The operators whose results selective checkpointing keeps: matrix products, attention and exchanges."""
    from torch._higher_order_ops.flex_attention import flex_attention
    from torch._higher_order_ops.wrap import inductor_compiled_code

    aten = torch.ops.aten
    return [
        aten.mm.default,
        aten.addmm.default,
        aten._grouped_mm.default,
        aten._scaled_mm.default,
        aten.max.default,  # float8's scale: one number, from a pass over a whole tensor.
        aten.topk.default,  # A GPU may break a tie another way the second time.
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        aten._scaled_dot_product_flash_attention.default,
        aten._scaled_dot_product_efficient_attention.default,
        aten._scaled_dot_product_cudnn_attention.default,
        flex_attention,
        inductor_compiled_code,
        torch.ops._c10d_functional.reduce_scatter_tensor.default,
        torch.ops._c10d_functional.all_to_all_single.default,
    ]


def reads_counts(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call copies whole numbers to the host, which then waits for the device."""
    is_copy = operator is torch.ops.aten._to_copy.default
    return is_copy and kwargs.get("device") == torch.device("cpu") and args[0].dtype == torch.long


def call_kind(operator: Any, args: Any) -> Any:
    """The operator, or for a compiled region, which one it is."""
    return args[0] if getattr(operator, "_name", None) == "inductor_compiled_code" else operator


def may_write(operator: Any) -> bool:
    """The schemas of the collectives that work in place do not say so."""
    return hasattr(operator, "_schema") and (operator._schema.is_mutable or operator.namespace == "c10d")
