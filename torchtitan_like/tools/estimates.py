"""Differences between groups of seeds, and loss against compute, each with its interval."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchtitan_like.errors import ConfigError

CONFIDENCE = 0.95
FEWEST_SIZES = 4
"""One more than the law has unknowns, or there would be no error to give an interval."""
_EXPONENTS = np.geomspace(0.005, 2, 2000)


class Gap(NamedTuple):
    mean: float
    interval: tuple[float, float] | None
    pairs: int


def spread(values: Sequence[float]) -> float | None:
    """The sample's standard deviation."""
    return statistics.stdev(values) if len(values) > 1 else None


def difference(values: Mapping[Any, float], baseline: Mapping[Any, float]) -> Gap:
    """From values by seed: paired over the seeds that both have, or with fewer than two of those, Welch's."""
    pairs = [values[seed] - baseline[seed] for seed in values if seed in baseline]
    if len(pairs) > 1:
        mean = statistics.fmean(pairs)
        return Gap(mean, _around(mean, statistics.variance(pairs) / len(pairs), len(pairs) - 1), len(pairs))
    sides = list(values.values()), list(baseline.values())
    mean = statistics.fmean(sides[0]) - statistics.fmean(sides[1])
    if min(map(len, sides)) < 2:
        return Gap(mean, None, 0)
    parts = [statistics.variance(side) / len(side) for side in sides]
    weight = sum(part**2 / (len(side) - 1) for part, side in zip(parts, sides, strict=True))
    return Gap(mean, _around(mean, sum(parts), sum(parts) ** 2 / weight if weight else 1), 0)


def _around(mean: float, variance: float, freedom: float) -> tuple[float, float]:
    from scipy.special import stdtrit

    half = float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(variance)
    return mean - half, mean + half


@dataclass(frozen=True)
class PowerLaw:
    """loss = floor + scale * (flops / unit) ** -exponent, by least squares on each size's mean."""

    floor: float
    scale: float
    exponent: float
    unit: float
    losses: Mapping[float, Sequence[float]]
    """By FLOPs, each seed's."""

    @classmethod
    def fit(cls, losses: Mapping[float, Sequence[float]]) -> "PowerLaw":
        require_sizes(list(losses))
        unit, means = max(losses), np.array([statistics.fmean(each) for each in losses.values()])
        terms = (np.array(list(losses)) / unit) ** -_EXPONENTS[:, None]  # For each exponent, the rest is linear.
        centred = terms - terms.mean(1, keepdims=True)
        floors = (means.mean() - centred @ means / (centred**2).sum(1) * terms.mean(1)).clip(min=0)
        scales = (terms * (means - floors[:, None])).sum(1) / (terms**2).sum(1)
        best = ((floors[:, None] + scales[:, None] * terms - means) ** 2).sum(1).argmin()
        if scales[best] <= 0 or means[terms[0].argmin()] >= means[terms[0].argmax()]:
            raise ConfigError("the loss does not fall as compute grows, so no law fits; tune the larger sizes")
        return cls(float(floors[best]), float(scales[best]), float(_EXPONENTS[best]), unit, losses)

    def __call__(self, flops: float) -> float:
        return self.floor + self.scale * (flops / self.unit) ** -self.exponent

    def interval(self, flops: float) -> tuple[float, float]:
        """For one new run: the fit's error at that size, the sizes' scatter about the law, and that of seeds."""
        freedom, slopes = len(self.losses) - 3, np.array([self._slopes(size) for size in self.losses])
        scatter = sum((statistics.fmean(each) - self(size)) ** 2 for size, each in self.losses.items()) / freedom
        of_seeds = statistics.fmean(map(statistics.pvariance, self.losses.values()))  # What taking means removed.
        leverage = float(((self._slopes(flops) @ np.linalg.pinv(slopes)) ** 2).sum())
        return _around(self(flops), scatter * (1 + leverage) + of_seeds, freedom)

    def _slopes(self, flops: float) -> np.ndarray:
        term = (flops / self.unit) ** -self.exponent
        return np.array([1, term, -self.scale * term * math.log(flops / self.unit)])


def require_sizes(flops: Sequence[float]) -> None:
    """Budgets within a tenth of each other count as one."""
    ordered = sorted(flops)
    count = sum(size > 1.1 * below for below, size in zip([0.0, *ordered], ordered, strict=False))
    if count < FEWEST_SIZES:
        raise ConfigError(
            f"a ladder needs {FEWEST_SIZES} sizes with different FLOPs to fit, and has {count}; add more under [arms]"
        )
