"""A source's files, and getting at their content."""

import os
import re
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from torchtitan_like.config.data import Source
from torchtitan_like.data.listing.file_names import format_by_name, is_remote
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.cache import cache_root

STDLIB = "python-stdlib"
DRAWN = ("drawn-shapes", "drawn-shapes-validation", "drawn-shapes-shuffled")

# Tests and tables would teach a model little, and some are broken on purpose.
_NOT_IN_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}


class DataFile(NamedTuple):
    path: str
    """An absolute path, or a URL."""
    size: int
    version: str
    """It changes whenever the file does."""
    idx: "DataFile | None" = None
    """Beside ready-made tokens, the record of their documents."""
    mask: "DataFile | None" = None
    """Beside ready-made tokens, the record of which are trained."""

    def __repr__(self) -> str:
        """The cache's keys are made from it."""
        shown = self._asdict().items()
        return f"DataFile({', '.join(f'{key}={value!r}' for key, value in shown if value or key != 'mask')})"


def list_files(
    source: Source, for_validation: bool = False, cache: Path | None = None, offline: bool = False
) -> list[DataFile]:
    """Return the files of a source, sorted by path.

    With `offline`, a URL has the files that it had when it was last listed, and nothing is printed.
    """
    if source.path == STDLIB:
        return _stdlib()
    if source.path in DRAWN:
        from torchtitan_like.data.images.shapes import drawn_shapes

        return [local_file(str(drawn_shapes(source.path, cache or cache_root())))]
    from torchtitan_like.data.listing.paths import Lister

    return Lister(source, for_validation, cache, offline).files()


def is_hub_id(path: str) -> bool:
    is_like = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) and not format_by_name(path)
    return bool(is_like) and not os.path.exists(path.partition("/")[0])


def local_file(path: str) -> DataFile:
    try:
        status = os.stat(path)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    # The change time also shows an edit that keeps the size and puts the modification time back.
    return DataFile(os.path.abspath(path), status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")


def has_changed(file: DataFile) -> bool:
    """Tell whether a local file has changed since it was listed."""
    return not is_remote(file.path) and (not os.path.exists(file.path) or local_file(file.path)[:3] != file[:3])


def walk(folder: str, leave_out: Callable[[str], bool]) -> Iterator[str]:
    def refuse(error: OSError) -> None:  # `os.walk` would pass over the folder in silence.
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [f for f in sorted(folders) if not leave_out(f) and os.path.realpath(f"{parent}/{f}") not in seen]
        yield from (os.path.join(parent, name) for name in names if not leave_out(name))


def _stdlib() -> list[DataFile]:
    paths = walk(sysconfig.get_path("stdlib"), lambda name: name in _NOT_IN_STDLIB or name.startswith("_sysconfig"))
    return sorted(local_file(path) for path in paths if path.endswith(".py"))


def fetch(file: DataFile, target: Path) -> Path:
    """Return a path on this machine with the file's content, which is `target` if it had to be downloaded."""
    if not is_remote(file.path):
        return Path(file.path)
    from torchtitan_like.data.listing.remote import download

    return download(file, target)
