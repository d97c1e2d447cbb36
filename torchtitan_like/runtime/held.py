"""Folders that last as long as some process holds them. Any death lets go, so those of a killed job can be told."""

import fcntl
import os
import shutil
from contextlib import suppress


def hold(folder: str) -> int:
    """Make a private folder if need be, and return the descriptor that holds it until it is closed."""
    while True:
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        with suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            if os.fstat(descriptor).st_uid != os.geteuid():
                os.close(descriptor)
                raise PermissionError(f"{folder} belongs to another user")
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.path.exists(folder) and os.path.samestat(os.fstat(descriptor), os.stat(folder)):
                return descriptor
            os.close(descriptor)  # Another job has just reclaimed it.


def reclaim(folder: str) -> None:
    """Delete a folder, unless a process holds it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        finally:
            os.close(descriptor)
