"""Writing a snapshot to a folder or a URL, and reading it back. Its manifest comes last, and marks it as whole."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import tomli
import tomli_w

from torchtitan_like.config.trust import RUNNING_FROM
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.redact import HIDDEN, redact
from torchtitan_like.runtime.cache import cache_root, make_cache_folder, restrict_like
from torchtitan_like.runtime.git import repositories
from torchtitan_like.runtime.retry import with_retries
from torchtitan_like.runtime.store import Location
from torchtitan_like.snapshot.contents import PACKAGE_PLACE, Contents
from torchtitan_like.snapshot.files import MANIFEST, project_root

VERSION = 1
_CODE_SUFFIXES = (".py", ".pyi", ".pyx", ".c", ".cc", ".cpp", ".h", ".cu", ".cuh", ".rs", ".jinja")


@dataclass(frozen=True)
class Snapshot:
    """A whole copy of a project's source."""

    location: str
    """Where it is kept: a path or a URL."""
    path: Path
    """Where it is on this machine: the same folder, or a download in the cache."""
    manifest: dict[str, Any]

    @classmethod
    def current(cls) -> "Snapshot | None":
        """Return the copy that this process runs from, if any."""
        path = os.environ.get(RUNNING_FROM)
        if not path or not os.path.exists(Path(path, MANIFEST)):
            return None
        return cls(path, Path(path), json.loads(Path(path, MANIFEST).read_bytes()))

    @property
    def files(self) -> list[str]:
        return sorted([*self.manifest["files"], *self.manifest["links"]])

    def environment(self, python_path: Iterable[str] | None = None) -> dict[str, str]:
        """Return this process's environment, changed so that Python imports from the copy in any working directory."""
        places = sorted(self.manifest["origins"], key=lambda place: place != PACKAGE_PLACE)
        if os.pathsep in str(self.path):
            raise ConfigError(f"Python cannot import from {self.path}; choose a folder without {os.pathsep!r}")
        others = os.environ.get("PYTHONPATH", "").split(os.pathsep) if python_path is None else python_path
        search = os.pathsep.join([*(str(self.path / place) for place in places), *filter(None, others)])
        return {**os.environ, "PYTHONPATH": search, "PYTHONSAFEPATH": "1", RUNNING_FROM: str(self.path)}

    def copy_of(self, original: Path) -> Path | None:
        if original.is_relative_to(self.path):
            return original
        for place, origin in self.manifest["origins"].items():
            if original.is_relative_to(origin) and (copy := self.path / place / original.relative_to(origin)).exists():
                return copy
        return None


def name_of(run_id: str) -> str:
    return _digest(os.fsencode(run_id))[:16]


def take_snapshot(
    folder: str | os.PathLike[str] = "outputs/snapshots",
    run_id: str | None = None,
    *,
    root: str | os.PathLike[str] | None = None,
    reuse: bool = False,
    max_mb: float = 100,
) -> Snapshot:
    """Copy the project at `root` to `folder`, a path or an fsspec URL, under a hash of `run_id` or of the time."""
    if reuse and run_id is None:
        raise ConfigError("only a snapshot with an id can be reused; give the id")
    place = SnapshotFolder(folder, name_of(datetime.now(UTC).isoformat() if run_id is None else run_id))
    if not place.is_whole():
        contents = place.gather(root)
        contents.check_size(max_mb, "the limit (--max-mb)")
        place.write(contents)
    elif not reuse:
        raise ConfigError(f"{place} already holds a snapshot of the id {run_id!r}; reuse it, or choose another id")
    return place.read()


class SnapshotFolder:
    """The local or remote folder in which the snapshot of one name is, or will be."""

    def __init__(self, folder: str | os.PathLike[str], name: str) -> None:
        location = Location.at(folder) / name
        self._location = Location.at(os.path.realpath(location.path)) if location.is_local else location
        self.name, self.fs, self.path, self.is_local = name, location.fs, self._location.path, location.is_local

    def __str__(self) -> str:
        return self.path if self.is_local else redact(str(self._location))

    def is_whole(self) -> bool:
        with self._explaining_failures():
            return (self._location / MANIFEST).size() is not None

    def gather(self, root: str | os.PathLike[str] | None, leave_out: Iterable[Path] = ()) -> Contents:
        root = project_root() if root is None else Path(root).expanduser().resolve()
        if not root.is_dir():
            raise ConfigError(f"cannot take a snapshot of {root}: it is not a folder")
        own = [Path(self.path), Path(self.path).parent] if self.is_local else []
        contents = Contents(root, {*leave_out, *own, cache_root().resolve()})
        contents.add_project()
        return contents

    def write(self, contents: Contents) -> None:
        try:
            data = {name: _without_secrets(path) for name, path in contents.files.items()}
        except OSError as error:
            raise ConfigError(f"cannot copy {error.filename}: {error.strerror}; list it in a .gitignore") from None
        manifest = {
            "version": VERSION,
            "name": self.name,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "working_directory": str(Path.cwd()),
            "origins": contents.origins,
            "files": {name: _digest(content) for name, content in data.items()},
            "executable": [name for name, path in contents.files.items() if path.stat().st_mode & 0o100],
            "links": {name: target for name, target in contents.links.items() if name not in data},
            "git": repositories(contents.root),
        }
        with self._explaining_failures():
            if self.is_local:
                _write_folder(Path(self.path), manifest, data.__getitem__, contents.files)
            else:
                with_retries(lambda: self._upload(data, manifest))

    def _upload(self, data: dict[str, bytes], manifest: dict[str, Any]) -> None:
        if self.fs.exists(self.path):  # Half-written.
            self.fs.rm(self.path, recursive=True)
        for folder in {self.path, *(f"{self.path}/{name}".rpartition("/")[0] for name in data)}:
            self.fs.makedirs(folder, exist_ok=True)
        self.fs.pipe({f"{self.path}/{name}": content for name, content in data.items()})
        self.fs.pipe_file(f"{self.path}/{MANIFEST}", json.dumps(manifest, indent=1).encode())

    def read(self) -> Snapshot:
        """Return the copy on this machine, checked against its manifest. A remote one is downloaded first."""
        with self._explaining_failures():
            text = (self._location / MANIFEST).read()
            manifest = self._parse(text)
            local = Path(self.path) if self.is_local else cache_root().resolve() / "snapshots" / _digest(text)[:16]
            if not (local / MANIFEST).exists():
                make_cache_folder(local.parent)
                origins = dict.fromkeys(manifest["files"], str(self))
                _write_folder(local, manifest, lambda name: self._checked(manifest, self._location, name), origins)
            for name in manifest["files"]:
                self._checked(manifest, Location.at(local), name)
        return Snapshot(str(self), local, manifest)

    def _parse(self, text: bytes) -> dict[str, Any]:
        try:
            manifest = json.loads(text)
            if manifest["version"] > VERSION:
                raise ConfigError(f"{self} is a snapshot of version {manifest['version']}; upgrade torchtitan-like")
            files, links = dict(manifest["files"]), dict(manifest["links"])
            targets = [os.path.normpath(Path(name).parent / target) for name, target in links.items()]
            paths = [Path(name) for name in (*files, *links, *targets, *manifest["origins"], *manifest["executable"])]
            through_links = any(parent.as_posix() in links for name in links for parent in Path(name).parents)
        except ConfigError:
            raise
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ConfigError(f"the manifest of {self} is damaged; delete that snapshot to take a new one") from None
        if through_links or any(path.is_absolute() or ".." in path.parts for path in paths):
            raise ConfigError(f"the manifest of {self} points outside its folder; delete that snapshot")
        return manifest

    def _checked(self, manifest: dict[str, Any], folder: Location, name: str) -> bytes:
        content = None if (folder / name).size() is None else (folder / name).read()
        if content is None or _digest(content) != manifest["files"][name]:
            raise ConfigError(f"{folder}/{name} is missing or has changed since it was copied; delete {folder}")
        return content

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except Exception as error:  # Each of fsspec's backends has errors of its own.
            raise RunError(f"cannot use {self} for a snapshot: {redact(str(error))}") from error


def _without_secrets(path: Path) -> bytes:
    content = path.read_bytes()
    if b"\0" in content:
        return content
    text = redact(content.decode(errors="surrogateescape"), is_code=path.suffix in _CODE_SUFFIXES)
    if path.suffix == ".toml":  # Only its structure shows some secrets, such as a sweep's list of them.
        with suppress(ValueError, RecursionError):
            tables = tomli.loads(text.removeprefix("\ufeff"))
            text = text if redact(tables) == tables else tomli_w.dumps(redact(tables))
    shown = text.encode(errors="surrogateescape")
    if shown != content:
        notice(f"The snapshot has {HIDDEN} for a secret in {path}; code should take those from the environment.")
    return shown


def _write_folder(
    folder: Path, manifest: dict[str, Any], content_of: Callable[[str], bytes], origins: Mapping[str, str | Path]
) -> None:
    """Build the copy beside its place and rename it, so that a half-written one never has the name."""
    partial = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.mkdir(parents=True)
        restrict_like(partial, origins.values())
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=1))
        for name in (*manifest["files"], *manifest["links"]):
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            if name in manifest["links"]:
                (partial / name).symlink_to(manifest["links"][name])
            else:
                (partial / name).write_bytes(content_of(name))
        for name in manifest["executable"]:
            (partial / name).chmod(0o755)
        for name, origin in origins.items():
            restrict_like(partial / name, [origin])
        if not (folder / MANIFEST).exists():
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)
    except OSError:
        if not (folder / MANIFEST).exists():  # Otherwise another process was quicker.
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
