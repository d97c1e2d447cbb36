"""rows.cpp as torch operators."""

from typing import Any

import torch
from torch import Tensor

from torchtitan_like.kernels.library import by_rows, call


def softmax_at(logits: Tensor, labels: Tensor) -> Tensor:
    """Turn [rows, a multiple of 16] into probabilities in place. Returns those at `labels` [rows, 1], in float32."""
    found = logits.new_empty(labels.shape, dtype=torch.float32)
    call("softmax_at", found, logits[None], labels.long().contiguous())
    return found


def _inputs(x: Tensor, taps: Tensor, ids: Tensor | None) -> tuple[Tensor | None, ...]:
    ids = None if ids is None else by_rows(ids.long().expand(x.shape[:2]))
    return by_rows(x), by_rows(taps.float().expand(len(x), -1, *x.shape[2:])), ids


def _gradients_like(x: Tensor, taps: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(len(x), len(taps), *x.shape[2:], dtype=torch.float32)


@torch.library.custom_op("torchtitan_like::convolve", mutates_args=(), device_types="cpu")
def convolve(x: Tensor, taps: Tensor, ids: Tensor | None) -> Tensor:
    """SiLU of the convolution of [batch, seq, heads, dim] by `taps` [distance, heads, dim], within each document."""
    call("convolve", out := x.new_empty(x.shape), *_inputs(x, taps, ids))
    return out


@torch.library.custom_op("torchtitan_like::convolve_backward", mutates_args=(), device_types="cpu")
def _gradients_by_sequence(x: Tensor, taps: Tensor, ids: Tensor | None, gradient: Tensor) -> tuple[Tensor, Tensor]:
    call("convolve_backward", *(outputs := _gradients_like(x, taps)), *_inputs(x, taps, ids), by_rows(gradient))
    return outputs


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    x, taps, ids = ctx.saved_tensors
    for_x, for_taps = _gradients_by_sequence(x, taps, ids, gradient)
    return for_x, for_taps.sum(0).to(taps.dtype), None


convolve.register_fake(lambda x, *_: x.new_empty(x.shape))
_gradients_by_sequence.register_fake(_gradients_like)
convolve.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
