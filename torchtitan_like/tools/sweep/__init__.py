"""Searches over config keys (`training.run_sweep`) or over a function's parameters (`tune`), on one runner."""

from torchtitan_like.tools.sweep.function import tune
from torchtitan_like.tools.sweep.results import SweepResult, TrialRecord

__all__ = ["SweepResult", "TrialRecord", "tune"]
