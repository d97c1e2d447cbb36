"""Sparing the Hugging Face hub's rate limit, and telling its overload from a mistake."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

from filelock import FileLock

from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.runtime.cache import cache_root, make_cache_folder
from torchtitan_like.runtime.retry import first_line, status_of, with_retries

Result = TypeVar("Result")


class HubBusy(RunError):
    """The hub answers, but is overloaded or limits our rate. That is no mistake in the config: a restart may help."""


def cached_or_fetched(load: Callable[[], Result]) -> Result:
    """Call `load`, which reads through `datasets`, offline first. If that fails, one rank asks the hub."""
    with suppress(Exception):
        return _offline(load)
    with ExitStack() as locks:
        with suppress(OSError):  # A cache that is only read.
            make_cache_folder(cache_root() / "remote")
            locks.enter_context(FileLock(cache_root() / "remote" / f"datasets-{os.geteuid()}.lock"))
        with suppress(Exception):
            return _offline(load)
        return with_retries(lambda: _online(load))


def _offline(load: Callable[[], Result]) -> Result:
    """Call `load` with the hub switched off. Otherwise `datasets` would ask whether its cached files have changed."""
    import datasets
    from huggingface_hub import constants

    before = constants.HF_HUB_OFFLINE, datasets.config.HF_HUB_OFFLINE, datasets.logging.get_verbosity()
    constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True
    datasets.logging.set_verbosity_error()
    try:
        return load()
    finally:
        constants.HF_HUB_OFFLINE, datasets.config.HF_HUB_OFFLINE = before[:2]
        datasets.logging.set_verbosity(before[2])


def _online(load: Callable[[], Result]) -> Result:
    try:
        return load()
    except ConfigError:
        raise
    except Exception as error:
        raise_if_busy(error, "a task's data")
        raise_if_busy(error.__cause__, "a task's data")
        raise RunError(f"lm-eval could not read a task's data: {first_line(error)}") from None


def raise_if_busy(error: BaseException | None, what: str) -> None:
    if error and ((status := status_of(error) or 0) == 429 or status >= 500):
        raise HubBusy(f"the hub did not give {what}: {first_line(error)}") from error
