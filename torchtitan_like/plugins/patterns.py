"""Choosing modules and parameters by name."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torchtitan_like.errors import did_you_mean


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern is a run of whole levels of the name: `wq`, `layers.0` or `layers.*.attention`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def role(name: str) -> str:
    """A name with `*` for its numbers, which it then shares with its like in other layers."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def no_match(pattern: str, names: Iterable[str], kind: str) -> str:
    roles = list(dict.fromkeys(map(role, names)))
    hint = did_you_mean(pattern, {level for name in roles for level in name.split(".")} - {pattern, "*"})
    return f"has {pattern!r:.200}, which matches no {kind}; the model has {', '.join(roles[:20]) or 'none'}{hint}"
