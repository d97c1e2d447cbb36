"""`TransformersModel`: the library's model for a config, wrapped as its survey found best."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from torch import Tensor, nn

from torchtitan_like.model.flops import module_flops
from torchtitan_like.models.transformers.args import TransformersArgs
from torchtitan_like.models.transformers.layers import DealtExperts, RouterLoss, mix_in, without_hub_kernels
from torchtitan_like.models.transformers.library import as_plain_linears, build
from torchtitan_like.models.transformers.precision import AsWideAsInput, Float32Weights, keep_float32
from torchtitan_like.models.transformers.survey import image_survey, silence_routers, survey_of
from torchtitan_like.models.transformers.weights import constructor_values, init_weights
from torchtitan_like.models.transformers.wrapper import WrappedModel, our_name
from torchtitan_like.nn import BatchTotal, Traits


class TransformersModel(WrappedModel):
    def __init__(self, args: TransformersArgs) -> None:
        self.text, self.active_rates = args.text(), tuple(args.active_rates)
        survey, inner = survey_of(self.text), build(self.text, self.active_rates)
        as_plain_linears(inner)
        silence_routers(inner)
        seen = image_survey(self.text)
        wrapping = replace((seen or survey).wrapping, balance=survey.balance)
        if self.active_rates:
            wrapping.trains, wrapping.always_native = True, True
        super().__init__(inner, wrapping)
        if seen:
            seen.equip(self)
        without_hub_kernels(self)
        for name, whole in survey.float32_modules.items():
            keep_float32(self.get_submodule(our_name(name)), whole)
        wholes = tuple(f"{name}." for name, whole in survey.float32_modules.items() if whole)
        for name, _, key in (name.rpartition(".") for name in sorted(survey.float32_weights)):
            module = self.get_submodule(our_name(name))
            vars(module)["float32_parameters"] = (*vars(module).get("float32_parameters", ()), key)
            if f"{name}.".startswith(wholes) and not isinstance(module, Float32Weights):
                mix_in(module, Float32Weights)
        for module in [module for module in self.modules() if type(module) in survey.too_narrow]:
            mix_in(module, AsWideAsInput)
        self.sharding, self.parameter_roles = (seen or survey).sharding, _roles(self)
        self.max_positions, self.numbers_are_labels = survey.max_positions, bool(survey.repeated)
        if survey.repeated:  # The survey has shown both. Probing a deep model for them again would take long.
            self.traits = Traits(causal=survey.is_causal, tokenwise_head=bool(wrapping.cuts.body) or None)
        for name, (count, top_k) in survey.experts.items():
            mix_in(self.get_submodule(name), DealtExperts, n_experts=count, top_k=top_k)
        if survey.balance:
            self._add_router_loss(survey.balance)
        for module in filter(_is_attention, self.modules()):
            _count_scores(module)
        for name in survey.unused:
            vars(self.get_submodule(our_name(name)))["flops_per_token"] = partial(_flops, 0, 0, None)

    def _add_router_loss(self, loss: RouterLoss) -> None:
        self.expert_load = BatchTotal(loss.n_experts)
        for number, block in enumerate(self._blocks()):
            prefix = f"{self.wrapping.cuts.body}.{number}."
            if own := {name.removeprefix(prefix): at for name, at in loss.routers.items() if name.startswith(prefix)}:
                block.watch_routers(own)

    def init_weights(self) -> None:
        init_weights(self.inner, partial(_constructed, self.text))

    def objection(self, setting: str, value: int, seq_len: int) -> str | None:
        if setting == "tensor_parallel_degree" and self.active_rates:
            return f"each rank would apply {self.active_rates[0]} to its own part of a sum; set that to 0"
        seen = image_survey(self.text)
        of_text = None if setting == "cache_with_images" else survey_of(self.text).objection(setting, value, seq_len)
        return of_text or (seen.objection(setting) if seen else None)


@lru_cache(maxsize=1)
def _constructed(text: str) -> dict[str, Tensor]:
    return constructor_values(partial(build, text))


def _roles(model: WrappedModel) -> dict[str, str]:
    """Two dimensions do not make a matrix of a norm's gains for each head, or of a state space's decay rates."""
    roles, output = {}, model.inner.get_output_embeddings()
    for path, module in model.named_modules():
        for key, weight in module.named_parameters(recurse=False):
            if (weight.ndim > 1 and "Norm" in type(module).__name__) or key in ("A_log", "D", "dt_bias"):
                roles[f"{path}.{key}"] = "gain"
            elif weight.ndim > 1 and module is output:
                roles[f"{path}.{key}"] = "head"
            elif weight.ndim == 2 and not key.endswith(("weight", "proj", "bias")) and min(weight.shape) < 32:
                roles[f"{path}.{key}"] = "other"
    return roles


def _is_attention(module: nn.Module) -> bool:
    name = type(module).__name__
    return name.endswith("Attention") and "Linear" not in name and any(type(m) is nn.Linear for m in module.children())


def _count_scores(attention: Any) -> None:
    width = [child for child in attention.children() if type(child) is nn.Linear][-1].in_features
    window = getattr(attention, "sliding_window", None)
    vars(attention)["flops_per_token"] = partial(_flops, module_flops(attention, 0), width, window)


def _flops(linear: int, width: int, window: int | None, seq_len: int) -> int:
    """A causal query meets half of the keys, or its window, in two products."""
    window = min(window or seq_len, seq_len)
    return linear + 6 * width * (2 * window - window**2 // max(seq_len, 1))
