"""What a config says about the order before any data is read: the weights in each phase, and how much to fetch."""

import math
from collections.abc import Sequence
from typing import Any

from torchtitan_like.checkpoint import resumed_run
from torchtitan_like.config import JobConfig
from torchtitan_like.config.data import Source
from torchtitan_like.data.files import is_remote
from torchtitan_like.data.order import SMALLEST_SHARE, Order, Steps
from torchtitan_like.data.sources import training_sources
from torchtitan_like.errors import ConfigError, did_you_mean

Phases = list[tuple[int, list[float]]]
"""(first step, each source's weight) for each stretch of the run."""


def weight_phases(config: JobConfig, sizes: Sequence[int] | None = None) -> Phases:
    """Sources without weights are mixed by `sizes`, or equally while those are not known."""
    sources = training_sources(config)
    weights = {name: 1.0 if source.weight is None else source.weight for name, source in sources.items()}
    if len(sources) > 1 and all(source.weight is None for source in sources.values()):
        if config.data.weight_schedule or any(map(_needs_a_limit, sources.values())):
            raise ConfigError("with a weight_schedule or a remote source, each of data.sources needs a weight")
        weights = dict(zip(sources, sizes, strict=True)) if sizes else weights
    phases = [(1, list(weights.values()))]
    for change in config.data.weight_schedule:
        for name in change.weights.keys() - weights.keys():
            known = f"({', '.join(weights)}){did_you_mean(name, weights)}"
            raise ConfigError(f"data.weight_schedule names {name!r}, which is none of the sources {known}")
        weights |= change.weights
        phases.append((change.step, list(weights.values())))
    for step, phase in phases:
        if not any(phase):
            raise ConfigError(f"every source has the weight 0 at step {step}; give one a weight above 0")
        for name, weight in zip(sources, phase, strict=True):
            if 0 < weight / sum(phase) < SMALLEST_SHARE:
                by_size = "sources without weights mix by their sizes, so give each of data.sources a weight"
                fix = by_size if sources[name].weight is None else "raise its weight"
                raise ConfigError(f"{name} has less than a millionth of the mix, the least share; {fix}")
    return phases


def build_order(phases: Phases, steps: Steps) -> Order:
    return Order([(steps.end(step - 1), weights) for step, weights in phases])


def _needs_a_limit(source: Source) -> bool:
    return is_remote(source.path) and source.max_tokens is None


def limited_sources(config: JobConfig) -> dict[str, Source]:
    """The training sources, each remote one limited to what the run needed when it was first launched."""
    sources = training_sources(config)
    steps = Steps(config.training, config.data.skip_steps)
    counts = build_order(weight_phases(config), steps).counts(steps.end(config.training.steps))
    margin = 1 + 2 * (config.validation.fraction or 0.01)  # For what validation holds out.
    for number, (name, source) in enumerate(list(sources.items())):
        if _needs_a_limit(source):
            needed = math.ceil((max(1, counts[number]) * config.training.seq_len + 1) * margin)
            sources[name] = source.model_copy(update={"max_tokens": _stored_limits(config).get(number, needed)})
    return sources


def _stored_limits(config: JobConfig) -> dict[int, int | None]:
    """The limits in the checkpoint that the run resumes from, so that making it longer keeps the files it had."""
    sources = _stored_state(config).get("past", {}).get("sources", {})
    return {int(number): was["max_tokens"] for number, was in sources.items()}


def follows_first_rules(state: dict[str, Any]) -> bool:
    """Whether a loader's state is of a run that release 0.1.0 began."""
    return bool(state) and state.get("rules", 1) == 1


def resumes_first_rules(config: JobConfig) -> bool:
    return follows_first_rules(_stored_state(config))


def _stored_state(config: JobConfig) -> dict[str, Any]:
    """Empty unless the run goes on from a state of our own loader."""
    run = None if "dataloader" in config.checkpoint.exclude_from_loading else resumed_run(config)
    state = run.dataloader if run else None
    return state if isinstance(state, dict) and state.keys() >= {"version", "steps", "past"} else {}
