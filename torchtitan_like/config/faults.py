"""`[faults]` and `[comm]`."""

from pydantic import PositiveFloat

from torchtitan_like.config.section import Section


class Faults(Section):
    """What to do about bad steps."""


class Comm(Section):
    """How ranks wait for each other."""

    init_timeout_seconds: PositiveFloat = 600
    """How long a rank waits for the others."""
