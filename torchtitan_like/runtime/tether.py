"""A rank's end of its line to our launcher: heartbeats and news go up, and a spare's turn comes down. No torch."""

import atexit
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from pydantic import BaseModel

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

LINE = "TORCHTITAN_LIKE_LINE"
"""The variable with the socket's descriptor and inode. A process that only inherited it has another file there."""
SPARE = "TORCHTITAN_LIKE_SPARE"
"""Set while this process is a spare: the rank of a restart that has not come yet."""

_outputs: dict[int, int] = {}  # Where standard output and error lead, while a spare is silent.


def describe(line: socket.socket) -> str:
    return f"{line.fileno()}:{os.fstat(line.fileno()).st_ino}"


@cache
def _line() -> socket.socket | None:
    with suppress(KeyError, OSError):
        descriptor, inode = map(int, os.environ[LINE].split(":"))
        if os.fstat(descriptor).st_ino == inode:
            return socket.socket(fileno=os.dup(descriptor))
    return None


def tell(**news: Any) -> None:
    """It never waits: a launcher that is suspended reads nothing."""
    if line := _line():
        with suppress(OSError):
            line.send((json.dumps(news) * bool(news) + "\n").encode(), socket.MSG_DONTWAIT)


@cache
def start_heartbeat(patience: float) -> None:
    def beat() -> None:
        while True:
            time.sleep(patience / 10)
            tell()

    if _line():
        tell(patience=patience)
        atexit.register(tell, is_leaving=True)  # Python ends its threads before the process has ended.
        threading.Thread(target=beat, name="heartbeat", daemon=True).start()


def is_spare() -> bool:
    return SPARE in os.environ


def wait_for_turn() -> None:
    """In a spare: until the launcher makes it a rank, and gives it the variables that lead to the others."""
    if is_spare():
        if (line := _line()) is None or not (variables := line.makefile("rb").readline()):
            os._exit(0)
        del os.environ[SPARE]
        os.environ.update(json.loads(variables))
        while _outputs:
            descriptor, original = _outputs.popitem()
            os.dup2(original, descriptor)
            os.close(original)


def kept_by_spares(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """What a spare has got from it, the rank gets again. Settings and plain values tell two calls apart."""
    kept: dict[str, Result] = {}

    @wraps(function)
    def remembering(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not (kept or is_spare()):
            return function(*args, **kwargs)
        key = repr([each for each in (*args, *kwargs.items()) if isinstance(each, BaseModel | str | int | tuple)])
        result = kept[key] if key in kept else function(*args, **kwargs)
        return kept.setdefault(key, result) if is_spare() else result

    return remembering


@contextmanager
def standing_by() -> Iterator[None]:
    """Around all that a rank does. A spare has nothing new to say, and if it fails, its turn is a cold start."""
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
