"""What a config says about the order before any data is read: the weights in each phase, and how much to fetch."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from torchtitan_like.config import JobConfig
from torchtitan_like.config.data import Source
from torchtitan_like.data.files import is_remote
from torchtitan_like.data.order import SMALLEST_SHARE, Order, Steps
from torchtitan_like.data.sources import training_sources
from torchtitan_like.data.store import write_json
from torchtitan_like.errors import ConfigError, did_you_mean

VERSION = 1
LIMITS_FILE = "data.json"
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
                raise ConfigError(f"{name} has less than a millionth of the mix, the least share; raise its weight")
    return phases


def build_order(phases: Phases, steps: Steps) -> Order:
    return Order([(steps.end(step - 1), weights) for step, weights in phases])


def _needs_a_limit(source: Source) -> bool:
    return is_remote(source.path) and source.max_tokens is None


def limited_sources(config: JobConfig) -> dict[str, Source]:
    """The training sources, each remote one limited to what the run needed when it was first launched."""
    sources, stored = training_sources(config), _stored_limits(config)
    steps = Steps(config.training, config.data.skip_steps)
    counts = build_order(weight_phases(config), steps).counts(steps.end(config.training.steps))
    margin = 1 + 2 * (config.validation.fraction or 0.01)  # For what validation holds out.
    for (name, source), count in zip(list(sources.items()), counts, strict=True):
        if _needs_a_limit(source):
            needed = math.ceil((max(1, count) * config.training.seq_len + 1) * margin)
            sources[name] = source.model_copy(update={"max_tokens": stored.get(source.path, needed)})
    return sources


def store_limits(config: JobConfig, limited: dict[str, Source]) -> None:
    """Keep the limits with the run, so that making it longer does not change the files under its past."""
    names = [name for name, source in training_sources(config).items() if _needs_a_limit(source)]
    stored = _stored_limits(config)
    limits = {limited[name].path: limited[name].max_tokens for name in names}
    if limits.keys() - stored.keys():
        Path(config.job.dump_folder).mkdir(parents=True, exist_ok=True)
        write_json(Path(config.job.dump_folder, LIMITS_FILE), {"version": VERSION, "max_tokens": limits | stored})


def _stored_limits(config: JobConfig) -> dict[str, int]:
    path = Path(config.job.dump_folder, LIMITS_FILE)
    try:
        stored = json.loads(path.read_text()) if path.exists() else {"version": VERSION, "max_tokens": {}}
        if stored["version"] <= VERSION:
            return {url: int(limit) for url, limit in stored["max_tokens"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise ConfigError(f"{path} is damaged; delete it, and give each remote source its max_tokens") from None
    raise ConfigError(f"{path} has format {stored['version']}, and this version reads {VERSION}; upgrade to read it")
