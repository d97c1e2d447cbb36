"""`job.snapshot`: one copy per run, from which every rank and restart runs."""

import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock

from torchtitan_like.config import JobConfig
from torchtitan_like.config.job import Job
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.store import Location
from torchtitan_like.snapshot.contents import Contents
from torchtitan_like.snapshot.files import NAME_FILE, is_installed
from torchtitan_like.snapshot.store import Snapshot, SnapshotFolder, name_of


def pin(config: JobConfig) -> dict[str, str] | None:
    """Return the environment in which to start this command again, or None if this process may go on and train.

    Call it before anything imports the run's code. In the copy, it points `job.imports` there.
    """
    if not config.job.snapshot:
        return None
    if _running_from(config.job) is None:
        return snapshot_of_run(config).environment()
    import_from_copy(config)
    return None


def import_from_copy(config: JobConfig) -> None:
    """Point `job.imports` at the run's copy, or refuse if this process has imported live code."""
    snapshot = _running_from(config.job)
    if snapshot is None:
        raise ConfigError(
            "job.snapshot cannot work in a process that has already imported its code; start the run with "
            "`torchtitan-like train` or `torchrun -m torchtitan_like.train`, or set job.snapshot = false"
        )
    config.job.imports = [_in_copy(snapshot, source) if _is_path(source) else source for source in config.job.imports]


def snapshot_of_run(config: JobConfig, importable: Iterable[Path] = ()) -> Snapshot:
    """Return the run's copy, and take it if there is none. `importable` names more folders of its modules."""
    job, dump_folder = config.job, Path(config.job.dump_folder).resolve()
    place = SnapshotFolder(job.snapshot_folder or dump_folder / "code", _name(job))
    # Before anything is written, so that a refusal leaves nothing behind.
    contents = None if place.is_whole() else _gather(place, config, importable)
    try:
        dump_folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot create the folder {job.dump_folder}: {error.strerror}") from None
    with FileLock(dump_folder / f"{NAME_FILE}.lock"):  # Under torchrun every rank comes here.
        is_new = not place.is_whole()
        if not is_new and _stored_name(job) != place.name and not job.snapshot_reuse:
            raise ConfigError(
                f"{place} holds a snapshot that this run did not take; "
                "set job.snapshot_reuse = true to run that code, or choose another job.snapshot_id"
            )
        Location.at(dump_folder / NAME_FILE).write(place.name.encode())
        if is_new:
            place.write(contents or _gather(place, config, importable))
    snapshot = place.read()
    if is_new:
        notice(f"Copied {len(snapshot.files)} source files to {place}.")
    else:
        notice(f"Using the code copied on {snapshot.manifest['created']}; to take in later edits, delete {place}.")
    return snapshot


def _stored_name(job: Job) -> str | None:
    file = Path(job.dump_folder, NAME_FILE)
    text = file.read_text(errors="replace") if os.path.isfile(file) else ""
    return text if re.fullmatch("[0-9a-f]{16}", text) else None


def _name(job: Job) -> str:
    """Name the run's snapshot. A stored name comes first, so that a run keeps its copy when its folder is moved."""
    if job.snapshot_id is not None:
        return name_of(job.snapshot_id)
    return _stored_name(job) or name_of(str(Path(job.dump_folder).resolve()))


def _running_from(job: Job) -> Snapshot | None:
    snapshot = Snapshot.current()
    return snapshot if snapshot and snapshot.manifest["name"] == _name(job) else None


def _gather(place: SnapshotFolder, config: JobConfig, importable: Iterable[Path]) -> Contents:
    job = config.job
    contents = place.gather(job.snapshot_root, [Path(job.dump_folder).resolve(), *_data_paths(config)])
    contents.add_package()
    modules = [path for source in job.imports if (path := _locate(source)) and not is_installed(path)]
    for folder in (*importable, *(path.parent for path in modules)):
        contents.add_importable(folder)
    for path in modules:
        contents.add_module(path)
    contents.check_size(job.snapshot_max_mb, "job.snapshot_max_mb")
    return contents


def _data_paths(config: JobConfig) -> Iterator[Path]:
    """Yield what the run reads or writes in place. That is not copied, unless it is also code."""
    data, checkpoint = config.data, config.checkpoint
    texts = [config.training.dataset_path, config.validation.dataset_path, *(source.path for source in data.sources)]
    models = [checkpoint.initial_load_path, config.model.hf_assets_path, config.distillation.teacher]
    for text in filter(None, [*texts, data.cache_folder, *models]):
        path = Path(text).resolve()
        if os.path.exists(path) and path.suffix != ".py" and not any(path.rglob("*.py")):
            yield path


def _is_path(source: str) -> bool:
    return source.lower().endswith(".py") or os.sep in source


def _locate(source: str) -> Path | None:
    """Find the file or package folder behind an entry of `job.imports`, without running it."""
    if _is_path(source):
        path = Path(source).resolve()
    else:
        name = source.partition(".")[0]
        here = importlib.machinery.PathFinder.find_spec(name, [*sys.path, str(Path.cwd())])
        spec = here or (importlib.util.find_spec(name) if name.isidentifier() else None)
        if spec is None:
            raise ConfigError(f"job.imports: there is no module {source!r}; install it, or give its .py file's path")
        found = [*(spec.submodule_search_locations or ()), spec.origin][0]
        return Path(found).resolve() if found and os.path.exists(found) and name != "torchtitan_like" else None
    if not path.exists():
        raise ConfigError(f"job.imports: {path} does not exist; paths are relative to the working directory")
    return path.parent if path.name == "__init__.py" else path


def _in_copy(snapshot: Snapshot, source: str) -> str:
    for folder in (Path.cwd(), Path(snapshot.manifest["working_directory"])):
        if copy := snapshot.copy_of((folder / source).resolve()):
            return str(copy)
    if is_installed(source):
        return source
    raise ConfigError(f"job.imports: {source} is not in the run's snapshot; delete {snapshot.path} to take a new one")
