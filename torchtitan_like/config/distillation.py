"""`[distillation]`."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from torchtitan_like.config.section import Section, UserPath


class Distillation(Section):
    """Learning from the predictions of a frozen model with the same vocabulary."""

    teacher: UserPath | None = None
    """A run, one of its checkpoints, a Hugging Face folder or hub id, or `sample-teacher`."""
    weight: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The teacher's share of the objective. The main loss gets the rest."""
    temperature: PositiveFloat = 1.0
    """Divides the logits of both models."""
