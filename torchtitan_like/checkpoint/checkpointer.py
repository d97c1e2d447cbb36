"""`Checkpointer`: the callback that restores a run at its start, saves it as it goes, and rolls it back."""

import math
import time
from typing import TYPE_CHECKING, NoReturn

from torch import nn

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.checkpoint import catalog, keys, resume, retention, start, unsent
from torchtitan_like.checkpoint.bad_steps import Health
from torchtitan_like.checkpoint.capture import capture, weight_tensors
from torchtitan_like.checkpoint.health import DriftError, bad_steps_of, judge, weight_norms
from torchtitan_like.checkpoint.manifest import HEALTH_KEY, SavedHealth
from torchtitan_like.checkpoint.reader import SavedCheckpoint
from torchtitan_like.checkpoint.rewinder import Rewinder
from torchtitan_like.checkpoint.saver import Save, Saver
from torchtitan_like.config import JobConfig
from torchtitan_like.console import Dispensable, notice
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.metrics import records
from torchtitan_like.runtime import world
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import StoreError

if TYPE_CHECKING:
    from torchtitan_like.checkpoint.memory import MemoryCopies


class Checkpointer(Callback):
    name = HEALTH_KEY

    def __init__(self, config: JobConfig, parallel_dims: ParallelDims) -> None:
        self.settings = config.checkpoint
        self.root = catalog.checkpoint_root(config.job.dump_folder, self.settings.folder)
        self.resumed = False  # From a checkpoint of this run, or a copy in memory.
        self.already_finished = False  # An earlier launch ran the last step. Unless `resumed`, its weights are gone.
        self._ranks = Ranks(parallel_dims)
        self._saver = Saver(config, self.root, parallel_dims, self._ranks)
        self._rewinder = Rewinder(config.faults, self.root, self._ranks)
        self._copies: MemoryCopies | None = None
        self._first_step, self._last_save_time, self._has_ended = 0, time.monotonic(), False
        self._is_overdue = False  # A kill cut a save short, and the run went on from memory.
        # Of the present step:
        self._is_due, self._val_loss = False, math.inf
        self._norms_before: dict[str, float] | None = None
        self._final: Health | None = None

    @property
    def saved_step(self) -> int | None:
        """The step of the newest complete checkpoint, if there is one."""
        return self._saver.saved.step if self._saver.saved else None

    @property
    def may_roll_back(self) -> bool:
        return self._rewinder.has_some_left

    def restore(self, trainer: TrainState) -> set[str]:
        """Load what the run starts from, if anything, and return the names of the weights that were loaded."""
        settings, steps = self.settings, trainer.config.training.steps
        loaded: set[str] = set()
        if settings.enable and self._saver.unsent:
            unsent.send_on(self._saver.unsent, self.root, self._ranks)
        self._rewinder.begin(trainer)
        if settings.memory_interval:
            from torchtitan_like.checkpoint.memory import MemoryCopies

            self._copies = MemoryCopies(settings.memory_folder, self.root, self._ranks, steps)
        choice = resume.choose_own(self.root, settings.load_step, self._ranks, self._rewinder.log, self._copies)
        finished = self._ranks.first(trainer.run_folder.finished_step)
        finished_without_saving = choice.saved and not settings.enable and choice.saved.step < steps == finished
        if finished is not None and (choice.saved is None or finished_without_saving):
            start.stay_finished(trainer, finished, self._ranks)
        elif choice.saved:
            loaded = self._resume(trainer, choice.saved)
            self.resumed, self._saver.saved = True, choice.on_disk
            last_due_step = trainer.step - trainer.step % settings.interval
            self._is_overdue = (self.saved_step or 0) < last_due_step
            self._ranks.first(trainer.run_folder.fetch_history)
            start.announce_resume(choice.saved, trainer)
        else:
            loaded = start.load_initial(trainer, self._ranks)
        start.require_one_date(trainer, self._ranks)
        is_new = finished is None and not choice.saved  # A new run of no steps still saves what it starts from.
        self._first_step = trainer.step
        self.already_finished = trainer.step >= steps and not is_new
        is_from_memory = choice.saved is not None and choice.saved.run is not choice.on_disk
        if not self.already_finished and not is_from_memory:
            self._forget_copies()
        self._set_aside(trainer, choice.to_set_aside)
        return loaded

    def on_train_start(self, trainer: TrainState) -> None:
        if self.already_finished:
            return
        if (self.settings.enable or self._copies) and not self.resumed:  # What cannot be saved is refused now.
            self._ranks.gather(lambda: len(self._saver.stager.view(capture(trainer)[0]).blocks))
        if self._copies:
            self._copies.memory.check_capacity(self._bytes_to_copy(trainer, self._copies))
        self._ranks.first(lambda: self._record_start(trainer))
        if self.may_roll_back and self._ranks.first(lambda: next(retention.healthy_steps(self.root), None)) is None:
            self.save(trainer)
        if self._copies and self._copies.memory.peers and self.resumed:  # A lost host has left some files only once.
            self._copy(trainer, self._copies)
        self._last_save_time = time.monotonic()

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        if self._copies:
            self._copies.wait()  # So that no step is done before the other host has the copy before it.
        is_due = trainer.step % self.settings.interval == 0 or self._is_overdue or "save" in result.requested
        self._is_due = self.settings.enable and (is_due or self._is_time())
        self._is_overdue = False
        self._norms_before = weight_norms(trainer) if self._is_due or _is_last(trainer) else None
        self._val_loss, self._final = math.inf, None

    def on_validation(self, trainer: TrainState, metrics: dict[str, float]) -> None:
        if self.settings.keep_best:
            if "val_loss" not in metrics:
                raise ConfigError("checkpoint.keep_best needs the spec's validator to return a val_loss")
            self._val_loss = self._ranks.first(lambda: float(metrics["val_loss"]))

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        if trainer.stop_reason is not None:
            self._saver.hurry()
        if math.isfinite(self._val_loss):  # It is compared with the save in flight.
            with trainer.stopwatch("checkpoint"):
                self.wait()
        self._report(trainer)
        may_redo_end = trainer.step >= trainer.config.training.steps and self.may_roll_back
        if bad_steps_of(trainer).has_passed_limit() or (may_redo_end and self._judge(trainer).verdict == "diverged"):
            self._roll_back(trainer)
            return
        if self.settings.enable and (_is_last(trainer) or self._is_due or self._is_best() or self._is_time()):
            self.save(trainer, is_last=_is_last(trainer))
        if self._copies and trainer.step % (self.settings.memory_interval or 1) == 0 and not _is_last(trainer):
            self._copy(trainer, self._copies)

    def on_train_end(self, trainer: TrainState) -> None:
        is_new_run_of_no_steps = trainer.config.training.steps == 0 and not self.already_finished
        if trainer.step != self._first_step or is_new_run_of_no_steps:
            self._finish(trainer)
        self._has_ended = True
        is_finished = trainer.step >= trainer.config.training.steps
        ending = {"state": "finished"} if is_finished else {"state": "stopped", "reason": trainer.stop_reason}
        trainer.run_folder.report_end(**ending, last_checkpoint=self.saved_step)

    def close(self) -> None:
        self._saver.close()
        self._ranks.close()
        if self._copies:
            self._copies.close(release=self._has_ended or not world.may_restart())

    def save(self, trainer: TrainState, is_last: bool = False) -> None:
        """Save `trainer.step`, on all ranks together."""
        with trainer.stopwatch("checkpoint"):
            store_is_away = is_last and self._saver.store_is_away()  # Then the save in flight may hang for minutes.
            health = self._judge(trainer, waits=not store_is_away)
        trainer.call("on_checkpoint")
        if store_is_away or self.saved_step != trainer.step:
            with trainer.stopwatch("checkpoint"):
                weights_only = self.settings.last_save_model_only and trainer.step >= trainer.config.training.steps
                tensors, run = capture(trainer, weights_only)
                run.callbacks[HEALTH_KEY] = self._saved_health(trainer.step, health).model_dump()
                rollback_step = self._rewinder.rollback_step(trainer)
                save = Save(tensors, run, trainer.tokenizer, rollback_step, trainer.run_folder.before_save)
                self._saver.save(save, is_last, store_is_away)
        self._last_save_time, self._final = time.monotonic(), health if is_last else None

    def wait(self) -> None:
        """Block until the save in flight, if any, is complete or has failed."""
        self._saver.wait()

    def give_up(self, trainer: TrainState) -> NoReturn:
        """End a run that will not recover, on all ranks together. A restart then begins before the trouble."""
        health, made = self._judge(trainer), self._rewinder.log.made
        trainer.run_folder.report_end(health="diverged")
        diverged = self._ranks.first(lambda: retention.diverged_checkpoints(self.root, health.since))
        doubts = {location.name: "diverged" for location, run in diverged.items() if run.verdict == "doubtful"}
        self._ranks.first(lambda: resume.set_aside_all(self.root, doubts, None))
        spent = f". It has used all {made} of faults.max_rollbacks" if made else ""
        self._fail(f"step {trainer.step}: the run has diverged: {health.why}{spent}")

    def _report(self, trainer: TrainState) -> None:
        health = bad_steps_of(trainer).health(trainer.step, is_last=False).verdict
        trainer.run_folder.report(trainer.step, trainer.tokens, health=health, last_checkpoint=self.saved_step)

    def _finish(self, trainer: TrainState) -> None:
        self.wait()
        if self.settings.enable and self.saved_step != trainer.step:
            self.save(trainer, is_last=True)
        health = self._final or self._judge(trainer)
        trainer.run_folder.report_end(health=health.verdict)
        if health.verdict == "diverged":
            self._fail(f"the run ends diverged, at step {trainer.step}: {health.why}")
        if trainer.step >= trainer.config.training.steps:
            if health.verdict == "doubtful":
                notice(f"The run has finished, but may have diverged: {health.why}.")
            self._ranks.first(lambda: _record_finish(trainer))
        if self._copies:
            self._copies.wait()
            self._ranks.first(lambda: catalog.invalidate_memory_copies(self.root))

    def _judge(self, trainer: TrainState, waits: bool = True) -> Health:
        if waits:
            self.wait()
        try:
            return judge(trainer, self._norms_before)
        except DriftError as error:
            self._fail(str(error), cure="")

    def _fail(self, text: str, cure: str = ", and lower optimizer.lr or set data.skip_steps") -> NoReturn:
        self._forget_copies()
        step = self._ranks.first(lambda: next(retention.healthy_steps(self.root), None))
        way = f"Step {step} is the last healthy checkpoint: go back with --checkpoint.load_step {step}"
        raise RunError(f"{text}. {'There is no healthy checkpoint, so start over' if step is None else way}{cure}")

    def _saved_health(self, step: int, health: Health) -> SavedHealth:
        best = self._saver.saved.health if self._saver.saved and self.settings.keep_best else SavedHealth()
        best_step, best_loss = (step, self._val_loss) if self._is_best() else (best.best_step, best.best_loss)
        return SavedHealth(**health._asdict(), best_step=best_step, best_loss=best_loss)

    def _is_best(self) -> bool:
        if not math.isfinite(self._val_loss):
            return False
        best = self._saver.saved.health.best_loss if self._saver.saved else None
        return best is None or self._val_loss < best

    def _is_time(self) -> bool:
        minutes = self.settings.interval_minutes
        return bool(minutes and self._ranks.anywhere([time.monotonic() - self._last_save_time >= 60 * minutes])[0])

    def _copy(self, trainer: TrainState, copies: "MemoryCopies") -> None:
        """Copy the state to memory.

        Only the losses decide its health, since judging the weights would double the cost.
        """
        trainer.call("on_checkpoint")
        with trainer.stopwatch("checkpoint"):
            tensors, run = capture(trainer)
            run.callbacks[HEALTH_KEY] = bad_steps_of(trainer).health(trainer.step, is_last=False)._asdict()
            try:
                trained = self._saver.frozen.leave_out(tensors, run) if self.settings.enable else tensors
                copies.copy(self._saver.stager.view(trained), run)
            except StoreError as error:
                copies.guard.report(error)

    def _bytes_to_copy(self, trainer: TrainState, copies: "MemoryCopies") -> int:
        """Estimate this rank's share of a copy. A new optimizer will add two tensors for each weight, or SGD one."""
        tensors = capture(trainer)[0]
        has_state = any(key.startswith(keys.OPTIMIZER) for key in tensors)
        trained = 1 if has_state else 2 if trainer.config.optimizer.name == "SGD" else 3
        frozen = int(not self.settings.enable)
        times = {
            key: trained if t.requires_grad else frozen for key, t in tensors.items() if isinstance(t, nn.Parameter)
        }
        mine = copies.writer.share(self._saver.stager.view(tensors))
        return sum(part.nbytes * times.get(key, 1) for key, part in mine.items())

    def _forget_copies(self) -> None:
        """Invalidate all copies in memory, also an earlier job's, which a restart could mistake for newer ones."""
        if self._copies:
            self._copies.start_afresh()
        else:
            self._ranks.first(lambda: catalog.invalidate_memory_copies(self.root))

    def _roll_back(self, trainer: TrainState) -> None:
        if not self._rewinder.decide(trainer, self._judge(trainer).why):
            self.give_up(trainer)
        self._forget_copies()
        choice = resume.choose_own(self.root, -1, self._ranks, self._rewinder.log)
        if choice.saved is None:
            self.give_up(trainer)
        self._resume(trainer, choice.saved)
        self._saver.saved, self._norms_before = choice.on_disk, None
        notice(f"Resumed from {choice.saved.location}.")
        self._set_aside(trainer, choice.to_set_aside, goes_back=True)
        self._ranks.first(lambda: self._record_start(trainer))
        trainer.call("on_rollback")

    def _resume(self, trainer: TrainState, saved: SavedCheckpoint) -> set[str]:
        from torchtitan_like.checkpoint.restore import Restorer

        loaded = Restorer(trainer, saved, self._ranks, is_own=True).everything()
        self._saver.frozen.adopt(saved, weight_tensors(trainer))
        return loaded

    def _set_aside(self, trainer: TrainState, to_set_aside: dict[str, str], goes_back: bool = False) -> None:
        metrics = trainer.run_folder.location / records.FILE_NAME
        self._ranks.first(lambda: resume.set_aside_all(self.root, to_set_aside, metrics, goes_back))

    def _record_start(self, trainer: TrainState) -> None:
        with Dispensable("Storing the config"):
            trainer.run_folder.record_start(trainer.stored_config)
        if self.settings.enable:
            self._saver.store_tokenizer(trainer.tokenizer, replace=not self.resumed)
            if self._rewinder.log.rollbacks and not self.resumed:
                self._rewinder.log.write(self.root)


def _record_finish(trainer: TrainState) -> None:
    with Dispensable("Marking the run as finished"):
        trainer.run_folder.record_finish(trainer.step)


def _is_last(trainer: TrainState) -> bool:
    return trainer.step >= trainer.config.training.steps or trainer.stop_reason is not None
