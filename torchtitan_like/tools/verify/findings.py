"""The differences that a row of `verify` showed, and how large each may be."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from torchtitan_like.runtime.layouts import Layout

CHECKS = (
    "padding",
    "packing",
    "local_batch_size",
    "recomputation",
    "kernels",
    "transformers",
    "eval",
    "export",
    "compiling",
)
"""The rows beside the layouts."""
TOLERANCES = {
    "initial weights": 0.0,
    "batches": 0.0,
    "loss": 1e-5,
    "logits": 1e-4,
    "gradient norm": 1e-4,
    "gradients": 1e-4,
    "weights": 1e-4,
    "resume": 1e-4,
}


class NotCheckedError(Exception):
    """A check does not apply to this run. The message says why."""


class Difference(NamedTuple):
    size: float
    where: str


@dataclass
class Findings:
    worst: dict[str, Difference] = field(default_factory=dict)
    """For each check that was made, the largest relative difference."""
    error: str | None = None
    """Why the row did not run to its end."""
    skipped: str | None = None
    """Why it does not apply."""
    against: str = "the plain loop"
    same_bits_as: Layout | None = None
    """Under `training.exact`, the layout that was compared with, and with no tolerance."""

    def add(self, check: str, size: float, where: str) -> None:
        size = math.inf if math.isnan(size) else size
        if check not in self.worst or size > self.worst[check].size:
            self.worst[check] = Difference(size, where)

    def merge(self, other: "Findings", *more: "Findings") -> None:
        for check, difference in (item for each in (other, *more) for item in each.worst.items()):
            self.add(check, *difference)

    @property
    def failures(self) -> dict[str, Difference]:
        allowed = dict.fromkeys(TOLERANCES, 0.0) if self.same_bits_as else TOLERANCES
        return {check: found for check, found in self.worst.items() if found.size > allowed[check]}

    @property
    def same(self) -> bool:
        return self.error is None and not self.failures
