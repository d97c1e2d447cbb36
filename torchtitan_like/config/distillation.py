"""`[distillation]`."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from torchtitan_like.config.section import Section, UserPath


class Distillation(Section):
    """Learning from the predictions of a frozen model with the same vocabulary."""

    teacher: UserPath | None = None
    """The model to learn from: a run, one of its checkpoints, a Hugging Face folder or hub id, or `sample-teacher`."""
    weight: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The weight of the distillation loss. The ordinary loss gets 1 minus this."""
    temperature: PositiveFloat = 1.0
    """The logits of both models are divided by this before they are compared."""
