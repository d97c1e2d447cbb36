"""The private interfaces of FSDP."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy


def shards_on_two_meshes() -> bool:
    """From torch 2.12 on."""
    from torch.distributed.fsdp._fully_shard import _fsdp_common

    return hasattr(_fsdp_common, "ShardPlacementResult")


def shard_on_mesh(mesh: DeviceMesh) -> Callable[[Any], Any]:
    """Makes what a `shard_placement_fn` returns to put a parameter on another mesh than the rest of its FSDP module."""
    from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_init

    info: Any = _fsdp_init._get_mesh_info(mesh)
    return lambda placement: _fsdp_common.ShardPlacementResult(placement, info)


def as_one_call(module: Any, work: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """To FSDP, `work(x)` is one call of a sharded module, however often it calls that. Its hooks expect one a pass."""
    state, before, after = module._get_fsdp_state(), module._forward_pre_hooks, module._forward_hooks
    (x,), _ = state._pre_forward(module, (x,), {})
    module._forward_pre_hooks, module._forward_hooks = before.copy(), after.copy()
    del module._forward_pre_hooks[state._pre_forward_hook_handle.id]
    del module._forward_hooks[state._post_forward_hook_handle.id]
    try:
        return state._post_forward(module, (x,), work(x))
    finally:
        module._forward_pre_hooks, module._forward_hooks = before, after


def end_without_backward(root: Any) -> None:
    """FSDP notes each forward pass, and only a backward one would drop the notes and the gathered weights.

    `reset_iter_state` would also drop the gradients that replicas have not yet added up.
    """
    root._get_fsdp_state()._comm_ctx.post_forward_order.clear()
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
            for group in _groups_of(module):
                group._post_forward_indices.clear()


def reshards_after_forward(module: Any) -> bool:
    """Whether an FSDP module frees its gathered weights between the forward and the backward pass."""
    return any(group.post_forward_mesh_info is not None for group in _groups_of(module))


def _groups_of(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]  # torch 2.11 has one at most.
    return [group for group in groups if group]


def before_fsdp_gathers(module: Any, hook: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> None:
    """Passes an FSDP module's positional arguments through `hook`. Unlike a module's hook, it is never compiled."""

    def pre_forward(original: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], *more: Any) -> Any:
        return original(module, hook(args), *more)

    for group in _groups_of(module):
        group.pre_forward = partial(pre_forward, group.pre_forward)


def before_fsdp_reduces(module: Any, note: Callable[[Tensor, bool], None], fill: Callable[[Tensor], Tensor]) -> None:
    """Tells `note` whether each trained parameter has a gradient. If not, `fill` makes one for the gathered weight.

    `set_reduce_scatter_unused_params` does the latter, but torch 2.11 lacks it, and it hides which were unused.
    """

    def post_backward(group: Any, original: Callable[..., None], *args: Any) -> None:
        gathered = [each for each in group.fsdp_params if hasattr(each, "_unsharded_param")]
        trained = [each for each in gathered if each.unsharded_param.requires_grad] if group.reduce_grads else []
        has_sums = any(each.unsharded_accumulated_grad is not None for each in trained)
        for each in trained:
            has_sum, weight = each.unsharded_accumulated_grad is not None, each.unsharded_param
            note(each.sharded_param, has_sum or weight.grad is not None)
            if not has_sum and weight.grad is None:
                weight.grad = fill(weight)
            # FSDP needs one dtype, and the sums over earlier microbatches are wider. torch 2.16 sees to that itself.
            if has_sums and not has_sum and hasattr(each, "to_accumulated_grad_if_needed"):
                each.to_accumulated_grad_if_needed()
        original(*args)

    for group in _groups_of(module):
        group.post_backward = partial(post_backward, group, group.post_backward)


_OVERRIDES_DTYPES = "param_dtype_override_fn" in MixedPrecisionPolicy.__dataclass_fields__  # From torch 2.15 on.


def precision_policy(dtype: torch.dtype, wide: Collection[Tensor]) -> MixedPrecisionPolicy:
    """FSDP computes in `dtype`, except with the `wide` weights. Before torch 2.15, see `gather_in_float32`."""
    more: dict[str, Any] = {}
    if wide and _OVERRIDES_DTYPES:
        more["param_dtype_override_fn"] = lambda weight: torch.float32 if weight in wide else None
    # Casting inputs would round the rotary angles and the loss's weights.
    return MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False, **more)


def gather_in_float32(modules: list[Any], wide: Collection[Tensor]) -> None:
    """For sharded weights. Their gradients have the dtype of their group's others, which are reduced with them."""
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    class Unrounded(FSDPParam):
        def init_dtype_attrs(self, mp_policy: MixedPrecisionPolicy) -> None:
            super().init_dtype_attrs(mp_policy)
            self.gradient_dtype, self.param_dtype = self.param_dtype or self.orig_dtype, None

        def init_unsharded_param(self) -> None:
            super().init_unsharded_param()
            self._unsharded_param.grad_dtype = self.gradient_dtype

    for group in (group for module in modules for group in _groups_of(module)):
        for each in group.fsdp_params:
            if each.sharded_param in wide and not _OVERRIDES_DTYPES:
                each.__class__ = Unrounded
