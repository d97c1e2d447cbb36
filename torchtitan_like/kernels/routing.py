"""Sending tokens to their experts and adding up the results, each in one pass of rows.cpp."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.kernels.library import by_rows, call


def route(run: Callable[[Tensor], Tensor], x: Tensor, order: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """`Mixture.route`, where `order` sorts the flattened choices by expert and `run` gets rows of `dtype`."""
    top_k = weights.shape[-1]
    tokens, places = (order // top_k)[:, None], order.argsort().view(-1, top_k)
    rows = run(_Send.apply(x.flatten(0, -2), tokens, places, dtype))
    return _Collect.apply(rows, weights.reshape(-1, top_k), tokens, places, order).unflatten(0, weights.shape[:-1])


def _outputs(source: Tensor, index: Tensor, dtype: torch.dtype, *_: Any) -> tuple[Tensor, Tensor]:
    return source.new_empty(len(index), source.shape[1], dtype=dtype), index.new_zeros(index.shape, dtype=torch.float32)


@torch.library.custom_op("torchtitan_like::mix_rows", mutates_args=(), device_types="cpu")
def _mix(
    source: Tensor, index: Tensor, dtype: torch.dtype, weights: Tensor | None, other: Tensor | None
) -> tuple[Tensor, Tensor]:
    out, dots = _outputs(source, index, dtype)
    weights = None if weights is None else weights.float().contiguous()
    other = None if other is None else by_rows(other)[None]
    call("mix_rows", out[None], dots, by_rows(source)[None], index.contiguous(), weights, other)
    return out, dots


_mix.register_fake(_outputs)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = x.dtype
        ctx.save_for_backward(places)
        return _mix(x, tokens, dtype, None, None)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _mix(gradient, ctx.saved_tensors[0], ctx.dtype, None, None)[0], None, None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, tokens: Tensor, places: Tensor, order: Tensor) -> Tensor:
        if len(rows) != len(order) or rows.ndim != 2:
            raise ValueError(f"the experts got {len(order)} rows, and returned {list(rows.shape)}")
        ctx.save_for_backward(rows, weights, tokens, places, order)
        return _mix(rows, places, rows.dtype, weights, None)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, tokens, places, order = ctx.saved_tensors
        for_rows, dots = _mix(gradient, tokens, rows.dtype, weights.flatten()[order], rows)
        return for_rows, dots.flatten()[places].to(weights.dtype), None, None, None
