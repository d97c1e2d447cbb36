"""`run_record.json`: what a run is, and what it began with. Its dump folder and its checkpoint folder each hold it.

Every manifest has a copy too, so that a checkpoint that is copied alone still says which model it is.
"""

import datetime
import json
import secrets
from contextlib import suppress
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.store import Location

FILE_NAME = "run_record.json"
RUN_CONFIG = "config.toml"
VERSION = 1
RULES = 3
BASE_KEYS = ("initial_load_path", "initial_load_model_only", "initial_load_in_hf")
RETENTION_KEYS = ("keep_latest_k", "keep_every", "keep_best")


class RunRecord(BaseModel):
    """The record's fields. A new field needs a default that is right for the runs that lack it."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    version: int = VERSION
    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    migrated: bool = False
    """Whether a release without records began the run."""
    date: datetime.date = Field(default_factory=datetime.date.today)
    """The day of the first launch, which chat templates print."""
    model_class: str | None = None
    rules: int = RULES
    """The edition of the rules by which its text becomes tokens. A branch has its parent's."""
    base: dict[str, Any] = {}
    """The `initial_load_` settings of `[checkpoint]` that the run began with."""
    base_location: str | None = None
    """That `initial_load_path`, made independent of the working directory."""
    ancestor: str = ""
    """Where the weights first came from: a seed, or an imported model."""
    retention: dict[str, Any] = {}
    """The `keep_` settings of `[checkpoint]`, which say what is not deleted."""
    overruled: dict[str, Any] = {}
    """For each of those that a flag set: what the config file said instead."""
    # Of the latest launch:
    launch: str = ""
    launch_number: int = 0
    dump_folder: str = ""
    config: dict[str, Any] = {}
    config_file: str | None = None
    """The file in the dump folder to which it wrote that config."""

    @classmethod
    def read(cls, folder: Location) -> Self | None:
        file = folder / FILE_NAME
        if file.size() is None:
            return None
        try:
            return cls._parse(json.loads(file.read()), file)
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            raise ConfigError(f"{file} is not the record that a run wrote; move it away") from None

    @classmethod
    def in_manifest(cls, run: SavedState) -> Self | None:
        if run.record is None:
            return None
        return cls._parse(run.record | {"config": run.config}, f"the manifest of step {run.step}")

    def write(self, folder: Location) -> None:
        (folder / FILE_NAME).write(self.model_dump_json(indent=1).encode() + b"\n")

    def for_manifest(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"config", "config_file", "launch", "launch_number"})

    def with_(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)

    @classmethod
    def _parse(cls, fields: Any, source: object) -> Self:
        version = fields.get("version") if isinstance(fields, dict) and "id" in fields else None
        if isinstance(version, int) and version > VERSION:
            raise ConfigError(f"{source} has a record of version {version}, and this release reads {VERSION}; upgrade")
        with suppress(ValidationError):
            if version == VERSION:
                return cls.model_validate(fields)
        raise ConfigError(f"{source} is not the record that a run wrote; move it away")


def first_launch(dump_folder: Location) -> dict[str, Any]:
    """Read the provenance of a run's first launch. It is empty if the file is missing or torn."""
    file = dump_folder / "provenance" / "launch-1.json"
    with suppress(ValueError, TypeError):
        return dict(json.loads(file.read())) if file.size() else {}
    return {}


def class_name(model_cls: Any) -> str:
    """Name a model's class so that the name survives a move, and tells a built-in class from a user's."""
    model_cls = getattr(model_cls, "func", model_cls)
    name = getattr(model_cls, "__name__", type(model_cls).__name__)
    is_built_in = str(getattr(model_cls, "__module__", "")).startswith("torchtitan_like.")
    return f"the built-in {name}" if is_built_in else name
