"""The trainer's choices for a GPU, on CPU tensors. Only the kernels and CUDA's own calls are stand-ins."""

import time
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.nn.attention import flex_attention

from torchtitan_like.metrics import reporter
from torchtitan_like.nn import kernels
from torchtitan_like.plugins import float8
from torchtitan_like.runtime import device, world


@dataclass
class Graphs:
    """The operators of each graph that was compiled."""

    forward: list = field(default_factory=list)
    backward: list = field(default_factory=list)
    options: list = field(default_factory=list)

    def backend(self, options):
        def recording(graphs):
            def compiler(module, inputs):
                if options.get("_micro_pipeline_tp"):
                    _overlap(module)
                graphs.append([str(node.target) for node in module.graph.nodes if node.op == "call_function"])
                return make_boxed_func(module.forward)

            return compiler

        self.options.append(options)
        partition = min_cut_rematerialization_partition
        return aot_autograd(
            fw_compiler=recording(self.forward), bw_compiler=recording(self.backward), partition_fn=partition
        )


def _overlap(module):
    """Inductor's own pass for asynchronous tensor parallel."""
    from torch._inductor.fx_passes.micro_pipeline_tp import micro_pipeline_tp_pass
    from torch._inductor.fx_passes.post_grad import view_to_reshape

    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._unsafe_view.default):
        node.target = torch.ops.aten.view.default  # As inductor's decompositions leave them.
    view_to_reshape(module)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "is_nccl_available", lambda: True)
        if torch.__version__ >= "2.14":  # 2.16 asks for a real accelerator, not whether we enabled the group.
            patch.setattr("torch.distributed._symmetric_memory.is_symm_mem_enabled_for_group", lambda _: True)
        micro_pipeline_tp_pass(module.graph)
    module.graph.eliminate_dead_code()
    module.recompile()


class StandInKernels(kernels.Kernels):
    def has_flash(self, device):
        return True

    def attention_part(self, q, k, v, causal, scale):
        scores, values = _scores(q, k, causal, scale), v.repeat_interleave(q.shape[2] // v.shape[2], dim=2)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), values.float()).to(q.dtype), scores.logsumexp(-1)

    def attention_part_backward(self, d_out, q, k, v, out, log_totals, causal, scale):
        """As every flash kernel does, it takes the weights from `log_totals`, and their mean gradient from `out`."""
        dtype, (d_out, q, k, v, out) = q.dtype, (x.float() for x in (d_out, q, k, v, out))
        keys, values = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        weights = (_scores(q, k, causal, scale) - log_totals[..., None]).exp()
        d_weights = torch.einsum("bqhd,bkhd->bhqk", d_out, values) - (d_out * out).sum(-1).mT[..., None]
        d_scores = weights * d_weights * (scale or q.shape[-1] ** -0.5)
        d_k, d_v = torch.einsum("bhqk,bqhd->bkhd", d_scores, q), torch.einsum("bhqk,bqhd->bkhd", weights, d_out)
        d_k, d_v = (x.unflatten(2, (k.shape[2], -1)).sum(3) for x in (d_k, d_v))
        return [x.to(dtype) for x in (torch.einsum("bhqk,bkhd->bqhd", d_scores, keys), d_k, d_v)]


def _scores(q, k, causal, scale):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float().repeat_interleave(q.shape[2] // k.shape[2], dim=2))
    scores = scores * (scale or q.shape[-1] ** -0.5)
    return scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores


class _Event:
    def __init__(self, enable_timing):
        self.record = self.synchronize = lambda: None
        self.at = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.at - self.at)


@contextmanager
def as_on_a_gpu(compiles=True):
    """Yields the `Graphs`. Without `compiles`, torch.compile does nothing but trace flex attention."""
    _add_cpu_kernels()
    graphs, real_compile, backends = Graphs(), torch.compile, {}

    def compile_(function, options=None, **others):
        if "backend" in others:  # Eager flex attention traces its mask so.
            return real_compile(function, options=options, **others)
        assert set(options or {}) <= set(torch._inductor.list_options())
        if repr(options) not in backends:
            backends[repr(options)] = graphs.backend(options or {})
        return real_compile(function, backend=backends[repr(options)], **others) if compiles else function

    with pytest.MonkeyPatch.context() as patch, kernels.on_cpu_tensors(StandInKernels()):
        patch.setattr(device, "CPU", replace(device.CUDA, name="cpu", backend="gloo", loss_chunk_tokens=48))
        patch.setattr(torch, "compile", compile_)
        patch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
        patch.setattr(torch.cuda, "Event", _Event)
        patch.setattr(torch.cuda, "synchronize", lambda *device: None)
        patch.setattr(reporter, "peak_flops", lambda *arguments: 1e12)
        patch.setattr(reporter, "peak_memory", lambda device: (0, 0))
        patch.setattr(float8, "has_float8", lambda device: True)
        kernels._compiled.cache_clear()
        try:
            with world.left_afterwards():
                yield graphs
        finally:
            kernels._compiled.cache_clear()
            torch._dynamo.reset()


@cache
def _add_cpu_kernels():
    from torch.distributed import _symmetric_memory as symmetric

    aten, fused = torch.library.Library("aten", "IMPL"), torch.library.Library("symm_mem", "IMPL")
    aten.impl("_scaled_dot_product_flash_attention", _flash, "CPU")
    aten.impl("_scaled_dot_product_flash_attention_backward", _flash_backward, "CPU")
    for name in (
        "all_gather_matmul",
        "all_gather_scaled_matmul",
        "matmul_reduce_scatter",
        "scaled_matmul_reduce_scatter",
    ):
        fused.impl(f"fused_{name}", getattr(symmetric, f"_fused_{name}_fallback"), "CPU")
    return aten, fused


def _weights(q, k, scale):
    """Under torch's `causal_lower_right`, which is what a GPU's kernel takes `is_causal` for."""
    from torch.nn.attention.bias import causal_lower_right

    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        sees = causal_lower_right(q.shape[2], k.shape[2])._materialize()
    return (q @ k.mT * scale).masked_fill(~sees, -torch.inf).softmax(-1)


def _by_query_head(q, *others):
    return [x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (q, *others)]


def _flash(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    assert is_causal and q.dtype == k.dtype == v.dtype == torch.bfloat16 and q.shape[-1] == v.shape[-1]
    queries, keys, values = _by_query_head(q, k, v)
    out = torch.empty_like(q).copy_(_weights(queries, keys, scale or q.shape[-1] ** -0.5) @ values)
    seed, unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return out, queries.sum(-1), None, None, q.shape[2], k.shape[2], seed, unused, q.new_empty(0)


def _flash_backward(gradient, q, k, v, *others, scale=None):
    scale, (queries, keys, values, gradient) = scale or q.shape[-1] ** -0.5, _by_query_head(q, k, v, gradient)
    weights, of_weights = _weights(queries, keys, scale), gradient @ values.mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * scale
    pairs = zip((q, k, v), (of_scores @ keys, of_scores.mT @ queries, weights.mT @ gradient), strict=True)
    return tuple(torch.empty_like(x).copy_(each.unflatten(1, (x.shape[1], -1)).sum(2)) for x, each in pairs)
