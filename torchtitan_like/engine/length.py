"""A run's length where it depends on the model: `training.flops` and `training.tokens_per_parameter`."""

from functools import cache, partial
from typing import Any

from torch import nn

from torchtitan_like.checkpoint import past_of
from torchtitan_like.checkpoint.manifest import Run
from torchtitan_like.config import JobConfig
from torchtitan_like.errors import ConfigError
from torchtitan_like.metrics.reporter import Reporter
from torchtitan_like.model.flops import count_parameters, flops_per_token


def length_needs_model(config: JobConfig) -> bool:
    return bool(config.training.flops or config.training.tokens_per_parameter)


def settle_length(config: JobConfig, blueprint: nn.Module, model_args: Any) -> None:
    """Turn either into `training.steps`. What a branch's earlier steps took counts towards it."""
    training, run = config.training, past_of(config).resumed or Run(step=0)
    if training.flops:
        per_token = cache(partial(flops_per_token, blueprint, model_args))
        if per_token(training.seq_len) <= 0:
            raise ConfigError("training.flops: this model counts no FLOPs; give it flops_per_token, or set steps")
        spent = run.callbacks.get(Reporter.name, {}).get("flops", run.tokens * per_token(training.seq_len))
        training.steps = training.steps_for(training.flops, (run.step, spent), per_token)
    elif training.tokens_per_parameter:
        tokens = training.tokens_per_parameter * count_parameters(blueprint)[0]
        training.steps = training.steps_for(tokens, (run.step, run.tokens))
    training.flops = training.tokens_per_parameter = None
