"""The schema as a flat list of dotted keys, for help, overrides and error messages."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from torchtitan_like.config.section import alternatives
from torchtitan_like.errors import ConfigError, did_you_mean


def table_of(annotation: Any) -> type[BaseModel] | None:
    """Return the section class that an annotation holds, alone or as a list."""
    for kind in alternatives(annotation):
        if get_origin(kind) is list:
            return table_of(get_args(kind)[0])
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            return kind
    return None


def is_a(annotation: Any, container: type) -> bool:
    return any(container in (kind, get_origin(kind)) for kind in alternatives(annotation))


def all_keys(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every setting with its dotted key. The keys of a list's tables have `N` for the index."""
    for name, field in schema.model_fields.items():
        table, is_list = table_of(field.annotation), is_a(field.annotation, list)
        if table is None or is_list:
            yield prefix + name, field
        if table is not None:
            yield from all_keys(table, f"{prefix}{name}.N." if is_list else f"{prefix}{name}.")


def annotation_of(schema: type[BaseModel], path: Sequence[str]) -> Any:
    """Return the type of the setting at `path`, which is `Any` inside a free table such as `model.args`."""
    annotation: Any = schema
    for part in path:
        table = table_of(annotation)
        if annotation is Any or is_a(annotation, dict):
            return Any
        if is_a(annotation, list) and part.isdecimal():
            annotation = next(get_args(kind)[0] for kind in alternatives(annotation) if get_origin(kind) is list)
        elif table is not None and not is_a(annotation, list) and part in table.model_fields:
            annotation = table.model_fields[part].annotation
        else:
            raise ConfigError(unknown_key(schema, path))
    return annotation


def unknown_key(schema: type[BaseModel], path: Sequence[str]) -> str:
    key = ".".join(path)
    known = [name for name, _ in all_keys(schema)]
    # A right name under the wrong section is a likelier slip than a near spelling.
    moved = [name for name in known if name.rpartition(".")[2] == path[-1].lower()]
    hint = did_you_mean(key, moved) or (f"; did you mean {moved[0]}?" if moved else "")
    hint = hint or did_you_mean(key, [*known, *schema.model_fields])
    return f"{key[:200]} is not a setting{hint or '; `torchtitan-like train --help` lists them all'}"


def type_name(annotation: Any) -> str:
    names = []
    for kind in alternatives(annotation):
        if get_origin(kind) is Literal:
            names += [str(choice) for choice in get_args(kind)]
        elif get_origin(kind) is list:
            names.append(f"list of {type_name(get_args(kind)[0])}")
        elif is_a(kind, dict) or table_of(kind):
            names.append("table")
        elif kind is not type(None):
            names.append(getattr(kind, "__name__", str(kind)))
    return "|".join(names)
