"""The base of every config section: strict types that still read values the way people type them."""

import math
import os
import re
from collections.abc import Iterable
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, field_validator

THEIR_KEYS = "_their_keys"
"""The attribute that holds torchtitan's names for a section's settings. `ported.show_their_keys` fills it."""


def _expand(path: str) -> str:
    if not path.strip() or "\0" in path:
        raise ValueError("give a path that is not empty and has no NUL character")
    return os.path.expanduser(path)


UserPath = Annotated[str, AfterValidator(_expand)]
"""A path or URL, with `~` expanded."""


def alternatives(annotation: Any) -> list[Any]:
    """List the plain types that an annotation admits, with unions and `Annotated` taken apart."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [plain for member in get_args(annotation) for plain in alternatives(member)]
    return [annotation]


def choices(annotation: Any) -> list[Any]:
    """List the values of an annotation's `Literal`s."""
    return [value for kind in alternatives(annotation) if get_origin(kind) is Literal for value in get_args(kind)]


def as_meant(value: Any, annotation: Any) -> Any:
    """Read `1e4` as an integer and `adamw` as `AdamW`. Anything else is left to strict validation."""
    kinds = alternatives(annotation)
    if isinstance(value, float) and value.is_integer() and int in kinds and float not in kinds:
        return int(value)
    if isinstance(value, str):
        return next((choice for choice in choices(annotation) if str(choice).lower() == value.lower()), value)
    if isinstance(value, list):
        for kind in kinds:
            if get_origin(kind) is list:
                return [as_meant(item, get_args(kind)[0]) for item in value]
    return value


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return a table's or a list's entries with their keys. Any other value has none."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def _require_storable(value: Any, path: tuple[Any, ...] = ()) -> None:
    """Refuse what a checkpoint's JSON cannot hold, also in free tables such as `model.args`."""
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):  # How Python keeps bytes that are not UTF-8.
        raise ValueError("it must be UTF-8 text; check the terminal's encoding")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{'.'.join(map(str, path))} = {value}: it must be a finite number")
    for key, item in children(value):
        _require_storable(item, (*path, key))


def require_rising(name: str, changes: list[Any]) -> None:
    """Refuse a schedule whose entries are not in the order of their steps."""
    if (steps := [change.step for change in changes]) != sorted(set(steps)):
        raise ValueError(f"{name} has the steps {steps}; list each once, in rising order")


class Section(BaseModel):
    """A table of settings. Each is declared once: its type, its default, and its meaning as the docstring below it.

    TOML has no null, so a setting that admits None has None as its default.
    """

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        validate_assignment=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        protected_namespaces=(),
    )

    if not TYPE_CHECKING:  # A type checker is to know only the fields.

        def __getattr__(self, name: str) -> Any:
            """Let a ported builder read a setting under torchtitan's name for it."""
            aliases = vars(self).get(THEIR_KEYS, {})
            return aliases[name] if name in aliases else super().__getattr__(name)

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        return as_meant(value, cls.model_fields[info.field_name or ""].annotation)

    @field_validator("*")
    @classmethod
    def _storable(cls, value: Any) -> Any:
        _require_storable(value)
        return value
