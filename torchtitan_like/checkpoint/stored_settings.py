"""Filling in a config from the stored run. What a run began with holds until it is changed on purpose."""

import math
import os
from dataclasses import replace
from typing import Any

from torchtitan_like.checkpoint.changes import another_run
from torchtitan_like.checkpoint.record import BASE_KEYS, RETENTION_KEYS
from torchtitan_like.checkpoint.rollbacks import Rollbacks
from torchtitan_like.checkpoint.stored_run import StoredRun, location_of
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact


def apply_stored_run(config: JobConfig, data_ranks: int) -> None:
    """Read the stored run, attach it to `config`, and write into `config` the settings that the run keeps.

    Those are its retention, its initial weights, the batches that its rollbacks skip, and its global batch size.
    Every rank does this by itself, before the ranks have met.
    """
    if "://" in config.job.dump_folder:
        raise ConfigError("job.dump_folder must be a local folder; checkpoint.folder may be a URL")
    stored_run = StoredRun.read(config)
    stored_run = _keep_retention(config, stored_run)
    stored_run = _keep_initial_settings(config, stored_run)
    config.attach(stored_run=stored_run)
    if config.checkpoint.keep_best and not (config.validation.enable and config.checkpoint.enable):
        raise ConfigError("checkpoint.keep_best needs validation.enable and checkpoint.enable")
    if config.faults.max_rollbacks and not config.checkpoint.enable:
        raise ConfigError("faults.max_rollbacks needs checkpoint.enable, to have a state to go back to")
    Rollbacks.of(config).apply(config)
    _keep_batch_size(config, stored_run, data_ranks)
    resumed = stored_run.resumed
    config.training.fill_in(data_ranks, done=(resumed.step, resumed.tokens) if resumed else (0, 0))


def _keep_retention(config: JobConfig, stored_run: StoredRun) -> StoredRun:
    """Keep the run's retention unless a flag or an edit of the file changes it. Omitting a flag does not.

    When a flag overrules the file, the record notes the file's value. So a later launch can tell an edit of the file
    from a flag that was left out.
    """
    settings, record = config.checkpoint, stored_run.record
    overruled = dict(record.overruled)
    for key in RETENTION_KEYS:
        wanted, recorded = getattr(settings, key), record.retention.get(key)
        if f"checkpoint.{key}" in config.overridden:
            in_file = config.overridden[f"checkpoint.{key}"]
            overruled[key] = overruled.get(key) if in_file == wanted else in_file
        elif key in record.retention and wanted != recorded:
            if record.migrated and _keeps_less(key, wanted, recorded):  # Such a record does not know what flags set.
                overruled.setdefault(key, wanted)
            was_edited = key in settings.model_fields_set and wanted != overruled.get(key)
            if was_edited:
                overruled[key] = None
            elif stored_run.own_checkpoint or not _keeps_less(key, recorded, wanted):
                setattr(settings, key, recorded)
                shown = str(recorded).lower()
                notice(f"Keeping the run's checkpoint.{key} = {shown}; --checkpoint.{key} changes it.")
    retention = {key: getattr(settings, key) for key in RETENTION_KEYS}
    return stored_run.with_record(retention=retention, overruled=overruled)


def _keeps_less(key: str, one: Any, other: Any) -> bool:
    """Tell whether retention deletes a checkpoint under the value `one` that it would keep under `other`."""
    if key == "keep_latest_k":
        return bool((one or math.inf) < (other or math.inf))
    return bool(other) and (not one or other % one != 0)


def _keep_initial_settings(config: JobConfig, stored_run: StoredRun) -> StoredRun:
    """Keep the settings that say what the run started from, and refuse another `initial_load_path`."""
    settings, record = config.checkpoint, stored_run.record
    path = settings.initial_load_path
    if stored_run.own_checkpoint is None:
        base = redact(settings.model_dump(include=set(BASE_KEYS), exclude_none=True))
        return stored_run.with_record(base=base, base_location=path and location_of(path))
    first_path = record.base.get("initial_load_path")
    location = record.base_location or (first_path and location_of(first_path))
    if path and redact(path) != first_path and location_of(path) != location:
        is_gone = location and os.path.isabs(location) and not os.path.exists(location)
        if not is_gone:
            raise ConfigError(
                f"checkpoint.initial_load_path = {redact(path)!r}, but the run in {config.job.dump_folder} began from "
                f"{first_path or 'its seed'}. To go on with it, leave that out; or start {another_run(config)}"
            )
        notice(f"The run began from {first_path}, which is gone; it goes on from its own checkpoint.")
    wanted = {key: getattr(settings, key) for key in BASE_KEYS}
    inherited_keys = [key for key, value in wanted.items() if redact(value) != record.base.get(key, value)]
    config.checkpoint = settings.model_copy(update={key: record.base[key] for key in inherited_keys})
    return replace(stored_run, inherited_keys=() if path else tuple(inherited_keys))


def _keep_batch_size(config: JobConfig, stored_run: StoredRun, data_ranks: int) -> None:
    """Give an unset global batch size the first launch's value, so that it does not follow the number of ranks."""
    training = config.training
    if training.global_batch_size is not None:
        return
    earlier = stored_run.resumed.config if stored_run.resumed else stored_run.record.config
    if size := earlier.get("training", {}).get("global_batch_size"):
        training.global_batch_size = size
        notice(f"training.global_batch_size is unset; keeping the {size} of the run's first launch.")
    else:
        notice(
            f"training.global_batch_size is unset; using {training.local_batch_size * data_ranks} (local batch "
            f"{training.local_batch_size} x {data_ranks} data ranks), which the run keeps when it resumes."
        )
