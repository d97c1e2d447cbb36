"""Optimizers, parameter groups and learning-rate schedules."""

from torchtitan_like.optim.optimizer import OptimizersContainer, ShardedOptimizer, build_optimizers
from torchtitan_like.optim.schedule import LRSchedulersContainer, Schedule, build_lr_schedulers

__all__ = [
    "LRSchedulersContainer",
    "OptimizersContainer",
    "Schedule",
    "ShardedOptimizer",
    "build_lr_schedulers",
    "build_optimizers",
]
