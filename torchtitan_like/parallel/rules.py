"""These functions of numbers decide what the trainer does under a layout. `plan` asks the same ones."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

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


def is_v_shaped(schedule: str) -> bool:
    """Stages go out over the ranks and come back, so the first rank has the first and the last."""
    return schedule in ("ZBVZeroBubble", "DualPipeV")


def splits_backward(schedule: str) -> bool:
    return schedule == "InterleavedZeroBubble" or is_v_shaped(schedule)


def own_stages(schedule: str, stages: int, pp: int, rank: int) -> Sequence[int]:
    return (rank, stages - 1 - rank) if is_v_shaped(schedule) and pp > 1 else range(rank, stages, pp)


def least_microbatches(schedule: str, pp: int) -> int:
    return 2 * pp if schedule == "DualPipeV" and pp > 1 else pp


def defers_weight_gradients(schedule: str, compiled: bool, recompute: str) -> bool:
    """A compiled or recomputed block is one node of the graph, which cannot give its two kinds of gradient apart.

    torch 2.11 fails on our own autograd functions there, and adds up the gradients of a node's several outputs.
    """
    return splits_backward(schedule) and not compiled and recompute == "none" and torch.__version__ >= "2.13"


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


def balance(costs: Sequence[float], n_stages: int, first: float = 0, last: float = 0) -> list[int]:
    """Returns the layers of each stage that make the slowest stage fastest, and then the stages most even.

    `first` and `last` are the costs of the embedding and the head. Only their stages may go without a layer.
    """
    before = [0, *itertools.accumulate(costs)]

    def cost(stage: int, start: int, end: int) -> float:
        return before[end] - before[start] + first * (stage == 0) + last * (stage == n_stages - 1)

    def search(limit: float | None) -> tuple[float, list[int]]:
        best: dict[int, tuple[float, list[int]]] = {0: (0, [])}  # By the number of layers placed so far.
        for stage in range(n_stages):
            least = 0 if stage in (0, n_stages - 1) else 1
            placed: dict[int, tuple[float, list[int]]] = {}
            for start, (score, counts) in best.items():
                for end in range(start + least, len(costs) + 1):
                    own = cost(stage, start, end)
                    if limit is not None and own > limit:
                        break
                    total = max(score, own) if limit is None else score + own**2
                    if end not in placed or total < placed[end][0]:
                        placed[end] = (total, [*counts, end - start])
            best = placed
        return best[len(costs)]

    return search(search(None)[0])[1]


def is_interleaved(config: Parallelism) -> bool:
    return config.pipeline_parallel_schedule.startswith("Interleaved")


def count_stages(config: Parallelism, pp: int) -> int:
    by_hand, has_two = config.pipeline_parallel_stage_layers, is_v_shaped(config.pipeline_parallel_schedule)
    return len(by_hand) if by_hand else pp * (2 if has_two or is_interleaved(config) else 1)


class Microbatches(NamedTuple):
    size: int
    number: int


def plan_microbatches(config: JobConfig, data_ranks: int, pp: int) -> Microbatches:
    """One pass of the schedule takes a data rank's whole share of the batch, which makes the smallest bubble."""
    share = -(-config.training.batch_size_at(1) // data_ranks)
    largest = max(1, min(config.training.local_batch_size, share // (4 * pp)))
    size = config.parallelism.pipeline_parallel_microbatch_size
    size = size or next(size for size in range(largest, 0, -1) if share % size == 0)
    number = max(-(-share // size), pp if config.training.exact else 1)  # Units cannot shrink, so padding fills in.
    while is_interleaved(config.parallelism) and number % max(1, number // pp):  # torch needs rounds of equal length.
        number += 1
    return Microbatches(size, number)
