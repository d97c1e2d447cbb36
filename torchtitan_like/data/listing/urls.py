"""Listing and reading what lies behind a URL, so that an outage is never taken for a missing file."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os.path import commonprefix
from typing import Any

from torchtitan_like.data.listing.layouts import is_hidden
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import HIDDEN, redact
from torchtitan_like.runtime.retry import status_of

_VERSION_KEYS = {"etag", "blob_id", "md5hash", "content-md5", "last-modified", "lastmodified", "mtime", "created"}
_VERSION_KEYS |= {"modify", "crc"}  # FTP and zip
_LAST_SLASHES = re.compile(r"(?<=[^:/])/+$")
Found = dict[str, tuple[int, str]]
"""Each file's size and version, by its name in the file system."""


def with_secrets(path: str, url: str) -> str:
    """Put the credentials of a source's `url` back into the URL of one of its files."""
    hidden = re.fullmatch("(.*?)".join(map(re.escape, redact(url).split(HIDDEN))), url, re.DOTALL)
    for secret in hidden.groups() if hidden else ():
        path = path.replace(HIDDEN, secret, 1)
    return path


def redact_all(urls: list[str]) -> list[str]:
    """Hide the credentials in URLs. One call of `redact` is far quicker than one for each of 100,000."""
    return redact("\n\0\n".join(urls)).split("\n\0\n") if urls else []


def content_tag(version: str) -> str:
    """Return the store's hash of a file's content, which unlike a date outlasts a new upload. It may have none."""
    found = re.search(r"\b(?:etag|blob_id|md5hash|crc)=(?:W/)?\W*([\w+/=-]+)", version, re.IGNORECASE)
    return found[1] if found else ""


class Unlisted(Exception):
    """No `OSError`, which fsspec would pass over while it walks a tree."""


class Remote:
    """A URL's file system. `path` is the URL's place in it, which lacks any host, account or archive."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url
        try:
            with self._only_404_is_missing():
                # A kept instance would remember old listings.
                self.system, self.path = fsspec.url_to_fs(url, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"cannot open {url}: {error}") from None
        self.is_glob = glob.has_magic(self.path.split("?")[0] if url.startswith("http") else self.path)
        self._root = re.split(r"[^/]*[*?\[]", self.path)[0] if self.is_glob else self.path

    def url_of(self, name: str) -> str:
        """Return a file's URL, which has the host, the account and the archive of the given one."""
        first, chain, archive = self.url.partition("::")
        if "://" in name:  # A web server's names are whole URLs.
            return name + chain + archive
        shared = len(self._root if name.startswith(self._root) else commonprefix([self._root, name]))  # noqa: RUF071
        first = _LAST_SLASHES.sub("", first) if first.endswith("/") else first
        if self.path.endswith("/") and not first.endswith("/"):  # It is the root of a host.
            first += "/"
        if not first.endswith(self.path[shared:]):  # The file system spells this place in its own way.
            return self.system.unstrip_protocol(name)
        return first.removesuffix(self.path[shared:]) + name[shared:] + chain + archive

    def file(self, name: str) -> Found:
        """Return a file's size and version by its name, or nothing if there is no such file."""
        with suppress(FileNotFoundError), self._only_404_is_missing():
            return self._described({name: self.system.info(name)})
        return {}

    def matches(self) -> Found:
        """Return the files that the glob matches, or those in the folder."""
        system, ls = self.system, self.system.ls

        def ls_or_fail(path: str, *arguments: Any, **options: Any) -> Any:
            try:
                return ls(path, *arguments, **options)
            except (FileNotFoundError, NotADirectoryError):
                raise
            except OSError as error:
                raise Unlisted(f"{path}: {error}") from error

        system.ls = ls_or_fail
        with suppress(FileNotFoundError, NotADirectoryError):
            found = system.glob(self.path, detail=True) if self.is_glob else system.find(self.path, detail=True)
            if not found:  # File systems that work asynchronously walk without `ls`.
                system.ls(self._root)
            hidden = [] if self.is_glob else [n for n in found if any(map(is_hidden, n[len(self.path) :].split("/")))]
            return self._described({name: found[name] for name in found.keys() - hidden})
        return {}

    def _described(self, found: dict[str, Any]) -> Found:
        files = {}
        for name, info in found.items():
            if info["type"] == "file":
                if info.get("size") is None:  # A web page lists only names.
                    with suppress(FileNotFoundError), self._only_404_is_missing():
                        info = self.system.info(name)
                version = sorted(f"{key}={value}" for key, value in info.items() if key.lower() in _VERSION_KEYS)
                files[name] = (info.get("size") or 0, " ".join(version))
        return files

    @contextmanager
    def _only_404_is_missing(self) -> Iterator[None]:
        """fsspec also calls a file missing when its web server is down, or refuses us."""
        try:
            yield
        except FileNotFoundError as error:
            cause = error.__cause__
            if re.search("(^|::)https?:", self.url) and cause and status_of(cause) != 404:
                raise cause from None
            raise
