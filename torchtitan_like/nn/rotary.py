"""Rotary position embeddings, pairing feature i with feature i + dim/2 as Hugging Face checkpoints do."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from torchtitan_like.nn.yarn import YarnScaling


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3.1's longer context: slow rotations get `factor` times slower, fast ones stay, and the rest blend."""

    rope_type: Literal["llama3"] = field(default="llama3", kw_only=True)
    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    def __call__(self, frequencies: Tensor) -> Tensor:
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept)


class Rotary(nn.Module):
    """Turns positions into the cosines and sines for `rotate`. It keeps no table, and so has no longest sequence."""

    def __init__(self, dim: int, theta: float, scaling: Callable[[Tensor], Tensor] | YarnScaling | None = None) -> None:
        """A function as `scaling` changes the frequencies."""
        super().__init__()
        self.dim, self.theta = dim, theta
        self.scaling = scaling.ramp(dim, theta) if isinstance(scaling, YarnScaling) else scaling
        self.gain = scaling.rotary_gain() if isinstance(scaling, YarnScaling) else 1.0

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [batch or 1, seq, 1, dim / 2], in float32."""
        exponents = torch.arange(0, self.dim, 2, device=positions.device, dtype=torch.float32) / self.dim
        frequencies = 1.0 / self.theta**exponents
        if self.scaling is not None:
            frequencies = self.scaling(frequencies)
        angles = positions[:, :, None, None] * frequencies
        return angles.cos() * self.gain, angles.sin() * self.gain


YarnRotary = Rotary


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate [batch, seq, heads, dim], or as many of its first features as there are angles for."""
    pairs = cos.shape[-1]
    first, second, *rest = (
        x.chunk(2, dim=-1) if x.shape[-1] == 2 * pairs else x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    )
    rotated = [torch.addcmul(first * cos, second, -sin), torch.addcmul(second * cos, first, sin)]
    return torch.cat([*rotated, *rest], dim=-1).to(x.dtype)
