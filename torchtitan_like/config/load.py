"""From a TOML file and overrides to a `JobConfig`, and back."""

import copy
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli
import tomli_w
from pydantic import BaseModel, ValidationError

from torchtitan_like.config import outside, ported, torchtitan
from torchtitan_like.config.faults import LAUNCHER_REPORTS
from torchtitan_like.config.job import Job
from torchtitan_like.config.keys import annotation_of, type_name, unknown_key
from torchtitan_like.config.overrides import MAX_NESTING, set_key, split_flags
from torchtitan_like.config.schema import JobConfig
from torchtitan_like.config.section import children, choices
from torchtitan_like.config.training import LENGTHS
from torchtitan_like.config.trust import TRAINING, check_file
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.redact import HIDDEN, redact

DEFAULT_CONFIG = "debug"
MAX_FILE_BYTES = 2**20

# Each group holds ways to say one thing, so overriding one of them drops the file's others.
_ALTERNATIVES = [
    tuple(f"training.{key}" for key in LENGTHS),
    ("training.dataset", "training.dataset_path", "data.sources"),
    ("validation.dataset", "validation.dataset_path", "validation.sources", "validation.fraction"),
]


def shipped_configs() -> dict[str, Path]:
    folder = Path(__file__).parents[1] / "train_configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_config(source: str | os.PathLike[str]) -> Path:
    """Find the file that a path or a shipped config's name means."""
    path, shipped = Path(os.path.expanduser(source)), shipped_configs()
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    if (name := str(source).removesuffix(".toml").lower()) in shipped:
        return shipped[name]
    raise ConfigError(
        f"{source} is neither a config file nor a shipped config ({', '.join(shipped)})"
        + did_you_mean(path.stem, shipped)
    )


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file as editors save it: UTF-8 or UTF-16, with or without a BOM, with any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than 1 MiB, the limit for a config; is it the right file?")
    try:
        text = data.decode(json.detect_encoding(data))
        table = tomli.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None
    except tomli.TOMLDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}{_toml_hint(error)}") from None
    except (RecursionError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from None
    _check_nesting(table, str(path))
    return table


def _toml_hint(error: tomli.TOMLDecodeError) -> str:
    line = [*error.doc.split("\n"), ""][error.lineno - 1]
    if any(quote in line for quote in "\u201c\u201d\u2018\u2019"):
        return '; use straight quotes (")'
    if "\u00a0" in line:
        return "; replace the no-break space with a plain one"
    if "\\" in line:
        return "; put a path with backslashes in 'single quotes'"
    return '; text needs "quotes", and booleans are true or false' if error.msg == "Invalid value" else ""


def _check_nesting(value: Any, source: str, depth: int = 0) -> None:
    if depth > MAX_NESTING:
        raise ConfigError(f"{source} nests tables and lists more than {MAX_NESTING} deep, the limit for a config")
    for _, child in children(value):
        _check_nesting(child, source, depth + 1)


def load_config(
    source: str | os.PathLike[str] | Sequence[str] | Mapping[str, Any] | None = None,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    run_code: bool = True,
) -> JobConfig:
    """Read a config file, a shipped config by name, or nested tables, and apply overrides.

    Overrides are command-line arguments (`["--training.steps", "10"]`) or values by dotted key
    (`{"training.steps": 10}`). A whole command line, `[CONFIG] --section.key value ...`, may be given as `source`.
    """
    if source is not None and not isinstance(source, str | os.PathLike | Mapping):
        source, overrides = _split_command_line(source)
    pairs = overrides.items() if isinstance(overrides, Mapping) else split_flags(overrides)
    changes = [(torchtitan.our_key(key), value) for key, value in pairs]
    if files := [text for key, text in changes if key == "job.config_file"]:
        if source is not None or not files[-1]:
            raise ConfigError("give the config once: as the first argument, or as --job.config_file FILE")
        source = files[-1]
        changes = [(key, value) for key, value in changes if key != "job.config_file"]

    raw, path = _read_source(source)
    torchtitan_version = ported.torchtitan_version(raw)
    torchtitan.rename(raw)
    if path:
        check_file(path, raw, given_keys(dict(changes)), TRAINING)

    if not isinstance(overrides, Mapping):
        changes = _typed_flags(changes, raw, run_code)
    overridden = {key: copy.deepcopy(torchtitan.look_up(raw, key)) for key, _ in changes}
    _apply(raw, dict(changes))
    if run_code and HIDDEN in str(raw.get("plugins")) and LAUNCHER_REPORTS not in os.environ:
        name = path or "The config"
        notice(f"{name} has {HIDDEN} in the place of each secret; give those that a plugin needs as flags.")
    if implied := ported.implied_settings(raw, torchtitan_version):
        ported.imply(raw, implied, torchtitan_version or "0.2", _config_in_dump_folder(raw))

    config = config_from_dict(raw, run_code)
    config.attach(overridden=overridden)
    return config


def _read_source(source: str | os.PathLike[str] | Mapping[str, Any] | None) -> tuple[dict[str, Any], Path | None]:
    """Return tables that the caller may change, and the file that they came from, if any."""
    if isinstance(source, Mapping):
        return copy.deepcopy(dict(source)), None
    path = find_config(DEFAULT_CONFIG if source is None else source)
    raw = read_toml(path)
    if not raw and LAUNCHER_REPORTS not in os.environ:  # Under our launcher, it has already said so.
        notice(f"{path} has no settings, so the defaults apply.")
    return raw, path


def _typed_flags(flags: list[tuple[str, Any]], raw: dict[str, Any], run_code: bool) -> list[tuple[str, Any]]:
    """Read each flag's text as its setting's type. `job.custom_config_module` may add sections to the schema."""
    module = dict(flags).get(outside.KEY, torchtitan.look_up(raw, outside.KEY))
    schema = _schema(module) if run_code else outside.untyped_schema(raw)
    return [(key, text) if key == outside.KEY else torchtitan.read_flag(schema, key, text) for key, text in flags]


def given_keys(overrides: Mapping[str, Any] | Sequence[str]) -> set[str]:
    """Return the keys that overrides set or drop."""
    values = overrides if isinstance(overrides, Mapping) else dict(split_flags(overrides))
    return {*values, *_displaced(values)}


def _config_in_dump_folder(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config that a run has stored in the dump folder. A damaged one is left for training to explain."""
    folder = torchtitan.look_up(raw, "job.dump_folder") or Job().dump_folder
    try:
        stored = read_toml(Path(os.path.expanduser(str(folder)), "config.toml"))
    except (ConfigError, ValueError):
        return {}
    is_from_a_run = torchtitan.look_up(stored, "data.on_error")  # A run writes every key, and a user does not.
    return stored if is_from_a_run else {}


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge overrides by dotted key. Later ones win, also over another key for the same thing, such as the length."""
    found: dict[str, Any] = {}
    for layer in layers:
        displaced = tuple(f"{other}." for other in _displaced(layer))
        found = {key: value for key, value in found.items() if not f"{key}.".startswith(displaced)} | dict(layer)
    return found


def _displaced(values: Mapping[str, Any]) -> Iterator[str]:
    """Yield the keys that these overrides drop, as `training.tokens` drops `training.steps`."""
    for group in _ALTERNATIVES:
        not_overridden = [other for other in group if not any(f"{key}.".startswith(f"{other}.") for key in values)]
        if len(not_overridden) < len(group):
            yield from not_overridden


def _apply(raw: dict[str, Any], values: Mapping[str, Any]) -> None:
    for other in _displaced(values):
        set_key(raw, other, None)
    for key, value in values.items():
        set_key(raw, key, value)
    _check_nesting(raw, "an override")


def _split_command_line(arguments: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    return (arguments[0], arguments[1:]) if arguments and not arguments[0].startswith("--") else (None, arguments)


def _schema(module: Any) -> type[JobConfig]:
    return outside.schema_of(str(module)) if module else JobConfig


def config_from_dict(raw: Mapping[str, Any], run_code: bool = True) -> JobConfig:
    """Validate nested tables. Without `run_code`, as for a checkpoint's, outside sections are taken as they are."""
    raw = copy.deepcopy(dict(raw))
    torchtitan.rename(raw)
    if not (module := torchtitan.look_up(raw, outside.KEY)):
        torchtitan.take(raw, outside.KEY)
    schema = outside.untyped_schema(raw) if module and not run_code else _schema(module)
    unhonoured = torchtitan.translate(raw, schema)
    try:
        config = schema.model_validate(raw)
    except ValidationError as error:
        raise ConfigError(explain(schema, error)) from None
    explicit = config.training.model_dump(exclude_unset=True, exclude_none=True)
    lengths = [f"training.{key}" for key in LENGTHS if key in explicit]
    if len(lengths) > 1:
        raise ConfigError(f"{lengths[0]} and {lengths[1]} both give the run's length; keep one")
    config.unhonoured.update(unhonoured)
    return config


def explain(schema: type[BaseModel], error: ValidationError) -> str:
    """Describe the first fault in pydantic's report, in one line with its key."""
    fault = error.errors()[0]
    path = [str(part) for part in fault["loc"]]
    if fault["type"] == "extra_forbidden":
        inside = fault["input"] if isinstance(fault["input"], dict) else {}
        return unknown_key(schema, [*path, *list(inside)[:1]])
    while True:  # For a union, pydantic appends the member's name to the path.
        try:
            annotation = annotation_of(schema, path)
            break
        except ConfigError:
            path.pop()
    key, value, message = ".".join(path), fault["input"], fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        return f"{key} is missing; it has no default"
    if fault["type"] == "value_error" and isinstance(value, dict | BaseModel):
        return f"[{key}] {message}" if key else message
    if fault["type"].endswith("_type") or fault["type"] == "literal_error":
        message = f"expected {type_name(annotation)}" + did_you_mean(str(value), map(str, choices(annotation)))
    return f"{key} = {repr(value)[:200]}: {message.replace('Input should be', 'it must be')}"


def to_dict(config: JobConfig, defaults: bool = True) -> dict[str, Any]:
    """Return nested tables that `config_from_dict` reads back. Without `defaults`, they hold only what was set."""
    left_out = {"optimizer": config.optimizer.left_to_classes()}
    if any(getattr(config.training, key) for key in LENGTHS if key != "steps"):
        left_out["training"] = {"steps"}
    raw = config.model_dump(mode="json", exclude_none=True, exclude=left_out, exclude_unset=not defaults)
    for key, (value, advice) in config.unhonoured.items():
        set_key(raw, key, value)
        if key == "checkpoint.export_dtype" and advice:  # Refused only while the other key is unset.
            set_key(raw, "checkpoint.last_save_model_only", None)
    return raw


def to_toml(config: JobConfig) -> str:
    return tomli_w.dumps(to_dict(config))


def toml_without_secrets(config: JobConfig) -> str:
    """Return the config as it may be stored or shown."""
    return tomli_w.dumps(redact(to_dict(config)))
