"""A flavor's fields, whether it is a dataclass, a mapping or a plain object."""

import copy
import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from torchtitan_like.config.keys import type_name
from torchtitan_like.config.section import alternatives, as_meant
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.model.contract import offered


def fields_of(args: Any) -> dict[str, Any]:
    if isinstance(args, Mapping):
        return dict(args)
    if dataclasses.is_dataclass(args):
        return {field.name: getattr(args, field.name) for field in dataclasses.fields(args) if field.init}
    return {name: value for name, value in getattr(args, "__dict__", {}).items() if not name.startswith("_")}


def narrowed(args: Any) -> dict[str, int]:
    """The changes that leave a model few features, and all of its blocks."""
    limits = {"dim": 32, "n_heads": 2, "n_kv_heads": 2, "head_dim": 16, "ffn_dim": 32, "vocab_size": 64}
    limits, fields = limits | offered(args, "laptop_limits", {}), fields_of(args)
    is_wide = (name for name, most in limits.items() if isinstance(fields.get(name), int) and fields[name] > most)
    return {name: limits[name] for name in is_wide if "layers" not in name}


def override(args: Any, values: Mapping[str, Any], prefix: str) -> Any:
    """A copy of a dataclass, a mapping or a plain object, with some fields changed and checked against their types."""
    current = fields_of(args)
    try:
        hints = typing.get_type_hints(type(args))
    except NameError:  # Annotations that name what only a type checker imports.
        hints = {}
    changes = {}
    for name, value in values.items():
        if name not in current:
            hint = did_you_mean(name, current) or f"; it has {', '.join(current)}"
            raise ConfigError(f"{prefix}.{name} is not a field of this model{hint}")
        kind = hints.get(name, Any if current[name] is None else type(current[name]))
        changes[name] = _checked(value, current[name], kind, f"{prefix}.{name}")
    args = copy.deepcopy(args)
    if isinstance(args, Mapping):
        return {**args, **changes}
    if dataclasses.is_dataclass(args) and not isinstance(args, type):
        try:
            return dataclasses.replace(args, **changes)
        except ValueError as error:
            raise ConfigError(f"{prefix}: {error}") from None
    vars(args).update(changes)
    return args


def _checked(value: Any, current: Any, kind: Any, key: str) -> Any:
    kinds = alternatives(kind)
    if type(None) in kinds and (value is None or str(value).lower() == "none"):
        return None
    if (classes := list(filter(dataclasses.is_dataclass, kinds))) and isinstance(value, Mapping):
        return override(_table_to_change(value, current, classes, key), value, key)
    refusal = ConfigError(f"{key} = {value!r}: expected {type_name(kind)}")
    if isinstance(value, bool) and bool not in kinds and kind is not Any:
        raise refusal
    if kind is torch.dtype and isinstance(getattr(torch, str(value), None), torch.dtype):
        return getattr(torch, value)
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))
        return adapter.validate_python(as_meant(value, kind))
    except (ValidationError, PydanticUserError):
        raise refusal from None


def _table_to_change(values: Mapping[str, Any], current: Any, classes: list[Any], key: str) -> Any:
    """Returns the present table, or a new one of the first class. A `rope_type` may ask for another class."""
    rules = {cls.rope_type: cls for cls in classes if hasattr(cls, "rope_type")}
    if len(rules) < 2 or "rope_type" not in values:
        return classes[0]() if current is None else current
    if (cls := rules.get(str(values["rope_type"]).lower())) is None:
        raise ConfigError(f"{key}.rope_type = {values['rope_type']!r}: expected {'|'.join(rules)}")
    return current if isinstance(current, cls) else cls()
