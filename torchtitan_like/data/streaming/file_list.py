"""The files of a streamed source as a checkpoint keeps them, and finding them again among today's."""

import base64
import json
import posixpath
import zlib
from collections.abc import Sequence

from torchtitan_like.data.listing.file_names import is_remote
from torchtitan_like.data.listing.files import DataFile
from torchtitan_like.data.listing.urls import content_tag, redact_all
from torchtitan_like.redact import redact


class FilesChanged(Exception):
    pass


def pack(files: Sequence[DataFile]) -> str:
    """Compress a list of files into a string, since it may name 100,000 and every manifest holds it."""
    columns = [_paths(files), [file.size for file in files], [_version(file) for file in files]]
    return base64.b64encode(zlib.compress(json.dumps(columns).encode())).decode()


def find_again(packed: Sequence[str], today: Sequence[DataFile]) -> tuple[list[list[DataFile]], bool]:
    """Return today's file for each one of the packed lists, and whether the files have been moved or renamed."""
    lists = [list(zip(*json.loads(zlib.decompress(base64.b64decode(each))), strict=True)) for each in packed]
    stored = sorted(entry for entries in lists for entry in entries)
    paths, today_paths = [path for path, _, _ in stored], _paths(today)
    by_path = dict(zip(today_paths, today, strict=True))
    have_moved = by_path.keys().isdisjoint(paths)
    if have_moved and [size for _, size, _ in stored] == [file.size for file in today]:
        by_path = dict(zip(paths, today, strict=True))
    elif have_moved:
        by_path = _by_old_path(paths, today_paths, today)
    for path, size, version in stored:
        if path not in by_path:
            raise FilesChanged(f"{path} is gone")
        if by_path[path].size != size or not (have_moved or version == _version(by_path[path])):
            raise FilesChanged(f"{redact(by_path[path].path)} has changed")
    return [[by_path[path] for path, _, _ in entries] for entries in lists], have_moved


def _by_old_path(paths: list[str], today_paths: list[str], today: Sequence[DataFile]) -> dict[str, DataFile]:
    """Return today's files by the paths that they had before their folder moved."""
    old_folder, new_folder = (posixpath.commonprefix(each).rpartition("/")[0] for each in (paths, today_paths))
    return {old_folder + path.removeprefix(new_folder): file for path, file in zip(today_paths, today, strict=True)}


def _paths(files: Sequence[DataFile]) -> list[str]:
    """Return the paths without credentials, since a signed URL's signature changes."""
    return redact_all([file.path for file in files])


def _version(file: DataFile) -> int | None:
    """Hash a remote file's version. Copying changes a local file's times, so its tokens are compared instead."""
    return zlib.crc32((content_tag(file.version) or file.version).encode()) if is_remote(file.path) else None
