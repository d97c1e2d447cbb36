"""Which files are a project's source."""

import os
import sysconfig
from collections.abc import Callable, Collection, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from torchtitan_like.runtime.git import git, repository_of

MANIFEST = ".snapshot.json"
NAME_FILE = ".snapshot_name"
"""In the folder of a run or a sweep: the name of its snapshot."""
_NEVER_SOURCE = {".git", ".venv", "__pycache__"}
# A folder that holds all files of one row is an environment, a run, a sweep or a snapshot, whatever its name.
_MARKS = [("pyvenv.cfg",), ("conda-meta",), ("config.toml", "metrics.jsonl"), (NAME_FILE,), (MANIFEST,)]


class _Rule(NamedTuple):
    """One line of a .gitignore."""

    folder: Path
    spec: GitIgnoreSpec
    folders_only: bool

    def verdict(self, path: Path, is_folder: bool) -> bool | None:
        """Tell whether the line ignores or restores `path` itself. Return None if it is about something else."""
        (pattern,) = self.spec.patterns
        found = pattern.match_file(path.relative_to(self.folder).as_posix())
        # pathspec also matches all that lies below a match, and then fills a group. Git decides level by level.
        if found is None or found.match.lastindex or (self.folders_only and not is_folder):
            return None
        return pattern.include


def project_root() -> Path:
    return repository_of(Path.cwd()) or Path.cwd()


def is_installed(path: str | Path) -> bool:
    """Tell whether a path belongs to Python or to an installed package, and so is nobody's work in progress."""
    path = Path(path).resolve()
    homes = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "scripts")]
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(map(path.is_relative_to, homes))


def source_files(root: Path, leave_out: Collection[Path] = ()) -> Iterator[Path]:
    """Yield the files and links under `root` that git has or would add, without environments and outputs."""

    @cache
    def is_wanted(folder: Path) -> bool:
        if folder == root:
            return True
        if folder.name in _NEVER_SOURCE or folder in leave_out or folder == root / "outputs":
            return False
        is_marked = any(all(os.path.lexists(folder / name) for name in row) for row in _MARKS)
        return is_wanted(folder.parent) and not folder.is_symlink() and not is_marked

    for path in _not_ignored(root, is_wanted):
        if path.name not in (*_NEVER_SOURCE, MANIFEST) and path not in leave_out and is_wanted(path.parent):
            yield path


def _not_ignored(folder: Path, is_wanted: Callable[[Path], bool]) -> Iterator[Path]:
    command = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    listing = git(folder, *command) if repository_of(folder) else None
    if listing is None:
        yield from _walk(folder, [], is_wanted)
        return
    for path in (folder / name for name in sorted(set(listing.split("\0")) - {"", "./"})):
        if path.is_symlink() or path.is_file():
            yield path
        elif (path / ".git").exists() and is_wanted(path):  # Git lists a submodule or a nested repository as one entry.
            yield from _not_ignored(path, is_wanted)


def _walk(folder: Path, rules: list[_Rule], is_wanted: Callable[[Path], bool]) -> Iterator[Path]:
    """Apply git's rules without git: the last line that matches decides, and an ignored folder is never entered."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return
    rules = [*rules, *_read_rules(folder)]
    for path in sorted(folder.iterdir()):
        is_folder = not path.is_symlink() and path.is_dir()
        verdicts = (rule.verdict(path, is_folder) for rule in reversed(rules))
        if next((verdict for verdict in verdicts if verdict is not None), False):
            continue
        if is_folder and is_wanted(path):
            yield from _walk(path, rules, is_wanted)
        elif path.is_symlink() or path.is_file():
            yield path


def _read_rules(folder: Path) -> Iterator[_Rule]:
    file = folder / ".gitignore"
    text = file.read_text("utf-8-sig", "surrogateescape") if os.path.isfile(file) else ""
    for line in text.split("\n"):
        folders_only = line.rstrip(" ").endswith("/")
        try:
            spec = GitIgnoreSpec.from_lines([line.rstrip(" ")[:-1] if folders_only else line], backend="simple")
        except ValueError:  # Git passes over a line that is no pattern.
            continue
        if len(spec) == 1:
            yield _Rule(folder, spec, folders_only)
