"""The peak of live tensors on a rank: the traces' activations, plus what FSDP and the pipeline hold at that moment."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from torchtitan_like.engine.model_args import fields_of
from torchtitan_like.objective.chunked import CHUNK_TOKENS
from torchtitan_like.objective.losses import build_cross_entropy_loss
from torchtitan_like.tools.plan.split import Run, Setting, Split, Unit, Weights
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
    """One microbatch in one unit, in bytes above the level at which it came in."""

    held: float
    """From its forward pass until its backward pass."""
    casts: float
    """Held too, but shared by all microbatches."""
    forward: float
    backward: float
    """With the unit's weight gradients made anew."""
    adding: float
    """With them added to those of an earlier microbatch, one at a time."""


def peak_memory(split: Split, setting: Setting) -> tuple[Memory, int]:
    """Of the fullest pipeline rank, and which one that is."""
    memories = {rank: _rank_memory(split, setting, rank, stages) for rank, stages in split.ranks(setting).items()}
    rank = max(memories, key=lambda rank: memories[rank].total)
    return memories[rank], rank


def _rank_memory(split: Split, setting: Setting, rank: int, stages: list[list[Run]]) -> Memory:
    total, dims = split.weights(stages), split.dims
    on_device = FLOAT32 * (split.job.device_type == "cpu" or not split.config.training.enable_cpu_offload)
    weights, gradients, optimizer = (on_device * n for n in (total.shard, total.trained_shard, total.optimizer))
    held = [sum(_cost(split, run, setting.rows).held * run.repeats for run in stage) for stage in stages]
    # Of an interleaved rank's stages, the one with the head goes backward at once.
    waiting = [size for size, stage in zip(held, stages, strict=True) if stage[-1].unit.name != HEAD] or held
    in_flight, passes = _in_flight(setting, dims.pp, rank), setting.microbatches * len(stages)

    peak = gradients
    for later in (False, True)[: setting.microbatches]:
        others = (min(in_flight, passes - later) - 1) * sum(waiting) / len(waiting)
        for stage in stages:
            peak = max(peak, others + _stage_peak(split, setting.rows, stage, stages, later, on_device))
    if dims.pp > 1:  # torch keeps a buffer for every microbatch that a stage receives, in each direction.
        neighbours = sum((stage[0].unit.name != EMBED) + (stage[-1].unit.name != HEAD) for stage in stages)
        peak += neighbours * setting.microbatches * setting.rows * split.hidden
    return Memory.of(weights, gradients, optimizer, weights + optimizer + peak)


def _in_flight(setting: Setting, pp: int, rank: int) -> int:
    """The most forward passes of a rank's stages that wait for their backward pass."""
    number, stages = setting.microbatches, len(setting.layers) // pp
    if pp == 1:
        return 1
    if not setting.schedule.startswith("Interleaved"):
        return number if setting.schedule == "GPipe" else min(number, pp - rank)
    warmup = (stages - 1) * (number // max(1, number // pp))
    warmup += 2 * (pp - 1 - rank) if setting.schedule == "Interleaved1F1B" else pp - 1
    return min(warmup + 1, number * stages)


def _stage_peak(split: Split, rows: int, stage: list[Run], stages: list[list[Run]], later: bool, kept: int) -> float:
    """The peak above weights and optimizer state, in the step's first microbatch or a `later` one.

    `kept` is the bytes that an element of a reduced gradient takes on the device.
    """
    total, own, piped = split.weights(stages), split.weights([stage]), split.dims.pp > 1
    width = split.job.dtype.itemsize * split.sharded  # Of gathered weights, and of their gradients.
    buffered = width * (split.dims.size("fsdp") > 1)  # An all-gather lands in a buffer of its own.
    reducing = FLOAT32 * (split.sharded and not piped)  # A reduce-scatter's input lives until the next one starts.

    def gradient(weights: Weights) -> float:
        """In a pipeline, FSDP keeps gradients whole until the step ends."""
        return FLOAT32 * weights.trained if piped and split.sharded else kept * weights.trained_shard

    ends = [run.unit.weights for run in stage if run.unit.name in (EMBED, HEAD)]
    shared = split.tied if len(ends) == 2 else Weights()
    root, root_trained = (sum(getattr(w, key) for w in ends) - getattr(shared, key) for key in ("whole", "trained"))
    head = stage[-1].unit.weights if stage[-1].unit.name == HEAD else Weights()
    stays = piped and (later or not split.reshards)  # A pipeline leaves weights gathered.
    level = (gradient(total) if later else 0) + width * (total.whole if stays else root)
    keeps = 0 if stays or split.reshards else width

    # What is left at the end: FSDP reduces its last group, or in a pipeline one group after another.
    largest = max(root_trained, *(run.unit.weights.trained for run in stage))
    if piped:
        peak = gradient(total) + width * total.whole + 2 * FLOAT32 * split.sharded * largest - width * largest
    else:
        peak = gradient(total) + (width + reducing) * root_trained - (0 if later else sum(map(gradient, ends)))
    behind = gradient(own) - (sum(map(gradient, ends)) - gradient(shared))  # The gradients of blocks still to come.
    before = 0.0  # The weights of the block before.
    to_come = sum(run.repeats for run in stage if run.unit.name not in (EMBED, HEAD))
    for run in stage:
        cost, weights, is_block = _cost(split, run, rows), run.unit.weights, run.unit.name not in (EMBED, HEAD)
        backward = cost.adding if later and (not split.sharded or (piped and width == FLOAT32)) else cost.backward
        for count in (1,) * run.repeats if run.repeats < 4 else (1, run.repeats - 3, 1, 1):  # Peaks are at the ends.
            to_come -= count * is_block
            gathered = 0 if stays else weights.whole if is_block else before * (not keeps)
            fetched = 0 if stays else buffered * (weights.whole if is_block else before or root)
            behind -= count * gradient(weights) * is_block
            here = level + (0 if later else behind)
            if run.unit.name != HEAD:
                pending = width if split.sharded else 0 if later else FLOAT32
                reduced = weights.trained * (to_come > 0) if is_block else _first_block(stage)
                here += pending * head.trained + reducing * reduced
            ahead = buffered * before * (split.reshards and not stays and is_block)
            if count == 1:
                peak = max(peak, level + width * gathered + fetched + cost.forward)
                peak = max(peak, here + width * gathered + ahead + backward, here + ahead + width * weights.trained)
            level += count * (cost.held + cost.casts + keeps * weights.whole * is_block)
            before = weights.whole if is_block else before
    return peak


def _first_block(stage: list[Run]) -> float:
    return next((run.unit.weights.trained for run in stage if run.unit.name not in (EMBED, HEAD)), 0)


def _cost(split: Split, run: Run, rows: int) -> _Cost:
    cost = _traced_cost(run.unit, rows, run.recompute, split.hidden)
    if run.unit.name != HEAD or not split.anatomy.chunks_loss:
        return cost
    job, tokens = split.job, rows * split.tokens_per_row
    chunk, hidden = min(tokens, CHUNK_TOKENS[job.device_type]), rows * split.hidden * split.dims.tp
    sums, narrow = FLOAT32 * run.unit.weights.trained, job.dtype.itemsize * run.unit.weights.trained
    vocabulary = fields_of(job.draft.model_args).get("vocab_size")
    stock = job.draft.spec.build_loss_fn is build_cross_entropy_loss and not split.config.training.z_loss
    if job.device_type == "cpu" and split.dims.tp == 1 and stock and vocabulary:  # step/fused.py, which needs values.
        # In bfloat16, the logits and the weight's gradient exist in both precisions; so does an autocast weight.
        casts = job.dtype.itemsize < FLOAT32
        logits = (FLOAT32 + casts * job.dtype.itemsize) * chunk * vocabulary
        forward = sums + 3 * hidden + logits + narrow * (casts and not split.sharded)
        backward = sums + 3 * hidden + narrow * (casts and split.sharded)
        return _Cost(sums + hidden, 0, forward, backward, backward)
    if chunk == tokens:
        return cost
    inner = _traced_cost(run.unit, chunk / split.tokens_per_row, "none", split.hidden)
    forward = sums + hidden * (1 + (split.dims.tp > 1)) + max(inner.forward, inner.backward)
    backward = sums + hidden + (hidden + sums + narrow * (narrow < sums)) * (job.device_type != "cpu")
    return _Cost(sums + hidden, 0, forward, backward, backward)


@lru_cache(maxsize=2**14)
def _traced_cost(unit: Unit, rows: float, recompute: str, hidden: float) -> _Cost:
    forward = rows * unit.forward.by_row + unit.thinning * unit.forward.fixed
    backward = forward[-1] + rows * unit.backward.by_row + unit.thinning * unit.backward.fixed
    gradients = unit.thinning * unit.backward.gradients
    held = {"none": unit.forward.by_row[-1], "full": hidden, "selective": hidden + unit.forward.counts["costly"]}
    again = max(forward.max(), rows * held[recompute])
    return _Cost(
        rows * held[recompute],
        unit.thinning * unit.forward.fixed[-1],
        again,
        max(again, (backward + gradients).max()),
        max(again, (backward + np.diff(gradients, prepend=0)).max()),
    )
