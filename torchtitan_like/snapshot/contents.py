"""What goes where in a snapshot: the project at the top, and code from elsewhere under `.outside/`."""

import os
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import holds_credentials
from torchtitan_like.runtime.git import PACKAGE
from torchtitan_like.snapshot.files import is_installed, source_files

MAX_FILES = 50_000
PACKAGE_PLACE = ".outside/package"


@dataclass
class Contents:
    """The files that go into a snapshot. The keys are their paths in the copy."""

    root: Path
    leave_out: Collection[Path]
    files: dict[str, Path] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    """For each folder of the copy that Python imports from, the folder that it stands for."""

    def add_project(self) -> None:
        self._add_tree(self.root, Path())
        for folder in (Path.cwd(), *(Path(entry).resolve() for entry in sys.path), self.root):
            if folder.is_relative_to(self.root) and not is_installed(folder):
                self._place_of(folder)

    def add_package(self) -> None:
        """Add this package, unless it came with the project. Its links to models and configs become folders."""
        if PACKAGE / "__init__.py" in self.files.values():
            self._place_of(PACKAGE.parent)
            return
        self.origins[PACKAGE_PLACE] = str(PACKAGE.parent)
        linked = [link for link in PACKAGE.iterdir() if link.is_symlink() and link.is_dir()]
        self._add_tree(PACKAGE, Path(PACKAGE_PLACE, PACKAGE.name), without=linked)
        for link in linked:
            self._add_tree(link.resolve(), Path(PACKAGE_PLACE, PACKAGE.name, link.name))

    def add_importable(self, folder: Path) -> None:
        """Add the modules and packages of a folder that Python imports from, unless the project has them."""
        place = self._place_of(folder)
        if folder.is_relative_to(self.root) and any(path.parent == folder for path in self.files.values()):
            return
        for path in sorted(folder.iterdir()):
            if path.suffix == ".py" and path.is_file():
                self.add_module(path)
            elif path != PACKAGE and os.path.isfile(path / "__init__.py") and not path.is_symlink():
                self._add_tree(path, place / path.name)

    def add_module(self, path: Path) -> None:
        """Add a file or package that a run names, even one that git ignores."""
        place = self._place_of(path.parent) / path.name
        if path.is_dir():
            self._add_tree(path, place)
        else:
            self.files[place.as_posix()] = path

    def check_size(self, max_mb: float, setting: str) -> None:
        sizes = {path: path.stat().st_size / 1e6 for path in self.files.values()}
        if sum(sizes.values()) > max_mb:
            largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
            raise ConfigError(
                f"a snapshot of {self.root} would take {sum(sizes.values()):.3f} MB, and {setting} is {max_mb:g}; "
                "raise that, or list what is not source in a .gitignore. The largest files:"
                + "".join(f"\n  {sizes[path]:10.3f} MB  {os.path.relpath(path, self.root)}" for path in largest)
            )

    def _place_of(self, folder: Path) -> Path:
        if folder.is_relative_to(self.root):
            place = folder.relative_to(self.root).as_posix()
        else:
            known = (place for place, origin in self.origins.items() if origin == str(folder))
            place = next(known, f".outside/{len(self.origins)}")
        self.origins[place] = str(folder)
        return Path(place)

    def _add_tree(self, tree: Path, place: Path, without: Iterable[Path] = ()) -> None:
        for path in source_files(tree, {*self.leave_out, *without}):
            name = (place / path.relative_to(tree)).as_posix()
            if holds_credentials(path.relative_to(tree)):
                notice(f"The snapshot leaves out {path}, which may hold credentials.")
            elif not path.is_symlink():
                self.files[name] = path
            elif (target := Path(os.path.realpath(path))).is_relative_to(tree):
                self.links[name] = os.path.relpath(target, path.parent)
            else:
                notice(f"The snapshot leaves out {path}, a link to outside {tree}.")
            if len(self.files) > MAX_FILES:
                raise ConfigError(
                    f"{tree} has more than {MAX_FILES:,} files, the limit for a snapshot; "
                    "start in the project's own folder, or list what is not source in a .gitignore"
                )
