"""Listing the files behind a URL, and downloading them."""

import errno
import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from torchtitan_like.data.listing.files import DataFile
from torchtitan_like.data.listing.once import last_answer, once_per_launch
from torchtitan_like.data.listing.paths import Listing, described, with_companions
from torchtitan_like.data.listing.urls import Remote, content_tag, redact_all, with_secrets
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.redact import HIDDEN, redact
from torchtitan_like.runtime.retry import RetryBudget, first_line, is_transient, status_of, with_retries

Result = TypeVar("Result")
_NOTHING = Listing({}, [], {}, {})
_ON_THE_HUB = re.compile(
    r"hf://(?:(dataset|space|model)s/|(?!buckets/))([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/([^:]+)"
)
_MOST_HUB_BYTES = 5 * 10**10  # Of a plain download.


def remote_listing(path: str, cache: Path, prefers_megatron_pair: bool, offline: bool) -> Listing:
    def ask(retry: bool) -> Listing:
        try:
            found = _explained(lambda: _list_remote(path, prefers_megatron_pair), f"listing {path}", retry)
        except FileNotFoundError:
            return _NOTHING
        names = [*found.files, *(url for url, *_ in found.files.values())]
        return _with_urls(found, dict(zip(names, redact_all(names), strict=True)).__getitem__)

    key = (path, prefers_megatron_pair, os.environ.get("HF_ENDPOINT"))
    if offline:
        last = last_answer(cache, key)
        fields = last["value"] if last else _NOTHING
    else:
        fields = once_per_launch(cache, f"the files of {path}", key, ask, lambda found: bool(found[0]), source=path)
    if redact(path) == path:
        return Listing(*fields)
    return _with_urls(Listing(*fields), lambda url: with_secrets(url, path))


def _with_urls(found: Listing, change: Callable[[str], str]) -> Listing:
    """Change each URL of a listing. On a web server, the names are URLs too."""

    def changed(name: str) -> str:
        return change(name) if "://" in name else name

    files = {changed(name): [changed(url), *fields] for name, (url, *fields) in found.files.items()}
    in_folders = {short: changed(name) for short, name in found.in_folders.items()}
    return Listing(files, list(map(changed, found.named)), in_folders, found.manifests)


def _list_remote(url: str, prefers_megatron_pair: bool) -> Listing:
    remote = Remote(url)
    found = remote.matches() if remote.is_glob else remote.file(remote.path)

    def exists(name: str) -> bool:
        try:
            found.update({} if name in found else remote.file(name))
        except Exception as error:
            if status_of(error) != 403 and not isinstance(error, PermissionError):  # So a bucket hides what it lacks.
                raise
        return name in found

    is_prefix = prefers_megatron_pair and not found and not remote.is_glob and remote.path.strip("/")
    if is_prefix and exists(remote.path + ".idx"):
        exists(remote.path + ".bin")
    inside = {} if found or remote.is_glob else remote.matches()
    named, _ = with_companions(list(found), exists)
    files = {name: (remote.url_of(name), *fields) for name, fields in (found | inside).items()}
    return described(files, named, inside, remote.path, remote.system.cat_file)


def download(file: DataFile, target: Path) -> Path:
    listed_tag = content_tag(file.version)

    def attempt() -> None:
        if (on_hub := _ON_THE_HUB.fullmatch(file.path)) and file.size < _MOST_HUB_BYTES:
            _download_from_hub(target, *on_hub.groups())  # It raises if the download is cut short.
            size, tag = target.stat().st_size, listed_tag
            if listed_tag and listed_tag not in _blob_ids(target):  # Only then is it worth a request to the API.
                remote = Remote(file.path)
                tag = content_tag(remote.file(remote.path).get(remote.path, (0, ""))[1])
        else:
            remote = Remote(file.path)
            remote.system.get_file(remote.path, str(target))
            size, version = remote.file(remote.path).get(remote.path, (file.size, ""))
            tag = content_tag(version)
        if (file.size and size and size != file.size) or (tag and listed_tag and tag != listed_tag):
            raise ConfigError(f"{file.path} has changed since the run began; put it back, or start a new run")
        if file.size and target.stat().st_size != file.size:
            raise OSError(f"got {target.stat().st_size:,} of {file.size:,} bytes")

    try:
        _explained(attempt, f"downloading {file.path}")
    except FileNotFoundError:
        raise ConfigError(f"{file.path} is listed but cannot be downloaded") from None
    return target


def _download_from_hub(target: Path, kind: str | None, repository: str, revision: str | None, name: str) -> None:
    """Download a file by its resolve URL.

    The hub's file system would list the whole folder again, which counts towards the rate limit.
    """
    from huggingface_hub import hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers, tqdm

    url = hf_hub_url(repository, name, repo_type=kind, revision=revision and unquote(revision))
    no_bar: Any = functools.partial(tqdm, disable=True)
    with target.open("wb") as file:
        http_get(url, file, headers=build_hf_headers(), tqdm_class=no_bar)


def _blob_ids(path: Path) -> Iterator[str]:
    """Give the ids that git may have for a file: the hash of its LFS pointer, and that of its own bytes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{content}\nsize {size}\n"
        yield hashlib.sha1(f"blob {len(pointer)}\0{pointer}".encode()).hexdigest()
        file.seek(0)
        yield hashlib.file_digest(file, lambda: hashlib.sha1(f"blob {size}\0".encode())).hexdigest()


def _explained(attempt: Callable[[], Result], what: str, retry: bool = True) -> Result:
    def attempt_or_explain() -> Result:
        try:
            return attempt()
        except (FileNotFoundError, ConfigError):
            raise
        except Exception as error:  # Each file system has the errors of its own HTTP client.
            if is_transient(error):
                raise RunError(f"{what} failed: {first_line(error)}") from error
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            fix = (
                "a run stores no credentials, so give the whole URL"
                if HIDDEN in what
                else "check the address and your access to it"
            )
            raise ConfigError(f"{what} failed: {first_line(error)}; {fix}") from None

    with (RetryBudget() if retry else RetryBudget(0)).applied():
        return with_retries(attempt_or_explain)
