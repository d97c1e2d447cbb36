"""Adding up a weight's gradient in float32, from passes that compute in bfloat16."""

from typing import Self

import torch
from torch import Tensor, nn

from torchtitan_like.nn.kernels import kernels_for
from torchtitan_like.runtime.device import has_wide_products
from torchtitan_like.runtime.torch_private import is_whole_backward_pass


class GradientSum:
    """One weight's gradient so far. It is held in two tensors, so that a compiled backward pass can add to it."""

    total: Tensor

    def __init__(self, weight: Tensor, copy: Tensor) -> None:
        self.weight, self.copy = weight, copy
        self.has_begun = torch.tensor(weight.grad is not None)
        """On the host. Until it is true, `total` holds no values."""
        if weight.grad is not None:
            self.total = weight.grad

    def allocated(self) -> Self:
        if not hasattr(self, "total"):
            self.total = torch.empty_like(self.weight)
        return self

    def add(self, gradient: Tensor) -> None:
        total = self.allocated().total.data
        if _begin(self.has_begun):
            total.copy_(gradient)
        else:
            total.add_(gradient)

    def add_product(self, left: Tensor, right: Tensor) -> None:
        add_product(self.total.data, left, right, first=_begin(self.has_begun))

    def result(self) -> Tensor | None:
        return self.total if self.has_begun else None


def sum_of(layer: nn.Module) -> GradientSum | None:
    """The sum to which a layer may add directly. It has none while `functional_call` gives it another weight."""
    found: GradientSum | None = getattr(layer, "gradient_sum", None)
    return found if found is not None and layer.weight is found.copy else None


def add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """`total += left @ right`, or if `first`, `total = left @ right`."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
    elif has_wide_products(total.device):
        torch.addmm(total, left, right, total.dtype, beta=0 if first else 1, out=total)
    elif own := kernels_for(total.device).replacement("add_product", left):
        own(total, left, right, first)
    elif first:
        total.copy_(left @ right)
    else:
        total.add_(left @ right)


def _begin(has_begun: Tensor) -> bool:
    """Whether this is the first term of a sum."""
    is_first = not has_begun
    if is_first:
        has_begun.data.fill_(True)
    return is_first


# As operators, these can be part of a compiled graph. Every write goes through `.data`, because autograd would refuse
# a sum that another use of the weight has changed since the forward pass. They do nothing in `torch.autograd.grad`,
# which leaves the gradients of weights alone.
_library = torch.library.Library("torchtitan_like", "FRAGMENT")
_library.define("sum_product(Tensor(a!) total, Tensor(b!) has_begun, Tensor gradient, Tensor inputs) -> ()")
_library.define("sum_rows(Tensor(a!) total, Tensor(b!) has_begun, Tensor ids, Tensor gradient) -> ()")


def _sum_product(total: Tensor, has_begun: Tensor, gradient: Tensor, inputs: Tensor) -> None:
    if is_whole_backward_pass():
        add_product(total.data, gradient.T, inputs, first=_begin(has_begun))


def _sum_rows(total: Tensor, has_begun: Tensor, ids: Tensor, gradient: Tensor) -> None:
    if is_whole_backward_pass():
        if _begin(has_begun):
            total.data.zero_()
        total.data.index_put_((ids,), gradient.to(total.dtype), accumulate=True)


for _name, _function in {"sum_product": _sum_product, "sum_rows": _sum_rows}.items():
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchtitan_like::{_name}", lambda *_: None, lib=_library)
