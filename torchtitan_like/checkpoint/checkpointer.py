"""`Checkpointer`: the callback that restores a run at its start, and saves it as it goes."""

import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.checkpoint import catalog, changes, resume
from torchtitan_like.checkpoint.capture import capture, weight_tensors
from torchtitan_like.checkpoint.frozen import FrozenWeights
from torchtitan_like.checkpoint.manifest import Run
from torchtitan_like.checkpoint.reader import SavedCheckpoint
from torchtitan_like.checkpoint.restore import Restorer
from torchtitan_like.checkpoint.writer import Staged, Stager, Writer
from torchtitan_like.config import JobConfig, to_dict
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.metrics import records
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import StoreError

_CLOSING_PATIENCE = 60.0  # Seconds that a failing job gives a save in flight, which other ranks may never finish.


class Checkpointer(Callback):
    def __init__(self, config: JobConfig, parallel_dims: ParallelDims) -> None:
        self.settings = config.checkpoint
        self.root = catalog.checkpoint_root(config.job.dump_folder, self.settings.folder)
        self.resumed = False  # From a checkpoint of this run.
        self.already_finished = False  # An earlier launch ran the last step. Unless `resumed`, its weights are gone.
        self.saved_step: int | None = None  # Of the newest complete checkpoint.
        self._ranks = Ranks(parallel_dims)
        writes_behind = self.settings.enable and self.settings.async_mode != "disabled"
        self._writer = Writer(Ranks(parallel_dims) if writes_behind else self._ranks)  # A thread needs its own group.
        self._stager = Stager(parallel_dims.index("pp"), pin=self.settings.async_mode == "async_with_pinned_mem")
        self._frozen = FrozenWeights(self.root, self._ranks, self._stager)
        self._thread: threading.Thread | None = None
        self._crash: BaseException | None = None
        self._failures: list[str] = []  # Since the last complete save.
        self._first_step = 0
        self._last_save_time = time.monotonic()

    def restore(self, trainer: TrainState) -> set[str]:
        """Load what the run starts from, if anything, and return the names of the weights that were loaded."""
        choice = resume.choose_own(self.root, self.settings.load_step, self._ranks)
        finished = self._ranks.first(trainer.run_folder.finished_step)
        steps, loaded = trainer.config.training.steps, set()
        ran_on_unsaved = choice.saved and not self.settings.enable and choice.saved.step < steps == finished
        if finished is not None and (choice.saved is None or ran_on_unsaved):
            self._stay_finished(trainer, finished)
        elif choice.saved:
            loaded = Restorer(trainer, choice.saved, self._ranks).everything(is_own=True)
            self._frozen.adopt(choice.saved, weight_tensors(trainer))
            self.resumed, self.saved_step = True, trainer.step
            self._announce_resume(choice.saved, trainer)
        else:
            loaded = self._load_initial(trainer)
        metrics = trainer.run_folder.location / records.FILE_NAME
        self._ranks.first(lambda: resume.clear_the_way(self.root, choice.in_the_way, metrics))
        self._first_step, self.already_finished = trainer.step, trainer.step >= steps
        return loaded

    def _announce_resume(self, saved: SavedCheckpoint, trainer: TrainState) -> None:
        notice(f"Resumed from {saved.location}.")
        another = "another run with --job.dump_folder NEW_FOLDER"
        if self.settings.initial_load_path not in (None, saved.run.setting("checkpoint", "initial_load_path")):
            notice(f"checkpoint.initial_load_path is not used: this run has begun. To use it, start {another}.")
        if saved.step >= trainer.config.training.steps:
            extend = f"Extend it with --training.steps {2 * saved.step}, or start"
            advice = "Its last checkpoint has only weights; start" if saved.run.weights_only else extend
            notice(f"{trainer.run_folder.location} has already run {saved.step} steps. {advice} {another}.")

    def _stay_finished(self, trainer: TrainState, step: int) -> None:
        text = (
            f"{trainer.run_folder.location} has already run {step} steps, and has no checkpoint of the last. "
            "Start another run with --job.dump_folder NEW_FOLDER, or delete this one"
        )
        if trainer.config.training.steps > step:
            raise ConfigError(text)
        folder, now = trainer.run_folder.location, Run(step=step, config=to_dict(trainer.stored_config))
        if stored := self._ranks.first(lambda: catalog.stored_config(folder)):
            changes.refuse_changes_to_finished(Run(step=step, config=stored), now, folder)
        trainer.step = step
        notice(f"{text}.")

    def _load_initial(self, trainer: TrainState) -> set[str]:
        settings = self.settings
        if settings.initial_load_path is None and not settings.initial_load_model_only:
            raise ConfigError("checkpoint.initial_load_model_only = false needs checkpoint.initial_load_path")
        if settings.initial_load_path is None or settings.initial_load_in_hf:
            return set()
        saved = resume.choose_initial(settings.initial_load_path, self._ranks)
        restorer = Restorer(trainer, saved, self._ranks)
        if settings.initial_load_model_only:
            notice(f"Starting from the weights of {saved.location}.")
            return restorer.weights()
        if saved.step >= trainer.config.training.steps:
            raise ConfigError(
                f"training.steps = {trainer.config.training.steps} leaves nothing to train: a branch goes on counting "
                f"from step {saved.step} of {saved.location}; raise it"
            )
        notice(f"Branching from {saved.location}.")
        return restorer.everything(is_own=False)

    def on_train_start(self, trainer: TrainState) -> None:
        if self.already_finished:
            return
        if self.settings.enable and not self.resumed:  # State that cannot be saved is refused now, not hours in.
            self._ranks.gather(lambda: len(self._stager.view(capture(trainer)[0]).blocks))
        self._ranks.first(lambda: trainer.run_folder.record_start(trainer.stored_config))
        if self.settings.enable:
            self._ranks.first(lambda: self._store_tokenizer(trainer.tokenizer))
        self._last_save_time = time.monotonic()

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        if not self.settings.enable:
            return
        if trainer.step >= trainer.config.training.steps or trainer.stop_reason is not None:
            self.save(trainer, is_last=True)
        elif trainer.step % self.settings.interval == 0 or self._is_time():
            self.save(trainer)

    def on_train_end(self, trainer: TrainState) -> None:
        if trainer.step == self._first_step:
            return
        if self.settings.enable:
            self.wait()
            if self.saved_step != trainer.step:
                self.save(trainer, is_last=True)
        if trainer.step >= trainer.config.training.steps:
            self._ranks.first(lambda: trainer.run_folder.record_finish(trainer.step))

    def close(self) -> None:
        if self._thread is not None:
            self._thread.join(_CLOSING_PATIENCE if self._ranks.size > 1 else None)
        if self._thread is None or not self._thread.is_alive():
            self._writer.ranks.close()
        self._ranks.close()
        self._stager.release()

    def save(self, trainer: TrainState, is_last: bool = False) -> None:
        """Save `trainer.step`, on all ranks together. The last save has no training to overlap, so it is direct."""
        trainer.call("on_checkpoint")
        with trainer.stopwatch("checkpoint"):
            self.wait()
            is_async = self.settings.async_mode != "disabled" and not is_last
            if not is_last:
                self._stop_after(self.settings.max_failed_saves)
            if self.saved_step != trainer.step:
                self._attempt(trainer.step, lambda: self._begin(trainer, is_async))
            if not is_async:
                self._stop_after(1 if is_last else self.settings.max_failed_saves)
        self._last_save_time = time.monotonic()

    def wait(self) -> None:
        """Until the save in flight, if any, is complete or has failed."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if self._crash is not None:
            raise self._crash

    def _is_time(self) -> bool:
        minutes = self.settings.interval_minutes
        return bool(minutes and self._ranks.anywhere([time.monotonic() - self._last_save_time >= 60 * minutes])[0])

    def _begin(self, trainer: TrainState, is_async: bool) -> None:
        weights_only = self.settings.last_save_model_only and trainer.step >= trainer.config.training.steps
        tensors, run = capture(trainer, weights_only)
        if weights_only:
            dtype = getattr(torch, self.settings.export_dtype)
            tensors = {key: t.detach().to(dtype) if t.is_floating_point() else t for key, t in tensors.items()}
        else:
            tensors = self._frozen.leave_out(tensors, run)
        if is_async:
            arguments = (self._stager.copy(tensors), run)
            self._thread = threading.Thread(target=self._write_behind, args=arguments, name="checkpoint", daemon=True)
            self._thread.start()
        else:
            self._write(self._stager.view(tensors), run)

    def _write_behind(self, snapshot: Staged, run: Run) -> None:
        try:
            self._attempt(run.step, lambda: self._write(snapshot, run))
        except BaseException as error:
            self._crash = error
            notice(f"Saving step {run.step} failed: {error}")

    def _write(self, snapshot: Staged, run: Run) -> None:
        folder = self.root / f"step-{run.step}"
        self._writer.write(folder, snapshot, run)
        self.saved_step, self._failures = run.step, []
        notice(f"Saved {folder}.")
        if not run.weights_only:  # That one cannot take the place of a checkpoint to resume from.
            self._writer.ranks.first(self._retire)

    def _attempt(self, step: int, work: Callable[[], None]) -> None:
        try:
            work()
        except StoreError as error:
            self._failures.append(str(error))
            notice(f"Saving step {step} failed: {error}. Earlier checkpoints are untouched.")

    def _stop_after(self, failures: int) -> None:
        if len(self._failures) >= failures:
            kept = "There is no checkpoint" if self.saved_step is None else f"Step {self.saved_step} is saved"
            count = f"{len(self._failures)} saves in a row" if len(self._failures) > 1 else "the save"
            raise RunError(f"{count} failed: {self._failures[-1]}. {kept}; mend that, then run the same command")

    def _retire(self) -> None:
        folders = []
        try:
            folders = catalog.to_retire(self.root, self.settings)
        except StoreError as error:
            notice(f"Old checkpoints stay for now: {error}.")
        for folder in folders:
            try:
                catalog.delete(folder)
            except StoreError as error:
                notice(f"{folder.name} stays for now: {error}.")

    def _store_tokenizer(self, tokenizer: Any) -> None:
        target = self.root / catalog.TOKENIZER
        if hasattr(tokenizer, "save") and not (self.resumed and target.names()):
            with tempfile.TemporaryDirectory() as folder:
                tokenizer.save(Path(folder))
                for file in filter(Path.is_file, Path(folder).iterdir()):
                    (target / file.name).write(file.read_bytes())
