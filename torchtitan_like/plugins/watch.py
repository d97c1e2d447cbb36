"""Each layer's weight and gradient norms, in the metrics of every logged step."""

from collections import defaultdict
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.config.section import Section
from torchtitan_like.model.info import blocks_of
from torchtitan_like.model.names import local, named_parameters
from torchtitan_like.plugins.contract import Plugin
from torchtitan_like.plugins.registry import register_plugin


class WatchSettings(Section):
    per: Literal["layer", "parameter"] = "layer"
    """What gets its own figures. A layer is a block, or a module outside the blocks."""


class Watch(Plugin):
    """Logs each layer's weight and gradient norms."""

    name = "watch"
    order = 50

    def __init__(self, configurations: dict[str, Any]) -> None:
        super().__init__(configurations)
        self.settings = self.read_table("watch", WatchSettings)

    def callbacks(self, trainer: TrainState) -> list[Callback]:
        return [Norms(trainer.blueprint, self.settings.per)]


class Norms(Callback):
    """Of the weights that a step used, and of their gradients before clipping."""

    def __init__(self, blueprint: nn.Module, per: str) -> None:
        self.planned = dict(blueprint.named_parameters())
        rows = {parameter: row for row, parameter in enumerate(self.planned.values())}
        self.rows = {name: rows[p] for name, p in blueprint.named_parameters(remove_duplicate=False)}
        blocks = list(blocks_of(blueprint))
        self.groups = [name if per == "parameter" else _layer(name, blocks) for name in self.planned]

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        if not trainer.metrics.should_log(trainer.step):
            return
        table = torch.zeros(len(self.planned), 3, dtype=torch.float64, device=trainer.device)
        for name, parameter in named_parameters(trainer.model_parts).items():
            weight, row = local(parameter.detach()), table[self.rows[name]]
            row[0], row[1] = weight.numel(), _squares(weight)
            row[2] = 0.0 if parameter.grad is None else _squares(local(parameter.grad))
        totals = trainer.parallel_dims.all_reduce(table, "world").tolist()

        squares: dict[str, float] = defaultdict(float)
        for group, planned, (elements, weights, gradients) in zip(
            self.groups, self.planned.values(), totals, strict=True
        ):
            share = planned.numel() / max(elements, 1)  # One over the number of copies, in whatever layout.
            squares[f"weight_norm/{group}"] += weights * share
            if planned.requires_grad:
                squares[f"grad_norm/{group}"] += gradients * share
        result.metrics |= {key: value**0.5 for key, value in squares.items()}


def _layer(name: str, blocks: list[str]) -> str:
    return next((block for block in blocks if name.startswith(f"{block}.")), name.rpartition(".")[0] or name)


def _squares(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).square()


register_plugin(Watch, configuration_and_paths=["watch"])
