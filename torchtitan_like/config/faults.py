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
    """End the run when so many steps in a row have a non-finite loss or gradient. Each of them is skipped."""
    spike_factor: Annotated[float, Field(gt=1)] | None = None
    """Also skip a step whose gradient norm is over this multiple of the recent median. Unset: skip no spikes."""
    spike_window: Annotated[int, Field(ge=2, le=10_000)] = 32
    """The steps over which that median is taken. No spike is skipped until so many have run."""
    rise_factor: Annotated[float, Field(gt=1)] = 1.15
    """The loss is high when it is over this multiple of its lowest level so far, and well outside its noise."""
    rise_steps: Annotated[int, Field(ge=2)] = 20
    """So many steps in a row with a high loss are a lasting rise."""
    max_rollbacks: NonNegativeInt | None = None
    """After a lasting rise, go back and skip its batches up to so many times, then end the run. Unset: train on."""
    audit_every: PositiveInt | None = None
    """With `training.exact`, redo every so many steps' gradient on other ranks, and fail if a bit differs."""


class Comm(Section):
    """How ranks wait for each other."""

    init_timeout_seconds: Seconds = 1800
    """How long ranks wait for each other to start, and how long the first step, which compiles, may take."""
    train_timeout_seconds: Seconds = 600
    """End the job, with every rank's stack, when a rank makes no progress for so long after the first step."""
    heartbeat_seconds: Seconds = 5
    """The launcher takes a rank for dead that is silent and idle for so long, and a host after three times that."""
    trace_buf_size: Annotated[int, Field(ge=0, le=10**7)] | None = None
    """How many of its latest collectives a rank records for the report of a hang; 0 none. Unset: torch's number."""
