"""Carrying settings from a base shape to a wider or deeper model: µP for width, and CompleteP for depth.

Both multiply some activations by a factor. Here that factor is inside the weight before it: its initial value and its
rate have it too. The run is the same, and `forward` and exports are those of the plain model.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.branches import probe_branch_ends
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.model.init import initial_size
from torchtitan_like.model.names import local
from torchtitan_like.model.probes import Probes
from torchtitan_like.optim.muon import adamw_scale


class Factors(NamedTuple):
    """On what the parameter has at the base shape. Weight decay is divided by the rate's, so their product stays."""

    size: float
    adamw_rate: float
    muon_rate: float
    eps: float


class Scaling:
    """`model` and `base` are blueprints, and `probes` are the model's."""

    algorithms = ("AdamW", "Muon")

    def __init__(self, model: nn.Module, base: nn.Module, probes: Probes) -> None:
        self.info, self.base, self.probes = ModelInfo(model), ModelInfo(base), probes
        self.depth = len(self.info.blocks) / len(self.base.blocks) if self.base.blocks else 1.0
        self._shapes, self._base_shapes = (
            {name: parameter.shape for name, parameter in each.named_parameters()} for each in (model, base)
        )
        self._last, self._last_of_base = (
            {_in_block(info, name): name for name in info.roles} for info in (self.info, self.base)
        )
        for name in self._shapes:
            if _in_block(self.info, name) not in self._last_of_base:
                raise ConfigError(f"model.base_args: the base model has nothing like {name}; change only sizes")
        embeddings = (name for name, role in self.info.roles.items() if role == "embedding")
        self.width = next((self._growth(name)[1] for name in embeddings), 1.0)

    @property
    def changes_nothing(self) -> bool:
        return self._shapes == self._base_shapes

    @cached_property
    def factors(self) -> dict[str, Factors]:
        """By the spectral condition: each matrix and its update keep a norm of sqrt(outputs / inputs)."""
        found, ends, last_gains = {}, self._branch_ends(), self._last_gains()
        for name, shape in self._shapes.items():
            (inputs, outputs), (in_block, inner) = self._growth(name), _in_block(self.info, name)
            folded = 1 / self.depth if in_block and inner in ends else 1 / self.width if name in last_gains else 1.0
            size = 1.0 if inputs == 1 else 1 / inputs if outputs == 1 else inputs**-0.5
            muon = math.sqrt(outputs / inputs) * adamw_scale(self._base_shape(name) or [1]) / adamw_scale(shape or [1])
            gradient = 1 / outputs / (self.depth if in_block else 1)
            found[name] = Factors(size * folded, folded / inputs, folded * muon, gradient / folded)
        return found

    def _base_shape(self, name: str) -> torch.Size:
        is_there = self.depth == 1 and name in self._base_shapes
        return self._base_shapes[name if is_there else self._last_of_base[_in_block(self.info, name)]]

    def _growth(self, name: str) -> tuple[float, float]:
        """Of the inputs and of the outputs. What is looked up or acts on each feature alone has one input."""
        role, module = self.info.roles[name], self.info.modules.get(name.rpartition(".")[0])
        ratios = [own / base for own, base in zip(self._shapes[name], self._base_shape(name), strict=True)]
        if role != "gain" and isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
            return math.prod(ratios[1:]), ratios[0]
        if role in ("matrix", "expert", "head"):
            return ratios[-1], ratios[-2]
        return 1.0, math.prod(ratios[-1:])

    def _branch_ends(self) -> set[str]:
        if self.depth == 1:
            return set()
        ends, detail = probe_branch_ends(self.probes)
        if not ends:
            raise ConfigError(f"model.base_args: depth cannot be scaled in this model ({detail}); keep its own depth")
        return ends

    def _last_gains(self) -> set[str]:
        """A tied head cannot start smaller than its embedding, so the norm before it takes the factor."""
        roles = self.info.roles
        if "head" in roles.values() or self.width == 1:
            return set()
        outside = [name for name in roles if roles[name] == "gain" and not name.startswith(self._blocks)]
        gains = [name for name in outside if not name.endswith("bias")]
        if not gains or not initial_size(self.info.model, gains[-1], 0, torch.device("cpu")):
            raise ConfigError(
                "model.base_args: a head that is tied to the embedding is scaled through the last norm's gain, and "
                "this model has none that starts at 1; untie it"
            )
        return {name for name in outside if name.rpartition(".")[0] == gains[-1].rpartition(".")[0]}

    @property
    def _blocks(self) -> tuple[str, ...]:
        return tuple(f"{block}." for block in self.info.all_blocks)

    @torch.no_grad()
    def scale_weights(self, drawn: Mapping[str, Tensor], seed: int, device: torch.device) -> None:
        """`init_weights` may follow the shape by a rule of its own, which is measured on the last block and undone."""

        @cache
        def own_rule(key: tuple[bool, str]) -> float:
            size = initial_size(self.info.model, self._last[key], seed, device)
            return size / (initial_size(self.base.model, self._last_of_base[key], seed, device) or size or 1) or 1.0

        for name, parameter in drawn.items():
            undone = 1.0 if self.info.roles[name] == "gain" else own_rule(_in_block(self.info, name))
            local(parameter).mul_(self.factors[name].size / undone)

    def scale_optimizers(self, optimizers: Iterable[torch.optim.Optimizer], parameters: Mapping[str, Tensor]) -> None:
        """Divide each group by its parameters' factors. The group itself stays: the first one's rate is logged."""
        names = {parameter: name for name, parameter in parameters.items()}
        for optimizer in optimizers:
            added = [new for group in optimizer.param_groups for new in self._divided(optimizer, group, names)]
            optimizer.param_groups += added

    def _divided(self, optimizer: Any, group: dict[str, Any], names: Mapping[Tensor, str]) -> Iterator[dict[str, Any]]:
        algorithm = group.get("name") or ("AdamW" if isinstance(optimizer, torch.optim.AdamW) else None)
        if group["params"] and algorithm not in Scaling.algorithms:
            raise ConfigError(
                f"model.base_args has rules for AdamW and Muon, not {algorithm or type(optimizer).__name__}"
            )
        by_factors: dict[tuple[float, float], list[Tensor]] = {}
        for parameter in group["params"]:
            own = self.factors[names[parameter]]
            rate = own.muon_rate if algorithm == "Muon" else own.adamw_rate
            by_factors.setdefault((rate, own.eps), []).append(parameter)

        def holding(members: list[Tensor]) -> dict[str, Any]:
            return {"params": members} | (
                {"param_names": [names[p] for p in members]} if "param_names" in group else {}
            )

        group |= holding(by_factors.pop((1, 1), []))
        for (rate, eps), members in by_factors.items():
            scaled = {"lr": group["lr"] * rate, "weight_decay": group["weight_decay"] / rate, "eps": group["eps"] * eps}
            yield group | scaled | holding(members)


def _in_block(info: ModelInfo, name: str) -> tuple[bool, str]:
    """Whether a parameter is in one of the main blocks, and its name from there."""
    levels = name.split(".")
    depth = next((n for n in range(len(levels)) if ".".join(levels[:n]) in info.blocks), 0)
    return depth > 0, ".".join(levels[depth:])
