"""A spare is a process that the launcher starts ahead of a restart, to become a rank then. No torch is imported."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

from pydantic import BaseModel

from torchtitan_like.runtime.heartbeat import launcher_connection

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

VARIABLE = "TORCHTITAN_LIKE_SPARE"
"""This variable is set while the process is a spare."""

_outputs: dict[int, int] = {}  # Copies of standard output and error, while a spare is silenced.


def is_spare() -> bool:
    return VARIABLE in os.environ


def wait_for_turn() -> None:
    """Block a spare until the launcher makes it a rank, and sends the variables that lead to the other ranks."""
    if not is_spare():
        return
    connection = launcher_connection()
    variables = connection and connection.makefile("rb").readline()
    if not variables:
        os._exit(0)
    del os.environ[VARIABLE]
    os.environ.update(json.loads(variables))
    while _outputs:
        descriptor, original = _outputs.popitem()
        os.dup2(original, descriptor)
        os.close(original)


def cached_in_spares(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Cache a spare's results for when it becomes a rank. Only settings and plain values make up the cache's key."""
    results: dict[str, Result] = {}

    @wraps(function)
    def cached(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not (results or is_spare()):
            return function(*args, **kwargs)
        key = repr([each for each in (*args, *kwargs.items()) if isinstance(each, BaseModel | str | int | tuple)])
        result = results[key] if key in results else function(*args, **kwargs)
        if is_spare():
            results[key] = result
        return result

    return cached


@contextmanager
def silent_while_spare() -> Iterator[None]:
    """Wrap all that a rank does. A spare prints nothing, and if it fails early, it starts over when its turn comes."""
    if is_spare():
        with open(os.devnull, "w") as nowhere:
            for descriptor in (1, 2):
                _outputs[descriptor] = os.dup(descriptor)
                os.dup2(nowhere.fileno(), descriptor)
    try:
        yield
    finally:
        if is_spare():
            wait_for_turn()
            os.execv(sys.executable, sys.orig_argv)
