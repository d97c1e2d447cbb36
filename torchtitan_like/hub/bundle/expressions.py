"""Model args as Python source that builds them again."""

import dataclasses
import enum
import functools
import json
import math
import sys
from collections.abc import Mapping
from typing import Any

import torch

from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.bundle.sources import Sources
from torchtitan_like.hub.bundle.syntax import Symbol

_WIDTH = 88


class Expressions:
    """Writes values as source, and has `sources` take the classes and functions that they name."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.used: set[Symbol] = set()

    def symbol(self, module: str, name: str = "") -> str:
        symbol = self.sources.refer(Symbol(module, name))
        self.used.add(symbol)
        return self.sources.names[symbol]

    def name_of(self, thing: Any) -> str:
        """A class or a function, by the name under which its module holds it."""
        module = getattr(thing, "__module__", None) or ""
        top, dot, rest = getattr(thing, "__qualname__", "<").partition(".")
        if not hasattr(sys.modules.get(module), top) or "<" in rest:
            for library in (torch, torch.nn.functional):  # Their compiled functions name no module that has them.
                if getattr(library, name := getattr(thing, "__name__", ""), None) is thing:
                    return self.symbol(library.__name__, name)
            raise ConfigError(f"cannot write {thing!r} as source; use a class or function from the top of a file")
        return thing.__name__ if module == "builtins" else self.symbol(module, top) + dot + rest

    def write(self, value: Any, indent: int = 0) -> str:
        """`indent` is that of the line on which the expression starts."""
        inner = functools.partial(self.write, indent=indent + 4)
        if isinstance(value, enum.Enum):
            return f"{self.name_of(type(value))}.{value.name}"
        if isinstance(value, str):
            return json.dumps(value, ensure_ascii=False)
        if value is None or isinstance(value, int | float):
            return repr(value).replace("e+", "e") if math.isfinite(value or 0) else f'float("{value}")'
        if isinstance(value, torch.dtype):
            return f"{self.symbol('torch')}.{str(value).removeprefix('torch.')}"
        if isinstance(value, Mapping):
            return bracketed("{}", [f"{inner(key)}: {inner(item)}" for key, item in value.items()], indent)
        if type(value) in (list, tuple):
            return bracketed("[]" if isinstance(value, list) else "(,)", list(map(inner, value)), indent)
        if isinstance(value, functools.partial):
            arguments = [*map(inner, (value.func, *value.args)), *self._keywords(value.keywords, indent)]
            return self.symbol("functools", "partial") + bracketed("()", arguments, indent)
        if hasattr(value, "__qualname__") or (fields := fields_in(value)) is None:
            return self.name_of(value)
        if dataclasses.is_dataclass(value):
            for field in dataclasses.fields(value):
                if not field.init or repr(fields[field.name]) == repr(field.default):
                    del fields[field.name]
        return self.name_of(type(value)) + bracketed("()", self._keywords(fields, indent), indent)

    def _keywords(self, fields: Mapping[str, Any], indent: int) -> list[str]:
        return [f"{name}={self.write(value, indent + 4)}" for name, value in fields.items()]


def fields_in(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass or a plain object; None for any other value."""
    if isinstance(value, enum.Enum | functools.partial | torch.Tensor) or hasattr(value, "__qualname__"):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(vars(value)) if hasattr(value, "__dict__") else None


def bracketed(brackets: str, items: list[str], indent: int) -> str:
    """On one line if that is short, or else one item to a line, which a formatter then leaves as it is."""
    line = ", ".join(items) + "," * ("," in brackets and len(items) == 1)
    if "\n" not in line and indent + len(line) <= _WIDTH // 2:
        return brackets[0] + line + brackets[-1]
    return brackets[0] + "".join(f"\n{' ' * indent}    {item}," for item in items) + f"\n{' ' * indent}{brackets[-1]}"
