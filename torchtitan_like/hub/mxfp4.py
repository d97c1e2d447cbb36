"""MXFP4, in which gpt-oss is published: 4-bit floats, two to a byte, with a power of two for each 32 of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

BLOCKS, SCALES = "_blocks", "_scales"
"""After the name of a stack of matrices [experts, in, out], those of its two stored tensors."""
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def decoded_shape(blocks: Sequence[int], scales: Sequence[int]) -> tuple[int, ...] | None:
    """From [experts, out, in / 32, 16] and [experts, out, in / 32]."""
    return (scales[0], 32 * scales[2], scales[1]) if len(scales) == 3 and tuple(blocks) == (*scales, 16) else None


def decode(blocks: Tensor, scales: Tensor) -> Tensor:
    """bfloat16 holds every value exactly."""
    values = torch.tensor([sign * size for sign in (1, -1) for size in _MAGNITUDES], dtype=torch.bfloat16)
    by_byte = torch.cartesian_prod(values, values).flip(-1)  # The low four bits come first.
    decoded = values.new_empty(*scales.shape, 32)
    for expert, (own, exponents) in enumerate(zip(blocks, scales, strict=True)):
        decoded[expert] = by_byte[own.int()].flatten(-2) * torch.exp2(exponents[..., None] - 127.0)
    return decoded.flatten(-2).mT
