"""products.cpp, in the place of torch's matrix products, and as an operator for experts."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.kernels.library import DTYPES, by_rows, call
from torchtitan_like.runtime.threads import replaced_kernels

_LEAST_PRODUCTS = 2**21  # Fewer do not repay the copies.


def own_products() -> AbstractContextManager[None]:
    """For a while, whatever multiplies large matrices on the CPU does it here: any model, compiled or not."""
    ways: dict[str, Any] = {"mm": _mm, "mm.out": _mm, "addmm": _addmm, "addmm.out": _addmm, "addmm_": _addmm_}
    kernels = {name: torch.library.get_kernel(f"aten::{name}", "CPU") for name in ways}
    return replaced_kernels({name: partial(_or_stock, ways[name], kernels[name]) for name in ways})


def _or_stock(own: Callable[..., Tensor | None], stock: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    result = own(*args, **kwargs)
    return stock.call_boxed(keys, *args, **kwargs) if result is None else result


def _addmm_(total: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor | None:
    return _addmm(total, a, b, out=total, **factors)


def _mm(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor | None:
    return _addmm(None, a, b, out=out)


def _addmm(
    addend: Tensor | None, a: Tensor, b: Tensor, out: Tensor | None = None, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    """None for all that torch should do or refuse itself."""
    if not (a.ndim == b.ndim == 2 and a.shape[1] == len(b) and alpha == 1 and beta in (0, 1) and a.dtype in DTYPES):
        return None
    shape, others = (len(a), b.shape[1]), [x for x in (addend, out) if x is not None]
    if min(shape) < 16 or a.numel() * shape[1] < _LEAST_PRODUCTS or any(x.dtype != a.dtype for x in (b, *others)):
        return None
    if any(x.shape not in (shape, shape[1:]) or x.stride(-1) != 1 for x in others):
        return None
    if out is not None and (out.shape != shape or out.stride(0) < shape[1]):
        return None
    out = a.new_empty(shape) if out is None else out
    addend = addend.expand(1, *shape) if addend is not None and beta else None
    call("product", out[None], _factor(a[None]), _factor(b[None]), addend)
    return out


def _factor(matrices: Tensor) -> Tensor:
    return matrices if matrices.stride(1) == 1 else by_rows(matrices)


def add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """`total += a @ b`, or if `first`, `total = a @ b`. The total may be float32 where the factors are bfloat16."""
    _check_sizes(a, b, total)
    call("product", total[None], _factor(a[None]), _factor(b[None]), None if first else total[None])


@torch.library.custom_op("torchtitan_like::rounded_product", mutates_args=(), device_types="cpu")
def rounded_product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight` in the precision of the rows. A float32 weight is rounded as it is read."""
    out = _product_like(rows, weight)
    add_product(out, rows, weight, first=True)
    return out


def _check_sizes(a: Tensor, b: Tensor, out: Tensor) -> None:
    """The C++ would read and write out of bounds."""
    fits = a.shape[1] == len(b) and out.shape == (len(a), b.shape[1]) and out.is_contiguous()
    if not fits or any(x.dtype not in DTYPES for x in (a, b, out)):
        raise ValueError(f"cannot multiply {a.dtype} {list(a.shape)} by {b.dtype} {list(b.shape)}")


def _product_like(rows: Tensor, weight: Tensor) -> Tensor:
    return rows.new_empty(len(rows), weight.shape[1])


def _save_factors(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _product_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    rows, weight = ctx.saved_tensors
    return rounded_product(gradient, weight.T), (rows.T @ gradient).to(weight.dtype)


rounded_product.register_fake(_product_like)
rounded_product.register_autograd(_product_backward, setup_context=_save_factors)


@torch.library.custom_op("torchtitan_like::grouped_product", mutates_args=(), device_types="cpu")
def grouped_product(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`grouped_linear` in the precision of the rows. A float32 weight is rounded as it is read, so no copy is kept."""
    _check(rows, weight, counts)
    out = _rows_like(rows, weight)
    call("grouped_product", out[None], _factor(rows[None]), _factor(weight.mT), counts.long().contiguous(), False)
    return out


@torch.library.custom_op("torchtitan_like::grouped_gradient", mutates_args=(), device_types="cpu")
def _weight_gradient(rows: Tensor, weight: Tensor, counts: Tensor, gradient: Tensor) -> Tensor:
    out = weight.new_empty(weight.shape)
    call("grouped_product", out, _factor(gradient[None]), _factor(rows[None]), counts.long().contiguous(), True)
    return out


def _check(rows: Tensor, weight: Tensor, counts: Tensor) -> None:
    sizes = counts.tolist()
    if (sum(sizes), len(sizes), rows.shape[1]) != (len(rows), len(weight), weight.shape[2]) or min(sizes) < 0:
        raise ValueError(f"rows {list(rows.shape)} in groups of {sizes} do not fit the weight {list(weight.shape)}")


def _rows_like(rows: Tensor, weight: Tensor, *_: Tensor) -> Tensor:
    return rows.new_empty(len(rows), weight.shape[1])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (rows, weight, counts), (for_rows, for_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
    return (
        grouped_product(gradient, weight.mT, counts) if for_rows else None,
        _weight_gradient(rows, weight, counts, gradient) if for_weight else None,
        None,
    )


grouped_product.register_fake(_rows_like)
_weight_gradient.register_fake(lambda rows, weight, *_: weight.new_empty(weight.shape))
grouped_product.register_autograd(_backward, setup_context=_save_factors)
