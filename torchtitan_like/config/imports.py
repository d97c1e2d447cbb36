"""`job.imports`: outside code, loaded before any lookup by name."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from torchtitan_like.errors import ConfigError
from torchtitan_like.seeding import derive_seed


def import_all(sources: Iterable[str]) -> None:
    """Import modules or .py files, as `job.imports` does."""
    for source in sources:
        import_source(source)


def import_source(source: str, key: str = "job.imports") -> ModuleType:
    """Import a module name, a .py file or a package's folder, once. Its own errors pass through unchanged."""
    if source.lower().endswith(".py") or os.sep in source:
        return _import_path(Path(source).resolve(), key)
    if not all(part.isidentifier() for part in source.split(".")):
        raise ConfigError(f"{key}: {source!r} is neither a module name nor a .py file")
    _add_to_path(Path.cwd())  # As under `python -m`; a console script leaves it out.
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"{key}: there is no module {source!r}; install it, or give its .py file's path") from None


def _import_path(path: Path, key: str) -> ModuleType:
    file = path / "__init__.py" if path.is_dir() else path
    if not file.is_file():
        raise ConfigError(f"{key}: {file} does not exist; paths are relative to the working directory")
    root = file.parent if file.name == "__init__.py" else file
    name = root.stem
    taken = getattr(sys.modules.get(name), "__file__", None) or ""
    if name in sys.modules or not name.isidentifier():
        usable = name.isidentifier() and Path(taken).resolve() == file
    else:
        usable = not (found := importlib.util.find_spec(name)) or found.origin == str(file)
    if not usable:
        name = f"outside_{derive_seed(0, str(file)):x}"
    main = sys.modules["__main__"]
    if Path(getattr(main, "__file__", None) or "").resolve() == file:
        return main
    if name in sys.modules:
        return sys.modules[name]
    _add_to_path(root.parent)  # So that it can import its neighbours.
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ConfigError(f"{key}: {file} is not a .py file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        importlib.invalidate_caches()
