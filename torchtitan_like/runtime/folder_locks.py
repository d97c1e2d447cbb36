"""Shared locks on folders. A dead process loses its lock, so an unlocked folder is stale."""

import fcntl
import os
import shutil
from contextlib import suppress


def lock(folder: str) -> int:
    """Make a private folder if need be, and return the descriptor that keeps it locked until it is closed."""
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
            os.close(descriptor)  # Another job has just removed it.


def remove_if_unlocked(folder: str) -> None:
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        finally:
            os.close(descriptor)
