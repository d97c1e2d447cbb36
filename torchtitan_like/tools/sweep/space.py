"""The values that each parameter may take."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import PositiveFloat, ValidationError, model_validator

from torchtitan_like.config.load import explain
from torchtitan_like.config.section import Section
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.redact import redact

FORMS = "a list of choices, or { low = ..., high = ... } with an optional log = true or step"
TABLE_KEYS = ("low", "high", "log", "step", "integer", "choices")


class Range(Section):
    """The numbers from `low` to `high`, both included."""

    low: float
    high: float
    log: bool = False
    step: PositiveFloat | None = None
    integer: bool

    @model_validator(mode="after")
    def _check(self) -> Self:
        numbers = (self.low, self.high, self.step or 1.0)
        faults = {
            f"low = {self.low:g} must be below high = {self.high:g}": self.low >= self.high,
            "a log range needs low above 0": self.log and self.low <= 0,
            "a range has log or step, not both": self.log and self.step is not None,
            "it takes integers, so low, high and step must be whole": self.integer
            and not all(float(number).is_integer() and abs(number) <= 2**53 for number in numbers),
        }
        for message, is_fault in faults.items():
            if is_fault:
                raise ValueError(message)
        steps = (self.high - self.low) / (self.step or 1)
        if not math.isfinite(steps) or (self.step and not math.isclose(steps, round(steps))):
            raise ValueError(f"steps of {self.step or 1:g} from {self.low:g} do not end at {self.high:g}")
        return self

    def size(self) -> int | None:
        """How many values there are, or None for a continuous range."""
        return round((self.high - self.low) / (self.step or 1)) + 1 if self.step or self.integer else None

    def at(self, index: int) -> Any:
        value = self.low + index * (self.step or 1)
        return int(value) if self.integer else min(float(f"{value:.15g}"), self.high)

    def probes(self) -> list[Any]:
        """Values worth checking: both ends, and one inside, which shows up a rule such as `a multiple of 8`."""
        if size := self.size():
            return list(dict.fromkeys(map(self.at, (0, size - 1, 1))))
        return [self.low, self.high, self.low + (self.high - self.low) / math.pi]


@dataclass(frozen=True)
class Choices:
    values: list[Any]

    def size(self) -> int:
        return len(self.values)

    def at(self, index: int) -> Any:
        return self.values[index]

    def probes(self) -> list[Any]:
        return self.values

    def labels(self) -> list[Any]:
        """The choices as Optuna can store them: plain values, no two of them equal (as 1 and True are)."""
        is_plain = all(isinstance(value, str | int | float | None) for value in self.values)
        return self.values if is_plain and len(set(self.values)) == self.size() else list(map(json.dumps, self.values))

    def without_secrets(self, name: str) -> "Choices":
        """The choices as they may be stored or shown. Those that then look alike get their place in the list."""
        hidden = redact(self.values, name)
        texts = [json.dumps(value) for value in hidden]
        counts = Counter(texts)
        for index, text in enumerate(texts):
            if counts[text] > 1:
                hidden[index] = f"{hidden[index]} (choice {index + 1})"
        return Choices(hidden)


Dimension = Range | Choices
Space = dict[str, Dimension]


def parse_dimension(name: str, given: Any, integer: bool | None = None) -> Dimension:
    """`integer` is what a setting's type says. Without it, a range is of integers when its numbers are."""
    if isinstance(given, range) and len(given) > 1:
        given = {"low": min(given[0], given[-1]), "high": max(given[0], given[-1]), "step": abs(given.step)}
    if isinstance(given, tuple) and len(given) == 2 and all(type(item) in (int, float) for item in given):
        raise ConfigError(f"space {name!r}: {given} could be a range or two choices; write {FORMS}")
    if isinstance(given, list | tuple | range):
        return _parse_choices(name, given)
    if not isinstance(given, Mapping):
        raise ConfigError(f"space {name!r} = {repr(redact(given, name))[:100]}: write {FORMS}")
    for key in given:
        if key not in TABLE_KEYS:
            hint = did_you_mean(str(key), TABLE_KEYS) or f"; write {FORMS}"
            raise ConfigError(f"space {name!r}: a range has no {key!r}{hint}")
    if "choices" in given:
        if len(given) > 1 or not isinstance(given["choices"], list | tuple):
            raise ConfigError(f"space {name!r}: choices is a list, and stands alone")
        return _parse_choices(name, given["choices"])
    if integer is None:
        integer = all(isinstance(given.get(key, 1), int) for key in ("low", "high", "step"))
    try:
        return Range.model_validate({"integer": integer, **given})
    except ValidationError as error:
        raise ConfigError(f"space {name!r}: {explain(Range, error)}") from None


def _parse_choices(name: str, given: Any) -> Choices:
    try:
        texts = [json.dumps(value, allow_nan=False) for value in given]
    except (TypeError, ValueError) as error:
        raise ConfigError(f"space {name!r}: choices are numbers, text, booleans, lists or tables ({error})") from None
    if not texts or len(set(texts)) < len(texts):
        raise ConfigError(f"space {name!r}: list at least one choice, and each choice once")
    return Choices(list(given))


def describe(space: Space) -> dict[str, Any]:
    """The space as JSON values."""
    return {name: axis.values if isinstance(axis, Choices) else axis.model_dump() for name, axis in space.items()}


def without_secrets(space: Space) -> Space:
    return {name: axis.without_secrets(name) if isinstance(axis, Choices) else axis for name, axis in space.items()}


def grid_size(space: Space) -> int:
    total = 1
    for name, dimension in space.items():
        if (size := dimension.size()) is None:
            raise ConfigError(f'space {name!r}: sampler = "grid" needs a list of choices, or a range with a step')
        total *= size
    return total


def grid_point(space: Space, number: int) -> dict[str, int]:
    """The index along each dimension of a grid's trial. The last name in the alphabet varies fastest."""
    indices = {}
    for name in sorted(space, reverse=True):
        number, indices[name] = divmod(number, space[name].size() or 1)
    return indices
