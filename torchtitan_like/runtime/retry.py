"""Waiting out an outage of a store or a server."""

import errno
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from json import JSONDecodeError
from typing import TYPE_CHECKING, Any, TypeVar

from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, RunError

if TYPE_CHECKING:
    from tenacity import RetryCallState

Result = TypeVar("Result")
VARIABLE = "TORCHTITAN_LIKE_RETRY_SECONDS"
DEFAULT_SECONDS = 300
_LONGEST_PAUSE = 8
_RATE_LIMIT_FACTOR = 12  # A server that says when to come back is not away, and is waited for so much longer.
_MISTAKES = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
_BUGS = (TypeError, ImportError, NotImplementedError)


class RetryBudget:
    """Limits how long an outage is waited out. It counts from the first failure, so many requests share one wait."""

    def __init__(self, at_most: float = math.inf) -> None:
        self.at_most = at_most
        """Seconds, where that is less than the environment allows."""
        self.failing_since: float | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Use this budget for the requests that this thread makes in the block."""
        token = _budget.set(self)
        try:
            yield
        finally:
            _budget.reset(token)

    def has_run_out(self, state: "RetryCallState") -> bool:
        self.failing_since = self.failing_since or time.monotonic()
        limit = min(self.at_most, _configured_seconds())
        factor = _RATE_LIMIT_FACTOR if _asked_pause(_error_of(state)) else 1
        return time.monotonic() - self.failing_since >= factor * limit


_budget: ContextVar[RetryBudget | None] = ContextVar("retry_budget", default=None)


def with_retries(attempt: Callable[[], Result]) -> Result:
    """Repeat `attempt` with growing pauses while its error is transient. The last error is raised."""
    import tenacity  # Only a run with a URL needs it.

    budget = _budget.get() or RetryBudget()
    growing = tenacity.wait_exponential(0.2, _LONGEST_PAUSE) + tenacity.wait_random(0, 0.1)

    def announce(state: "RetryCallState") -> None:
        if state.attempt_number % 10 == 1:
            notice(f"{first_line(_error_of(state))}; trying again.")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=lambda state: _asked_pause(_error_of(state)) or growing(state),
        stop=budget.has_run_out,
        before_sleep=announce,
        reraise=True,
    )
    with budget.applied():
        result = retrying(attempt)
    budget.failing_since = None
    return result


def is_transient(error: BaseException) -> bool:
    """Tell an outage from a wrong address, missing access or a bug. Unknown errors count as outages."""
    if isinstance(error, RunError):
        return error.__cause__ is not None and is_transient(error.__cause__)
    if not isinstance(error, Exception) or isinstance(error, (*_MISTAKES, *_BUGS)):
        return False
    if isinstance(error, ValueError):
        return isinstance(error, JSONDecodeError)  # Such as a proxy's error page.
    if status_of(error) in (400, 401, 403, 404):
        return False
    is_refusal = getattr(error, "errno", None) in (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS)
    return not is_refusal and not re.search("Credentials|Validation|OfflineMode", type(error).__name__)


def status_of(error: BaseException | None) -> int | None:
    """Return the HTTP status behind an error of any of the clients."""
    return getattr(getattr(error, "response", None), "status_code", getattr(error, "status", None))


def first_line(error: BaseException) -> str:
    return str(error).strip().split("\n")[0] or type(error).__name__


def _configured_seconds() -> float:
    text = os.environ.get(VARIABLE) or str(DEFAULT_SECONDS)
    if not re.fullmatch(r"\d+(\.\d*)?", text.strip()):
        raise ConfigError(f"{VARIABLE}={text[:50]} is not a number of seconds")
    return float(text)


def _error_of(state: "RetryCallState") -> Any:
    return state.outcome and state.outcome.exception()


def _asked_pause(error: BaseException | None) -> float:
    """Return the seconds that a server asks for, in `RateLimit: "api";r=0;t=300` or `Retry-After: 300`."""
    while error is not None and status_of(error) not in (429, 503):
        error = error.__cause__
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    limit = re.search(r"\br=0\s*;\s*t=(\d{1,4})\b", headers.get("RateLimit", ""))
    found = limit or re.fullmatch(r"(\d{1,4})", headers.get("Retry-After", ""))
    return int(found[1]) + 0.5 if found else 0
