"""Rounding to bfloat16 up or down by chance, so that changes too small for it still add up over the steps."""

import math

import torch
from torch import Tensor

from torchtitan_like.model.names import local, offsets_of
from torchtitan_like.runtime.device import kind_of


def round_into(target: Tensor, values: Tensor, seed: int) -> None:
    """Store this rank's float32 `values`, which it spoils, in its part of the bfloat16 `target`.

    Each index of each dimension of the whole tensor draws 16 bits, and an element takes the XOR of its indices' bits.
    So the layout has no say, the chances are exact, and any two elements are independent.
    """
    generator, offsets = torch.Generator().manual_seed(seed), offsets_of({"": target})[""] or (0,)
    own, values = torch.atleast_1d(local(target), values)
    draws = []
    for whole, first, count in zip(target.shape or (1,), offsets, own.shape, strict=True):
        bits = torch.randint(2**16, (whole,), generator=generator, dtype=torch.int32)
        draws.append(bits[first : first + count].to(own.device, non_blocking=True))
    of_rows, of_rest = draws[0].view(-1, *[1] * (own.ndim - 1)), draws[0].new_zeros(())
    for bits in draws[1:]:
        of_rest = of_rest[..., None] ^ bits
    at_once = 2**26 if kind_of(own.device).is_accelerator else 2**17  # On a CPU, what stays in the cache.
    rows = max(1, at_once // max(1, math.prod(own.shape[1:])))
    for to, given, bits in zip(own.split(rows), values.split(rows), of_rows.split(rows), strict=True):
        given.view(torch.int32).add_(bits ^ of_rest).bitwise_and_(-(2**16))
        to.copy_(given)
