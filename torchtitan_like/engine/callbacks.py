"""The callbacks of every run, in their order."""

import gc
from collections.abc import Sequence
from typing import Any

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.checkpoint.bad_steps import BadSteps
from torchtitan_like.engine.provenance import Provenance
from torchtitan_like.engine.stopping import Stopping
from torchtitan_like.engine.watchdog import Watchdog
from torchtitan_like.metrics import build_metrics_callbacks
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.plugins import Plugin, plugin_callbacks
from torchtitan_like.protocols import Validator
from torchtitan_like.step.objective.terms import MAIN
from torchtitan_like.step.validation import ValidationCallback


def build_callbacks(
    trainer: TrainState, plugins: Sequence[Plugin], own: Sequence[Callback], validator: Validator | None
) -> list[Callback]:
    """Return all but the checkpointer. `own` are the caller's. Guards come first, so that others see a skipped step."""
    return [
        *_exact_callbacks(trainer),
        Watchdog(trainer.config.comm),
        Stopping(trainer.config.training.max_minutes),
        BadSteps(trainer.config.faults),
        *_balancing_callbacks(trainer),
        *_qk_clip_callbacks(trainer),
        *_teacher_callbacks(trainer),
        Provenance(),
        *_schedule_free_callbacks(trainer),
        *plugin_callbacks(plugins, trainer),
        *own,
        *build_metrics_callbacks(trainer.config),
        *([ValidationCallback(validator)] if validator else []),
        GarbageCollection(trainer.config.training.gc_freq),
    ]


def _exact_callbacks(trainer: TrainState) -> list[Callback]:
    if not trainer.config.training.exact:
        return []
    from torchtitan_like.step.audit import Audit
    from torchtitan_like.step.exact import Exactness, ExactRunner

    runner, every = trainer.runner, trainer.config.faults.audit_every
    assert isinstance(runner, ExactRunner)
    return [Exactness(trainer, runner), Audit(every, runner)] if every else [Exactness(trainer, runner)]


def _balancing_callbacks(trainer: TrainState) -> list[Callback]:
    if not (routers := ModelInfo(trainer.blueprint).routers):
        return []
    from torchtitan_like.parallel.expert import LoadBalancing

    return [LoadBalancing(routers)]


def _qk_clip_callbacks(trainer: TrainState) -> list[Callback]:
    if (limit := trainer.config.optimizer.qk_clip) is None:
        return []
    from torchtitan_like.optim.qk_clip import QKClip

    return [QKClip(trainer, limit)]


def _teacher_callbacks(trainer: TrainState) -> list[Callback]:
    runner: Any = trainer.runner
    if not (teachers := getattr(runner, "teachers", None)):
        return []
    from torchtitan_like.step.reference import START, StartingWeights
    from torchtitan_like.step.teacher import SameTeachers

    reference = teachers.get(MAIN)
    if reference and reference.identity[0] == START and not reference.is_student:
        return [SameTeachers(teachers), StartingWeights(reference)]
    return [SameTeachers(teachers)]


def _schedule_free_callbacks(trainer: TrainState) -> list[Callback]:
    if not trainer.config.optimizer.outside_names:
        return []
    from torchtitan_like.engine.evaluation_weights import evaluation_callbacks

    return evaluation_callbacks(trainer)


class GarbageCollection(Callback):
    """Collects Python's garbage on all ranks at the same step, since a pause on any one would stall the rest."""

    def __init__(self, every: int) -> None:
        self.every = every
        self.was_enabled = gc.isenabled()

    def on_train_start(self, trainer: TrainState) -> None:
        gc.freeze()  # The millions of objects that imports made need no second look.
        gc.disable()

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        if trainer.step % self.every == 0:
            gc.collect()

    def close(self) -> None:
        gc.unfreeze()
        if self.was_enabled:
            gc.enable()
