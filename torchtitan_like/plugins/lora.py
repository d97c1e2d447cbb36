"""LoRA (Hu et al., 2021): the model is frozen, and chosen linears learn a low-rank update, W + alpha / rank * B A."""

import json
from collections import Counter
from functools import cache
from typing import Any, ClassVar

import safetensors.torch
import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.checkpoint import SavedCheckpoint
from torchtitan_like.config import JobConfig
from torchtitan_like.config.section import Section
from torchtitan_like.console import notice
from torchtitan_like.model.info import blocks_of
from torchtitan_like.model.names import named_parameters
from torchtitan_like.plugins.contract import AdapterBase, Names, Plugin, Weights
from torchtitan_like.plugins.patterns import matches, no_match, role
from torchtitan_like.plugins.registry import register_plugin


class LoRASettings(Section):
    rank: PositiveInt = 8
    """The inner dimension of each update."""
    alpha: PositiveFloat = 16.0
    """Updates are scaled by alpha / rank."""
    targets: Names | None = None
    """The linears to adapt, by name pattern. Unset: those in the blocks, except routers."""


class Adapted(nn.Linear):
    """Mixed into a linear's class in place, so that its own parameters keep their names and initial values."""

    lora_A: nn.Parameter  # [rank, in_features]
    lora_B: nn.Parameter  # [out_features, rank]
    lora_scale: float
    added_parameters = ("lora_A", "lora_B")
    # The factor on the split side is split with the weight, so that the update needs no collective of its own.
    split_dims: ClassVar = {"column": {"weight": 0, "bias": 0, "lora_B": 0}, "row": {"weight": 1, "lora_A": 1}}

    def init_added_parameters(self) -> None:
        """As in peft. With B at zero, training starts from the base model."""
        if not self.lora_A.is_meta:
            self.lora_A.uniform_(-(self.in_features**-0.5), self.in_features**-0.5)
        if not self.lora_B.is_meta:
            self.lora_B.zero_()

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + F.linear(F.linear(input, self.lora_A) * self.lora_scale, self.lora_B)


@cache
def _adapted_class(cls: type) -> type:
    return Adapted if cls is nn.Linear else type(f"Adapted{cls.__name__}", (Adapted, cls), {})


class LoRA(Plugin):
    """Freezes the model and trains low-rank updates of its linears."""

    name = "lora"
    order = 20

    def __init__(self, configurations: dict[str, Any]) -> None:
        super().__init__(configurations)
        self.settings = self.read_table("lora", LoRASettings)
        self.scale = self.settings.alpha / self.settings.rank

    def augmentation(self, model: nn.Module, config: JobConfig) -> None:
        targets, rank = self._targets(model), self.settings.rank
        if rank > (widest := max(min(linear.weight.shape) for linear in targets)):
            raise self.error("lora.rank", f"= {rank} is more than the full rank of every target; use at most {widest}")
        model.requires_grad_(False)
        for linear in targets:
            base: type = type(linear)
            linear.__class__ = _adapted_class(base)
            linear.lora_A = nn.Parameter(torch.empty(rank, linear.in_features, device="meta"))
            linear.lora_B = nn.Parameter(torch.empty(linear.out_features, rank, device="meta"))
            vars(linear)["lora_scale"] = self.scale
        stacked = any(parameter.ndim > 2 for parameter in model.parameters())
        notice(f"LoRA adapts {len(targets)} linears{'; stacked experts stay frozen' if stacked else ''}.")

    def _targets(self, model: nn.Module) -> list[nn.Linear]:
        linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
        obstacles = _obstacles(model, linears)
        if (patterns := self.settings.targets) is None:
            blocks = list(blocks_of(model))
            names = [name for name in linears if not blocks or any(name.startswith(f"{block}.") for block in blocks)]
            names = [name for name in names if name not in obstacles and not matches(name, "router")]
        else:
            names = [name for name in linears if any(matches(name, pattern) for pattern in patterns)]
        for pattern in patterns or ():
            for name in (name for name in obstacles if matches(name, pattern)):
                # A pattern such as `w1` may also mean linears beside the stacked experts; one of them will do.
                if name in linears or not any(matches(other, pattern) for other in linears):
                    raise self.error("lora.targets", f"has {pattern!r}, but {name} {obstacles[name]}; leave it out")
            if not any(matches(name, pattern) for name in linears):
                raise self.error("lora.targets", no_match(pattern, linears, "nn.Linear"))
        if not names:
            raise self.error("lora.targets", "selects no nn.Linear; name at least one")
        return [linears[name] for name in names]

    def callbacks(self, trainer: TrainState) -> list[Callback]:
        return [_ReachCheck(self)]

    def final_weights(self, weights: Weights, checkpoint: SavedCheckpoint) -> Weights:
        adapted = {f"{module}.weight": module for module in _adapted_modules(weights)}

        def read(name: str) -> Tensor:
            weight = weights.read(name)
            if name not in adapted:
                return weight
            a, b = (weights.read(f"{adapted[name]}.{factor}").float() for factor in Adapted.added_parameters)
            # In bfloat16, most of an update would round away.
            return torch.addmm(weight.float(), b, a, alpha=self.scale)

        return Weights([name for name in weights.names if not name.endswith((".lora_A", ".lora_B"))], read)

    def export_adapter(self, weights: Weights, base: AdapterBase) -> dict[str, bytes]:
        theirs = {
            module: base.hf_name(f"{module}.weight").removesuffix(".weight") for module in _adapted_modules(weights)
        }
        tensors = {
            f"base_model.model.{name}.{factor}.weight": weights.read(f"{module}.{factor}")
            for module, name in theirs.items()
            for factor in Adapted.added_parameters
        }
        settings = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM" if base.is_causal else None,  # peft has no task for masked models.
            "base_model_name_or_path": base.name,
            "r": self.settings.rank,
            "lora_alpha": self.settings.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": True,
            "target_modules": sorted(theirs.values()),
        }
        return {
            "adapter_config.json": json.dumps(settings, indent=2).encode(),
            "adapter_model.safetensors": safetensors.torch.save(tensors, {"format": "pt"}),
        }


def _adapted_modules(weights: Weights) -> list[str]:
    return [name.removesuffix(".lora_A") for name in weights.names if name.endswith(".lora_A")]


def _obstacles(model: nn.Module, linears: dict[str, nn.Linear]) -> dict[str, str]:
    """What looks like a target and cannot be one, with the reason."""
    uses = Counter[Tensor](parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    found = {
        name: "is a stack of matrices, which LoRA leaves frozen" for name, p in model.named_parameters() if p.ndim > 2
    }
    for name, linear in linears.items():
        if uses[linear.weight] > 1:
            found[name] = "has a tied weight, into which no update could be merged"
        elif isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention):
            found[name] = "is never called: nn.MultiheadAttention only reads its weight"
    return found


class _ReachCheck(Callback):
    """A model that reads `linear.weight` instead of calling the linear would train as if it had no adapter there."""

    def __init__(self, plugin: Plugin) -> None:
        self.plugin, self.checked = plugin, False

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        if self.checked:
            return
        self.checked = True
        parameters = named_parameters(trainer.model_parts)
        factors = {name: p for name, p in parameters.items() if name.endswith(".lora_B") and p.requires_grad}
        reached = {role(name) for name, p in factors.items() if p.grad is not None}  # One expert may get no tokens.
        if missed := [name.removesuffix(".lora_B") for name in factors if role(name) not in reached]:
            raise self.plugin.error("lora.targets", f"selects {missed[0]}, which the model never calls; leave it out")


register_plugin(LoRA, configuration_and_paths=["lora"])
