"""What is known of the order before any data is read: each phase, what came before the run, and what is streamed."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import JobConfig
from torchtitan_like.config.data import Source
from torchtitan_like.data.listing.file_names import is_remote
from torchtitan_like.data.ordering.order import SMALLEST_SHARE, Order, Steps
from torchtitan_like.data.sources import how_read, training_sources
from torchtitan_like.errors import ConfigError, did_you_mean

if TYPE_CHECKING:
    from torchtitan_like.data.saved_step import SavedStep

STATE_VERSION = 3
"""Of the loader's state."""

Phases = list[tuple[int, list[float]]]
"""(first step, each source's weight) for each stretch of the run."""


def weight_phases(config: JobConfig, sizes: Sequence[int] | None = None) -> Phases:
    """Return the sources' weights from each step at which they change.

    Sources without weights are mixed by `sizes`, or equally while those are not known.
    """
    sources = training_sources(config)
    weights = {name: 1.0 if source.weight is None else source.weight for name, source in sources.items()}
    if len(sources) > 1 and all(source.weight is None for source in sources.values()):
        if config.data.weight_schedule or any(map(_would_stream, sources.values())):
            raise ConfigError("with a weight_schedule or a streamed source, each of data.sources needs a weight")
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


class Timeline:
    """Which source and length each sample has, in the steps `after` some step."""

    def __init__(self, config: JobConfig, sizes: Sequence[int] | None = None, after: int = 0) -> None:
        self.training, self.after = config.training, after
        self.steps, phases = Steps(config.training, config.data.skip_steps, after), weight_phases(config, sizes)
        firsts = sorted({max(after + 1, step) for step, _ in (*phases, *config.training.seq_lens)})
        self.phases = [(first, [weights for step, weights in phases if step <= first][-1]) for first in firsts]
        self.order = Order([(self.steps.end(step - 1), weights) for step, weights in self.phases])

    def counts(self, step: int) -> list[int]:
        """Count each source's samples until the end of a step."""
        return self.order.counts(self.steps.end(max(step, self.after)))

    def stretches(self, source: int, until: int) -> list[tuple[int, int]]:
        """Return the length and the number of a source's samples in each stretch that begins by a step."""
        begun = [(step - 1, seq_len) for step, seq_len in self.training.seq_lens if step <= until]
        return [
            (seq_len, self.counts(end)[source] - self.counts(start)[source])
            for (start, seq_len), (end, _) in pairwise([*begun, (until, 0)])
        ]

    def tokens(self, source: int, until: int) -> int:
        return sum(seq_len * count for seq_len, count in self.stretches(source, until))


def is_our_state(state: Any) -> bool:
    return isinstance(state, dict) and state.keys() >= {"version", "steps", "past"}


def find_saved_step(config: JobConfig) -> tuple[SavedStep | None, bool]:
    """Return the step that the run will go on from, and whether that is its own."""
    stored_run = stored_run_of(config)
    if stored_run.data_checkpoint is None:
        return None, False
    from torchtitan_like.data.saved_step import SavedStep

    return SavedStep.of(stored_run.data_checkpoint, config, stored_run.data_is_own), stored_run.data_is_own


def _would_stream(source: Source) -> bool:
    """Tell whether a new run would stream the source."""
    if source.stream is None:
        return is_remote(source.path) and source.max_tokens is None and not source.dedup
    return source.stream


def settled_sources(config: JobConfig, saved: SavedStep | None, is_own: bool) -> dict[str, Source]:
    """Return the training sources with `stream` decided. One that the run has read goes on in the way that it began."""
    earlier, sources = saved.sources() if saved else [], training_sources(config)
    for number, (name, source) in enumerate(list(sources.items())):
        moved = [was for was in earlier if was["number"] == number and is_own]
        same = moved + [was for was in earlier if was["how"] == how_read(source)]
        changes: dict[str, Any] = {"stream": _would_stream(source)}
        if same and source.stream is None and source.max_tokens is None and not source.dedup:
            changes = {"stream": "stream" in same[0]}
            if is_remote(source.path):
                changes["max_tokens"] = same[0]["max_tokens"]
        sources[name] = source.model_copy(update=changes)
    return sources
