"""`[metrics]` and `[profiling]`."""

from pydantic import PositiveInt

from torchtitan_like.config.section import Section


class Metrics(Section):
    """What is logged, and where."""

    log_freq: PositiveInt = 10
    """Steps between log lines. The first and last steps are always logged."""
    enable_tensorboard: bool = True
    """Write TensorBoard events."""


class Profiling(Section):
    """Traces and memory snapshots."""
