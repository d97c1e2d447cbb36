"""Which plugins there are, and which of them a config activates."""

import copy
import importlib.util
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement

from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.plugins.contract import ABSENT, Plugin, look_up
from torchtitan_like.protocols import Spec
from torchtitan_like.version import __version__

ENTRY_POINT_GROUP = "torchtitan_like.plugins"
BUILT_IN = {
    "dpo": "DPO",
    "ema": "EMA",
    "float8": "Float8",
    "freeze": "Freeze",
    "lora": "LoRA",
    "sample": "SamplePlugin",
    "watch": "Watch",
}
"""The class of each built-in plugin. The key names both its table under `[plugins]` and its module."""


@dataclass
class Registration:
    cls: type[Plugin]
    and_paths: tuple[str, ...]
    or_paths: tuple[str, ...]

    def matched(self, tables: Mapping[str, Any]) -> list[str]:
        """Return the paths that activate the plugin. There are none if it is not active."""
        present = [path for path in (*self.and_paths, *self.or_paths) if look_up(tables, path) is not ABSENT]
        is_complete = all(path in present for path in self.and_paths)
        return [path for path in present if is_complete or path in self.or_paths]

    def needs(self, tables: Mapping[str, Any]) -> str:
        """Name the paths that `tables` lacks to activate the plugin."""
        missing = [f"plugins.{path}" for path in self.and_paths if look_up(tables, path) is ABSENT]
        return " or ".join(filter(None, [" and ".join(missing), *(f"plugins.{path}" for path in self.or_paths)]))


_registered: dict[type[Plugin], Registration] = {}
_loaded: set[str] = set()  # Entry points.
_providers: dict[type[Plugin], tuple[str, str]] = {}


def register_plugin(
    cls: type[Plugin], configuration_and_paths: Sequence[str] = (), configuration_or_paths: Sequence[str] = ()
) -> None:
    """Make a plugin available. A path is the dotted name of a table under `[plugins]`.

    The plugin is on in a run that has all of `configuration_and_paths`, or any of `configuration_or_paths`.
    """
    if not (isinstance(cls, type) and issubclass(cls, Plugin)):
        raise TypeError(f"register_plugin takes a subclass of Plugin, not {cls!r}")
    and_paths, or_paths = (
        (paths,) if isinstance(paths, str) else tuple(paths or ())
        for paths in (configuration_and_paths, configuration_or_paths)
    )
    if not and_paths and not or_paths:
        raise ConfigError(f"plugin {cls.name}: give register_plugin configuration_and_paths or configuration_or_paths")
    for path in (*and_paths, *or_paths):
        if not isinstance(path, str) or not all(path.split(".")):
            raise ConfigError(f"plugin {cls.name}: {path!r} is not a dotted path under [plugins], such as 'a.b'")
    registration = Registration(cls, and_paths, or_paths)
    if _registered.setdefault(cls, registration) != registration:
        raise ConfigError(f"plugin {cls.name} is already registered with other paths; give them all in one call")


def registrations(tables: Iterable[str] = BUILT_IN) -> list[Registration]:
    """List the plugins in the order in which they act. Of the built-in ones, those of `tables` are imported first."""
    for name in BUILT_IN.keys() & set(tables):
        module = importlib.import_module(f"{__package__}.{name}")
        register_plugin(getattr(module, BUILT_IN[name]), [name])
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        if entry_point.value not in _loaded:
            _loaded.add(entry_point.value)
            _load(entry_point)
    return [_registered[cls] for cls in sorted(_registered, key=lambda cls: (cls.order, cls.name, cls.__module__))]


def _load(entry_point: metadata.EntryPoint) -> None:
    """An entry point names a module that registers plugins, a plugin in such a module, or a function that does."""
    before = set(_registered)
    try:
        found = entry_point.load()
        if callable(found) and not isinstance(found, type):
            found()
    except Exception as error:  # One broken package must not stop runs that do not use it.
        notice(f"The plugins of {entry_point.value} fail to load: {type(error).__name__}: {error}")
    for cls in _registered:
        if entry_point.dist and (cls not in before or cls.__module__ == entry_point.module):
            _providers[cls] = entry_point.dist.name, entry_point.dist.version


def provider(cls: type[Plugin]) -> tuple[str, str]:
    """Return the name and version of the package that a plugin comes from, or for a loose file of its module."""
    top = cls.__module__.partition(".")[0]
    if top == "torchtitan_like":
        return "torchtitan-like", __version__
    if cls in _providers:
        return _providers[cls]
    module = sys.modules.get(top)
    is_installed = "-packages" in (getattr(module, "__file__", None) or "")  # The search reads every package's files.
    for package in metadata.packages_distributions().get(top, []) if is_installed else []:
        return package, metadata.version(package)
    return top, str(getattr(module, "__version__", "unversioned"))


def active_plugins(config: JobConfig, spec: Spec | None = None) -> list[Plugin]:
    """Construct the plugins that `[plugins]` activates. Given the spec, also check that they can train it here."""
    tables, active = _tables(config), _activated(config)
    for claim in _unclaimed(tables, [path for _, paths in active for path in paths]):
        if "." not in claim:
            raise ConfigError(f"[plugins.{claim:.200}] activates no plugin{_advice(claim, tables)}")
        notice(f"plugins.{claim} is not used{_advice(claim, tables)}")
    plugins = []
    for cls, paths in active:
        if spec is not None:  # Before the constructor, which may import what is missing.
            _check_requirements(cls, config, spec)
        plugins.append(cls(_subtrees(tables, paths)))
        if spec is not None:
            _check_requirements(plugins[-1], config, spec)
    if len(loaders := [plugin.name for plugin in plugins if plugin.requires_custom_loading]) > 1:
        raise ConfigError(f"the plugins {' and '.join(loaders)} each load the model; keep one of them")
    return plugins


def layout_dependent_keys(config: JobConfig) -> list[str]:
    """List the keys to remove from a config before layouts can be compared exactly."""
    return [f"plugins.{path}" for cls, paths in _activated(config) if cls.depends_on_layout for path in paths]


def _tables(config: JobConfig) -> dict[str, Any]:
    """Return the tables that are on. `--plugins.NAME false` switches off one of the file's."""
    return {name: table for name, table in config.plugins.items() if table is not False}


def _activated(config: JobConfig) -> list[tuple[type[Plugin], list[str]]]:
    tables = _tables(config)
    if not tables:
        return []
    return [(entry.cls, paths) for entry in registrations(tables) if (paths := entry.matched(tables))]


def _subtrees(tables: Mapping[str, Any], paths: Sequence[str]) -> dict[str, Any]:
    union: dict[str, Any] = {}
    for path in paths:
        *parents, last = path.split(".")
        node = union
        for part in parents:
            node = node.setdefault(part, {})
        node[last] = copy.deepcopy(look_up(tables, path))
    return union


def _unclaimed(tables: Mapping[str, Any], claimed: Collection[str], prefix: str = "") -> Iterator[str]:
    for name, value in tables.items():
        if (path := prefix + name) in claimed:
            continue
        if isinstance(value, Mapping) and any(other.startswith(f"{path}.") for other in claimed):
            yield from _unclaimed(value, claimed, f"{path}.")
        else:
            yield path


def _advice(path: str, tables: Mapping[str, Any]) -> str:
    paths = {entry.cls: (*entry.and_paths, *entry.or_paths) for entry in registrations()}
    if near := [cls for cls, own in paths.items() if any(f"{other}.".startswith(f"{path}.") for other in own)]:
        return ": " + "; ".join(f"{cls.name} is missing {_registered[cls].needs(tables)}" for cls in near)
    known = sorted({other for own in paths.values() for other in own})
    hint = did_you_mean(path, known) or "; install the plugin's package, or add its file to job.imports"
    return f": the known paths are {', '.join(known)}{hint}"


def _check_requirements(plugin: Plugin | type[Plugin], config: JobConfig, spec: Spec) -> None:
    archs, packages = _declared(plugin.restricted_model_archs), _declared(plugin.require_packages)
    if archs and not {config.model.name, getattr(spec.model_cls, "__name__", "")} & set(archs):
        raise ConfigError(
            f"plugin {plugin.name} works only with {', '.join(archs)}, and model.name = {config.model.name!r}; "
            "change the model, or remove the plugin's table"
        )
    if missing := [package for package in packages if not _is_installed(Requirement(package))]:
        command = " ".join(package if Requirement(package).name == package else f"'{package}'" for package in missing)
        raise ConfigError(f"plugin {plugin.name} needs {', '.join(missing)}; install it with: pip install {command}")


def _declared(value: Any) -> list[str]:
    """Read a plugin's list of names. On the class, a property counts as empty until the plugin is constructed."""
    return [value] if isinstance(value, str) else sorted(value) if isinstance(value, Collection) else []


def _is_installed(requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except metadata.PackageNotFoundError:  # A module's name, such as yaml, will do too.
        return requirement.name.isidentifier() and importlib.util.find_spec(requirement.name) is not None
