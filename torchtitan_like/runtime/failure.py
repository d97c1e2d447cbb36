"""One failure, one message: of all the ranks that fail, the first to reach the job's store speaks for the job."""

import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn, Self

import torch.distributed as dist

from torchtitan_like.config.faults import LAUNCHER_REPORTS
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.redact import redact
from torchtitan_like.runtime import world

_KEY = "torchtitan_like/failure"
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer")  # gloo's words


class Failure(NamedTuple):
    message: str
    status: int = 1
    final: bool = False
    """A restart would not help, or is not wanted."""

    @classmethod
    def of(cls, error: BaseException, rank: int) -> Self:
        if isinstance(error, ConfigError):
            return cls(str(error), status=2, final=True)
        if isinstance(error, RunError):
            return cls(str(error))
        if isinstance(error, KeyboardInterrupt):
            return cls(f"rank {rank} was interrupted", final=True)
        if "gloo" in str(error) and any(words in str(error) for words in _LOST_PEER):
            return cls(f"rank {rank} lost its connection to another rank, whose process or host is gone")
        return cls(f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")

    def claim(self, store: dist.Store) -> bool:
        """Record this as the job's failure unless it has one, and say whether it was the first."""
        entry = json.dumps([*self, os.urandom(8).hex()])  # Ranks may have the same message.
        return store.compare_set(_KEY, "", entry).decode() == entry

    @classmethod
    def first(cls, store: dist.Store) -> Self | None:
        return cls(*json.loads(store.get(_KEY))[:-1]) if store.check([_KEY]) else None

    def as_error(self) -> ConfigError | RunError:
        return (ConfigError if self.status == 2 else RunError)(self.message)


def end_rank(failure: Failure) -> NoReturn:
    """Report and exit at once: an orderly exit would wait for collectives that will never finish."""
    speaks, failure = True, failure._replace(message=redact(failure.message))
    with suppress(dist.DistError):  # With the store gone, each rank speaks for itself.
        if store := world.launcher_store(seconds=5):
            speaks = failure.claim(store) and LAUNCHER_REPORTS not in os.environ
    with suppress(OSError):
        if speaks:
            print(f"error: {failure.message}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    if not speaks:
        time.sleep(1)  # torchrun ends all ranks when one exits, so let the speaker finish.
    os._exit(failure.status)


@contextmanager
def reporting_failure() -> Iterator[None]:
    """Wrap all that a rank does under torchrun, so that any error is reported once and ends the rank."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        failure = Failure.of(error, world.rank())
        if not failure.final:
            time.sleep(0.5)  # If this only follows from a killed rank, the launcher will say so first.
        end_rank(failure)
