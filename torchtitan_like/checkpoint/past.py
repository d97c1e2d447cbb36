"""`Past`: all that earlier launches left of a run. It is read once, and travels with the config to each builder."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

from torchtitan_like.checkpoint import catalog
from torchtitan_like.checkpoint.manifest import DamagedError, Run, read_manifest
from torchtitan_like.checkpoint.migrate import record_of
from torchtitan_like.checkpoint.reader import SavedCheckpoint, checkpoints_at
from torchtitan_like.checkpoint.record import RunRecord
from torchtitan_like.config import JobConfig
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact
from torchtitan_like.runtime.store import Location


@dataclass(frozen=True)
class Past:
    record: RunRecord = field(default_factory=RunRecord)
    """A new one, if the run has not begun."""
    own: Run | None = None
    """The run's newest checkpoint."""
    source: Run | None = None
    """While it has none: the checkpoint that `checkpoint.initial_load_path` names."""
    is_branch: bool = False
    """Whether the run takes more than the weights from `source`."""
    with_data: Run | None = None
    """The newest checkpoint with a position in the data: the run's own, or else that of the run it branches from."""
    data_is_own: bool = True
    inherited_keys: tuple[str, ...] = ()
    """The keys of `[checkpoint]` that the config left out, and the record gave."""

    @property
    def resumed(self) -> Run | None:
        """The checkpoint whose step the run goes on from."""
        return self.own or (self.source if self.is_branch else None)

    @classmethod
    def read(cls, config: JobConfig) -> Self:
        """Read the past of the run that `config` describes. This waits for no other rank, and writes nothing."""
        settings, dump_folder = config.checkpoint, Location.at(config.job.dump_folder)
        root = catalog.checkpoint_root(config.job.dump_folder, settings.folder)
        runs = readable_runs(folder.location for folder in catalog.step_folders(root))
        if own := next(runs, None):
            past = cls(record_in(root, own, dump_folder), own, with_data=_with_data(chain([own], runs)))
            if past.with_data is None and not settings.initial_load_model_only:  # A branch that saved only weights.
                with suppress(ConfigError):
                    return replace(past, with_data=_with_data(readable_runs(_sources(config))), data_is_own=False)
            return past

        # A launch that saved nothing binds the next one only in its name, its date and its retention.
        unsaved, shared = RunRecord.read(dump_folder), RunRecord.read(root)
        kept = unsaved.model_dump(include={"id", "date", "retention", "overruled", "config"}) if unsaved else {}
        record = RunRecord.model_validate(kept | ({"date": shared.date} if shared else {}))
        runs = readable_runs(_sources(config))
        if (source := next(runs, None)) is None:
            imported = settings.initial_load_path or (settings.initial_load_in_hf and config.model.hf_assets_path)
            return cls(record.with_(ancestor=location_of(imported) if imported else f"seed {config.training.seed}"))
        parent = record_of(source)
        record = record.with_(ancestor=parent.ancestor)
        if settings.initial_load_model_only:
            return cls(record, source=source)
        record = record.with_(date=parent.date, rules=parent.rules)  # Its data must give the parent's tokens.
        with_data = _with_data(chain([source], runs))
        return cls(record, source=source, is_branch=True, with_data=with_data, data_is_own=False)

    @classmethod
    def of_checkpoint(cls, saved: SavedCheckpoint) -> Self:
        """Return the past as of one checkpoint, wherever that lies now."""
        root = saved.location.parent
        earlier = (folder.location for folder in catalog.step_folders(root) if folder.step < saved.step)
        record = record_of(saved.run, root.parent if root.is_local else None)
        return cls(record, saved.run, with_data=_with_data(chain([saved.run], readable_runs(earlier))))

    def noting(self, **fields: Any) -> Self:
        """Return a copy whose record has these values."""
        return replace(self, record=self.record.with_(**fields))

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def past_of(config: JobConfig) -> Past:
    """Return what `resolve` read.

    If the config did not pass through it, as when a builder is called directly, read it now.
    """
    return config.past or Past.read(config)


def record_in(root: Location, newest: Run, dump_folder: Location) -> RunRecord:
    """Return the record of a checkpoint folder. That is its file, unless the checkpoints came from another run."""
    latest, saved = RunRecord.read(root), record_of(newest, dump_folder)
    return latest if latest and (newest.record is None or latest.id == saved.id) else saved


def location_of(path: str) -> str:
    """Normalise a folder, a URL or a hub id, so that two spellings of it compare as equal."""
    return os.path.realpath(path) if os.path.exists(path) else redact(path.rstrip("/"))


def readable_runs(locations: Iterable[Location]) -> Iterator[Run]:
    for location in locations:
        with suppress(DamagedError):
            yield read_manifest(location).run


def initial_candidates(path: str) -> list[Location]:
    try:
        return checkpoints_at(path)
    except ConfigError as error:
        raise ConfigError(
            f"checkpoint.initial_load_path: {error} (for a Hugging Face model, set checkpoint.initial_load_in_hf)"
        ) from None


def _sources(config: JobConfig) -> list[Location]:
    """List the checkpoints that the run may start from. If there is none, only a branch is refused as early as this."""
    settings = config.checkpoint
    if settings.initial_load_path is None or settings.initial_load_in_hf:
        return []
    if catalog.torchtitan_checkpoint(settings.initial_load_path):
        return []
    try:
        return initial_candidates(settings.initial_load_path)
    except ConfigError:
        if settings.initial_load_model_only:
            return []
        raise


def _with_data(runs: Iterable[Run]) -> Run | None:
    return next((run for run in runs if not run.weights_only), None)
