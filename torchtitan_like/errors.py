"""Errors that are shown as one message, without a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable


class ConfigError(ValueError):
    """Bad config or input (exit status 2). The message names the key, or the file and line, and the fix."""


class RunError(RuntimeError):
    """A run that cannot go on for a reason we can state (exit status 1)."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """`; did you mean X?` for the nearest known name, or nothing when none is near."""
    by_spelling = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_spelling, n=1, cutoff=0.6)
    return f"; did you mean {by_spelling[nearest[0]]}?" if nearest else ""


def require_extra(module: str, extra: str, needed_by: str) -> None:
    """Refuse, with the install command, when an optional dependency is missing."""
    if importlib.util.find_spec(module) is None:
        raise ConfigError(f"{needed_by} needs {module}; install it with: pip install '.[{extra}]' in the checkout")
