"""Which of our kernels a run on a CPU takes, in the place of torch's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.kernels.attention import OwnAttend
from torchtitan_like.kernels.delta import delta_rule
from torchtitan_like.kernels.library import DTYPES, library
from torchtitan_like.kernels.products import add_product, grouped_product, own_products, rounded_product
from torchtitan_like.kernels.routing import route
from torchtitan_like.kernels.rows import convolve, softmax_at
from torchtitan_like.nn.attend import Mask
from torchtitan_like.nn.kernels import CPUKernels, kernels_for, on_cpu_tensors
from torchtitan_like.runtime.device import libraries_lag

COSTLY_OPERATORS = [
    torch.ops.torchtitan_like.attention.default,
    torch.ops.torchtitan_like.grouped_product.default,
    torch.ops.torchtitan_like.rounded_product.default,
]
LEAST_WIDTH = 256
"""A narrower model's steps are too short to repay a build, or a call through Python for each product."""


class OwnKernels(CPUKernels):
    replacements: dict[str, Any] = {
        "delta_rule": delta_rule,
        "convolve": convolve,
        "route": route,
        "softmax_at": softmax_at,
    }

    def any_attention(self, mask: Mask) -> Callable[..., Tensor] | None:
        return OwnAttend(mask)

    def replacement(self, name: str, like: Tensor) -> Callable[..., Tensor] | None:
        return self.replacements.get(name) if like.dtype in DTYPES else None

    def value_width(self, k: Tensor, v: Tensor) -> int:
        return v.shape[-1]


class WithOwnProducts(OwnKernels):
    replacements = OwnKernels.replacements | {"rounded_product": rounded_product, "add_product": add_product}

    def grouped_product(self, rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        return grouped_product(rows, weight if weight.dtype in DTYPES else weight.to(rows.dtype), counts)


def kernels_for_steps(width: int, compiled: bool) -> Callable[[], AbstractContextManager[None]]:
    """What to enter for the forward and backward passes of a model on this CPU."""
    is_free = type(kernels_for(torch.device("cpu"))) is CPUKernels  # Unless they stand in for a GPU's.
    if not (is_free and (compiled or width >= LEAST_WIDTH)) or library() is None:
        return nullcontext
    return partial(_in_use, WithOwnProducts() if has_own_products(width) else OwnKernels())


def has_own_products(width: int) -> bool:
    return width >= LEAST_WIDTH and libraries_lag()


@contextmanager
def _in_use(kernels: OwnKernels) -> Iterator[None]:
    with on_cpu_tensors(kernels), own_products() if isinstance(kernels, WithOwnProducts) else nullcontext():
        yield
