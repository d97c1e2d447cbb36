"""Opening runs that began before runs kept a record. Nothing here writes, so their checkpoints stay as they are.

`record_of` makes the missing record from a manifest and the first launch's provenance. The run's next launch stores
it like any other. Its `rules` are 2, for which `data/migration/` reads the text as those releases did.
"""

import datetime
import hashlib
import json
from typing import Any

import tomli

from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.checkpoint.record import BASE_KEYS, RETENTION_KEYS, RUN_CONFIG, RunRecord, first_launch
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact
from torchtitan_like.runtime.store import Location


def record_of(run: SavedState, dump_folder: Location | None = None) -> RunRecord:
    """Return the record in a checkpoint's manifest, or else the one that its run would have written."""
    if record := RunRecord.in_manifest(run):
        return record
    config = redact(run.config)
    settings = config.get("checkpoint", {})
    base = {key: settings[key] for key in BASE_KEYS if key in settings}
    began = first_launch(dump_folder).get("time") if dump_folder else None
    return RunRecord(
        id=hashlib.sha256(json.dumps([run.step, run.config]).encode()).hexdigest()[:12],
        migrated=True,
        date=datetime.datetime.fromisoformat(began).astimezone().date() if began else datetime.date.today(),
        rules=2,
        base=base,
        ancestor=base.get("initial_load_path") or f"seed {run.setting('training', 'seed')}",
        retention={key: settings.get(key) for key in RETENTION_KEYS if key in settings or key == "keep_every"},
        dump_folder=str(run.setting("job", "dump_folder") or ""),
        config=config,
    )


def precision_of(run: SavedState) -> str:
    """Return what a checkpoint's run computed in. Release 0.1.0 stored only the setting, which may be `auto`."""
    setting = run.precision or run.setting("training", "mixed_precision_param")
    return setting if setting in ("float32", "bfloat16") else "auto"


def prefers_local_paths(record: RunRecord) -> bool:
    """Tell whether a path such as `c4` means a local folder of that name. Runs without a record took the corpus."""
    return record.rules > 2


def takes_ids_from_tokenizer(record: RunRecord) -> bool:
    """Tell whether the model's args follow the tokenizer's special ids. Runs without a record kept their flavor's."""
    return record.rules > 2


def has_only_gained_rope_type(old: Any, new: Any) -> bool:
    """Earlier releases stored a `rope_scaling` without its `rope_type`. No two types have the same other fields."""
    return isinstance(new, dict) and old == {name: value for name, value in new.items() if name != "rope_type"}


def stored_config(dump_folder: Location) -> dict[str, Any]:
    """Return the tables of a dump folder's resolved config, if it has one. Without a record, only a file has them."""
    if record := RunRecord.read(dump_folder):
        return record.config
    file = dump_folder / RUN_CONFIG
    try:
        return {} if file.size() is None else tomli.loads(file.read().decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file} is not the config that the run stored ({error}); mend or remove it") from None


def config_file_of(dump_folder: Location) -> str | None:
    """Return the name of the file to which the latest launch wrote that config."""
    if record := RunRecord.read(dump_folder):
        return record.config_file
    return RUN_CONFIG if first_launch(dump_folder).get("version") == 1 else None
