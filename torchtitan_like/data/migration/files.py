"""Which files the releases took from a path."""

import os
import re

from torchtitan_like.data.listing import file_names, layouts
from torchtitan_like.data.listing.folders import Folder, by_keyword
from torchtitan_like.data.listing.paths import Lister, Listing

_ABOUT_THE_DATA = re.compile(r"/(readme|licen[cs]e|dataset_(infos?|dict)|state)(\.md|\.txt|\.json)?$", re.IGNORECASE)
_SPLITS = {"train": "train", "test": "test", **dict.fromkeys(("validation", "valid", "val", "dev"), "validation")}


def _was_unknown(path: str) -> bool:
    """Neither release read xz, bzip2 or tar files."""
    return file_names.plain_name(path).lower().endswith((".xz", ".bz2")) or file_names.format_by_name(path) == "tar"


class _SecondFolder(Folder):
    def data(self, for_validation: bool) -> list[str]:
        names = super().data(for_validation)
        return [name for name in names if not _was_unknown(name)] if self.source.extensions else names

    def _may_be_data(self, name: str) -> bool:
        goes_by_name = self.source.format in ("auto", "chat", "ids")
        return super()._may_be_data(name) and not (goes_by_name and _was_unknown(name))

    def _score_folders(self) -> tuple[str, ...]:
        return ()

    def _without_archives(self, names: list[str]) -> list[str]:
        return names

    def _training_files(self, names: list[str]) -> list[str]:
        return self._without_side_tables(by_keyword(names, ("train",)))


class SecondLister(Lister):
    def in_folder(self, sizes: dict[str, int], manifests: dict[str, str]) -> list[str]:
        return _SecondFolder(self.source, sizes, manifests).data(self.for_validation)


class FirstLister(Lister):
    prefers_megatron_pair = False

    def companions(self, name: str) -> tuple[str | None, str | None]:
        return name[:-4] + ".idx" if name.lower().endswith(".bin") else None, None

    def data_names(self, found: Listing) -> list[str]:
        goes_by_name = self.source.format in ("auto", "chat")
        data = [name for name in found.in_folders.values() if not goes_by_name or _first_format(name)]
        data = _own_split([name for name in data if not _ABOUT_THE_DATA.search(f"/{name}")], self.for_validation)
        return [name for name in {*found.named, *data} if not name.lower().endswith(".idx")]


def _first_format(path: str) -> str | None:
    was_unknown = file_names.extension(path) in (".csv", ".tsv", ".ds") or _was_unknown(path)
    return None if was_unknown else file_names.format_by_name(path)


def _own_split(names: list[str], for_validation: bool) -> list[str]:
    root = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071
    splits = {name: next(filter(None, map(_SPLITS.get, layouts.words_in(name[root:]))), None) for name in names}
    for group in ([name for name in names if _first_format(name) == "tokens"], names):
        for wanted in ("validation", "test") if for_validation else ("train",):
            if all(map(splits.get, group)) and (own := [name for name in group if splits[name] == wanted]):
                return own
    return names
