"""The coordinate check: a few steps must move a model's activations equally far at every width and depth."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtitan_like import engine
from torchtitan_like.callback import Callback, TrainState
from torchtitan_like.config import JobConfig, load_config, to_dict
from torchtitan_like.console import notice, quiet
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import blocks_of
from torchtitan_like.step.batches import take_share
from torchtitan_like.tools.table import aligned
from torchtitan_like.trainer import Trainer

TOLERANCE = 0.25
"""On the exponent with which a change grows. A missing rule gives 0.5 or 1."""
_PLACES = ("embedding", "blocks", "predictions")
_LEFT_OUT = ("parallelism", "checkpoint", "validation", "profiling", "faults", "activation_checkpoint", "lr_scheduler")


@dataclass
class Growth:
    axis: str
    keys: list[str]
    factors: list[int]
    changes: dict[str, list[float]]
    """At each place, for each factor: the root mean square of what the steps changed."""

    def exponent(self, place: str) -> float:
        """Of a place that nothing trains, 0."""
        changes = self.changes[place]
        if not np.isfinite(changes).all() or not all(changes):
            return np.nan if any(changes) else 0.0
        return float(np.polyfit(np.log(self.factors), np.log(changes), 1)[0])

    @property
    def faults(self) -> list[str]:
        return [place for place in self.changes if not abs(self.exponent(place)) <= TOLERANCE]

    def __str__(self) -> str:
        rows = [[f"{self.axis} ({', '.join(self.keys)})", *(f"x{factor}" for factor in self.factors), "exponent", ""]]
        for place, changes in self.changes.items():
            verdict = "drifts" if place in self.faults else "steady"
            rows.append([place, *(f"{change:.3g}" for change in changes), f"{self.exponent(place):+.2f}", verdict])
        return aligned(rows)


def check_coordinates(config: JobConfig, doublings: int, steps: int, scaled: bool = True) -> Iterator[Growth]:
    """From the base shape, along each axis that `model.base_args` names."""
    base = config.model.base_args
    sizes = [key for key, value in base.items() if type(value) is int]
    if not sizes:
        raise ConfigError("model.base_args is not set; give the sizes of a small model, such as dim and n_heads")

    def grown(keys: list[str], factor: int) -> dict[str, Any]:
        return {f"model.args.{key}": value * factor if key in keys else value for key, value in base.items()}

    def depth(keys: list[str]) -> int:
        with quiet():
            return len(blocks_of(engine.build_unsplit(_short_run(config, grown(keys, 2), steps)).blueprint))

    def deepens(key: str) -> bool:
        try:
            return depth([key]) > depth([])
        except ConfigError:  # A width that cannot change alone.
            return False

    deep, factors = list(filter(deepens, sizes)), [2**number for number in range(doublings + 1)]
    for axis, keys in (("width", [key for key in sizes if key not in deep]), ("depth", deep)):
        if not keys:
            continue
        rows = []
        for factor in factors:
            notice(f"Training {steps} steps at {factor} times the {axis}.")
            rows.append(_changes(config, grown(keys, factor) | ({} if scaled else {"model.base_args": None}), steps))
        yield Growth(axis, keys, factors, {place: [row[place] for row in rows] for place in rows[0]})


def _short_run(config: JobConfig, shape: dict[str, Any], steps: int) -> JobConfig:
    """In one process, at the peak rate, with one microbatch of the run's data a step."""
    training = config.training
    short = {
        "lr_scheduler.warmup_steps": 0,
        "lr_scheduler.decay_ratio": 0.0,
        "metrics.enable_tensorboard": False,
        "metrics.enable_wandb": False,
        "compile.enable": False,
        "job.snapshot": False,
        "checkpoint.enable": False,
        "training.steps": steps,
        "training.global_batch_size": training.local_batch_size,
        "training.batch_size_schedule": [],
        "training.seq_len_schedule": [],
        "training.mixed_precision_param": "float32",
    }
    return load_config(to_dict(config), dict.fromkeys(_LEFT_OUT) | short | shape)


def _changes(config: JobConfig, shape: dict[str, Any], steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, quiet():
        Trainer(_short_run(config, shape | {"job.dump_folder": folder}, steps), [observer := _Observer()]).train()
    return observer.changes


class _Observer(Callback):
    """Looks at a batch that is not trained on, before the first step and after the last."""

    def on_train_start(self, trainer: TrainState) -> None:
        inputs, _ = take_share(iter(trainer.dataloader), trainer.config.training.local_batch_size, 1)
        self.inputs = {key: x.to(trainer.device) for key, x in inputs.items() if not key.startswith("loss_")}
        self.before = self._look(trainer)

    def on_train_end(self, trainer: TrainState) -> None:
        after = self._look(trainer)
        self.changes = {place: float((after[place] - x).square().mean().sqrt()) for place, x in self.before.items()}

    def _look(self, trainer: TrainState) -> dict[str, Tensor]:
        (model,), seen = trainer.model_parts, []
        blocks, inputs = list(blocks_of(model).values()), dict(self.inputs)
        with trainer.runner.evaluating(), ExitStack() as hooks:
            for first, last in zip(blocks[:1], blocks[-1:], strict=True):
                hooks.enter_context(first.register_forward_pre_hook(lambda _, args: seen.append(args[0].clone())))
                hooks.enter_context(last.register_forward_hook(lambda _, args, output: seen.append(output)))
            seen.append(model(inputs.pop("input"), **inputs))
        found = [x[0] if isinstance(x, tuple) else x for x in seen[:1] + seen[1:][-2:]]
        return {place: x.to(torch.float32) for place, x in zip(_PLACES[-len(found) :], found, strict=True)}
