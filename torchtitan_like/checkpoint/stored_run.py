"""`StoredRun`: what earlier launches have stored of a run, which is its record and the checkpoint to start from.

`resolve` reads it once and attaches it to the config. Everything else gets it through `stored_run_of`.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

from torchtitan_like.checkpoint import catalog
from torchtitan_like.checkpoint.manifest import DamagedError, SavedState, read_manifest
from torchtitan_like.checkpoint.migrate import record_of
from torchtitan_like.checkpoint.reader import SavedCheckpoint, checkpoints_at
from torchtitan_like.checkpoint.record import RunRecord
from torchtitan_like.config import JobConfig
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact
from torchtitan_like.runtime.store import Location


@dataclass(frozen=True)
class StoredRun:
    """It has each checkpoint as the `SavedState` in its manifest. No tensor is read until the run is restored."""

    record: RunRecord = field(default_factory=RunRecord)
    """The run's record, which is new if the run has not begun."""
    own_checkpoint: SavedState | None = None
    """The run's newest checkpoint."""
    initial_checkpoint: SavedState | None = None
    """The checkpoint that `checkpoint.initial_load_path` names. It is None once the run has one of its own."""
    is_branch: bool = False
    """Whether the run takes the whole state from `initial_checkpoint`, and not only the weights."""
    data_checkpoint: SavedState | None = None
    """The newest checkpoint with a position in the data: the run's own, or else that of the run it branches from."""
    data_is_own: bool = True
    """Whether `data_checkpoint` is this run's."""
    inherited_keys: tuple[str, ...] = ()
    """The keys of `[checkpoint]` that the config left out, and the record gave."""

    @property
    def resumed(self) -> SavedState | None:
        """The checkpoint whose step the run goes on from. It is None for a run that starts at step 0."""
        return self.own_checkpoint or (self.initial_checkpoint if self.is_branch else None)

    @classmethod
    def read(cls, config: JobConfig) -> Self:
        """Read the folders of the run that `config` describes. This waits for no other rank, and writes nothing."""
        settings, dump_folder = config.checkpoint, Location.at(config.job.dump_folder)
        root = catalog.checkpoint_root(config.job.dump_folder, settings.folder)
        checkpoints = readable_states(folder.location for folder in catalog.step_folders(root))
        newest = next(checkpoints, None)
        if newest is None:
            return cls._before_first_save(config, _new_record(dump_folder, root))

        record = record_in(root, newest, dump_folder)
        with_data = _first_with_data(chain([newest], checkpoints))
        if with_data is None and not settings.initial_load_model_only:  # A branch that has saved only weights.
            with suppress(ConfigError):
                with_data = _first_with_data(readable_states(_initial_locations(config)))
                return cls(record, own_checkpoint=newest, data_checkpoint=with_data, data_is_own=False)
        return cls(record, own_checkpoint=newest, data_checkpoint=with_data)

    @classmethod
    def _before_first_save(cls, config: JobConfig, record: RunRecord) -> Self:
        """Such a run starts from its seed, from imported weights, or from another run's checkpoint."""
        settings = config.checkpoint
        checkpoints = readable_states(_initial_locations(config))
        initial = next(checkpoints, None)
        if initial is None:
            imported = settings.initial_load_path or (settings.initial_load_in_hf and config.model.hf_assets_path)
            return cls(record.with_(ancestor=location_of(imported) if imported else f"seed {config.training.seed}"))
        parent = record_of(initial)
        record = record.with_(ancestor=parent.ancestor)
        if settings.initial_load_model_only:
            return cls(record, initial_checkpoint=initial)
        record = record.with_(date=parent.date, rules=parent.rules)  # A branch's data must give the parent's tokens.
        with_data = _first_with_data(chain([initial], checkpoints))
        return cls(record, initial_checkpoint=initial, is_branch=True, data_checkpoint=with_data, data_is_own=False)

    @classmethod
    def of_checkpoint(cls, saved: SavedCheckpoint) -> Self:
        """Return the run as it was at one checkpoint, even if that has been moved since."""
        root = saved.location.parent
        earlier = (folder.location for folder in catalog.step_folders(root) if folder.step < saved.step)
        record = record_of(saved.run, root.parent if root.is_local else None)
        with_data = _first_with_data(chain([saved.run], readable_states(earlier)))
        return cls(record, own_checkpoint=saved.run, data_checkpoint=with_data)

    def with_record(self, **fields: Any) -> Self:
        """Return a copy whose record has these values."""
        return replace(self, record=self.record.with_(**fields))

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # It never changes, so copies of a config share it.


def stored_run_of(config: JobConfig) -> StoredRun:
    """Return what `resolve` has read. If a builder is called directly, without `resolve`, read it now."""
    return config.stored_run or StoredRun.read(config)


def _new_record(dump_folder: Location, root: Location) -> RunRecord:
    """Begin a record. An earlier launch that saved no checkpoint passes on only a few fields of its own."""
    earlier, in_checkpoint_folder = RunRecord.read(dump_folder), RunRecord.read(root)
    fields = earlier.model_dump(include={"id", "date", "retention", "overruled", "config"}) if earlier else {}
    if in_checkpoint_folder:
        fields["date"] = in_checkpoint_folder.date
    return RunRecord.model_validate(fields)


def record_in(root: Location, newest: SavedState, dump_folder: Location) -> RunRecord:
    """Return the record in a checkpoint folder's file. If the checkpoints are another run's, return theirs."""
    in_file, in_manifest = RunRecord.read(root), record_of(newest, dump_folder)
    is_same_run = in_file and (newest.record is None or in_file.id == in_manifest.id)
    return in_file if in_file and is_same_run else in_manifest


def location_of(path: str) -> str:
    """Normalise a folder, a URL or a hub id, so that two spellings of it compare as equal."""
    return os.path.realpath(path) if os.path.exists(path) else redact(path.rstrip("/"))


def readable_states(locations: Iterable[Location]) -> Iterator[SavedState]:
    """Yield the state in each checkpoint's manifest, and leave out the damaged ones."""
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


def _initial_locations(config: JobConfig) -> list[Location]:
    """List the checkpoints at `checkpoint.initial_load_path`, if they are in our format.

    If there are none, a branch is refused here. A run that wants only weights is refused later.
    """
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


def _first_with_data(states: Iterable[SavedState]) -> SavedState | None:
    return next((state for state in states if not state.weights_only), None)
