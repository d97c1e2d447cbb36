"""Filling in a config from the run's past. What a run began with holds until it is changed on purpose."""

import math
import os
from dataclasses import replace
from typing import Any

from torchtitan_like.checkpoint.changes import another_run
from torchtitan_like.checkpoint.past import Past, location_of
from torchtitan_like.checkpoint.record import BASE_KEYS, RETENTION_KEYS
from torchtitan_like.checkpoint.rollbacks import Rollbacks
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact


def settle_config(config: JobConfig, data_ranks: int) -> None:
    """Read the run's past, and settle `config` in place. It runs on every rank, before they have met."""
    if "://" in config.job.dump_folder:
        raise ConfigError("job.dump_folder must be a local folder; checkpoint.folder may be a URL")
    past = _keep_base(config, _keep_retention(config, Past.read(config)))
    config.attach(past=past)
    if config.checkpoint.keep_best and not (config.validation.enable and config.checkpoint.enable):
        raise ConfigError("checkpoint.keep_best needs validation.enable and checkpoint.enable")
    if config.faults.max_rollbacks and not config.checkpoint.enable:
        raise ConfigError("faults.max_rollbacks needs checkpoint.enable, to have a state to go back to")
    Rollbacks.of(config).apply(config)
    _keep_batch_size(config, past, data_ranks)
    config.training.settle(data_ranks, (past.resumed.step, past.resumed.tokens) if past.resumed else (0, 0))


def _keep_retention(config: JobConfig, past: Past) -> Past:
    """Keep the run's retention unless a flag or an edit of the file changes it. Omitting a flag does not."""
    settings, record = config.checkpoint, past.record
    overruled = dict(record.overruled)
    for key in RETENTION_KEYS:
        now, then = getattr(settings, key), record.retention.get(key)
        if f"checkpoint.{key}" in config.overridden:
            in_file = config.overridden[f"checkpoint.{key}"]
            overruled[key] = overruled.get(key) if in_file == now else in_file
        elif key in record.retention and now != then:
            if record.migrated and _keeps_less(key, now, then):  # Those releases did not note what a flag had set.
                overruled.setdefault(key, now)
            if key in settings.model_fields_set and now != overruled.get(key):
                overruled[key] = None
            elif past.own or not _keeps_less(key, then, now):
                setattr(settings, key, then)
                notice(f"Keeping the run's checkpoint.{key} = {str(then).lower()}; --checkpoint.{key} changes it.")
    return past.noting(retention={key: getattr(settings, key) for key in RETENTION_KEYS}, overruled=overruled)


def _keeps_less(key: str, one: Any, other: Any) -> bool:
    if key == "keep_latest_k":
        return bool((one or math.inf) < (other or math.inf))
    return bool(other) and (not one or other % one != 0)


def _keep_base(config: JobConfig, past: Past) -> Past:
    """Keep the settings that say what the run started from, and refuse another `initial_load_path`."""
    settings, record = config.checkpoint, past.record
    path = settings.initial_load_path
    if past.own is None:
        base = redact(settings.model_dump(include=set(BASE_KEYS), exclude_none=True))
        return past.noting(base=base, base_location=path and location_of(path))
    began = record.base.get("initial_load_path")
    location = record.base_location or (began and location_of(began))
    if path and redact(path) != began and location_of(path) != location:
        is_gone = location and os.path.isabs(location) and not os.path.exists(location)
        if not is_gone:
            raise ConfigError(
                f"checkpoint.initial_load_path = {redact(path)!r}, but the run in {config.job.dump_folder} began from "
                f"{began or 'its seed'}. To go on with it, leave that out; or start {another_run(config)}"
            )
        notice(f"The run began from {began}, which is gone; it goes on from its own checkpoint.")
    given = {key: getattr(settings, key) for key in BASE_KEYS}
    inherited_keys = [key for key, value in given.items() if redact(value) != record.base.get(key, value)]
    config.checkpoint = settings.model_copy(update={key: record.base[key] for key in inherited_keys})
    return replace(past, inherited_keys=() if path else tuple(inherited_keys))


def _keep_batch_size(config: JobConfig, past: Past, data_ranks: int) -> None:
    training = config.training
    if training.global_batch_size is not None:
        return
    earlier = past.resumed.config if past.resumed else past.record.config
    if size := earlier.get("training", {}).get("global_batch_size"):
        training.global_batch_size = size
        notice(f"training.global_batch_size is unset; keeping the {size} of the run's first launch.")
    else:
        notice(
            f"training.global_batch_size is unset; using {training.local_batch_size * data_ranks} (local batch "
            f"{training.local_batch_size} x {data_ranks} data ranks), which the run keeps when it resumes."
        )
