"""The unsplit model, and whether a config asks anything of it that it cannot do."""

from typing import Any

import torch
from torch import nn

from torchtitan_like.config import JobConfig
from torchtitan_like.config.imports import import_all
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import accepts
from torchtitan_like.objective.losses import build_cross_entropy_loss
from torchtitan_like.parallel.checks import LayoutRules
from torchtitan_like.parallel.parallelize import parallelize
from torchtitan_like.parallel.pipeline import pipeline
from torchtitan_like.train_spec import TrainSpec, get_train_spec


def find_spec(config: JobConfig) -> TrainSpec:
    import_all(config.job.imports)
    return get_train_spec(config.model.name)


def build_blueprint(spec: TrainSpec, model_args: Any) -> nn.Module:
    """The whole model with its parameters on the meta device, which costs no memory at any size."""
    with torch.device("meta"):
        model = spec.model_cls(model_args)
    if not callable(getattr(model, "init_weights", None)):
        raise ConfigError(f"{type(model).__name__} needs an init_weights() method that sets every parameter")
    return model


def layout_rules(spec: TrainSpec, blueprint: nn.Module, model_args: Any, config: JobConfig) -> LayoutRules:
    return LayoutRules(
        blueprint,
        model_args,
        config,
        own_parallelize=spec.parallelize_fn is not parallelize,
        own_pipeline=spec.pipelining_fn is not pipeline,
        can_pipeline=spec.pipelining_fn is not None,
    )


def check_settings(spec: TrainSpec, blueprint: nn.Module, config: JobConfig) -> None:
    """Refuse settings that this spec would ignore."""
    name = config.model.name
    if config.data.document_masking and not accepts(blueprint, "document_ids"):
        raise ConfigError(f"data.document_masking needs {type(blueprint).__name__}.forward to take `document_ids`")
    if config.validation.enable and spec.build_validator_fn is None:
        raise ConfigError(f"validation.enable is true, but {name} has no build_validator_fn; set it to false")
    if config.training.z_loss and spec.build_loss_fn is not build_cross_entropy_loss:
        raise ConfigError(f"training.z_loss belongs to the default loss, and {name} has its own; set it to 0")
    if config.model.tokenizer and spec.build_tokenizer_fn is None:
        raise ConfigError(f"model.tokenizer is set, but {name} has no build_tokenizer_fn; remove it")
