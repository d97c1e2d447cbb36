"""Sections and keys that outside code adds to the schema, through `job.custom_config_module`."""

import dataclasses
import typing
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, PydanticUserError, TypeAdapter, create_model
from pydantic.fields import FieldInfo

from torchtitan_like.config.imports import import_source
from torchtitan_like.config.schema import JobConfig
from torchtitan_like.config.section import Section
from torchtitan_like.errors import ConfigError

KEY = "job.custom_config_module"
Fields = Mapping[str, Any]
"""Name to a (type, default) pair, or to the `Fields` of a table. A default of `...` means that there is none."""

_OWN_KEY: Fields = {"job": {"custom_config_module": (str, "")}}


@cache
def schema_of(module: str) -> type[JobConfig]:
    """Return `JobConfig` extended by the fields of the dataclass of that name in a module or .py file."""
    custom = getattr(import_source(module, KEY), "JobConfig", None)
    if not (isinstance(custom, type) and dataclasses.is_dataclass(custom)):
        raise ConfigError(f"{KEY}: {module} needs a dataclass named JobConfig, with a field for each section")
    try:
        return extend(extend(JobConfig, _OWN_KEY), _fields_of(custom))
    except (PydanticUserError, NameError) as error:
        raise ConfigError(f"{KEY}: {module} has a field that TOML cannot set: {str(error).splitlines()[0]}") from None


def untyped_schema(raw: Mapping[str, Any]) -> type[JobConfig]:
    """Return `JobConfig` extended by any further keys of the tables, to read a run without running its code."""
    return extend(JobConfig, _unknown(JobConfig, raw))


def extend(base: Any, fields: Fields) -> Any:
    """Subclass a section with more keys. A key that it already has keeps its type and takes the new default."""
    added: dict[str, Any] = {}
    for name, field in fields.items():
        known = base.model_fields.get(name)
        if known and isinstance(field, Mapping) != _is_section(known.annotation):
            raise ConfigError(f"{KEY}: {name} is built in, and cannot change between a table and a value")
        if isinstance(field, Mapping):
            section = extend(known.annotation if known else Section, field)
            added[name] = (section, Field(default_factory=dict, validate_default=True))
        elif known is None:
            added[name] = (Annotated[field[0], BeforeValidator(partial(_as_typed, field[0]))], field[1])
        elif field[1] is not ...:
            added[name] = (known.rebuild_annotation(), FieldInfo(default=field[1], description=known.description))
    return create_model(base.__name__, __base__=base, **added)


def _as_typed(kind: Any, value: Any) -> Any:
    """Convert a TOML value to a tuple, a path or an enum, which strict validation would insist on."""
    with suppress(ValueError):
        return value if isinstance(value, bool) else TypeAdapter(kind).validate_python(value)
    return value


def _fields_of(cls: type) -> Fields:
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(cls):
        kind, default = _declared(cls, field)
        is_table = dataclasses.is_dataclass(kind) and isinstance(kind, type)
        fields[field.name] = _with_defaults(_fields_of(kind), default) if is_table else (kind, default)
    return fields


def _declared(cls: type, field: dataclasses.Field[Any]) -> tuple[Any, Any]:
    """Return a field's type and default. In a subclass of our `JobConfig`, only pydantic still has the default."""
    if issubclass(cls, BaseModel):
        own = cls.model_fields[field.name]
        return own.annotation, ... if own.is_required() else own.get_default(call_default_factory=True)
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return typing.get_type_hints(cls)[field.name], ... if default is dataclasses.MISSING else default


def _with_defaults(fields: Fields, instance: Any) -> Fields:
    """Take the defaults from a section's default instance, which may differ from those of its class."""
    return {
        name: _with_defaults(field, getattr(instance, name, None))
        if isinstance(field, Mapping)
        else (field[0], getattr(instance, name, field[1]))
        for name, field in fields.items()
    }


def _unknown(section: Any, raw: Mapping[str, Any]) -> Fields:
    fields: dict[str, Any] = {}
    for name, value in raw.items():
        known = section.model_fields.get(name)
        if isinstance(value, Mapping) and (known is None or _is_section(known.annotation)):
            if inside := _unknown(known.annotation if known else Section, value):
                fields[name] = inside
        elif known is None and not name.startswith("_"):
            fields[name] = (Any, None)
    return fields


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)
