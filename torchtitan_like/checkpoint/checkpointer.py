"""`Checkpointer`: the callback that restores a run at its start, saves it as it goes, and takes it back."""

import copy
import math
import time
from typing import Any, NoReturn

from torch import nn

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.checkpoint import catalog, resume, retention, start
from torchtitan_like.checkpoint.capture import capture, weight_tensors
from torchtitan_like.checkpoint.manifest import STANDING, Standing
from torchtitan_like.checkpoint.reader import SavedCheckpoint
from torchtitan_like.checkpoint.restore import Restorer
from torchtitan_like.checkpoint.rollbacks import Rollback, Rollbacks
from torchtitan_like.checkpoint.saver import Saver
from torchtitan_like.checkpoint.weights import drifted_copies, health_of_weights, weight_norms
from torchtitan_like.config import JobConfig
from torchtitan_like.console import Dispensable, notice
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.faults.bad_steps import BadSteps, Health
from torchtitan_like.metrics import records
from torchtitan_like.model.names import named_weights
from torchtitan_like.protocols import TracesSamples
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.ranks import Ranks


class Checkpointer(Callback):
    name = STANDING

    def __init__(self, config: JobConfig, parallel_dims: ParallelDims) -> None:
        self.settings, self._faults = config.checkpoint, config.faults
        self.root = catalog.checkpoint_root(config.job.dump_folder, self.settings.folder)
        self.resumed = False  # From a checkpoint of this run.
        self.already_finished = False  # An earlier launch ran the last step. Unless `resumed`, its weights are gone.
        self._ranks = Ranks(parallel_dims)
        self._saver = Saver(self.settings, self.root, parallel_dims, self._ranks)
        self._rollbacks = Rollbacks()
        self._first_step, self._last_save_time = 0, time.monotonic()
        # Of the present step:
        self._is_due, self._val_loss = False, math.inf
        self._norms_before: dict[str, float] | None = None
        self._final: Health | None = None

    @property
    def saved_step(self) -> int | None:
        """Of the newest complete checkpoint."""
        return self._saver.saved.step if self._saver.saved else None

    @property
    def may_roll_back(self) -> bool:
        return self._rollbacks.made < (self._faults.max_rollbacks or 0)

    def restore(self, trainer: TrainState) -> set[str]:
        """Load what the run starts from, if anything, and return the names of the weights that were loaded."""
        if self._faults.max_rollbacks:
            if not isinstance(trainer.dataloader, TracesSamples):
                raise ConfigError("faults.max_rollbacks needs the default dataloader, to skip batches; set it to 0")
            self._unstepped = copy.deepcopy((trainer.lr_schedulers.state_dict(), [g["lr"] for g in _groups(trainer)]))
        self._rollbacks = self._ranks.first(lambda: Rollbacks.of(trainer.config))
        self._skip_batches(trainer)
        choice = resume.choose_own(self.root, self.settings.load_step, self._ranks, self._rollbacks)
        finished = self._ranks.first(trainer.run_folder.finished_step)
        steps, loaded = trainer.config.training.steps, set()
        ran_on_unsaved = choice.saved and not self.settings.enable and choice.saved.step < steps == finished
        if finished is not None and (choice.saved is None or ran_on_unsaved):
            start.stay_finished(trainer, finished, self._ranks)
        elif choice.saved:
            loaded, self.resumed = self._resume(trainer, choice.saved), True
            start.announce_resume(choice.saved, trainer)
        else:
            loaded = start.load_initial(trainer, self._ranks)
        self._clear_the_way(trainer, choice.in_the_way)
        self._first_step, self.already_finished = trainer.step, trainer.step >= steps
        return loaded

    def on_train_start(self, trainer: TrainState) -> None:
        if self.already_finished:
            return
        if self.settings.enable and not self.resumed:  # State that cannot be saved is refused now, not hours in.
            self._ranks.gather(lambda: len(self._saver.stager.view(capture(trainer)[0]).blocks))
        self._ranks.first(lambda: self._record_start(trainer))
        if self.may_roll_back and self._ranks.first(lambda: next(retention.healthy_steps(self.root), None)) is None:
            self.save(trainer)
        self._last_save_time = time.monotonic()

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        self._is_due = self.settings.enable and (trainer.step % self.settings.interval == 0 or self._is_time())
        self._norms_before = weight_norms(trainer) if self._is_due or _is_last(trainer) else None
        self._val_loss, self._final = math.inf, None

    def on_validation(self, trainer: TrainState, metrics: dict[str, float]) -> None:
        if self.settings.keep_best:
            if "val_loss" not in metrics:
                raise ConfigError("checkpoint.keep_best needs the spec's validator to return a val_loss")
            self._val_loss = self._ranks.first(lambda: float(metrics["val_loss"]))

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        is_over = trainer.step >= trainer.config.training.steps
        if _bad_steps(trainer).is_beyond_hope() or (is_over and self.may_roll_back and self._has_diverged(trainer)):
            self._roll_back(trainer) if self.may_roll_back else self.give_up(trainer)
        elif self.settings.enable and (_is_last(trainer) or self._is_due or self._is_best() or self._is_time()):
            self.save(trainer, is_last=_is_last(trainer))

    def on_train_end(self, trainer: TrainState) -> None:
        if trainer.step == self._first_step:
            return
        self.wait()
        if self.settings.enable and self.saved_step != trainer.step:
            self.save(trainer, is_last=True)
        if (health := self._final or self._judge(trainer)).verdict == "diverged":
            raise RunError(f"the run ends diverged, at step {trainer.step}: {health.why}. {self._advice()}")
        if trainer.step >= trainer.config.training.steps:
            if health.verdict == "doubtful":
                notice(f"The run ends in doubt: {health.why}.")
            self._ranks.first(lambda: self._record_finish(trainer))

    def close(self) -> None:
        self._saver.close()
        self._ranks.close()

    def save(self, trainer: TrainState, is_last: bool = False) -> None:
        """Save `trainer.step`, on all ranks together."""
        with trainer.stopwatch("checkpoint"):
            self.wait()
            health = self._judge(trainer)
        trainer.call("on_checkpoint")
        if self.saved_step != trainer.step:
            with trainer.stopwatch("checkpoint"):
                weights_only = self.settings.last_save_model_only and trainer.step >= trainer.config.training.steps
                tensors, run = capture(trainer, weights_only)
                run.callbacks[STANDING] = self._standing(trainer.step, health).model_dump()
                self._saver.save(tensors, run, trainer.tokenizer, is_last, self._way_back(trainer))
        self._last_save_time, self._final = time.monotonic(), health if is_last else None

    def wait(self) -> None:
        """Until the save in flight, if any, is complete or has failed."""
        self._saver.wait()

    def give_up(self, trainer: TrainState) -> NoReturn:
        """End a run that will not recover, on all ranks together. A restart then begins before the trouble."""
        health = self._judge(trainer)
        spoilt = self._ranks.first(lambda: retention.poisoned(self.root, health.since))
        doubts = {location.name: "diverged" for location, run in spoilt.items() if run.verdict == "doubtful"}
        self._ranks.first(lambda: resume.clear_the_way(self.root, doubts, None))
        spent = f" It has used all {self._rollbacks.made} of faults.max_rollbacks." * bool(self._rollbacks.made)
        raise RunError(f"step {trainer.step}: the run has diverged: {health.why}.{spent} {self._advice()}")

    def _judge(self, trainer: TrainState) -> Health:
        """By the losses and by the weights. Copies that differ would make a model that no rank had."""
        self.wait()
        planned = named_weights([trainer.blueprint])
        of_steps = _bad_steps(trainer).health(trainer.step, trainer.step >= trainer.config.training.steps)
        of_weights = health_of_weights(trainer.step, weight_norms(trainer), self._norms_before)
        health = max(of_steps, of_weights, key=lambda each: (each.verdict == "diverged", each.verdict != "healthy"))
        drifted = {} if health.verdict == "diverged" else drifted_copies(trainer)
        for name in (name for name, is_far in drifted.items() if is_far and isinstance(planned[name], nn.Parameter)):
            raise RunError(
                f"step {trainer.step} is not saved: the ranks' copies of {name} have drifted apart. A callback or the "
                f"spec changes weights on some ranks only, or a device is faulty. {self._advice(diverged=False)}"
            )
        if drifted:
            notice(f"The ranks' copies of {next(iter(drifted))} are not equal, and a checkpoint holds one of them.")
        return health

    def _has_diverged(self, trainer: TrainState) -> bool:
        return self._judge(trainer).verdict == "diverged"

    def _advice(self, diverged: bool = True) -> str:
        step = self._ranks.first(lambda: next(retention.healthy_steps(self.root), None))
        cure = ", and lower optimizer.lr, or skip batches with data.skip_steps (see bad_steps.jsonl)" * diverged
        if step is None:
            return f"There is no healthy checkpoint, so start over{cure}"
        return f"Step {step} is the last healthy checkpoint: go back with --checkpoint.load_step {step}{cure}"

    def _standing(self, step: int, health: Health) -> Standing:
        best = self._saver.saved.standing if self._saver.saved and self.settings.keep_best else Standing()
        best_step, best_loss = (step, self._val_loss) if self._is_best() else (best.best_step, best.best_loss)
        return Standing(**health._asdict(), best_step=best_step, best_loss=best_loss)

    def _is_best(self) -> bool:
        if not math.isfinite(self._val_loss):
            return False
        self.wait()
        best = self._saver.saved.standing.best_loss if self._saver.saved else None
        return best is None or self._val_loss < best

    def _is_time(self) -> bool:
        minutes = self.settings.interval_minutes
        return bool(minutes and self._ranks.anywhere([time.monotonic() - self._last_save_time >= 60 * minutes])[0])

    def _way_back(self, trainer: TrainState) -> int | None:
        """The last step that a rollback would leave as it is. It follows from the losses, not from what is saved."""
        if not self.may_roll_back:
            return None
        earlier = [rollback.first_step - 1 for rollback in self._rollbacks.rollbacks if not rollback.inherited]
        return max(0, _bad_steps(trainer).losses.calm_step - self._faults.rise_steps, *earlier)

    def _roll_back(self, trainer: TrainState) -> None:
        health, step, loader = self._judge(trainer), trainer.step, trainer.dataloader
        healthy = self._ranks.first(lambda: list(retention.healthy_steps(self.root)))
        if not healthy or not isinstance(loader, TracesSamples):
            self.give_up(trainer)
        kept = max(self._way_back(trainer) or 0, min(healthy))
        rollback = Rollback(
            at_step=step, why=health.why, first_step=kept + 1, batches=loader.latest_batches(step - kept)
        )
        self._rollbacks.rollbacks.append(rollback)
        self._ranks.first(lambda: self._rollbacks.write(self.root))  # From here on, a restart would do the rest.
        self._skip_batches(trainer)
        choice = resume.choose_own(self.root, -1, self._ranks, self._rollbacks)
        if choice.saved is None:
            self.give_up(trainer)
        notice(
            f"step {step}: {health.why}. Rollback {self._rollbacks.made} of {self._faults.max_rollbacks}: going back "
            f"to step {choice.saved.step}, and skipping the batches that steps {kept + 1} to {step} took."
        )
        for optimizer in trainer.optimizers:
            optimizer.state.clear()
        state, rates = copy.deepcopy(self._unstepped)
        trainer.lr_schedulers.load_state_dict(state)
        for group, rate in zip(_groups(trainer), rates, strict=True):
            group["lr"] = rate
        self._resume(trainer, choice.saved)
        self._clear_the_way(trainer, choice.in_the_way, goes_back=True)
        self._ranks.first(lambda: self._record_start(trainer))
        self._norms_before = None
        trainer.call("on_rollback")

    def _skip_batches(self, trainer: TrainState) -> None:
        self._rollbacks.apply(trainer.stored_config)
        if self._rollbacks.apply(trainer.config) and isinstance(trainer.dataloader, TracesSamples):
            trainer.dataloader.skip(trainer.config.data.skip_steps)

    def _resume(self, trainer: TrainState, saved: SavedCheckpoint) -> set[str]:
        loaded = Restorer(trainer, saved, self._ranks).everything(is_own=True)
        self._saver.frozen.adopt(saved, weight_tensors(trainer))
        self._saver.saved = saved.run
        return loaded

    def _clear_the_way(self, trainer: TrainState, in_the_way: dict[str, str], goes_back: bool = False) -> None:
        metrics = trainer.run_folder.location / records.FILE_NAME
        self._ranks.first(lambda: resume.clear_the_way(self.root, in_the_way, metrics, goes_back))

    def _record_start(self, trainer: TrainState) -> None:
        with Dispensable("Storing the config"):
            trainer.run_folder.record_start(trainer.stored_config)
        if self.settings.enable:
            self._saver.store_tokenizer(trainer.tokenizer, replace=not self.resumed)
            if self._rollbacks.rollbacks and not self.resumed:
                self._rollbacks.write(self.root)

    def _record_finish(self, trainer: TrainState) -> None:
        with Dispensable("Marking the run as finished"):
            trainer.run_folder.record_finish(trainer.step)


def _is_last(trainer: TrainState) -> bool:
    return trainer.step >= trainer.config.training.steps or trainer.stop_reason is not None


def _groups(trainer: TrainState) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]


def _bad_steps(trainer: TrainState) -> BadSteps:
    """An ejected loop may have done away with it, and is then judged by its weights alone."""
    found = next((callback for callback in trainer.callbacks if isinstance(callback, BadSteps)), None)
    if found is None:
        found = BadSteps(trainer.config.faults)
        found.losses.calm_step = trainer.step
    return found
