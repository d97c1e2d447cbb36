"""`[faults]` and `[comm]`."""

import signal
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from torchtitan_like.config.section import Section

LAUNCHED_AT = "TORCHTITAN_LIKE_LAUNCHED_AT"
"""The variable with the `train` command's start time, so that start-up and restarts count in `training.max_minutes`."""
LAUNCHER_REPORTS = "TORCHTITAN_LIKE_LAUNCHER_REPORTS"
"""The variable that our launcher sets. It prints a failure itself, so the ranks do not."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP)
STOPPED_BY_SIGNAL = 75
"""The exit status of a run that a signal has stopped early, in good order: `EX_TEMPFAIL`, or "try again"."""

Seconds = Annotated[float, Field(gt=0, le=10**7)]


class Faults(Section):
    """What to do about bad steps and a rising loss."""

    max_bad_steps: PositiveInt = 10
    """End the run when this many steps in a row have a non-finite loss or gradient. Each of them is skipped."""
    spike_factor: Annotated[float, Field(gt=1)] | None = None
    """Also skip a step whose gradient norm is over this multiple of the recent median. Unset: skip no spikes."""
    spike_window: Annotated[int, Field(ge=2, le=10_000)] = 32
    """The number of steps in the median of `spike_factor`. No spike is skipped until this many have run."""
    rise_factor: Annotated[float, Field(gt=1)] = 1.15
    """A loss counts as high when it is over this multiple of the lowest level so far, and beyond the usual noise."""
    rise_steps: Annotated[int, Field(ge=2)] = 20
    """After this many high losses in a row, the run prints a notice, or rolls back if `max_rollbacks` is set."""
    max_rollbacks: NonNegativeInt | None = None
    """How often the run may go back to a healthy checkpoint and skip the batches that made its loss rise. The next such
    rise ends the run. Unset: train on through a rise."""
    audit_every: PositiveInt | None = None
    """Steps between audits, which compute a gradient twice to find faulty hardware. It needs `training.exact`."""


class Comm(Section):
    """How ranks wait for each other."""

    init_timeout_seconds: Seconds = 1800
    """How long the ranks may take to start, and how long the first step, a save or a validation may take."""
    train_timeout_seconds: Seconds = 600
    """End the job and print every rank's stack when a later step makes no progress for this long."""
    heartbeat_seconds: Seconds = 5
    """A rank has failed when it sends no heartbeat and uses no CPU for this long. A host gets three times as long."""
    trace_buf_size: Annotated[int, Field(ge=0, le=10**7)] | None = None
    """How many of its latest collectives each rank records, for the report of a hang. Unset: torch's default."""
