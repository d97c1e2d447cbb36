"""What a job tells its user: once per job, on standard error."""

import os
import sys


def is_speaker() -> bool:
    """Whether this rank prints: rank 0, or those that LOG_RANK lists, comma separated."""
    return os.environ.get("RANK", "0") in (os.environ.get("LOG_RANK") or "0").replace(" ", "").split(",")


def notice(text: str) -> None:
    if is_speaker():
        print(text, file=sys.stderr, flush=True)
