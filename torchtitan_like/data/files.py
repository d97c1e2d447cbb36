"""Finding a source's files, here or behind a URL, and downloading the remote ones."""

import functools
import glob
import os
import re
import sysconfig
import time
from collections.abc import Callable, Iterator
from json import JSONDecodeError
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torchtitan_like.config.data import Source
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, RunError

Result = TypeVar("Result")
STDLIB = "python-stdlib"
RETRY_SECONDS = (1.0, 2.0, 4.0, 8.0, 16.0)

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".bin", ".npy"), "tokens"),
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict", "state")
_SPLITS = {"train": "train", "test": "test", **dict.fromkeys(("validation", "valid", "val", "dev"), "validation")}
# Tests and tables would teach a model little, and some are broken on purpose.
_NOT_IN_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}
_VERSION_KEYS = {"etag", "blob_id", "md5hash", "content-md5", "last-modified", "lastmodified", "mtime", "created"}
_notice_once = functools.cache(notice)  # Training and validation list the same files.


class DataFile(NamedTuple):
    path: str
    """An absolute path, or a URL."""
    size: int
    version: str
    """Changes whenever the file does."""
    idx: "DataFile | None" = None
    """The `.idx` beside a Megatron `.bin`."""


def is_remote(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def format_by_name(path: str) -> str | None:
    name = (path.split("?")[0] if is_remote(path) else path).lower()
    stem, extension = os.path.splitext(name)
    return FORMATS.get(os.path.splitext(stem)[1] if extension in _COMPRESSED else extension)


def list_files(source: Source, for_validation: bool = False) -> list[DataFile]:
    """The files of a source, sorted by path. What it names is taken as it is; from a folder, only the data."""
    if source.path == STDLIB:
        return _stdlib()
    named, in_folders = _list_remote(source.path) if is_remote(source.path) else _list_local(source.path)
    usable = _own_split([file for file in in_folders if _is_data(file.path, source.format)], for_validation)
    indexes = {file.path[:-4]: file for file in named + in_folders if file.path.lower().endswith(".idx")}
    files = [
        file._replace(idx=indexes.get(file.path[:-4]) if file.path.lower().endswith(".bin") else None)
        for file in set(named + usable)
        if not file.path.lower().endswith(".idx")
    ]
    if not files and in_folders:
        raise ConfigError(
            f"{source.path} holds no file of a known kind ({', '.join(FORMATS)}); "
            f"name the files with a glob, such as {source.path.rstrip('/')}/**/*{Path(in_folders[0].path).suffix}"
        )
    if not files:
        where = "" if is_remote(source.path) or os.path.isabs(source.path) else f" from {os.getcwd()}"
        raise ConfigError(f"{source.path} matches no file{where}; give a file, a folder, a glob or a URL")
    if others := sorted({file.path for file in in_folders} - {file.path for file in [*usable, *indexes.values()]}):
        _notice_once(f"{source.path}: leaving out {len(others):,} of its files, such as {Path(others[0]).name}")
    return sorted(files)


def _is_data(path: str, format: str) -> bool:
    about = Path(path).stem.lower() in _ABOUT_THE_DATA and Path(path).suffix.lower() in ("", ".md", ".txt", ".json")
    return not about and (format not in ("auto", "chat") or format_by_name(path) is not None)


def _own_split(files: list[DataFile], for_validation: bool) -> list[DataFile]:
    """Where every file's name or subfolder says which split it is, training must not read the others.

    Token files that say so count alone: what lies beside them is their text, with the validation part in it.
    """
    root = os.path.commonpath([os.path.dirname(file.path) for file in files] or [""])
    splits = {}
    for file in files:
        words = re.findall("[a-z]+", os.path.normpath(file.path).removeprefix(root).lower())
        splits[file] = next((_SPLITS[word] for word in words if word in _SPLITS), None)
    for group in ([file for file in files if format_by_name(file.path) == "tokens"], files):
        for wanted in ("validation", "test") if for_validation else ("train",):
            if all(map(splits.get, group)) and (own := [file for file in group if splits[file] == wanted]):
                return own
    if set(splits.values()) > {"train", None}:
        unnamed = next(file.path for file in files if not splits[file])
        _notice_once(f"{unnamed} names no split, so the files of all splits beside it are read; a glob takes just one")
    return files


def _local(path: str) -> DataFile:
    try:
        status = os.stat(path)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    # The change time also shows an edit that keeps the size and puts the modification time back.
    return DataFile(os.path.abspath(path), status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")


def _walk(folder: str, leave_out: Callable[[str], bool]) -> Iterator[str]:
    def refuse(error: OSError) -> None:  # `os.walk` would pass over the folder in silence.
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [f for f in sorted(folders) if not leave_out(f) and os.path.realpath(f"{parent}/{f}") not in seen]
        yield from (os.path.join(parent, name) for name in names if not leave_out(name))


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "__pycache__"))


def _stdlib() -> list[DataFile]:
    paths = _walk(sysconfig.get_path("stdlib"), lambda name: name in _NOT_IN_STDLIB or name.startswith("_sysconfig"))
    return sorted(_local(path) for path in paths if path.endswith(".py"))


def _list_local(path: str) -> tuple[list[DataFile], list[DataFile]]:
    """The files that the path names, and those inside the folders that it names."""
    path = path.removeprefix("file://")
    matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True) or [path + ".bin"]
    named = [match for match in matches if os.path.isfile(match)]
    for stem, extension in map(os.path.splitext, list(named)):  # Megatron's pair may be named by either half.
        if other := {".bin": ".idx", ".idx": ".bin", ".BIN": ".IDX", ".IDX": ".BIN"}.get(extension):
            named += filter(os.path.isfile, [stem + other])
    in_folders = {file for match in filter(os.path.isdir, matches) for file in _walk(match, _is_hidden)} - set(named)
    return [_local(file) for file in named], [_local(file) for file in sorted(in_folders)]


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        return fsspec.url_to_fs(url, skip_instance_cache=True)  # A kept instance would remember old listings.
    except (ImportError, ValueError) as error:
        raise ConfigError(f"cannot open {url}: {error}") from None


def _info(system: Any, path: str) -> dict[str, Any]:
    """Empty if there is no such path. fsspec says so too of a web server that is down, or that refuses us."""
    try:
        return system.info(path)
    except FileNotFoundError as error:
        if path.startswith("http") and error.__cause__ and getattr(error.__cause__, "status", None) != 404:
            raise error.__cause__ from None
        return {}


def _list_remote(url: str) -> tuple[list[DataFile], list[DataFile]]:
    system, path = _file_system(url)

    def listing() -> tuple[dict[str, Any], dict[str, Any]]:
        named, inside = {}, {}
        if glob.has_magic(path.split("?")[0] if url.startswith("http") else path):
            named = system.glob(path, detail=True)
        elif (info := _info(system, path)).get("type") == "file":
            named = {path: info}
        else:
            inside = system.find(path, detail=True)
        for index in [name[:-4] + ".idx" for name in named if name.endswith(".bin")]:
            named |= {index: system.info(index)} if system.exists(index) else {}
        return named, {k: v for k, v in inside.items() if not any(map(_is_hidden, k.removeprefix(path).split("/")))}

    def describe(found: dict[str, Any]) -> list[DataFile]:
        files = []
        for name, info in found.items():
            if info["type"] == "file":
                info = info if info.get("size") is not None else _info(system, name)  # A web page lists only names.
                version = sorted(f"{key}={value}" for key, value in info.items() if key.lower() in _VERSION_KEYS)
                files.append(DataFile(system.unstrip_protocol(name), info.get("size") or 0, " ".join(version)))
        return files

    try:
        named, inside = _with_retries(lambda: [describe(found) for found in listing()], f"listing {url}")
        return named, inside
    except FileNotFoundError:
        return [], []


def download(file: DataFile, target: Path) -> Path:
    system, path = _file_system(file.path)

    def attempt() -> None:
        system.get_file(path, str(target))
        if file.size and target.stat().st_size != file.size:
            raise OSError(f"got {target.stat().st_size:,} of {file.size:,} bytes")

    try:
        _with_retries(attempt, f"downloading {file.path}")
    except FileNotFoundError:
        raise ConfigError(f"{file.path} is listed but cannot be downloaded") from None
    return target


def _with_retries(attempt: Callable[[], Result], what: str) -> Result:
    waits = iter(RETRY_SECONDS)
    while True:
        try:
            return attempt()
        except FileNotFoundError:
            raise
        except Exception as error:  # Each file system has the errors of its own HTTP client.
            reason = str(error).strip().split("\n")[0] or type(error).__name__
            status = getattr(getattr(error, "response", None), "status_code", getattr(error, "status", None))
            is_mistake = isinstance(error, PermissionError | ValueError) and not isinstance(error, JSONDecodeError)
            if is_mistake or status in (401, 403, 404):
                raise ConfigError(f"{what} failed: {reason}; check the address and your access to it") from None
            if (wait := next(waits, None)) is None:
                raise RunError(f"{what} failed {len(RETRY_SECONDS) + 1} times: {reason}") from None
            notice(f"{what} failed ({reason}); trying again in {wait:g} s")
            time.sleep(wait)
