"""The peak of live tensors on a rank: the traces' activations, plus what FSDP and the pipeline hold at that moment."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from torchtitan_like.model.args import fields_of
from torchtitan_like.parallel.pipeline_rules import is_v_shaped
from torchtitan_like.tools.plan.split import Elements, Segment, Setting, Split, Stretch
from torchtitan_like.tools.plan.trace import EMBED, HEAD

FLOAT32 = 4


class Memory(NamedTuple):
    """Bytes on one rank. `activations` is all that the peak adds to the other three, buffers included."""

    weights: int
    gradients: int
    optimizer: int
    activations: int

    @classmethod
    def of(cls, weights: float, gradients: float, optimizer: float, peak: float) -> "Memory":
        state = int(weights), int(gradients), int(optimizer)
        return cls(*state, max(0, int(peak) - sum(state)))

    @property
    def total(self) -> int:
        return sum(self)


class _Cost(NamedTuple):
    """One microbatch in one segment, in bytes above the level at which it came in."""

    held: float
    """From its forward pass until its backward pass."""
    casts: float
    """Held too, but shared by all microbatches."""
    forward: float
    backward: float
    """With the segment's weight gradients made anew."""
    adding: float
    """With them added to those of an earlier microbatch, one at a time."""


def peak_memory(split: Split, setting: Setting) -> tuple[Memory, int]:
    """Returns the memory of the fullest pipeline rank, and which rank that is."""
    memories = {rank: _rank_memory(split, setting, rank, stages) for rank, stages in split.ranks(setting).items()}
    rank = max(memories, key=lambda rank: memories[rank].total)
    return memories[rank], rank


def _rank_memory(split: Split, setting: Setting, rank: int, stages: list[list[Stretch]]) -> Memory:
    total, dims = split.weights(stages), split.dims
    on_device = FLOAT32 * (not (split.costs.kind.is_accelerator and split.config.training.enable_cpu_offload))
    weights, gradients, optimizer = (on_device * n for n in (total.shard, total.trained_shard, total.optimizer))
    held = [sum(_cost(split, run, setting.rows).held * run.repeats for run in stage) for stage in stages]
    # Of an interleaved rank's stages, the one with the head goes backward at once.
    waiting = [size for size, stage in zip(held, stages, strict=True) if stage[-1].segment.name != HEAD] or held
    in_flight, passes = _in_flight(setting, dims.pp, rank), setting.microbatches * len(stages)

    peak = gradients
    for later in (False, True)[: setting.microbatches]:
        others = (min(in_flight, passes - later) - 1) * sum(waiting) / len(waiting)
        for stage in stages:
            peak = max(peak, others + _StageMemory(split, stage, stages, later, on_device).peak(setting.rows))
    if dims.pp > 1:  # torch keeps a buffer for every microbatch that a stage receives, in each direction.
        neighbours = sum((stage[0].segment.name != EMBED) + (stage[-1].segment.name != HEAD) for stage in stages)
        peak += neighbours * setting.microbatches * setting.rows * split.hidden
    return Memory.of(weights, gradients, optimizer, weights + optimizer + peak)


def _in_flight(setting: Setting, pp: int, rank: int) -> int:
    """The most forward passes of a rank's stages that wait for their backward pass."""
    number, stages = setting.microbatches, len(setting.layers) // pp
    if pp == 1:
        return 1
    if is_v_shaped(setting.schedule):
        return min(2 * pp + (setting.schedule == "DualPipeV"), number * stages)
    if not setting.schedule.startswith("Interleaved"):
        return number if setting.schedule == "GPipe" else min(number, pp - rank)
    warmup = (stages - 1) * (number // max(1, number // pp))
    warmup += 2 * (pp - 1 - rank) if setting.schedule == "Interleaved1F1B" else pp - 1
    return min(warmup + 1, number * stages)


class _StageMemory:
    """Bytes above weights and optimizer state, in the step's first microbatch or a `later` one.

    `kept` is the bytes that an element of a reduced gradient takes on the device.
    """

    def __init__(self, split: Split, stage: list[Stretch], stages: list[list[Stretch]], later: bool, kept: int) -> None:
        self.split, self.stage, self.later, self.kept = split, stage, later, kept
        self.rank, self.piped = split.weights(stages), split.dims.pp > 1
        # Bytes for an element: of gathered weights and their gradients; of the buffer in which an all-gather lands;
        # and of a reduce-scatter's input, which lives until the next one starts.
        self.gathered = split.job.dtype.itemsize * split.has_copies
        self.landing = self.gathered * (split.dims.size("fsdp") > 1)
        self.reducing = FLOAT32 * (split.sharded and not self.piped)
        self.stays_gathered = split.casts_alone or (self.piped and (later or not split.reshards))
        # The embedding and the head are one FSDP group, the root.
        self.ends = [each.segment.weights for each in stage if each.segment.name in (EMBED, HEAD)]
        self.tied = split.tied if len(self.ends) == 2 else Elements()
        self.root = Elements(*(sum(sizes) - tied for *sizes, tied in zip(*self.ends, self.tied, strict=True)))

    def gradient(self, weights: Elements) -> float:
        """In a pipeline, FSDP keeps gradients whole until the step ends."""
        return FLOAT32 * weights.trained if self.piped and self.split.sharded else self.kept * weights.trained_shard

    def peak(self, rows: int) -> float:
        return max(self._last_reduction(), *self._passes(rows))

    def _last_reduction(self) -> float:
        """FSDP reduces the root, or in a pipeline one group after another."""
        if self.piped:
            largest = max(self.root.trained, *(each.segment.weights.trained for each in self.stage))
            in_flight = (2 * FLOAT32 * self.split.sharded - self.gathered) * largest
            return self.gradient(self.rank) + self.gathered * self.rank.whole + in_flight
        not_yet_made = 0 if self.later else sum(map(self.gradient, self.ends))
        return self.gradient(self.rank) + (self.gathered + self.reducing) * self.root.trained - not_yet_made

    def _passes(self, rows: int) -> Iterator[float]:
        """The highest points of the forward and the backward pass of each segment, in the order of the model."""
        split, later, gathers = self.split, self.later, not self.stays_gathered
        gathers_twice = gathers and split.reshards
        keeps_blocks = self.gathered * (gathers and not split.reshards)
        adds_in_place = later and (not split.sharded or (self.piped and self.gathered == FLOAT32))
        # What earlier segments hold, during both passes of the one at hand.
        held = self.gradient(self.rank) * later + self.gathered * (self.root if gathers else self.rank).whole
        # What later blocks have added by the time that the backward pass gets here.
        later_gradients = self.gradient(split.weights([self.stage])) - self.gradient(self.root)
        later_blocks = sum(each.repeats for each in self.stage if each.segment.name not in (EMBED, HEAD))
        previous = 0.0  # The weights of the block before.
        for stretch in self.stage:
            cost, weights, name = _cost(split, stretch, rows), stretch.segment.weights, stretch.segment.name
            is_block, repeats = name not in (EMBED, HEAD), stretch.repeats
            for count in (1,) * repeats if repeats < 4 else (1, repeats - 3, 1, 1):  # Peaks are at a stretch's ends.
                later_blocks -= count * is_block
                later_gradients -= count * self.gradient(weights) * is_block
                if count == 1:
                    own = self.gathered * gathers * (weights.whole if is_block else previous * (not keeps_blocks))
                    landing = self.landing * gathers * (weights.whole if is_block else previous or self.root.whole)
                    yield held + own + landing + cost.forward
                    prefetched = self.landing * previous * (gathers_twice and is_block)
                    backward = (
                        held + later_gradients * (not later) + self._unreduced(stretch, later_blocks) + prefetched
                    )
                    yield backward + own + (cost.adding if adds_in_place else cost.backward)
                    yield backward + self.gathered * weights.trained
                held += count * (cost.held + cost.casts + keeps_blocks * weights.whole * is_block)
                previous = weights.whole if is_block else previous

    def _unreduced(self, stretch: Stretch, later_blocks: int) -> float:
        """While a segment goes backward: the head's gradient, which waits for the root, and the last block's."""
        last = self.stage[-1].segment
        if stretch.segment.name == HEAD:
            return 0
        if self.split.casts_alone and self.later:
            return 0
        waiting = self.gathered if self.split.sharded else FLOAT32 * (not self.later)
        done = (
            _first_block(self.stage)
            if stretch.segment.name == EMBED
            else stretch.segment.weights.trained * (later_blocks > 0)
        )
        return waiting * last.weights.trained * (last.name == HEAD) + self.reducing * done


def _first_block(stage: list[Stretch]) -> float:
    return next((run.segment.weights.trained for run in stage if run.segment.name not in (EMBED, HEAD)), 0)


def _cost(split: Split, run: Stretch, rows: int) -> _Cost:
    is_one_graph = split.costs.compiles_blocks and run.segment.name not in (EMBED, HEAD) and not run.segment.routed
    cost = _traced_cost(run.segment, rows, run.recompute, split.hidden, is_one_graph)
    if images := rows * run.images:
        cost = _Cost(cost.held + images, cost.casts, *(peak + images for peak in cost[2:]))
    if run.recompute == "selective" and split.dims.ep > 1:  # The rows that came and went, which no trace shows.
        cost = cost._replace(held=cost.held + 2 * rows * split.hidden * run.segment.routed)
    if run.segment.name != HEAD or not split.costs.chunks_loss:
        return cost
    costs = [
        _head_cost(split, run, rows, fused=split.costs.fuses_loss and not n) for n in range(split.costs.head_passes)
    ]
    held = sum(cost.held for cost in costs)  # Each pass through the head may have its peak beside what the others hold.
    return _Cost(held, costs[0].casts, *(max(held - cost.held + cost[way] for cost in costs) for way in (2, 3, 4)))


def _head_cost(split: Split, run: Stretch, rows: int, fused: bool) -> _Cost:
    """Returns the cost of the head in one pass. The trace has all of its passes."""

    def traced(rows: float) -> _Cost:
        cost = _traced_cost(run.segment, rows, "none", split.hidden)
        others = cost.held * (1 - 1 / split.costs.head_passes)
        return _Cost(cost.held - others, cost.casts, *(peak - others for peak in cost[2:]))

    job, tokens = split.job, rows * split.tokens_per_row
    chunk, hidden = min(tokens, split.costs.kind.loss_chunk_tokens), rows * split.hidden * split.dims.tp
    sums, narrow = FLOAT32 * run.segment.weights.trained, job.dtype.itemsize * run.segment.weights.trained
    vocabulary = fields_of(job.run.model_args).get("vocab_size")
    if fused and split.dims.tp == 1 and vocabulary:  # It needs values, so no trace shows it.
        if split.costs.kind.is_accelerator:
            forward, backward = 3 * hidden + job.dtype.itemsize * chunk * vocabulary, 3 * hidden + narrow
            return _Cost(
                sums + hidden, 0, sums + forward, sums + backward, forward if split.casts_alone else sums + backward
            )
        # In bfloat16, the logits and the weight's gradient exist in both precisions; so does an autocast weight.
        casts = job.dtype.itemsize < FLOAT32
        logits = (FLOAT32 + casts * job.dtype.itemsize) * chunk * vocabulary
        forward = sums + 3 * hidden + logits + narrow * (casts and not split.sharded)
        backward = sums + 3 * hidden + narrow * (casts and split.sharded)
        return _Cost(sums + hidden, 0, forward, backward, backward)
    if chunk == tokens:
        return traced(rows)
    inner = traced(chunk / split.tokens_per_row)
    forward = sums + hidden * (1 + (split.dims.tp > 1)) + max(inner.forward, inner.backward)
    backward = sums + hidden + (hidden + sums + narrow * (narrow < sums)) * split.costs.kind.is_accelerator
    return _Cost(sums + hidden, 0, forward, backward, backward)


@lru_cache(maxsize=2**14)
def _traced_cost(segment: Segment, rows: float, recompute: str, hidden: float, is_one_graph: bool = False) -> _Cost:
    forward_by_row, backward_by_row = segment.forward.by_row, segment.backward.by_row
    kept = hidden + segment.forward.counts["compiled" if is_one_graph else "costly"]
    if is_one_graph:
        # The trace is eager. A compiled block keeps only what is costly, and its backward pass needs as much again.
        most = 2 * (hidden + max(segment.forward.counts[name] for name in ("compiled", "costly")))
        forward_by_row = np.minimum(forward_by_row, most / 2)
        backward_by_row = np.minimum(segment.forward.by_row[-1] + backward_by_row, most) - forward_by_row[-1]
    forward = rows * forward_by_row + segment.kept_share * segment.forward.fixed
    backward = forward[-1] + rows * backward_by_row + segment.kept_share * segment.backward.fixed
    gradients = segment.kept_share * segment.backward.gradients
    held = {"none": forward_by_row[-1], "selective": kept, "full": hidden}
    if recompute == "offload":  # Only this block's input is on the device, and the one that is on its way.
        held["offload"], forward, backward = 0, forward + rows * hidden, backward + rows * hidden
    again = max(forward.max(), rows * held[recompute])
    return _Cost(
        rows * held[recompute],
        segment.kept_share * segment.forward.fixed[-1],
        again,
        max(again, (backward + gradients).max()),
        max(again, (backward + np.diff(gradients, prepend=0)).max()),
    )
