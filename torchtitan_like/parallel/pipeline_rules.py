"""These functions of numbers decide a pipeline's stages and microbatches. `plan` asks the same ones."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchtitan_like.config import JobConfig
from torchtitan_like.config.parallelism import Parallelism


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
