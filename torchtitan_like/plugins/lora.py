"""LoRA (Hu et al., 2021): the model is frozen, and chosen linears learn a low-rank update, W + alpha / rank * B A."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, ClassVar

import safetensors.torch
import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.checkpoint import SavedCheckpoint
from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import JobConfig
from torchtitan_like.config.section import Section
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import blocks_of
from torchtitan_like.model.names import named_parameters
from torchtitan_like.model.probe_model import ProbeModel
from torchtitan_like.model.probes import Probes
from torchtitan_like.plugins.contract import AdapterBase, Names, Plugin, Weights
from torchtitan_like.plugins.patterns import matches, no_match, role

ALL = "all-linear"
"""peft's name for the default targets."""


class LoRASettings(Section):
    rank: PositiveInt = 8
    """The inner dimension of each update."""
    alpha: PositiveFloat = 16.0
    """Updates are scaled by alpha / rank."""
    targets: Names | None = None
    """The linears to adapt, by name pattern, ours or Hugging Face's. Unset: those in the blocks, except routers."""
    modules_to_save: Names = []
    """Modules to train whole beside the adapters, such as `tok_embeddings` or `lm_head`."""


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
        self.lora_A.uniform_(-(self.in_features**-0.5), self.in_features**-0.5)
        self.lora_B.zero_()

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """For a while it is the linear that it was, as a reference model needs it."""
        scale, self.lora_scale = self.lora_scale, 0.0
        try:
            yield
        finally:
            self.lora_scale = scale

    def forward(self, input: Tensor) -> Tensor:
        if not self.lora_scale:
            return super().forward(input)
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
        self._check_scale(config)
        build: Any = getattr(self.spec, "state_dict_adapter", None)
        is_wanted = self.settings.targets or self.settings.modules_to_save or hasattr(build, "unadaptable")
        adapter = build(self.model_args, config.model.hf_assets_path) if build and is_wanted else None
        names = self._hf_names(model, adapter if self.settings.targets or self.settings.modules_to_save else None)
        whole = self._trained_whole(model, names)
        targets, rank = self._targets(model, names, whole, getattr(adapter, "unadaptable", dict)()), self.settings.rank
        if rank > (widest := max(min(linear.weight.shape) for linear in targets)):
            raise self.error(
                "lora.rank",
                f"= {rank} is more than the full rank of every target; use at most plugins.lora.rank = {widest}",
            )
        for parameter in model.parameters():
            parameter.requires_grad_(parameter in whole)
        for linear in targets:
            base: type = type(linear)
            linear.__class__ = _adapted_class(base)
            linear.lora_A = nn.Parameter(torch.empty(rank, linear.in_features, device="meta"))
            linear.lora_B = nn.Parameter(torch.empty(linear.out_features, rank, device="meta"))
            vars(linear)["lora_scale"] = self.scale
        stacked = any(parameter.ndim > 2 for parameter in model.parameters())
        also = f", and {len(whole)} parameters are trained whole" if whole else ""
        notice(f"LoRA adapts {len(targets)} linears{also}{'; stacked experts stay frozen' if stacked else ''}.")

    def _check_scale(self, config: JobConfig) -> None:
        """Refuse to load trained updates under another alpha or rank, which would change what the model computes."""
        stored_run = stored_run_of(config)
        earlier = stored_run.own_checkpoint or stored_run.initial_checkpoint
        table = earlier.setting("plugins", "lora") if earlier else None
        starts_anew = not stored_run.resumed and any(
            matches("lora_B", each) for each in config.checkpoint.initial_fresh
        )
        if table is None or table is False or starts_anew:
            return
        trained = LoRASettings.model_validate({} if table is True else table)
        for key in ("rank", "alpha"):
            now, before = getattr(self.settings, key), getattr(trained, key)
            if now != before:
                raise self.error(
                    f"lora.{key}",
                    f"= {now:g}, but this run loads LoRA updates that were trained with {before:g}. Set it to "
                    f"{before:g}; or export the earlier run, which merges its updates, and start from that export",
                )

    def _hf_names(self, model: nn.Module, adapter: Any) -> dict[str, list[str]]:
        """Each parameter's own name, and what the spec's adapter calls it."""
        names = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names[name] = [name]
            with suppress(ConfigError, KeyError):  # One that a plugin added.
                names[name] += adapter.to_hf({name: torch.empty_like(parameter, device="meta")}) if adapter else ()
        return names

    def _trained_whole(self, model: nn.Module, names: dict[str, list[str]]) -> set[nn.Parameter]:
        whole = set()
        for pattern in self.settings.modules_to_save:
            if not (found := _matching(names, pattern)):
                raise self.error("lora.modules_to_save", no_match(pattern, names, "parameter"))
            whole |= set(map(model.get_parameter, found))
        return whole

    def _targets(
        self, model: nn.Module, names: dict[str, list[str]], whole: set[nn.Parameter], idle: dict[str, str]
    ) -> list[nn.Linear]:
        """The `idle` linears, such as an image encoder's, are passed over where a pattern also means others."""
        linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
        obstacles, chosen = _obstacles(model, linears, whole), set()
        spellings = {
            name: [name, *(n.removesuffix(".weight") for n in names.get(f"{name}.weight", ()))] for name in linears
        }
        spellings |= {name: names.get(name) or names[f"{name}.weight"] for name in obstacles.keys() - linears.keys()}
        for pattern in [ALL] if self.settings.targets is None else self.settings.targets:
            if pattern == ALL:
                blocks = tuple(f"{block}." for block in blocks_of(model))
                # Where the layers are of several classes, a list within one of them may have been taken for the blocks.
                lists = (f"{name}." for name, module in model.named_modules() if isinstance(module, nn.ModuleList))
                blocks += tuple(name for name in lists if any(block.startswith(name) for block in blocks))
                inside = (name for name in linears if name.startswith(blocks or "") and not matches(name, "router"))
                chosen |= set(inside) - obstacles.keys() - idle.keys()
                continue
            found = _matching(spellings, pattern)
            if found and idle.keys() >= set(found):
                raise self.error("lora.targets", f"has {pattern!r}, but {found[0]} {idle[found[0]]}; leave it out")
            found = [name for name in found if name not in idle]
            usable = [name for name in found if name in linears]
            for name in (name for name in found if name in obstacles):
                # A pattern such as `w1` may also mean linears beside the stacked experts; one of them will do.
                if name in linears or not usable:
                    raise self.error("lora.targets", f"has {pattern!r}, but {name} {obstacles[name]}")
            if not usable:
                raise self.error("lora.targets", no_match(pattern, linears, "nn.Linear"))
            chosen |= set(usable)
        if not chosen:
            raise self.error("lora.targets", "selects no nn.Linear; name at least one")
        return [linear for name, linear in linears.items() if name in chosen]

    def check(self, probes: Probes) -> None:
        if (verdict := probes.verdict(_uncalled_target)).holds is False:
            raise self.error("lora.targets", f"selects {verdict.detail}, which the model never calls; leave it out")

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
        saved = self._saved_weights(weights, base)
        tensors |= {
            f"base_model.model.{theirs}": base.hf_tensor(name, weights.read(name)).clone()
            for theirs, name in saved.items()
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
            "modules_to_save": sorted({name.rpartition(".")[0] for name in saved}) or None,
        }
        return {
            "adapter_config.json": json.dumps(settings, indent=2).encode(),
            "adapter_model.safetensors": safetensors.torch.save(tensors, {"format": "pt"}),
        }

    def _saved_weights(self, weights: Weights, base: AdapterBase) -> dict[str, str]:
        """What was trained whole: their names to ours. peft keeps a copy for each name of a tied weight."""
        tied = {name: list(names) for names in base.ties for name in names}
        names = {name: tied.get(name, [name]) for name in weights.names if ".lora_" not in name}
        spellings = {name: list(ours) for name, ours in names.items() if self.settings.modules_to_save}
        for name in spellings:
            with suppress(ConfigError, AttributeError):  # A stack of experts, or a buffer.
                spellings[name] += map(base.hf_name, names[name])
        found = {name for pattern in self.settings.modules_to_save for name in _matching(spellings, pattern)}
        return {base.hf_name(each): name for name in sorted(found) for each in names[name]}


def _matching(spellings: dict[str, list[str]], pattern: str) -> list[str]:
    return [name for name, each in spellings.items() if any(matches(spelling, pattern) for spelling in each)]


def _adapted_modules(weights: Weights) -> list[str]:
    return [name.removesuffix(".lora_A") for name in weights.names if name.endswith(".lora_A")]


def _obstacles(model: nn.Module, linears: dict[str, nn.Linear], whole: set[nn.Parameter]) -> dict[str, str]:
    """What looks like a target and cannot be one, with the reason and the way out."""
    uses = Counter[Tensor](parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    found = {
        name: "is a stack of matrices, which LoRA leaves frozen; leave it out"
        for name, p in model.named_parameters()
        if p.ndim > 2
    }
    move = "move it to lora.modules_to_save, which trains it whole"
    found |= {name: f"is an embedding; {move}" for name, m in model.named_modules() if isinstance(m, nn.Embedding)}
    for name, linear in linears.items():
        if linear.weight in whole:
            found[name] = "is trained whole, by lora.modules_to_save; leave it out"
        elif uses[linear.weight] > 1:
            found[name] = f"has a tied weight, into which no update could be merged; {move}"
        elif isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention):
            found[name] = "is never called: nn.MultiheadAttention only reads its weight; leave it out"
    return found


def _uncalled_target(probed: ProbeModel) -> str | None:
    """A model that reads `linear.weight` instead of calling the linear would train as if it had no adapter there."""
    called = set[str]()
    with ExitStack() as hooks:
        for name, module in probed.info.modules.items():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: called.add(role(f"{name}."))))
        probed.run(probed.inputs)
    targets = (name for name, module in probed.info.modules.items() if isinstance(module, Adapted))
    missed = (name for name in targets if role(f"{name}.") not in called)
    return next((name for name in missed if "." in name and role(name.rpartition(".")[0] + ".") in called), None)


class _ReachCheck(Callback):
    """For a target outside the modules that a probe runs: only a whole step shows whether some term calls it."""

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
