"""Moved to `torchtitan_like.redact`."""

from torchtitan_like.redact import redact as redact
