"""What a job tells its user: once per job, on standard error."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress

from torchtitan_like.redact import redact


def is_speaker() -> bool:
    """Whether this rank prints: rank 0, or those that LOG_RANK lists, comma separated."""
    return os.environ.get("RANK", "0") in (os.environ.get("LOG_RANK") or "0").replace(" ", "").split(",")


def notice(text: str) -> None:
    if is_speaker():
        with suppress(OSError):  # A full disk or a closed pipe must not end the job.
            print(redact(text), file=sys.stderr, flush=True)


class Dispensable:
    """Around work that a run can do without, such as a log. Its first failure is announced, and none is raised."""

    def __init__(self, what: str) -> None:
        self.what, self.has_failed = what, False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.report(error)
        return isinstance(error, Exception)

    def report(self, error: Exception) -> None:
        if not self.has_failed:
            cause = str(error) if isinstance(error, OSError | RuntimeError) else repr(error)
            notice(f"{self.what} failed: {cause}. The run goes on.")
        self.has_failed = True


@contextmanager
def quiet() -> Iterator[None]:
    """For work that is done a second time, or only as a trial."""
    with redirect_stderr(io.StringIO()):
        yield


def printable(text: str, keep: str = "\n\t") -> str:
    """Text from a corpus or a model can hold any character, and must not steer the terminal."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)
