"""`Location`: a file or folder on a disk or behind an fsspec URL, with writes that survive a power cut."""

import os
import posixpath
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import IO, Any, Concatenate, ParamSpec, Self, TypeVar
from urllib.parse import urlsplit

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from torchtitan_like.errors import ConfigError, RunError, require_extra
from torchtitan_like.redact import HIDDEN
from torchtitan_like.runtime.retry import is_transient, with_retries

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_S3 = ("s3://", "s3a://")


class StoreError(RunError):
    """The disk or the store failed. Its cause is the library's own error."""


def server_of(url: str, path: str) -> str:
    """Return the URL's server, such as `ftp://host:21`, without credentials, if fsspec's `path` leaves it out."""
    parts = urlsplit(url)
    is_left_out = parts.netloc and parts.path.rstrip("/") == path.rstrip("/")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}" if is_left_out else ""


def _retried(
    method: Callable[Concatenate["Location", Arguments], Result],
) -> Callable[Concatenate["Location", Arguments], Result]:
    @wraps(method)
    def retried(self: "Location", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.with_retries(lambda: method(self, *args, **kwargs))

    return retried


@dataclass(frozen=True)
class Location:
    fs: Any
    path: str
    server: str = ""
    is_remote: bool = False
    """Whether it lies behind a network, whose outages are waited out."""

    @classmethod
    def at(cls, place: str | os.PathLike[str]) -> Self:
        text = os.fspath(place)
        if "://" not in text:
            return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(text)))
        if text.startswith(_S3):
            require_extra("s3fs", "s3", text)
        if HIDDEN in text:
            raise ConfigError(f"cannot use {text}: a run does not store its credentials; give the whole URL")
        try:
            # Other ranks write too, so a cached listing lies. Some file systems connect at once.
            fs, path = with_retries(lambda: url_to_fs(text, use_listings_cache=False))
            if text.startswith(_S3):
                fs.retries = 1  # botocore retries below it and we above, and all three would multiply a time-out.
            return cls(fs, path.rstrip("/") or "/", server_of(text, path), not isinstance(fs, LocalFileSystem))
        except Exception as error:
            raise (StoreError if is_transient(error) else ConfigError)(f"cannot use {text}: {error}") from None

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.server + self.path if self.server or self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return replace(self, path=posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def is_inside(self, folder: "Location") -> bool:
        """Tell whether both are local, and this is that folder or lies below it once links are followed."""
        if not (self.is_local and folder.is_local):
            return False
        return Path(os.path.realpath(self.path)).is_relative_to(os.path.realpath(folder.path))

    def is_same(self, folder: "Location") -> bool:
        return self.is_inside(folder) and folder.is_inside(self)

    def with_retries(self, work: Callable[[], Result]) -> Result:
        """Run work that uses `reading` or `writing`, and begin it again after an outage."""
        return with_retries(work) if self.is_remote else work()

    @contextmanager
    def _trying(self, verb: str) -> Iterator[None]:
        """Turn any error into a `StoreError`. Stores raise kinds of their own, which are no `OSError`."""
        try:
            yield
        except (ConfigError, RunError):
            raise
        except Exception as error:
            raise StoreError(f"cannot {verb} {self}: {getattr(error, 'strerror', None) or error}") from error

    @_retried
    def names(self) -> list[str]:
        """List a folder. One that does not exist is empty."""
        with self._trying("list"), suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                return sorted(os.listdir(self.path))
            paths = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)}
            return sorted(posixpath.basename(path) for path in paths - {self.path})
        return []

    @_retried
    def files(self) -> dict[str, tuple[int, str]]:
        """Return each file's size, and a stamp that changes when it is written. This takes one request."""
        with self._trying("list"), suppress(FileNotFoundError, NotADirectoryError):
            listed = self.fs.ls(self.path, detail=True)
            if self.is_local:  # Past any symbolic link.
                listed = [self.fs.info(os.path.realpath(each["name"])) | {"name": each["name"]} for each in listed]
            stamps = ("mtime", "ETag", "etag", "created")
            return {
                posixpath.basename(each["name"]): (each["size"], repr([each.get(key) for key in stamps]))
                for each in listed
            }
        return {}

    @_retried
    def size(self) -> int | None:
        """Return a file's size in bytes, or None when there is no such file."""
        with self._trying("read"), suppress(FileNotFoundError, NotADirectoryError):
            info = self.fs.info(os.path.realpath(self.path) if self.is_local else self.path)
            return int(info["size"]) if info["type"] == "file" else None
        return None

    @contextmanager
    def reading(self) -> Iterator[Any]:
        with self._trying("read"), self.fs.open(self.path, "rb", cache_type="none") as file:
            yield file

    @_retried
    def read(self) -> bytes:
        with self.reading() as file:
            return file.read()

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """Open the file for writing. When the block ends, the data is on the disk or in the store."""
        self.parent.make_folder()
        with self._trying("write"), self.fs.open(self.path, "wb") as file:
            yield file
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())

    @_retried
    def write(self, data: bytes) -> None:
        """Write the whole file or nothing. An object store does that by itself, and elsewhere a rename does."""
        draft = self if self.fs.async_impl else self.parent / f".{self.name}.draft"
        with draft.writing() as file:
            file.write(data)
        if draft is not self:
            draft.move(self)

    def make_folder(self) -> None:
        if not self.fs.async_impl:  # Object stores have no folders, and s3fs would create a mistyped bucket.
            with self._trying("create"):
                self.fs.makedirs(self.path, exist_ok=True)

    def sync_folder(self) -> None:
        """Put a local folder's list of names on the disk, where its file system can."""
        if self.is_local:
            with suppress(OSError):
                descriptor = os.open(self.path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def move(self, target: Self) -> None:
        """Move a file, or a local folder."""
        with self._trying("move"):
            if self.is_local:
                os.replace(self.path, target.path)
            else:
                self.copy(target)
                self.remove()
        target.parent.sync_folder()

    def copy(self, target: "Location") -> None:
        """Copy a file, also to another disk or store."""

        def attempt() -> None:
            if self.is_remote and self.fs == target.fs:
                target.parent.make_folder()
                with self._trying("copy"):
                    self.fs.cp_file(self.path, target.path)
            else:
                with self.reading() as source, target.writing() as file:
                    shutil.copyfileobj(source, file, 2**24)

        (self if self.is_remote else target).with_retries(attempt)

    @_retried
    def remove(self) -> None:
        with self._trying("delete"), suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def remove_empty_folder(self) -> None:
        if not self.fs.async_impl:
            with self._trying("delete"), suppress(FileNotFoundError):
                self.fs.rmdir(self.path)
