"""Leaving some parameters untrained."""

from typing import Any

from torch import nn

from torchtitan_like.checkpoint import SavedCheckpoint
from torchtitan_like.config import JobConfig
from torchtitan_like.config.section import Section
from torchtitan_like.plugins.contract import Names, Plugin, Weights
from torchtitan_like.plugins.patterns import matches, no_match


class FreezeSettings(Section):
    patterns: Names
    """The parameters to freeze, by name pattern."""
    exclude: Names = []
    """Patterns of parameters that are trained although they match `patterns`."""


class Freeze(Plugin):
    """Freezes parameters by name pattern."""

    name = "freeze"
    order = 30

    def __init__(self, configurations: dict[str, Any]) -> None:
        super().__init__(configurations)
        self.settings = self.read_table("freeze", FreezeSettings)
        if not self.settings.patterns:
            raise self.error("freeze.patterns", "is empty; name what to freeze")

    def augmentation(self, model: nn.Module, config: JobConfig) -> None:
        chosen = set().union(*(self._select(model, "patterns", pattern) for pattern in self.settings.patterns))
        chosen, spared = {parameter for parameter in chosen if parameter.requires_grad}, set()
        for pattern in self.settings.exclude:
            if not (found := self._select(model, "exclude", pattern) & chosen):
                why = (
                    "freeze.patterns does not match it, or it is frozen already (under LoRA, see lora.modules_to_save)"
                )
                raise self.error("freeze.exclude", f"has {pattern!r}, which changes nothing: {why}; leave it out")
            spared |= found
        for parameter in chosen - spared:
            parameter.requires_grad_(False)

    def _select(self, model: nn.Module, key: str, pattern: str) -> set[nn.Parameter]:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        if not (found := {parameter for name, parameter in parameters.items() if matches(name, pattern)}):
            raise self.error(f"freeze.{key}", no_match(pattern, parameters, "parameter"))
        return found

    def final_weights(self, weights: Weights, checkpoint: SavedCheckpoint) -> Weights:
        """Freezing matters only to training."""
        return weights
