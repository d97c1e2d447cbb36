"""A run whose one checkpoint is the mean of others."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from torchtitan_like.checkpoint import changes, keys
from torchtitan_like.checkpoint.manifest import HEALTH_KEY, SavedState
from torchtitan_like.checkpoint.reader import checkpoints_at
from torchtitan_like.console import notice
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.store import Location
from torchtitan_like.tools.derived_run import appearing_whole, derived_config, require_empty, write_run


def average(
    runs: Sequence[str],
    out: Path,
    weights: Sequence[float] | None = None,
    last: int | None = None,
    imports: Sequence[str] | None = None,
) -> None:
    """Of each run's newest checkpoint, or of its `last` so many, oldest first. `out` appears whole or not at all."""
    require_empty(out)
    places: Sequence[str | Location] = [place for run in runs for place in _last(run, last)] if last else runs
    shares = _shares(weights, len(places))
    models = [TrainedModel(place, imports) for place in places]
    for other in models[1:]:
        _require_alike(models[0], other)
    names = [f"{share:.3g} x {model.checkpoint.location}" for share, model in zip(shares, models, strict=True)]
    notice("\n  ".join(["Averaging:", *names]))
    if len(starts := sorted({model.record.ancestor for model in models})) > 1:
        notice(
            f"These runs began from different seeds or models ({', '.join(starts)}), so their features do not line up "
            "and their mean will be poor."
        )
    with appearing_whole(out) as folder:
        _write(folder, out, models, shares, f"The mean {' + '.join(names)}")


def _last(run: str, count: int) -> list[Location]:
    found = checkpoints_at(run)
    if len(found) < count:
        raise ConfigError(
            f"--last {count}: {run} has only {', '.join(place.name for place in found)}; "
            "checkpoint.interval and checkpoint.keep_latest_k decide how many a run keeps"
        )
    return found[:count][::-1]


def _shares(weights: Sequence[float] | None, count: int) -> list[float]:
    weights = [1.0] * count if weights is None else weights
    if count < 2:
        raise ConfigError("there is one checkpoint to average; name more, or take a run's newest with --last K")
    if len(weights) != count or not 0 < sum(weights) < math.inf or min(weights) < 0:
        raise ConfigError(f"--weights needs {count} numbers, one for each checkpoint, from 0 up and not all 0")
    return [weight / sum(weights) for weight in weights]


def _require_alike(first: TrainedModel, other: TrainedModel) -> None:
    faults = changes.conflicts(first.checkpoint.run, other.checkpoint.run, same_model=True, same_optimizer=False)
    if first.config.model.name != other.config.model.name:
        faults = [f"model.name from {first.config.model.name} to {other.config.model.name}"]
    if len({repr([plugin.configurations for plugin in model.unsplit.plugins]) for model in (first, other)}) > 1:
        faults.append("the plugins that change the model")
    shapes = [{name: weight.shape for name, weight in model.planned.items()} for model in (first, other)]
    faults += [f"the weight {name}" for name in shapes[0] | shapes[1] if shapes[0].get(name) != shapes[1].get(name)]
    if faults:
        raise ConfigError(
            f"{other.checkpoint.location} is another model than {first.checkpoint.location}, so they have no mean. "
            f"Changed: {'; '.join(faults[:4])}"
        )


def _mean(name: str, models: list[TrainedModel], shares: list[float], newest: TrainedModel) -> Tensor:
    if not newest.planned[name].is_floating_point():  # Such as a counter.
        return newest.read(name)
    total = torch.zeros(newest.planned[name].shape, dtype=torch.float64)
    for model, share in zip(models, shares, strict=True):
        if share:
            total.add_(model.read(name), alpha=share)
    return total.float()


def _write(folder: Location, out: Path, models: list[TrainedModel], shares: list[float], description: str) -> None:
    newest = max(reversed(models), key=lambda model: model.checkpoint.step)
    config = derived_config(newest, out, description)
    config.training.steps = max(1, newest.step)
    lasting = {name for plugin in newest.unsplit.plugins for name in plugin.configurations}
    config.plugins = {name: table for name, table in config.plugins.items() if name in lasting}  # The rest is merged.
    kept = newest.checkpoint.run.model_dump(include={"step", "tokens", "model_args", "tokenizer"})
    run = SavedState(**kept, weights_only=True)
    for model, share in zip(models, shares, strict=True):
        if share and (health := model.checkpoint.run.health).verdict == "diverged":
            run.callbacks[HEALTH_KEY] = health.model_dump(include={"verdict", "since", "why"})
    means = ((keys.WEIGHTS + name, _mean(name, models, shares, newest)) for name in newest.planned)
    write_run(folder, newest, config, run, means)
