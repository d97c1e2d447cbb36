"""These functions of numbers decide what the trainer does under a layout. `plan` asks the same ones."""

import torch
from torch import nn

from torchtitan_like.config import JobConfig
from torchtitan_like.config.parallelism import Parallelism
from torchtitan_like.model.info import sharding_of
from torchtitan_like.runtime.device import CPU, DeviceKind
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.layouts import divisors


def casts_weights(kind: DeviceKind, dtype: torch.dtype, blueprint: nn.Module) -> bool:
    """Whether to cast the weights themselves. Autocast would keep and send the hidden state in float32."""
    can_shard = sharding_of(blueprint) is not None and all(parameter.ndim for parameter in blueprint.parameters())
    return kind.is_accelerator and dtype != torch.float32 and can_shard


def _shards(dims: ParallelDims) -> bool:
    return dims.size("fsdp") > 1 or (dims.ep > 1 and dims.size("efsdp") > 1)


def uses_fsdp(dims: ParallelDims, config: JobConfig) -> bool:
    only_to_cast = dims.casts_weights and not casts_alone(dims, config)
    return _shards(dims) or dims.dp_replicate > 1 or only_to_cast or config.training.needs_fsdp()


def casts_alone(dims: ParallelDims, config: JobConfig) -> bool:
    """Whether a single GPU casts its weights without FSDP. An exact run must add up as it does on several."""
    return dims.world_size == 1 and keeps_casts(dims, config) and not config.training.exact


def keeps_casts(dims: ParallelDims, config: JobConfig) -> bool:
    """Whether weights that need no gathering are cast once a step, and stay for all its microbatches."""
    each_time = config.training.needs_fsdp() or config.parallelism.fsdp_reshard_after_forward == "always"
    return dims.casts_weights and not _shards(dims) and not each_time


def may_stay_gathered(dims: ParallelDims, config: JobConfig) -> bool:
    """Whether sharded weights are gathered once a step where memory allows, and not twice for each microbatch."""
    is_free = config.parallelism.fsdp_reshard_after_forward != "always" and not config.training.needs_fsdp()
    return is_free and dims.kind.is_accelerator and _shards(dims) and dims.pp == 1 and not config.training.exact


def reshards(config: Parallelism, pp: int) -> bool:
    """Whether FSDP frees a block's gathered weights between its forward and its backward pass."""
    return {"always": True, "never": False, "default": pp == 1}[config.fsdp_reshard_after_forward]


def expert_shard_dim(experts: int, rows: int, ranks: int) -> int:
    """Experts that do not go evenly into FSDP's ranks are cut by rows, or each rank would be padded to whole ones."""
    return 1 if experts % ranks and rows % ranks == 0 else 0


def recomputation(mode: str, every: int | str, index: int) -> str:
    """Returns `none`, `selective` or `full` for the block that has this index in its stage."""
    if mode == "selective" and isinstance(every, int):
        return "full" if (index + 1) % every == 0 else "none"
    return mode


def largest_batch(config: JobConfig) -> int:
    training = config.training
    return max([training.batch_size_at(1), *(change.global_batch_size for change in training.batch_size_schedule)])


def microbatch_rows(
    rows: int, seq_len: int, kind: DeviceKind = CPU, threads: int | None = None, sparsity: int = 1
) -> int:
    """Returns the size of the equal parts in which a rank without FSDP or a pipeline takes so many rows.

    Each part reads all weights and adds to all gradients, which takes more tokens to repay where most are idle.
    """
    if kind.microbatch_tokens is None:
        return rows
    most = kind.microbatch_tokens * max(sparsity, (threads or torch.get_num_threads()) // 4)
    return max((part for part in divisors(rows) if part * seq_len <= most), default=1)
