"""Pipeline arithmetic: which layers make a stage, and how a rank's samples make microbatches."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torchtitan_like.config import JobConfig
from torchtitan_like.config.parallelism import Parallelism


def balance(costs: Sequence[float], n_stages: int, first: float = 0, last: float = 0) -> list[int]:
    """Layers per stage that make the slowest stage fastest, and then the stages most even.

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
    by_hand = config.pipeline_parallel_stage_layers
    return len(by_hand) if by_hand else pp * (2 if is_interleaved(config) else 1)


class Microbatches(NamedTuple):
    size: int
    number: int


def plan_microbatches(config: JobConfig, data_ranks: int, pp: int) -> Microbatches:
    """One pass of the schedule takes a data rank's whole share of the batch, which makes the smallest bubble."""
    share = -(-config.training.batch_size_at(1) // data_ranks)
    largest = max(1, min(config.training.local_batch_size, share // (4 * pp)))
    size = config.parallelism.pipeline_parallel_microbatch_size
    size = size or next(size for size in range(largest, 0, -1) if share % size == 0)
    number = -(-share // size)
    while is_interleaved(config.parallelism) and number % max(1, number // pp):  # torch needs rounds of equal length.
        number += 1
    return Microbatches(size, number)
