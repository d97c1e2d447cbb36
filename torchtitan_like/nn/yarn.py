"""YaRN: rotary positions stretched to a longer context than the model was first trained on."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class YarnScaling:
    """Named as in `config.json`. Rotations that turn `beta_fast` times in the original context stay as they are, and
    those that turn `beta_slow` times get `factor` times slower."""

    rope_type: Literal["yarn"] = field(default="yarn", kw_only=True)
    factor: float = 4.0
    original_max_position_embeddings: int = 4096
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def __post_init__(self) -> None:
        if self.factor < 1 or self.original_max_position_embeddings < 1 or not 0 < self.beta_slow < self.beta_fast:
            raise ValueError("factor and the original length must be 1 or more, and 0 < beta_slow < beta_fast")

    def gain(self, strength: float) -> float:
        """How much longer queries and keys get, to keep attention as sharp over more positions."""
        return 1 + 0.1 * strength * math.log(self.factor)

    def ends(self, fast: float, slow: float) -> tuple[float, float]:
        """The pairs of features between which rotations get slower."""
        return math.floor(fast), math.ceil(slow)

    def ramp(self, dim: int, theta: float) -> "_Ramp":
        """Returns the function that slows the frequencies of `dim` features."""
        turns = self.original_max_position_embeddings / (2 * math.pi)
        fast, slow = (dim / 2 * math.log(turns / beta, theta) for beta in (self.beta_fast, self.beta_slow))
        first, last = self.ends(fast, slow)
        return _Ramp(max(first, 0), min(last, dim - 1), self.factor)

    def rotary_gain(self) -> float:
        """Returns the factor on the cosines and sines."""
        if self.mscale and self.mscale_all_dim:
            return self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return self.gain(1)


@dataclass(frozen=True)
class _Ramp:
    """Slows the pairs of features from not at all at `first` to `factor` times at `last`."""

    first: float
    last: float
    factor: float

    def __call__(self, frequencies: Tensor) -> Tensor:
        pairs = torch.arange(len(frequencies), device=frequencies.device)
        slowed = ((pairs - self.first) / (self.last - self.first or 1)).clamp(0, 1)
        return torch.lerp(frequencies, frequencies / self.factor, slowed)
