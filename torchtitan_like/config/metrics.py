"""`[metrics]` and `[profiling]`."""

from typing import Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from torchtitan_like.config.section import Section, UserPath


class Metrics(Section):
    """What is logged, and where."""

    log_freq: PositiveInt = 10
    """Steps between log lines. The first and last steps are always logged."""
    enable_tensorboard: bool = True
    """Write TensorBoard events."""
    save_tb_folder: UserPath = "tb"
    """Where TensorBoard's events go, inside the dump folder."""
    enable_wandb: bool = False
    """Log to Weights & Biases, which its own variables (WANDB_PROJECT, WANDB_MODE, ...) set up."""
    disable_color_printing: bool = False
    """No colours on a terminal."""


class Profiling(Section):
    """Traces and memory snapshots."""

    enable_profiling: bool = False
    """Write a trace of each rank, for Perfetto or chrome://tracing."""
    save_traces_folder: UserPath = "profile_traces"
    """Where traces go, inside the dump folder."""
    profile_freq: PositiveInt = 10
    """Steps between traces, and between memory snapshots."""
    profiler_active: PositiveInt = 1
    """Steps in each trace."""
    profiler_warmup: NonNegativeInt = 3
    """Steps in which the profiler warms up before each trace. There are fewer if `profile_freq` leaves no room."""
    enable_memory_snapshot: bool = False
    """Write a report of what takes each rank's memory."""
    save_memory_snapshot_folder: UserPath = "memory_snapshot"
    """Where memory snapshots go, inside the dump folder."""

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.profiler_active > self.profile_freq:
            raise ValueError(f"profiler_active = {self.profiler_active} must be at most profile_freq")
        return self
