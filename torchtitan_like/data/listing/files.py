"""Finding a source's files. Those behind a URL come from `remote`."""

import functools
import glob
import os
import re
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torchtitan_like.checkpoint.record import RULES
from torchtitan_like.config.data import Source
from torchtitan_like.console import notice
from torchtitan_like.data.listing import file_names as kinds
from torchtitan_like.data.listing.file_names import FORMATS, format_by_name, is_remote
from torchtitan_like.data.listing.folders import Folder, has_extension, manifests_among
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.cache import cache_root

__all__ = ["FORMATS", "STDLIB", "DataFile", "fetch", "format_by_name", "has_changed", "is_remote", "list_files"]

STDLIB = "python-stdlib"
DRAWN = ("drawn-shapes", "drawn-shapes-validation", "drawn-shapes-shuffled")

# Tests and tables would teach a model little, and some are broken on purpose.
_NOT_IN_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}
_notice_once = functools.cache(notice)  # Training and validation list the same files.


class DataFile(NamedTuple):
    path: str
    """An absolute path, or a URL."""
    size: int
    version: str
    """Changes whenever the file does."""
    idx: "DataFile | None" = None
    """Beside ready-made tokens, the record of their documents."""
    mask: "DataFile | None" = None
    """Beside ready-made tokens, the record of which are trained."""

    def __repr__(self) -> str:
        """The cache's keys are made from it."""
        shown = self._asdict().items()
        return f"DataFile({', '.join(f'{key}={value!r}' for key, value in shown if value or key != 'mask')})"


class Listing(NamedTuple):
    """All that a path leads to, by names that end as the files do. It is stored as JSON."""

    files: dict[str, Any]
    """The fields of a `DataFile`. Those in neither list lie beside named token files."""
    named: list[str]
    in_folders: dict[str, str]
    """By their paths within the folder."""
    manifests: dict[str, str]


def list_files(
    source: Source,
    for_validation: bool = False,
    cache: Path | None = None,
    by_first_rules: bool = False,
    offline: bool = False,
    rules: int = RULES,
) -> list[DataFile]:
    """The files of a source, sorted by path. What it names is taken as it is; from a folder, only the data.

    With `offline`, a URL has the files that it had when last listed, and nothing is said of those left out.
    """
    if source.path == STDLIB:
        return _stdlib()
    if source.path in DRAWN:
        from torchtitan_like.data.images.shapes import drawn_shapes

        return [_local(str(drawn_shapes(source.path, cache or cache_root())))]
    if is_remote(source.path):
        from torchtitan_like.data.listing.remote import remote_listing

        found = remote_listing(source.path, cache or cache_root(), not by_first_rules, offline)
    else:
        found = _list_local(source.path.removeprefix("file://"), not by_first_rules)
    by_lower_case = {name.lower(): name for name in found.files}

    def beside(name: str | None) -> DataFile | None:
        name = name if name in found.files else by_lower_case.get((name or "").lower())
        return DataFile(*found.files[name]) if name else None

    companions: dict[str, tuple[DataFile | None, DataFile | None]]
    if by_first_rules:
        from torchtitan_like.data import first_rules

        names = first_rules.files(found.named, list(found.in_folders.values()), source.format, for_validation)
        companions = {name: (beside(first_rules.index_of(name)), None) for name in names}
    else:
        names = _data_names(found, source, for_validation, rules)
        companions = {name: (beside(kinds.index_of(name)), beside(kinds.mask_of(name))) for name in names}
    taken = {file.path for pair in companions.values() for file in pair if file}
    files = [
        DataFile._make((*found.files[name], *companions[name])) for name in names if found.files[name][0] not in taken
    ]
    if not files:
        raise ConfigError(_why_none(source, found))
    taken |= {file.path for file in files}
    others = [short for short, name in found.in_folders.items() if found.files[name][0] not in taken]
    if others and not offline:
        _notice_once(_left_out(source, others))
    own = [short for short, name in found.in_folders.items() if name in companions]
    if own and not (for_validation or offline or source.extensions) and all(map(_is_held_out, own)):
        _notice_once(f"{source.path} has no training split, so files that are named like {own[0]} are trained on")
    return sorted(files)


def _data_names(found: Listing, source: Source, for_validation: bool, rules: int) -> list[str]:
    named = [name for name in found.named if not name.lower().endswith((".idx", ".ds.index", ".ds.loss"))]
    named = [name for name in named if not kinds.is_by_product(name)] or named
    if source.extensions:
        named = [name for name in named if has_extension(name, source.extensions)]
    if source.subset and not found.in_folders and named:
        raise ConfigError(f"subset = {source.subset!r} is for a folder, and {source.path} names files; remove it")
    whole = found.in_folders
    folder = Folder(source, {short: found.files[name][1] for short, name in whole.items()}, found.manifests, rules)
    return sorted({*named, *(whole[short] for short in (folder.data(for_validation) if whole else ()))})


def _is_held_out(name: str) -> bool:
    return kinds.split_of(name) in ("validation", "test")


def _left_out(source: Source, others: list[str]) -> str:
    """It names data before metadata, since that is what the user may miss."""
    first = min(others, key=lambda name: kinds.is_about_the_data(name) or kinds.is_by_product(name))
    is_unknown = kinds.extension(first) and not format_by_name(first) and not kinds.is_by_product(first)
    fix = "; `extensions` in [[data.sources]] takes other kinds" if is_unknown and not source.extensions else ""
    return f"{source.path}: leaving out {len(others):,} of its files, such as {first}{fix}"


def _why_none(source: Source, found: Listing) -> str:
    if found.files and source.extensions:
        return f"{source.path} holds no file with the extensions {', '.join(source.extensions)}; name others"
    if endings := [kinds.extension(name) for name in found.in_folders]:
        usual = max(sorted(set(endings)), key=endings.count)
        return (
            f"{source.path} holds no data of a known kind ({', '.join(FORMATS)}); name the files with a glob, such as "
            f"{source.path.rstrip('/')}/**/*{usual}"
            + f', or set extensions = ["{usual[1:]}"] in its [[data.sources]] entry'
            * bool(usual)
        )
    where = "" if is_remote(source.path) or os.path.isabs(source.path) else f" from {os.getcwd()}"
    on_hub = f" (on the hub: hf://datasets/{source.path})" * is_hub_id(source.path)
    return f"{source.path} matches no file{where}; give a file, a folder, a glob or a URL{on_hub}"


def is_hub_id(path: str) -> bool:
    is_like = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) and not format_by_name(path)
    return bool(is_like) and not os.path.exists(path.partition("/")[0])


def with_companions(named: Iterable[str], exists: Callable[[str], bool]) -> tuple[list[str], list[str]]:
    """The named files, and those that belong to them. Megatron's pair may be named by either half."""
    names = set(named)
    halves = {name[:-3] + ("bin" if name.endswith("x") else "BIN") for name in names if name.lower().endswith(".idx")}
    names |= set(filter(exists, halves - names))
    others = {other for name in names for other in (kinds.index_of(name), kinds.mask_of(name)) if other}
    return sorted(names), sorted(filter(exists, others - names))


def _local(path: str) -> DataFile:
    try:
        status = os.stat(path)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    # The change time also shows an edit that keeps the size and puts the modification time back.
    return DataFile(os.path.abspath(path), status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")


def has_changed(file: DataFile) -> bool:
    """Since it was listed, for a local file."""
    return not is_remote(file.path) and (not os.path.exists(file.path) or _local(file.path)[:3] != file[:3])


def _walk(folder: str, leave_out: Callable[[str], bool]) -> Iterator[str]:
    def refuse(error: OSError) -> None:  # `os.walk` would pass over the folder in silence.
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [f for f in sorted(folders) if not leave_out(f) and os.path.realpath(f"{parent}/{f}") not in seen]
        yield from (os.path.join(parent, name) for name in names if not leave_out(name))


def _stdlib() -> list[DataFile]:
    paths = _walk(sysconfig.get_path("stdlib"), lambda name: name in _NOT_IN_STDLIB or name.startswith("_sysconfig"))
    return sorted(_local(path) for path in paths if path.endswith(".py"))


def _list_local(path: str, prefix_first: bool) -> Listing:
    pair = [path.rstrip("/") + ending for ending in (".bin", ".idx")]
    if prefix_first and os.path.isdir(path) and all(map(os.path.isfile, pair)):  # Megatron keeps its cache there.
        matches = pair
    else:
        matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True) or pair[:1]
    matches = [os.path.abspath(match) for match in matches]
    named, beside = with_companions(filter(os.path.isfile, matches), os.path.isfile)
    inside = {file for match in filter(os.path.isdir, matches) for file in _walk(match, kinds.is_hidden)} - set(named)
    files = {name: _local(name)[:3] for name in (*named, *beside, *inside)}
    return described(files, named, inside, os.path.commonpath(matches), lambda name: Path(name).read_bytes())


def described(
    files: dict[str, Any], named: list[str], inside: Iterable[str], root: str, read: Callable[[str], bytes]
) -> Listing:
    whole = {name.removeprefix(root).lstrip("/"): name for name in sorted(inside)}
    wanted = manifests_among({short: files[name][1] for short, name in whole.items()})
    return Listing(files, named, whole, {short: read(whole[short]).decode("utf-8-sig", "replace") for short in wanted})


def fetch(file: DataFile, target: Path) -> Path:
    """Return a path on this machine with the file's content, which is `target` if it had to be downloaded."""
    if not is_remote(file.path):
        return Path(file.path)
    from torchtitan_like.data.listing.remote import download

    return download(file, target)
