"""Python's garbage collection, kept in step on all ranks."""

import gc

from torchtitan_like.callback import Callback, StepResult, TrainState


class GarbageCollection(Callback):
    """Collects on all ranks at the same step: a pause on any one of them would stall the rest."""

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
