"""The linears' matrix products in float8, through torchao. Weights, gradients and checkpoints stay float32."""

import dataclasses
from functools import partial
from typing import Any, Literal

from torch import nn

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.checkpoint import SavedCheckpoint
from torchtitan_like.config import JobConfig
from torchtitan_like.config.section import Section
from torchtitan_like.console import notice
from torchtitan_like.model.info import sharding_of
from torchtitan_like.nn import Sharding
from torchtitan_like.plugins.contract import Names, Plugin, Weights
from torchtitan_like.plugins.patterns import matches, role
from torchtitan_like.runtime.device import has_float8

ALIGNMENT = 16  # Of both dimensions of a weight, for the GPU's kernels.


class Float8Settings(Section):
    recipe_name: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] = "tensorwise"
    """torchao's recipe: one scale for each tensor, one for each row, or that with full-precision weight gradients."""
    filter_fqns: Names = []
    """Linears whose name contains any of these are left alone."""
    emulate: bool = False
    """Round to float8 but multiply in float32, on any device. It shows the effect on the loss, and is slower."""
    convert_output: bool = False
    """Convert the output layer too, whose weight is then cast again for each chunk of the loss."""
    enable_fsdp_float8_all_gather: bool = False
    """FSDP gathers the blocks' converted weights in float8, in half the bytes. For the tensorwise recipe."""
    precompute_float8_dynamic_scale_for_fsdp: bool = False
    """With float8 gathers, find the scales of all weights in one collective a step, instead of one for each gather."""


class Float8(Plugin):
    """Multiplies in float8, through torchao."""

    name = "float8"
    order = 10
    require_packages = ("torchao",)
    depends_on_layout = True  # Scales come from the part of a tensor that a rank and a microbatch have.

    def __init__(self, configurations: dict[str, Any]) -> None:
        super().__init__(configurations)
        self.settings = self.read_table("float8", Float8Settings)
        gathers = self.settings.enable_fsdp_float8_all_gather
        if gathers and self.settings.recipe_name != "tensorwise":
            raise self.error(
                "float8.enable_fsdp_float8_all_gather", 'needs recipe_name = "tensorwise"; set it to false'
            )
        if self.settings.precompute_float8_dynamic_scale_for_fsdp and not gathers:
            key = "float8.precompute_float8_dynamic_scale_for_fsdp"
            raise self.error(key, "needs enable_fsdp_float8_all_gather = true")

    def augmentation(self, model: nn.Module, config: JobConfig) -> nn.Module:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
        from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Gathered

        chosen = self.choose(model)
        self.check_shards(model, chosen, config.parallelism.tensor_parallel_degree)
        recipe = Float8LinearConfig.from_recipe_name(self.settings.recipe_name)
        recipe = dataclasses.replace(recipe, emulate=self.settings.emulate)
        model = convert_to_float8_training(model, module_filter_fn=lambda _, name: name in chosen, config=recipe)
        for linear in map(model.get_submodule, chosen):
            if self.settings.recipe_name != "tensorwise":  # Fused with an RMSNorm, its scales end in NaN otherwise.
                vars(linear)["compile_options"] = {"emulate_precision_casts": True}
            if self.settings.enable_fsdp_float8_all_gather:  # torchao would wrap now, and so the blueprint too.
                dtype = recipe.cast_config_weight.target_dtype
                vars(linear)["gathered_as"] = partial(Gathered, linear_mm_config=linear.linear_mm_config, dtype=dtype)
        return model

    def choose(self, model: nn.Module) -> dict[str, nn.Linear]:
        """A subclass of `nn.Linear` is left alone, because torchao would drop its `forward`."""
        linears = {name: module for name, module in model.named_modules() if type(module) is nn.Linear}
        for text in self.settings.filter_fqns:
            if not any(text in name for name in linears):
                notice(f"plugins.float8.filter_fqns has {text!r}, which is in no linear's name.")
        if not self.settings.convert_output:
            linears.pop((sharding_of(model) or Sharding()).output, None)
        wanted = [name for name in linears if not any(text in name for text in self.settings.filter_fqns)]
        odd = [name for name in wanted if any(size % ALIGNMENT for size in linears[name].weight.shape)]
        if len(odd) == len(wanted):
            raise self.error("float8", f"converts nothing: it needs linears whose sizes are multiples of {ALIGNMENT}")
        if odd:
            roles = ", ".join(dict.fromkeys(map(role, odd)))
            notice(f"Not in float8, for a size that is no multiple of {ALIGNMENT}: {roles}.")
        return {name: linears[name] for name in wanted if name not in odd}

    def check_shards(self, model: nn.Module, chosen: dict[str, nn.Linear], tp: int) -> None:
        sharding = sharding_of(model)
        if tp == 1 or sharding is None:
            return
        for name, linear in chosen.items():
            is_column = name == sharding.output or any(matches(name, column) for column in sharding.column)
            is_row = any(matches(name, row) for row in sharding.row)
            size = linear.out_features if is_column else linear.in_features if is_row else 0
            if size % (ALIGNMENT * tp):
                raise self.error(
                    "float8.filter_fqns",
                    f"must name {name.rpartition('.')[2]}: parallelism.tensor_parallel_degree = {tp} cuts the {size} "
                    f"features of {name} into parts that are no multiple of {ALIGNMENT}",
                )

    def callbacks(self, trainer: TrainState) -> list[Callback]:
        """The device is checked here, so that a run can be planned on a machine without it."""
        if not has_float8(trainer.device) and not self.settings.emulate:
            raise self.error("float8.emulate", "must be true without a GPU of compute capability 8.9 or more (H100)")
        if trainer.config.compile.enable is not True and not self.settings.emulate:
            notice("Without compile.enable = true, float8's casts take more time than its products save.")
        return [_Scales()] if self.settings.precompute_float8_dynamic_scale_for_fsdp else []

    def final_weights(self, weights: Weights, checkpoint: SavedCheckpoint) -> Weights:
        """The trained model is used without float8."""
        return weights


class _Scales(Callback):
    def on_train_start(self, trainer: TrainState) -> None:
        from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

        for part in trainer.model_parts:
            precompute_float8_dynamic_scale_for_fsdp(part)

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        self.on_train_start(trainer)
