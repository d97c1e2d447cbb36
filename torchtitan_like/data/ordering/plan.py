"""What is known of the order before any data is read: each phase, what came before the run, and what is streamed."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

from torchtitan_like.checkpoint.manifest import Run
from torchtitan_like.checkpoint.past import past_of
from torchtitan_like.config import JobConfig, config_from_dict
from torchtitan_like.config.data import Source
from torchtitan_like.data.listing.file_names import is_remote
from torchtitan_like.data.ordering.order import SMALLEST_SHARE, Order, Steps
from torchtitan_like.data.sources import training_sources
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.redact import redact

STATE_VERSION = 3
"""Of the loader's state."""

Phases = list[tuple[int, list[float]]]
"""(first step, each source's weight) for each stretch of the run."""


def weight_phases(config: JobConfig, sizes: Sequence[int] | None = None) -> Phases:
    """Sources without weights are mixed by `sizes`, or equally while those are not known."""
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


def build_order(phases: Phases, steps: Steps) -> Order:
    return Order([(steps.end(step - 1), weights) for step, weights in phases])


class Timeline:
    """Which source and length each sample has, in the steps `after` some step."""

    def __init__(self, config: JobConfig, sizes: Sequence[int] | None = None, after: int = 0) -> None:
        self.training, self.after = config.training, after
        self.steps, phases = Steps(config.training, config.data.skip_steps, after), weight_phases(config, sizes)
        firsts = sorted({max(after + 1, step) for step, _ in (*phases, *config.training.seq_lens)})
        self.phases = [(first, [weights for step, weights in phases if step <= first][-1]) for first in firsts]
        self.order = build_order(self.phases, self.steps)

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


class SavedStep(NamedTuple):
    """A checkpoint's step, config and position in the data. A branch's state keeps its parent's as `origin`."""

    step: int
    config: dict[str, Any]
    state: dict[str, Any]
    """Our loader's, or empty."""
    afresh: bool
    """Whether the data starts over."""

    @classmethod
    def of(cls, run: Run, config: JobConfig, is_own: bool) -> Self:
        """`exclude_from_loading` counts only once: not if the launch that saved the step had it already."""
        done = (is_own and run.setting("checkpoint", "exclude_from_loading")) or []
        afresh = "dataloader" in config.checkpoint.exclude_from_loading and "dataloader" not in done
        state = run.dataloader if is_our_state(run.dataloader) else {}
        return cls(run.step, redact(run.config), state, afresh).in_current_format()

    def in_current_format(self) -> Self:
        version = self.kept.get("version", STATE_VERSION)
        if version > STATE_VERSION:
            raise ConfigError(f"the data position has format {version}, and this version reads {STATE_VERSION}")
        if self.state.get("version", STATE_VERSION) >= STATE_VERSION:
            return self
        from torchtitan_like.data.migration.state import upgraded

        return self._replace(state=upgraded(self))

    @property
    def kept(self) -> dict[str, Any]:
        """The state, unless the data starts over."""
        return {} if self.afresh else self.state

    def sources(self) -> list[dict[str, Any]]:
        """Return each source that the run has read, the latest first: its description, and `how` it was given."""
        if not self.kept:
            return []
        config, past = config_from_dict(self.config, run_code=False), self.state["past"]
        named, found = list(training_sources(config).values()), []
        for key, was in past["sources"].items():
            how = how_read(named[int(key)]) if int(key) < len(named) else None
            found.append({"how": how, "number": int(key), **was})
        origin = origin_in(self.state)
        return found + [each | {"number": None} for each in (origin.sources() if origin else [])]


def is_our_state(state: Any) -> bool:
    return isinstance(state, dict) and state.keys() >= {"version", "steps", "past"}


def origin_in(state: dict[str, Any]) -> SavedStep | None:
    """Return the step after which the run's own config decides its data, unless it does so from the first."""
    return SavedStep(**state["origin"]) if state.get("origin") else None


def how_read(source: Source) -> dict[str, Any]:
    return redact(source.model_dump(include={"path", "text_field", "fields", "extensions", "subset", "where"}))


def find_saved_step(config: JobConfig) -> tuple[SavedStep | None, bool]:
    """Return the step that the run will go on from, and whether that is its own."""
    past = past_of(config)
    if past.with_data is None:
        return None, False
    return SavedStep.of(past.with_data, config, past.data_is_own), past.data_is_own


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
