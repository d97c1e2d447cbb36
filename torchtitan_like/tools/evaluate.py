"""A trained model's loss on any data, measured by its spec's own validator in one process."""

import math
import os
from functools import partial
from typing import Any

import torch

from torchtitan_like import engine
from torchtitan_like.capabilities import can
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.data.cleaning.overlap import seen_in_training
from torchtitan_like.data.ordering.plan import is_our_state
from torchtitan_like.data.sources import training_sources, validation_sources
from torchtitan_like.engine.build import build_whole_runner
from torchtitan_like.engine.checks import holds_out
from torchtitan_like.engine.hf_model import ImportedModel
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.flops import width_of
from torchtitan_like.plugins import active_plugins
from torchtitan_like.runtime.device import claim_device, compute_dtype
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.step.runner import Runner
from torchtitan_like.step.tasks import open_tasks


class _Figures:
    """A `MetricsProcessor` that keeps what the validator reports, and writes nothing to the run."""

    def __init__(self) -> None:
        self.reported: dict[str, float] = {}

    def log_validation(self, loss: float, step: int, extra_metrics: dict[str, Any] | None = None) -> None:
        self.reported = {"val_loss": float(loss), **(extra_metrics or {})}

    def should_log(self, step: int) -> bool:
        return False

    def log(self, *figures: Any, **more: Any) -> None: ...
    def close(self) -> None: ...


def evaluate(trained: TrainedModel) -> dict[str, float]:
    """`loss`, `perplexity` and `bits_per_byte` on the run's validation data; by `/NAME` for sets and tasks."""
    trained.check_data()
    config = engine.with_vocabulary(trained.config.model_copy(deep=True), trained.model_args)
    config.validation.enable, config.compile.enable = True, False
    has_data = not isinstance(trained, ImportedModel) or validation_sources(config)
    if not (has_data or config.validation.tasks):
        raise ConfigError(
            "a Hugging Face model has no validation data of its own; give --data or --tasks. "
            "Tasks run in float32, and take none of the loss's settings, such as training.mixed_precision_param"
        )
    if has_data and can(trained.spec.build_validator_fn, "reads_sources"):
        _say_what_is_measured(trained, config)
    device, dims = claim_device(config.training.device), ParallelDims()
    dims.connect(device, compute_dtype(config.training.mixed_precision_param, device, width_of(trained.blueprint)))
    runner, window = build_whole_runner(trained.unsplit, trained.build(device), config, dims), config.training.seq_len
    tasks = open_tasks(config.validation.tasks, trained.tokenizer, window)
    scorer = partial(runner.score, window=window)
    scores = {name: value for task in tasks for name, value in task.figures(scorer, window).items()}
    return (_losses(trained, config, runner) if has_data else {}) | scores


def _validated_on(config: JobConfig, sets: dict[str, Any]) -> bool:
    """Such a run has left their text out of training, or has said at its start that it could not."""
    return config.validation.enable and sets == validation_sources(config)


def _say_what_is_measured(trained: TrainedModel, config: JobConfig) -> None:
    """Without separate data that is what the run's sources hold out, which is refused unless training left it out."""
    if separate := validation_sources(config):
        trained_on = {} if isinstance(trained, ImportedModel) else training_sources(trained.checkpoint.config)
        seen = {os.path.realpath(source.path) for source in trained_on.values()}
        for name in (name for name, source in separate.items() if os.path.realpath(source.path) in seen):
            notice(f"{name} is among the run's training data, so its loss will be too low.")
        if trained_on and not _validated_on(trained.checkpoint.config, separate):
            for remark in seen_in_training(config, trained.tokenizer):
                notice(remark)
        return
    run, then = trained.checkpoint.run, trained.checkpoint.config
    names_data = then.training.dataset or then.training.dataset_path or then.data.sources
    is_our_data = (
        (names_data and can(trained.spec.build_dataloader_fn, "reads_sources"))
        if run.weights_only
        else is_our_state(run.dataloader)
    )
    if any(plugin.main_loss() for plugin in active_plugins(then)):
        problem = "eval cannot measure the run's loss on pairs, which its log has as val_loss"
    elif not is_our_data:
        problem = "the run's data came from a loader or data set of its own, or is not on record"
    elif not holds_out(then):
        problem = "the run held nothing out for validation, so this would measure its training text"
    elif config.validation.fraction != then.validation.fraction:
        problem = "another validation.fraction than the run's would take in its training text"
    else:
        notice(f"Measuring what is held out of {', '.join(training_sources(config))}.")
        return
    raise ConfigError(f"{problem}; name text that it has not seen with --data PATH")


def _losses(trained: TrainedModel, config: JobConfig, runner: Runner) -> dict[str, float]:
    validator = engine.build_validator(trained.spec, config, trained.tokenizer, runner, metrics := _Figures())
    if validator is None:
        raise ConfigError(f"{config.model.name} has no build_validator_fn to measure a loss with")
    with torch.no_grad():
        reported = validator.validate(runner.parts, trained.step) or metrics.reported
    is_one_set = sum(name.startswith("val_loss/") for name in reported) == 1
    figures = {}
    for name, value in reported.items():
        if not (is_one_set and "/" in name):
            figures[name.removeprefix("val_")] = float(value)
            if name.partition("/")[0] == "val_loss":
                figures[name.replace("val_loss", "perplexity", 1)] = math.exp(value) if value < 700 else math.inf
    return figures
