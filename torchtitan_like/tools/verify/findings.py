"""The differences from one process that a layout showed, and how large each may be."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

TOLERANCES = {
    "initial weights": 0.0,
    "batches": 0.0,
    "loss": 1e-5,
    "gradient norm": 1e-4,
    "gradients": 1e-4,
    "weights": 1e-4,
    "resume": 1e-4,
}


class Difference(NamedTuple):
    size: float
    where: str


@dataclass
class Findings:
    worst: dict[str, Difference] = field(default_factory=dict)
    """For each check that was made, the largest relative difference."""
    error: str | None = None
    """Why the layout did not run to its end."""

    def add(self, check: str, size: float, where: str) -> None:
        size = math.inf if math.isnan(size) else size
        if check not in self.worst or size > self.worst[check].size:
            self.worst[check] = Difference(size, where)

    def merge(self, other: "Findings") -> None:
        for check, difference in other.worst.items():
            self.add(check, *difference)

    @property
    def failures(self) -> dict[str, Difference]:
        return {check: found for check, found in self.worst.items() if found.size > TOLERANCES[check]}

    @property
    def same(self) -> bool:
        return self.error is None and not self.failures
