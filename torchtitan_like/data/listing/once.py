"""Asking the network once for a whole launch, and doing without it afterwards. Ranks agree through the cache alone."""

import json
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from torchtitan_like.console import notice
from torchtitan_like.data.cache import digest, wait_until
from torchtitan_like.errors import RunError
from torchtitan_like.runtime import world
from torchtitan_like.runtime.cache import make_cache_folder, write_atomically

VERSION = 1
PATIENCE_SECONDS = 10.0
"""How much longer than usual a server may take, when there is an earlier answer to go on with."""


def last_answer(cache: Path, key: Any) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, AttributeError):
        record = json.loads(_path(cache, key).read_text())
        return record if record.keys() >= {"value", "asked", "seconds", "date"} else None
    return None


def _path(cache: Path, key: Any) -> Path:
    return cache / "remote" / f"{digest(VERSION, key)}.json"


def once_per_launch(
    cache: Path,
    what: str,
    key: Any,
    ask: Callable[[bool], Any],
    is_usable: Callable[[Any], bool] = lambda _: True,
    source: str = "",
) -> Any:
    """Call `ask(retry)` on one rank, and return its JSON value on all. On a `RunError`, reuse an earlier one.

    The answer is kept as private as the URL `source` is.
    """
    # An answer from after this rank began was fetched by another of its launch.
    began = psutil.Process().create_time() if world.size() > 1 else math.inf
    path = _path(cache, key)
    with suppress(OSError):
        make_cache_folder(path.parent)
    with ExitStack() as held:

        def is_answered_or_our_turn() -> bool:
            if not _is_since(last_answer(cache, key), began):
                try:
                    held.enter_context(FileLock(path.with_suffix(".lock")).acquire(blocking=False))
                except Timeout:
                    return False
                except OSError:  # A cache that is only read.
                    pass
            return True

        wait_until(is_answered_or_our_turn)
        record = last_answer(cache, key)
        earlier = record if record and is_usable(record["value"]) else None
        if _is_since(record, began):  # It is of no use on a host that lacks the files it names.
            return earlier["value"] if earlier else ask(True)
        record = _asked(what, ask, earlier) | {"asked": time.time()}
        with suppress(OSError):
            write_atomically(path, json.dumps(record).encode(), [source] if source else [])
        return record["value"]


def _is_since(record: dict[str, Any] | None, moment: float) -> bool:
    return record is not None and record["asked"] >= moment


def _asked(what: str, ask: Callable[[bool], Any], earlier: dict[str, Any] | None) -> dict[str, Any]:
    start = time.monotonic()
    try:
        value = _within(PATIENCE_SECONDS + 3 * earlier["seconds"], lambda: ask(False)) if earlier else ask(True)
    except RunError as error:
        if not earlier:
            raise
        notice(f"Going on with {what} as of {earlier['date']}: {error}.")
        return earlier
    return {"version": VERSION, "value": value, "seconds": time.monotonic() - start, "date": time.ctime()}


def _within(seconds: float, work: Callable[[], Any]) -> Any:
    """Do some work in a daemon thread, and give up on it after so many seconds.

    Behind a firewall that drops packets, clients wait for minutes. A pool's thread would hold up the exit too.
    """
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return result.result(seconds)
    except TimeoutError:
        raise RunError(f"no answer came in {seconds:.0f} s") from None
