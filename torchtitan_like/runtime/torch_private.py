"""Training's every use of torch's private interfaces. A new torch version has this to check, and tools/plan/fake.py."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import Placement
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from torchtitan_like.runtime.device import kind_of


def view_mesh(mesh: DeviceMesh, sizes: dict[str, int]) -> DeviceMesh:
    """The ranks of a flat mesh as named axes. Views of one mesh can be combined in one DTensor."""
    return mesh._unflatten(0, tuple(sizes.values()), tuple(sizes))


def shards_on_two_meshes() -> bool:
    """From torch 2.12 on."""
    from torch.distributed.fsdp._fully_shard import _fsdp_common

    return hasattr(_fsdp_common, "ShardPlacementResult")


def mend_older_stage(stage: Any) -> None:
    """Two faults of a pipeline stage in torch 2.11.

    If its first pass is an evaluation, its inputs never get a gradient. And where a V turns it greets its own rank,
    which gloo cannot do.
    """
    if torch.__version__ >= "2.13":
        return
    prepare, greetings = stage._prepare_forward_infra, stage._get_init_p2p_neighbors_ops

    def as_for_training(*args: Any, **kwargs: Any) -> Any:
        had, stage.has_backward = stage.has_backward, True
        result = prepare(*args, **kwargs)
        stage.has_backward = had
        return result

    stage._prepare_forward_infra = as_for_training
    stage._get_init_p2p_neighbors_ops = lambda: [op for op in greetings() if op.group_peer != stage.group_rank]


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
            if has_sums and not has_sum:  # FSDP needs one dtype, and the sums over earlier microbatches are wider.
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


def unwrapped(tensor: Tensor) -> Tensor:
    """Without the wrapper through which FSDP gathers a weight in another type."""
    return getattr(tensor, "_tensor", tensor) if hasattr(tensor, "fsdp_pre_all_gather") else tensor


def overlapping_options(mesh: DeviceMesh) -> dict[str, Any]:
    """torch.compile's options for asynchronous tensor parallel, which passes over any group that is not enabled."""
    from torch.distributed import _symmetric_memory

    if enable := getattr(_symmetric_memory, "enable_symm_mem_for_group", None):
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Deprecated, but the compiler asks.
            enable(group_name(mesh))
    return {"_micro_pipeline_tp": True}


def allow_many_graphs() -> None:
    """Blocks share a function, with a graph for each kind, mode and batch. Past torch's 8, they would run eagerly."""
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, 64)


def vary_first_dimension(x: Tensor) -> None:
    """One compiled graph will serve all of its sizes."""
    torch._dynamo.mark_dynamic(x, 0)


def shard_offsets(shape: torch.Size, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> tuple[int, ...]:
    return tuple(compute_local_shape_and_global_offset(shape, mesh, placements)[1])


def stored_parameter(module: nn.Module, name: str) -> Tensor | None:
    """What a module holds under a parameter's name, past any property of its class."""
    return module._parameters[name]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table in which a module keeps them. Writing to it calls no hook."""
    return module._parameters


def is_whole_backward_pass() -> bool:
    """False within `torch.autograd.grad`, and within a `backward` that was given `inputs`."""
    return torch.autograd._is_checkpoint_valid()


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


def foreach_norm(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(tensors))


def foreach_scale(tensors: list[Tensor], factor: Tensor | float) -> None:
    torch._foreach_mul_(tensors, factor)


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


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Of this rank's part, with no operator called. A sparse tensor has none."""
    return getattr(tensor, "_local_tensor", tensor).untyped_storage() if tensor.layout == torch.strided else None


def ddp_group(module: nn.Module) -> Any:
    """The ranks of a `DistributedDataParallel`, or of the one that `replicate` builds at the first forward pass."""
    from torch.distributed._composable.replicate import replicate

    return getattr(replicate.state(module), "_ddp", module).process_group


def record_gpu_allocations(on: bool) -> None:
    torch.cuda.memory._record_memory_history("all" if on else None, max_entries=100_000)


def dump_gpu_allocations(path: str) -> None:
    torch.cuda.memory._dump_snapshot(path)


def flight_record(device: torch.device, as_json: bool) -> bytes:
    """The collectives that torch has recorded on this rank: those under way as JSON, or all as `torchfrtrace` reads."""
    name = "_dump_nccl_trace" if kind_of(device).is_accelerator else "_dump_fr_trace"
    c10d = torch._C._distributed_c10d
    return getattr(c10d, f"{name}_json")(onlyActive=True) if as_json else getattr(c10d, name)()


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def has_gradient_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def forget_weak_references(model: nn.Module) -> None:
    """torch's recurrent layers keep some to their weights, which `swap_tensors` then refuses."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module._flat_weight_refs = [None] * len(module._flat_weight_refs)


def without_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def is_real(tensor: Tensor) -> bool:
    """False for the tensors of a dry run, which have shapes but no values."""
    return not (tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor))


# The functional collectives are the ones that torch.compile traces. They split and join along dimension 0.
def group_name(mesh: DeviceMesh) -> str:
    return mesh._dim_group_names[0]


def wait_for(result: Tensor) -> Tensor:
    """Of a collective that was started."""
    return torch.ops._c10d_functional.wait_tensor(result)


def start_all_gather(x: Tensor, group: str, size: int) -> Tensor:
    return torch.ops._c10d_functional.all_gather_into_tensor(x, size, group)


def start_reduce_scatter(x: Tensor, group: str, size: int) -> Tensor:
    return torch.ops._c10d_functional.reduce_scatter_tensor(x, "sum", size, group)


def start_all_reduce(x: Tensor, group: str) -> Tensor:
    return torch.ops._c10d_functional.all_reduce(x, "sum", group)


def start_all_to_all(rows: Tensor, to_each: list[int], from_each: list[int], group: str) -> Tensor:
    return torch.ops._c10d_functional.all_to_all_single(rows.contiguous(), from_each, to_each, group)
