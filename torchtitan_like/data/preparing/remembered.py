"""What a long search has found is kept in the cache, so that other ranks and later launches need not repeat it."""

import io
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock

from torchtitan_like.data.cache import digest
from torchtitan_like.runtime.store import Location, StoreError

VERSION = 1
Arrays = dict[str, Any]


def remembered(folder: Path, key: tuple[Any, ...], find: Callable[[], Arrays]) -> Arrays:
    """Return the arrays that are stored under a key, or else `find` and store them.

    `folder` is a shard's, so the result is as private as the text, and is evicted with its tokens.
    """
    path = folder / f"found-{digest(VERSION, *key)}.npz"
    with ExitStack() as stack:
        if not path.exists():
            with suppress(OSError):  # The cache may be read-only.
                stack.enter_context(FileLock(path.with_suffix(".lock")))
        with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path, allow_pickle=False) as stored:
            return dict(stored)
        found, content = find(), io.BytesIO()
        np.savez(content, **found)
        with suppress(StoreError):
            Location.at(path).write(content.getvalue())
        return found
