"""`TrainSpec`, and the registry that finds one by name."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from torch import Tensor, nn

from torchtitan_like import protocols
from torchtitan_like.config.training import Model
from torchtitan_like.data import build_dataloader, build_tokenizer
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.metrics import build_metrics_processor
from torchtitan_like.optim import build_lr_schedulers, build_optimizers
from torchtitan_like.parallel.parallelize import parallelize, pipeline
from torchtitan_like.step.objective.losses import build_cross_entropy_loss
from torchtitan_like.step.objective.terms import BuildTermsFn
from torchtitan_like.step.validation import build_validator

ENTRY_POINT_GROUP = "torchtitan_like.train_specs"


@dataclass
class TrainSpec:
    """A model class with its flavors (`model_args`), and the builders that make each part of a run."""

    model_cls: Callable[[Any], nn.Module]
    model_args: Mapping[str, Any]
    """Flavor name to the args that `model_cls` takes. The first is the default."""
    parallelize_fn: protocols.ParallelizeFn = parallelize
    pipelining_fn: protocols.PipeliningFn | None = pipeline
    build_optimizers_fn: protocols.BuildOptimizersFn = build_optimizers
    build_lr_schedulers_fn: protocols.BuildLRSchedulersFn = build_lr_schedulers
    build_dataloader_fn: protocols.BuildDataLoaderFn = build_dataloader
    build_tokenizer_fn: protocols.BuildTokenizerFn | None = build_tokenizer
    build_loss_fn: protocols.BuildLossFn = build_cross_entropy_loss
    build_validator_fn: protocols.BuildValidatorFn | None = build_validator
    build_metrics_processor_fn: protocols.BuildMetricsProcessorFn | None = build_metrics_processor
    state_dict_adapter: protocols.BuildStateDictAdapter | None = None
    build_terms_fn: BuildTermsFn | None = None
    """The objective's terms beside the main loss, by name."""
    build_args_fn: Callable[[Model], Any] | None = None
    """Makes the args from `model.flavor` and `model.args`, where the flavors are not the table `model_args`."""
    build_image_processor_fn: Callable[[Any, Any], Any] | None = None
    """From the args and the tokenizer, the `ImageProcessor` of a model that reads images."""
    read_encoder_fn: Callable[[Any, Any], Mapping[str, Callable[[], Tensor]]] | None = None
    """From the args and the files of `checkpoint.initial_encoder`, what reads each of the encoder's weights."""


_registered: dict[str, TrainSpec] = {}


def register_train_spec(name: str, train_spec: TrainSpec) -> None:
    """Make a spec available as `model.name`. It shadows a built-in spec of that name."""
    if not isinstance(train_spec, TrainSpec):
        raise TypeError(f"register_train_spec takes a name and a TrainSpec, not a {type(train_spec).__name__}")
    if name in _registered:
        raise ConfigError(f"a train spec named {name!r} is already registered; choose another name")
    _registered[name] = train_spec


def _loaders() -> dict[str, Callable[[], Any]]:
    """For each name, what loads it, without importing any. The earliest place to have a name wins."""
    loaders: dict[str, Callable[[], Any]] = {}
    for name in _registered:
        loaders[name] = partial(_registered.get, name)
    for folder in ("models", "experiments"):
        package = import_module(f"torchtitan_like.{folder}")
        for module in pkgutil.iter_modules(package.__path__):
            if module.ispkg:
                loaders.setdefault(module.name, partial(import_module, f"{package.__name__}.{module.name}"))
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        loaders.setdefault(entry_point.name, entry_point.load)
    return loaders


def shipped_families() -> list[str]:
    """The specs in `models/`."""
    return [
        module.name for module in pkgutil.iter_modules(import_module("torchtitan_like.models").__path__) if module.ispkg
    ]


def train_spec_names() -> list[str]:
    """List every name that `model.name` can have."""
    return list(_loaders())


def get_train_spec(name: str) -> TrainSpec:
    """Return the spec of this name, from those that are registered, shipped or installed."""
    loaders = _loaders()
    if name not in loaders:
        known = ", ".join(loaders)
        hint = did_you_mean(name, loaders) or '; "transformers" trains any family of that library'
        raise ConfigError(f"model.name = {name!r} is not a known spec ({known}){hint}")
    found = loaders[name]()
    found = getattr(found, "get_train_spec", found)  # An entry point may name the module, the function or the spec.
    spec = found() if callable(found) else found
    if not isinstance(spec, TrainSpec):
        raise ConfigError(f"model.name = {name!r}: its module needs a get_train_spec() that returns a TrainSpec")
    return spec
