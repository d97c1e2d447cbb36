"""The default `parallelize_fn`."""

from torch import nn

from torchtitan_like.config import JobConfig
from torchtitan_like.model.info import ModelInfo, has_head, mixtures_of, sharding_of
from torchtitan_like.parallel.context import apply_context_parallel
from torchtitan_like.parallel.expert import apply_expert_parallel, compile_around_experts
from torchtitan_like.parallel.fsdp import apply_fsdp
from torchtitan_like.parallel.recompute import wrap_blocks
from torchtitan_like.parallel.rules import uses_fsdp
from torchtitan_like.parallel.tensor import apply_tensor_parallel
from torchtitan_like.runtime.dims import ParallelDims


def parallelize(model: nn.Module, parallel_dims: ParallelDims, job_config: JobConfig) -> nn.Module:
    """Split a model, or one pipeline stage of it, that is still on the meta device."""
    if parallel_dims.ep > 1:
        apply_expert_parallel(model, parallel_dims.get_mesh("ep"))
    if parallel_dims.tp > 1:
        sharding = sharding_of(model)
        if sharding is None:
            raise ValueError(f"tensor parallel needs {type(model).__name__}.sharding; see docs/parallelism.md")
        apply_tensor_parallel(model, sharding, parallel_dims.get_mesh("tp"))
    if parallel_dims.cp > 1:
        apply_context_parallel(model, parallel_dims.get_mesh("cp"))
    compiled = job_config.compile.enable is True and "model" in job_config.compile.components
    kind = parallel_dims.kind
    blocks = ModelInfo(model).all_blocks or ({} if has_head(model) else {"": model})  # A stage may have only the head.
    whole = compiled and not mixtures_of(model)
    wrap_blocks(blocks, job_config.activation_checkpoint, whole, kind.recomputes_elementwise, parallel_dims.exact)
    if compiled and mixtures_of(model):
        for block in blocks.values():
            compile_around_experts(block)
    if uses_fsdp(parallel_dims, job_config):
        apply_fsdp(model, parallel_dims, job_config)
    return model
