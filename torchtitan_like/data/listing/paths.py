"""From a path, a glob or a URL to its data files. What it names is taken as it is, and of a folder only the data."""

import functools
import glob
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torchtitan_like.config.data import Source
from torchtitan_like.console import notice
from torchtitan_like.data.listing import file_names, layouts
from torchtitan_like.data.listing.file_names import FORMATS, format_by_name, is_remote
from torchtitan_like.data.listing.files import DataFile, is_hub_id, local_file, walk
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.cache import cache_root

_notice_once = functools.cache(notice)  # Training and validation list the same files.


class Listing(NamedTuple):
    """All that a path leads to, by names that end as the files do. It is stored as JSON."""

    files: dict[str, Any]
    """The fields of a `DataFile`. Those in neither list lie beside named token files."""
    named: list[str]
    in_folders: dict[str, str]
    """By their paths within the folder."""
    manifests: dict[str, str]


@dataclass
class Lister:
    """Lists one source. `list_files` explains the fields."""

    source: Source
    for_validation: bool
    cache: Path | None
    offline: bool
    prefers_megatron_pair: ClassVar[bool] = True
    """Whether `a` means `a.bin` with `a.idx`, even if there is a folder `a` too."""

    def files(self) -> list[DataFile]:
        found = self._listing()
        by_lower_case = {name.lower(): name for name in found.files}

        def beside(name: str | None) -> DataFile | None:
            name = name if name in found.files else by_lower_case.get((name or "").lower())
            return DataFile(*found.files[name]) if name else None

        names = self.data_names(found)
        companions = {name: tuple(map(beside, self.companions(name))) for name in names}
        taken = {file.path for pair in companions.values() for file in pair if file}
        files = [DataFile._make((*found.files[name], *companions[name])) for name in names]
        files = [file for file in files if file.path not in taken]
        if not files:
            raise ConfigError(_why_none(self.source, found))
        if not self.offline:
            self._report(found, taken | {file.path for file in files}, set(names))
        return sorted(files)

    def _listing(self) -> Listing:
        path = self.source.path
        if not is_remote(path):
            return _list_local(path.removeprefix("file://"), self.prefers_megatron_pair)
        from torchtitan_like.data.listing.remote import remote_listing

        return remote_listing(path, self.cache or cache_root(), self.prefers_megatron_pair, self.offline)

    def companions(self, name: str) -> tuple[str | None, str | None]:
        """Return the names that a token file's index and mask would have."""
        return layouts.index_of(name), layouts.mask_of(name)

    def data_names(self, found: Listing) -> list[str]:
        source = self.source
        named = [name for name in found.named if not name.lower().endswith((".idx", ".ds.index", ".ds.loss"))]
        named = [name for name in named if not layouts.is_by_product(name)] or named
        if source.extensions:
            named = [name for name in named if layouts.has_extension(name, source.extensions)]
        if found.in_folders:
            sizes = {short: found.files[name][1] for short, name in found.in_folders.items()}
            named += [found.in_folders[short] for short in self.in_folder(sizes, found.manifests)]
        elif source.subset and named:
            raise ConfigError(f"subset = {source.subset!r} is for a folder, and {source.path} names files; remove it")
        return sorted(set(named))

    def in_folder(self, sizes: dict[str, int], manifests: dict[str, str]) -> list[str]:
        from torchtitan_like.data.listing.folders import Folder

        return Folder(self.source, sizes, manifests).data(self.for_validation)

    def _report(self, found: Listing, taken_paths: set[str], data_names: set[str]) -> None:
        source = self.source
        if others := [short for short, name in found.in_folders.items() if found.files[name][0] not in taken_paths]:
            _notice_once(_left_out(source, others))
        own = [short for short, name in found.in_folders.items() if name in data_names]
        if own and not (self.for_validation or source.extensions) and all(map(_is_held_out, own)):
            _notice_once(f"{source.path} has no training split, so files that are named like {own[0]} are trained on")


def _is_held_out(name: str) -> bool:
    return layouts.split_of(name) in ("validation", "test")


def _left_out(source: Source, others: list[str]) -> str:
    """It names data before metadata, since that is what the user may miss."""
    first = min(others, key=lambda name: layouts.is_about_the_data(name) or layouts.is_by_product(name))
    is_unknown = file_names.extension(first) and not format_by_name(first) and not layouts.is_by_product(first)
    fix = "; `extensions` in [[data.sources]] takes other kinds" if is_unknown and not source.extensions else ""
    return f"{source.path}: leaving out {len(others):,} of its files, such as {first}{fix}"


def _why_none(source: Source, found: Listing) -> str:
    if found.files and source.extensions:
        return f"{source.path} holds no file with the extensions {', '.join(source.extensions)}; name others"
    if endings := [file_names.extension(name) for name in found.in_folders]:
        usual = max(sorted(set(endings)), key=endings.count)
        or_extensions = f', or set extensions = ["{usual[1:]}"] in its [[data.sources]] entry' if usual else ""
        return (
            f"{source.path} holds no data of a known kind ({', '.join(FORMATS)}); name the files with a glob, such as "
            f"{source.path.rstrip('/')}/**/*{usual}{or_extensions}"
        )
    where = "" if is_remote(source.path) or os.path.isabs(source.path) else f" from {os.getcwd()}"
    on_hub = f" (on the hub: hf://datasets/{source.path})" if is_hub_id(source.path) else ""
    return f"{source.path} matches no file{where}; give a file, a folder, a glob or a URL{on_hub}"


def with_companions(named: Iterable[str], exists: Callable[[str], bool]) -> tuple[list[str], list[str]]:
    """Return the named files, and those that belong to them. Megatron's pair may be named by either half."""
    names = set(named)
    halves = {name[:-3] + ("bin" if name.endswith("x") else "BIN") for name in names if name.lower().endswith(".idx")}
    names |= set(filter(exists, halves - names))
    others = {other for name in names for other in (layouts.index_of(name), layouts.mask_of(name)) if other}
    return sorted(names), sorted(filter(exists, others - names))


def _list_local(path: str, prefers_megatron_pair: bool) -> Listing:
    pair = [path.rstrip("/") + ending for ending in (".bin", ".idx")]
    if (
        prefers_megatron_pair and os.path.isdir(path) and all(map(os.path.isfile, pair))
    ):  # Megatron keeps its cache there.
        matches = pair
    else:
        matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True) or pair[:1]
    matches = [os.path.abspath(match) for match in matches]
    named, beside = with_companions(filter(os.path.isfile, matches), os.path.isfile)
    inside = {file for match in filter(os.path.isdir, matches) for file in walk(match, layouts.is_hidden)} - set(named)
    files = {name: local_file(name)[:3] for name in (*named, *beside, *inside)}
    return described(files, named, inside, os.path.commonpath(matches), lambda name: Path(name).read_bytes())


def described(
    files: dict[str, Any], named: list[str], inside: Iterable[str], root: str, read: Callable[[str], bytes]
) -> Listing:
    whole = {name.removeprefix(root).lstrip("/"): name for name in sorted(inside)}
    if not whole:
        return Listing(files, named, {}, {})
    from torchtitan_like.data.listing.folders import manifests_among

    wanted = manifests_among({short: files[name][1] for short, name in whole.items()})
    return Listing(files, named, whole, {short: read(whole[short]).decode("utf-8-sig", "replace") for short in wanted})
