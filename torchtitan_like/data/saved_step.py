"""What the data knows of a checkpoint."""

from typing import Any, NamedTuple, Self

from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.config import JobConfig, config_from_dict
from torchtitan_like.data.ordering.plan import STATE_VERSION, is_our_state
from torchtitan_like.data.sources import how_read, training_sources
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact


class SavedStep(NamedTuple):
    """A checkpoint's step, config and position in the data. A branch's state keeps its parent's as `origin`."""

    step: int
    config: dict[str, Any]
    state: dict[str, Any]
    """Our loader's, or empty."""
    afresh: bool
    """Whether the data starts over."""

    @classmethod
    def of(cls, run: SavedState, config: JobConfig, is_own: bool) -> Self:
        """Take what the data needs from a checkpoint.

        `exclude_from_loading` starts the data over only once, so it does not count if the checkpoint's own launch had
        it.
        """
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


def origin_in(state: dict[str, Any]) -> SavedStep | None:
    """Return the step after which the run's own config decides its data, unless it does so from the first."""
    return SavedStep(**state["origin"]) if state.get("origin") else None
