"""Whether a launch may write to its folders: they hold its own run, or nothing that it would overwrite."""

import os
from collections.abc import Sequence

from torchtitan_like.checkpoint import catalog, changes, retention, rollbacks
from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.checkpoint.record import RunRecord, first_launch
from torchtitan_like.checkpoint.stored_run import StoredRun, record_in, stored_run_of
from torchtitan_like.config import JobConfig
from torchtitan_like.errors import ConfigError
from torchtitan_like.metrics import records
from torchtitan_like.redact import redact
from torchtitan_like.runtime import live
from torchtitan_like.runtime.store import Location

_IN_DUMP_FOLDER = (records.FILE_NAME, "bad_steps.jsonl", "plugins.json", catalog.UNSENT)
_IN_CHECKPOINT_FOLDER = (catalog.TOKENIZER, catalog.HISTORY, rollbacks.FILE_NAME)


def require_own_folders(config: JobConfig) -> None:
    """Refuse folders that hold another run or a user's files. Rank 0 calls this under the locks."""
    stored_run, dump_folder = stored_run_of(config), Location.at(config.job.dump_folder)
    root = catalog.checkpoint_root(config.job.dump_folder, config.checkpoint.folder)
    last_root, newest = _root_of_last_launch(dump_folder, config.checkpoint.folder), retention.newest_state(root)
    _refuse_swapped_roles(dump_folder, root)
    if not _has_had_a_run(dump_folder) and not (newest and root.is_inside(dump_folder)):
        _refuse_other_files(dump_folder, "job.dump_folder", [*_IN_DUMP_FOLDER, *_profiles(config)])
    for folder, key in ((dump_folder, "job.dump_folder"), (root, "checkpoint.folder")):
        if (folder / live.STATUS).size() and not live.read_status(folder / live.STATUS):
            _refuse_other_files(folder, key, [live.STATUS])
    if newest is None:
        if last_root and str(last_root) != str(root) and catalog.step_folders(last_root):
            raise ConfigError(  # A forgotten `--checkpoint.folder` must not start the run afresh over its own metrics.
                f"checkpoint.folder = {config.checkpoint.folder} has no checkpoints, but this run has some in "
                f"{catalog.stored_setting(dump_folder, 'checkpoint', 'folder')}; set it back, move them over, or "
                "choose another job.dump_folder"
            )
        if config.checkpoint.enable and str(last_root) != str(root) and RunRecord.read(root) is None:
            _refuse_other_files(root, "checkpoint.folder", _IN_CHECKPOINT_FOLDER)
        return
    record = record_in(root, newest, dump_folder)
    if record.id != stored_run.record.id:
        raise ConfigError(f"checkpoint.folder: another run has just begun in {root}; choose another")
    if config.checkpoint.run_id not in (None, record.id):
        raise ConfigError(f"checkpoint.run_id = {config.checkpoint.run_id!r}, but {root} holds the run {record.id}")
    if not root.is_inside(dump_folder):
        _refuse_another_experiment(config, stored_run, record, newest, root)


def _refuse_swapped_roles(dump_folder: Location, root: Location) -> None:
    """Refuse another run's checkpoint folder as a dump folder, and the reverse. Its record would be lost."""
    if root.is_same(dump_folder):
        return
    if not _has_logs(dump_folder) and retention.newest_state(dump_folder) and not retention.newest_state(root):
        raise ConfigError(f"job.dump_folder: {dump_folder} is a run's checkpoint folder; choose another")
    if _has_logs(root) and not retention.newest_state(root):
        raise ConfigError(f"checkpoint.folder: {root} is a run's dump folder; choose another")


def _root_of_last_launch(dump_folder: Location, now: str = "") -> Location | None:
    """Return the checkpoint folder that the dump folder's latest launch used, if it had a launch."""
    folder = catalog.stored_setting(dump_folder, "checkpoint", "folder") if _has_had_a_run(dump_folder) else None
    folder = now if folder == redact(now) else folder  # A URL was stored without its credentials.
    return catalog.checkpoint_root(dump_folder.path, folder) if isinstance(folder, str) else None


def _has_had_a_run(dump_folder: Location) -> bool:
    return RunRecord.read(dump_folder) is not None or _has_logs(dump_folder)


def _has_logs(dump_folder: Location) -> bool:
    if first_launch(dump_folder):
        return True
    file = dump_folder / records.FILE_NAME
    if not file.size():
        return False
    with file.reading() as lines:
        return b'"max_rank_loss"' in lines.readline(2**20)


def _profiles(config: JobConfig) -> list[str]:
    settings = config.profiling
    traces = [settings.save_traces_folder] if settings.enable_profiling else []
    return traces + ([settings.save_memory_snapshot_folder] if settings.enable_memory_snapshot else [])


def _refuse_other_files(folder: Location, key: str, names: Sequence[str]) -> None:
    for place in (folder / name for name in names):
        if place.size() or place.names():
            raise ConfigError(
                f"{key}: {place} is not this run's, and the run would write over it; move it, or choose another {key}"
            )


def _refuse_another_experiment(
    config: JobConfig, stored_run: StoredRun, record: RunRecord, newest: SavedState, root: Location
) -> None:
    """From any dump folder but its own, a run may go on only with the settings that it had."""
    here, there = Location.at(config.job.dump_folder), Location.at(record.dump_folder or os.devnull)
    is_here = _holds(here, record, newest, root)
    is_still_there = not here.is_same(there) and _holds(there, record, newest, root)
    last_root = _root_of_last_launch(here, config.checkpoint.folder)
    if not is_here and last_root and str(last_root) != str(root):
        raise ConfigError(
            f"job.dump_folder: {here} and checkpoint.folder = {root} belong to different runs; to resume from those "
            "checkpoints, choose a new job.dump_folder"
        )
    if config.checkpoint.run_id or (is_here and not is_still_there):
        return
    skips = rollbacks.Rollbacks.read(root).batches
    earlier = record.config, newest.config  # The latest launch may have saved nothing.
    changed = min(
        (changes.changed_experiment(then, stored_run.record.config, newest, skips) for then in earlier), key=len
    )
    if not is_still_there:  # Its machine is gone, and the run is being extended on another.
        changed = [change for change in changed if not change.startswith("training.steps ")]
    changed += [f"checkpoint.{key} is left out" for key in stored_run.inherited_keys[:1]]
    if changed:
        raise ConfigError(
            f"checkpoint.folder = {root} holds another experiment, whose dump folder was {record.dump_folder}. "
            f"Changed: {'; '.join(changed[:4])}. Give this one a checkpoint.folder of its own; or, to go on with that "
            f"run under these settings, add --checkpoint.run_id {record.id}"
        )


def _holds(dump_folder: Location, record: RunRecord, newest: SavedState, root: Location) -> bool:
    """Tell whether a dump folder belongs to the run. If it has no record yet, its stored config decides."""
    if not os.access(dump_folder.path, os.R_OK | os.X_OK):
        return False
    if own := RunRecord.read(dump_folder):
        return own.id == record.id
    if not record.migrated or (last_root := _root_of_last_launch(dump_folder)) is None:
        return False
    stored = catalog.stored_config(dump_folder)
    return str(last_root) == str(root) or not changes.changed_experiment(newest.config, stored, newest, set())
