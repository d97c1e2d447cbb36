"""Judging a state before it is saved: by the losses so far, by the weights, and by whether their copies agree."""

import math

import torch
from torch import nn

from torchtitan_like.callback import TrainState
from torchtitan_like.checkpoint.bad_steps import BadSteps, Health
from torchtitan_like.console import notice
from torchtitan_like.errors import RunError
from torchtitan_like.metrics.norms import squared_norms
from torchtitan_like.model.names import is_first_copy, local, named_weights

_DOUBTFUL_JUMP, _FATAL_JUMP = 1.5, 10  # Factors by which one step changes the weights' norm.
_ROUNDING = 1e-4  # Of a weight's norm. Hosts with unlike processors may differ by less.


class DriftError(RunError):
    """The ranks' copies of a weight differ, so a checkpoint would hold a model that no rank had."""


def bad_steps_of(trainer: TrainState) -> BadSteps:
    """Find the trainer's `BadSteps`. An ejected loop may lack one, and then only its weights are judged."""
    found = next((callback for callback in trainer.callbacks if isinstance(callback, BadSteps)), None)
    if found is None:
        found = BadSteps(trainer.config.faults)
        found.losses.calm_step = trainer.step
    return found


def judge(trainer: TrainState, norms_before: dict[str, float] | None) -> Health:
    """Judge the present state by the losses and the weights. All ranks call this together."""
    planned = named_weights([trainer.blueprint])
    of_steps = bad_steps_of(trainer).health(trainer.step, trainer.step >= trainer.config.training.steps)
    of_weights = _health_of_weights(trainer.step, weight_norms(trainer), norms_before)
    health = max(of_steps, of_weights, key=lambda each: (each.verdict == "diverged", each.verdict != "healthy"))
    drifted = {} if health.verdict == "diverged" else _drifted_copies(trainer)
    for name in (name for name, is_far in drifted.items() if is_far and isinstance(planned[name], nn.Parameter)):
        raise DriftError(
            f"step {trainer.step} is not saved: the ranks' copies of {name} have drifted apart. A callback or the "
            "spec changes weights on some ranks only, or a device is faulty"
        )
    if drifted:
        notice(f"The ranks' copies of {next(iter(drifted))} are not equal, and a checkpoint holds one of them.")
    return health


def weight_norms(trainer: TrainState) -> dict[str, float]:
    return squared_norms(trainer, lambda parameter: parameter, torch.float32)


def _health_of_weights(step: int, now: dict[str, float], before: dict[str, float] | None) -> Health:
    """Judge the latest update by what it did to the weights' norm, since no loss has shown it yet."""
    if diverged := [name for name, squares in now.items() if not math.isfinite(squares)]:
        return Health("diverged", step, f"{diverged[0]} is not finite, or nearly overflows")
    old, new = math.sqrt(sum((before or now).values())), math.sqrt(sum(now.values()))
    if not old > 0 or old / _DOUBTFUL_JUMP < new < old * _DOUBTFUL_JUMP:
        return Health()
    why = f"step {step} took the weights' norm from {old:.4g} to {new:.4g}"
    return Health("diverged" if new > old * _FATAL_JUMP else "doubtful", step, why)


def _drifted_copies(trainer: TrainState) -> dict[str, bool]:
    """Find the weights whose copies are not equal bit for bit, and say if each differs by more than rounding.

    Every stage's copies must add up to a multiple of one of them, so one sum over all ranks settles all weights.
    """
    dims, planned = trainer.parallel_dims, named_weights([trainer.blueprint])
    if dims.world_size == 1:
        return {}
    rows = {name: row for row, name in enumerate(planned)}
    # For each weight and stage: over all copies, and over the first alone.
    bits = torch.zeros(len(planned), dims.pp, 2, dtype=torch.int64, device=trainer.device)
    sums = torch.zeros(len(planned), dims.pp, 2, 3, dtype=torch.float64, device=trainer.device)
    for name, weight in named_weights(trainer.model_parts).items():
        if name in rows and (part := local(weight.detach()).reshape(-1)).numel() and not part.is_complex():
            place = rows[name], dims.index("pp"), slice(2 if is_first_copy(weight, dims) else 1)
            word = {1: torch.int8, 2: torch.int16}.get(part.element_size(), torch.int32)
            bits[place] = part.contiguous().view(word).sum(dtype=torch.int64)
            values = part.double()
            sums[place] = torch.stack([values.new_full((), part.numel()), values.sum(), values @ values])
    bits, sums = dims.all_reduce(bits, "world").cpu(), dims.all_reduce(sums, "world").cpu()

    one = sums[:, :, 1]
    copies, holder = sums[:, :, 0, 0] / one[:, :, 0].clamp(min=1), one[:, :, 0].argmax(1)
    index = torch.arange(len(planned))
    differs = (bits[:, :, 0] != copies.long() * bits[index, holder, 1, None]).any(1)
    wanted = one[index, holder]
    gaps = (sums[:, :, 0] - copies[..., None] * wanted[:, None]).abs().amax(1)
    is_close = (gaps[:, 1] <= _ROUNDING * wanted[:, 2].sqrt()) & (gaps[:, 2] <= _ROUNDING * wanted[:, 2])
    return {name: not is_close[row] for name, row in rows.items() if differs[row]}
