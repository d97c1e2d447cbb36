"""The part of a chunked linear recurrence that has to go one chunk after another."""

import re

import torch
from torch import Tensor

_NAME = re.sub(r"\W", "_", __name__).strip("_")  # An export's copy gets a name of its own.


def scan_by_chunk(
    decay: Tensor,
    write: Tensor,
    values: Tensor,
    read: Tensor | None,
    extra: Tensor | None,
    first: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """For each chunk in turn: `errors = values - read @ S`, and then `S = decay * S + write.mT @ errors + extra`.

    Tensors are [chunk, batch, ...]: `write` and `read` end in [position, key], `values` in [position, value], `extra`
    in [key, value] and `decay` in [1, 1]. The state S adds up in float32, from `first` or from zero.
    Returns the state before each chunk, the errors, and the last state.
    """
    shape = values.shape[1], write.shape[-1], values.shape[-1]
    state = decay.new_zeros(shape) if first is None else first.clone()
    states, errors = values.new_empty(len(values), *shape), values.clone(memory_format=torch.contiguous_format)
    chunks = range(len(values))
    with torch.autocast(values.device.type, enabled=False):
        for n in reversed(chunks) if reverse else chunks:
            states[n] = state
            if read is not None:
                errors[n].baddbmm_(read[n], states[n], alpha=-1)
            state.mul_(decay[n]).add_(write[n].mT @ errors[n])
            if extra is not None:
                state.add_(extra[n])
    return states, errors, state


scan = torch.library.custom_op(f"torchtitan_like::{_NAME}", scan_by_chunk, mutates_args=())
"""To the compiler and to a plan it is one node, however many chunks there are. The trainer gives a GPU one kernel."""


@scan.register_fake
def _shapes(decay: Tensor, write: Tensor, values: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    shape = values.shape[1], write.shape[-1], values.shape[-1]
    return values.new_empty(len(values), *shape), values.new_empty(values.shape), decay.new_empty(shape)
