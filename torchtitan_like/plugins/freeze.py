"""Leaving some parameters untrained."""

from typing import Any

from torch import nn

from torchtitan_like.config import JobConfig
from torchtitan_like.config.section import Section
from torchtitan_like.plugins.contract import Names, Plugin
from torchtitan_like.plugins.patterns import matches, no_match
from torchtitan_like.plugins.registry import register_plugin


class FreezeSettings(Section):
    patterns: Names
    """The parameters to freeze, by name pattern."""
    exclude: Names = []
    """Those among them to train all the same."""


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
        for parameter in self._select(model, "patterns") - self._select(model, "exclude"):
            parameter.requires_grad_(False)

    def _select(self, model: nn.Module, key: str) -> set[nn.Parameter]:
        parameters, selected = dict(model.named_parameters(remove_duplicate=False)), set()
        for pattern in getattr(self.settings, key):
            if not (found := {parameter for name, parameter in parameters.items() if matches(name, pattern)}):
                raise self.error(f"freeze.{key}", no_match(pattern, parameters, "parameter"))
            selected |= found
        return selected


register_plugin(Freeze, configuration_and_paths=["freeze"])
