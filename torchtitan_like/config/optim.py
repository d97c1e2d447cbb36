"""`[optimizer]` and `[lr_scheduler]`."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from torchtitan_like.config.section import Section


class Optimizer(Section):
    """The update rule."""

    name: Literal["AdamW", "Adam", "SGD"] = "AdamW"
    """The algorithm."""
    lr: PositiveFloat = 8e-4
    """The peak learning rate."""


class LRScheduler(Section):
    """Warmup, stable, decay."""

    warmup_steps: NonNegativeInt = 10
    """Steps until the peak."""
