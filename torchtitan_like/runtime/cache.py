"""Files that several runs or users share: where the cache is, how to write there, and who may read a copy."""

import os
import stat
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from torchtitan_like.redact import redact


def cache_root() -> Path:
    """Return `$TORCHTITAN_LIKE_CACHE`, or `torchtitan_like` in the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("TORCHTITAN_LIKE_CACHE") or user_cache / "torchtitan_like").expanduser()


def make_cache_folder(folder: Path) -> None:
    """Make a folder. If several users share its parent, all may write to it, but not remove others' files."""
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        mode = stat.S_IMODE(folder.parent.stat().st_mode)
        with suppress(FileExistsError):
            folder.mkdir()
            if mode & (stat.S_IWGRP | stat.S_IWOTH):
                folder.chmod(mode | stat.S_ISVTX)


def write_atomically(path: Path, content: bytes, sources: Iterable[str | Path] = ()) -> None:
    """Write a local file that other processes may be writing too. A reader sees one writer's whole content.

    Nobody gets to read it who cannot read its `sources`.
    """
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    draft.touch()
    restrict_like(draft, sources)
    draft.write_bytes(content)
    draft.replace(path)


def restrict_like(copy: Path, sources: Iterable[str | Path]) -> None:
    """Take away the group's and the others' access to a copy, unless they can read each of its files and URLs too."""
    status = copy.stat()
    group, others = True, True
    for source in map(str, sources):
        if "://" in source:
            group, others = (each and _is_public(source) for each in (group, others))
        elif os.path.exists(source):
            path = Path(source).resolve()
            for place, wanted in ((path, stat.S_IROTH), *((parent, stat.S_IXOTH) for parent in path.parents)):
                found = place.stat()
                is_open = bool(found.st_mode & wanted)
                others &= is_open
                group &= is_open or (found.st_gid == status.st_gid and bool(found.st_mode & wanted << 3))
    closed = (0 if group else stat.S_IRWXG) | (0 if others else stat.S_IRWXO)
    if status.st_mode & closed:
        with suppress(PermissionError):  # Some file systems have no modes.
            copy.chmod(stat.S_IMODE(status.st_mode) & ~closed)


def _is_public(url: str) -> bool:
    """Tell whether a URL is read without credentials."""
    if url.startswith("hf://"):
        from huggingface_hub import get_token

        return get_token() is None
    return url.startswith(("http://", "https://")) and redact(url) == url
