"""What a config that a run has stored may do. The run may be a stranger's, so every command asks here first."""

import importlib.machinery
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import holds_credentials

IMPORTS_HINT = "name the code to load with --imports FILE_OR_MODULE"
# The keys that name code or files, by what a command needs them for. `*` is each entry of a list.
MODEL = ("job.imports.*", "model.tokenizer", "model.hf_assets_path", "data.chat_template")
SCHEMA = ("job.custom_config_module",)
_SOURCE_PATHS = [f"{table}.sources.*.{key}" for table in ("data", "validation") for key in ("path", "image_folder")]
DATA = ("training.dataset_path", "validation.dataset_path", *_SOURCE_PATHS)
TASKS = ("validation.tasks.*.path", "validation.tasks.*.include_path")
TRAINING = (*MODEL, *SCHEMA, *DATA, *TASKS, "optimizer.name", "optimizer.groups.*.name")
SNAPSHOT = ("job.snapshot",)
RUNNING_FROM = "TORCHTITAN_LIKE_SNAPSHOT"
"""The variable with the folder of the snapshot whose code this process runs."""
_SYSTEM_FOLDERS = ("/etc", "/proc", "/sys", "/run/secrets", "/var/run/secrets")


@dataclass(frozen=True)
class StoredConfig:
    tables: Mapping[str, Any]
    folders: Sequence[str]
    """All that came with the run, as paths or URLs."""
    given: Collection[str] = ()
    """The keys that the user has set, which are theirs to answer for."""
    imports: Sequence[str] | None = None
    """If the user has named the code to load, no other is."""

    def check(self, keys: Sequence[str]) -> None:
        """Refuse keys that name code which came with the run, or files that may hold credentials."""
        for key, value in (found for pattern in keys for found in _entries(self.tables, pattern.split("."))):
            if any(f"{key}.".startswith(f"{given}.") for given in self.given):
                continue
            if key in SNAPSHOT and value:
                raise ConfigError(
                    "the run's job.snapshot names a copy of code which came with the run; if you trust it, give "
                    "--job.snapshot, or else --job.snapshot false"
                )
            if not isinstance(value, str):
                continue
            if key.startswith("job.") or key.endswith("include_path") or (key.endswith(".name") and "." in value):
                self._check_code(key, value)
            elif not key.endswith(".name") and _is_private(value):
                raise ConfigError(
                    f"the run's {key} names {value}, which may hold credentials; if that is meant, give it with --{key}"
                )

    def _check_code(self, key: str, source: str) -> None:
        is_import = key.startswith("job.imports")
        if self.imports is not None and (is_import or source in self.imports):
            return
        key = "job.imports" if is_import else key
        place = Path(source).expanduser().resolve() if key.endswith("include_path") else _place_of_module(source)
        local = [Path(folder).resolve() for folder in self.folders if "://" not in folder]
        if len(local) < len(self.folders):
            why = "and a run at a URL cannot choose code to run"
        elif any(place.is_relative_to(folder) or _finds_tasks_in(place, folder) for folder in local):
            why = "which came with the run"
        elif self.imports is not None:
            why = "which is code that --imports does not name"
        else:
            notice(f"Importing {source}, which the run's {key} names.")
            return
        fix = f"{IMPORTS_HINT} (in a command without that, --job.imports)" if is_import else f"give it with --{key}"
        raise ConfigError(f"the run's {key} names {source}, {why}; if you trust it, {fix}")


def check_file(path: Path, tables: Mapping[str, Any], given: Collection[str], keys: Sequence[str]) -> None:
    """Check a config file if a run stored it. The user's own may lie in a dump folder too."""
    is_resolved = any(_entries(tables, ["data", "on_error"]))  # A run writes every key.
    if path.parent.name == "provenance":
        folder, is_stored = path.parent.parent, is_resolved
    else:
        folder = path.parent
        is_stored = is_resolved and path.name == "config.toml" and (folder / "metrics.jsonl").exists()
        with suppress(OSError, ValueError, AttributeError):
            is_stored = json.loads((folder / "run_record.json").read_bytes()).get("config_file") == path.name
    if is_stored and RUNNING_FROM not in os.environ:  # Or else it was checked before the snapshot's code began.
        StoredConfig(tables, [str(folder)], given).check(keys)


def require_own_files(folder: Path, run_folders: Sequence[str]) -> None:
    """Refuse links out of a run, which an export would follow. Links into the hub's cache are allowed."""
    for file in folder.rglob("*"):
        target = file.resolve()
        is_inside = any(target.is_relative_to(Path(each).resolve()) for each in run_folders)
        if not is_inside and "blobs" not in target.parent.parts[-2:]:
            raise ConfigError(f"{file} is a link to {target}, outside the run; put a copy of that file in its place")


def existing_cache(folder: str | None) -> str | None:
    """Return a stored `data.cache_folder` only if it is a cache already, so that nothing else is written to."""
    return folder if folder and Path(folder, "tokens").is_dir() else None


def _entries(value: Any, path: list[str], key: str = "") -> Iterator[tuple[str, Any]]:
    if not path:
        yield key.removeprefix("."), value
    elif path[0] == "*" and isinstance(value, list):
        for number, item in enumerate(value):
            yield from _entries(item, path[1:], f"{key}.{number}")
    elif isinstance(value, Mapping) and path[0] in value:
        yield from _entries(value[path[0]], path[1:], f"{key}.{path[0]}")


def _is_private(value: str) -> bool:
    if "://" in value and "file://" not in value:
        return False
    path = Path(value.rpartition("file://")[2]).expanduser().resolve()
    return holds_credentials(path) or any(map(path.is_relative_to, _SYSTEM_FOLDERS))


def _finds_tasks_in(place: Path, run_folder: Path) -> bool:
    """Tell whether the harness, which searches all below `place`, would find tasks in the run's folder."""
    return run_folder.is_relative_to(place) and any(run_folder.rglob("*.yaml"))


def _place_of_module(source: str) -> Path:
    """Find a module's file without running it."""
    if source.lower().endswith(".py") or os.sep in source:
        return Path(source).expanduser().resolve()
    top, *rest = source.split(".")
    found = importlib.machinery.PathFinder.find_spec(top) or importlib.machinery.PathFinder.find_spec(top, ["."])
    root = next(iter(found.submodule_search_locations or [found.origin or top])) if found else os.sep
    return Path(root, *rest).resolve()
