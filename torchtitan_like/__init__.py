"""A pretraining trainer for language models in which the parallel layout never changes the run."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchtitan_like.version import __version__ as __version__

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "Callback": "callback",
    "ConfigError": "errors",
    "JobConfig": "config",
    "LastStage": "step.objective.terms",
    "ParallelDims": "runtime.dims",
    "Plugin": "plugins",
    "PluginConfigError": "plugins",
    "RunError": "errors",
    "SequenceLoss": "step.objective.sequences",
    "Sequences": "step.objective.sequences",
    "StepResult": "callback",
    "Sharding": "nn.sharding",
    "Term": "step.objective.terms",
    "Traits": "nn.sharding",
    "TrainState": "callback",
    "resolve": "engine",
    "TrainSpec": "train_spec",
    "Trainer": "trainer",
    "get_train_spec": "train_spec",
    "load_config": "config",
    "register_plugin": "plugins",
    "register_train_spec": "train_spec",
    "run_recipe": "cli.eject",
    "sample": "hub.inference.during_run",
    "score": "hub.inference.likelihood",
    "tune": "tools.sweep",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from .callback import Callback as Callback
    from .callback import StepResult as StepResult
    from .callback import TrainState as TrainState
    from .cli.eject import run_recipe as run_recipe
    from .config import JobConfig as JobConfig
    from .config import load_config as load_config
    from .engine import resolve as resolve
    from .errors import ConfigError as ConfigError
    from .errors import RunError as RunError
    from .hub.inference.during_run import sample as sample
    from .hub.inference.likelihood import score as score
    from .nn.sharding import Sharding as Sharding
    from .nn.sharding import Traits as Traits
    from .plugins import Plugin as Plugin
    from .plugins import PluginConfigError as PluginConfigError
    from .plugins import register_plugin as register_plugin
    from .runtime.dims import ParallelDims as ParallelDims
    from .step.objective.sequences import SequenceLoss as SequenceLoss
    from .step.objective.sequences import Sequences as Sequences
    from .step.objective.terms import LastStage as LastStage
    from .step.objective.terms import Term as Term
    from .tools.sweep import tune as tune
    from .train_spec import TrainSpec as TrainSpec
    from .train_spec import get_train_spec as get_train_spec
    from .train_spec import register_train_spec as register_train_spec
    from .trainer import Trainer as Trainer


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
