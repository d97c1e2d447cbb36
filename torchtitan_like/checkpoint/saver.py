"""`Saver`: writing checkpoints, at once or in the background, and surviving saves that fail."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtitan_like.checkpoint import catalog, retention, tokenizer_copy, unsent
from torchtitan_like.checkpoint.frozen import FrozenWeights
from torchtitan_like.checkpoint.manifest import MANIFEST, DamagedError, SavedState
from torchtitan_like.checkpoint.reader import SavedCheckpoint
from torchtitan_like.checkpoint.writer import Staged, Stager, Writer
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import RunError
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.retry import RetryBudget
from torchtitan_like.runtime.store import Location, StoreError

_FIRST_TRY_SECONDS = 5.0  # A job that is told to stop may be killed soon, so its state goes to the disk early.
_CLOSING_TIMEOUT = 60.0  # Seconds that a failing job gives a save in flight, which other ranks may never finish.


class Save(NamedTuple):
    tensors: dict[str, Tensor]
    run: SavedState
    tokenizer: Any
    rollback_step: int | None
    """For `retention.retire`."""
    prepare: Callable[[], None]
    """For rank 0 to call before anything is written."""


class Saver:
    """Writes checkpoints and applies retention. All ranks call it together."""

    def __init__(self, config: JobConfig, root: Location, dims: ParallelDims, ranks: Ranks) -> None:
        settings = config.checkpoint
        self.settings, self.root, self._ranks = settings, root, ranks
        dump_folder = Location.at(config.job.dump_folder)
        self.unsent = None if root.is_inside(dump_folder) else dump_folder / catalog.UNSENT
        self._budget = RetryBudget()  # Saves share it, so that one outage holds the training up only once.
        self.saved: SavedState | None = None  # Of the newest complete checkpoint.
        self.stager = Stager(dims.index("pp"), pin=settings.async_mode == "async_with_pinned_mem")
        self.frozen = FrozenWeights(root, ranks, self.stager)
        writes_behind = settings.enable and settings.async_mode != "disabled"
        self._writer = Writer(Ranks(dims) if writes_behind else ranks)  # A thread needs its own group.
        self._thread: threading.Thread | None = None
        self._crash: BaseException | None = None
        self._failures: dict[int, str] = {}  # By step, since the last complete save.

    def store_is_away(self) -> bool:
        """Tell whether the store fails to answer soon. A client's own time-outs and retries add up to minutes."""
        return self.root.is_remote and not self._ranks.first(lambda: _answers(self.root))

    def save(self, save: Save, is_last: bool, store_is_away: bool = False) -> None:
        """Save, in the background if the config says so. The last save, and the last try after failures, are direct."""
        if is_last or len(self._failures) >= self.settings.max_failed_saves:
            self._save_or_end(save, store_is_away)
        else:
            self._attempt(save, self._budget, lambda: self._begin(save, self.settings.async_mode != "disabled"))

    def hurry(self) -> None:
        """Have the save in flight give up waiting for the store, since a newer one is about to follow."""
        self._budget.at_most = 0

    def wait(self) -> None:
        """Block until the save in flight, if any, is complete or has failed."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if self._crash is not None:
            raise self._crash

    def close(self) -> None:
        if self._thread is not None:
            self._thread.join(_CLOSING_TIMEOUT if self._ranks.size > 1 else None)
        if self._thread is None or not self._thread.is_alive():
            self._writer.ranks.close()
        self.stager.release()

    def store_tokenizer(self, tokenizer: Any, replace: bool, root: Location | None = None) -> None:
        """Put the tokenizer's files beside the checkpoints. Only rank 0 calls this."""
        target = (root or self.root) / catalog.TOKENIZER
        if hasattr(tokenizer, "save") and (replace or not target.names()):
            tokenizer_copy.write(tokenizer, target)

    def _save_or_end(self, save: Save, store_is_away: bool) -> None:
        write = partial(self._begin, save, is_async=False)
        if not store_is_away and self._attempt(save, RetryBudget(_FIRST_TRY_SECONDS), write):
            return
        is_on_disk = self.unsent is not None and self._save_to_disk(save, self.unsent)
        self.wait()
        if self.root.is_remote and self._attempt(save, RetryBudget(), write):
            if self.unsent:
                unsent.discard(self.unsent)
            return
        if self.unsent and is_on_disk:
            outcome = f"Step {save.run.step} is saved in {self.unsent / f'step-{save.run.step}'} instead"
        else:
            outcome = "There is no checkpoint" if self.saved is None else f"Step {self.saved.step} is saved"
        count = f"{len(self._failures)} saves in a row" if len(self._failures) > 1 else "the save"
        raise RunError(
            f"{count} failed: {[*self._failures.values()][-1]}. {outcome}; fix the cause, then run the same command"
        )

    def _save_to_disk(self, save: Save, root: Location) -> bool:
        """Save to the local disk, frozen weights included, so that the checkpoint needs nothing from the store."""
        folder, run = root / f"step-{save.run.step}", save.run.model_copy(update={"frozen": None})
        tensors = self._in_export_dtype(save.tensors) if run.weights_only else save.tensors
        try:
            self._ranks.first(lambda: self.store_tokenizer(save.tokenizer, replace=False, root=root))
            Writer(self._ranks).write(folder, self.stager.view(tensors), run)
        except StoreError as error:
            notice(f"Saving to the local disk failed too: {error}.")
            return False
        notice(f"Saved {folder} on each host's own disk. The same command sends it on to {self.root}.")
        return True

    def _begin(self, save: Save, is_async: bool) -> None:
        """Start a save.

        All access to the store is left to `_write`, so an outage does not hold up an async save's step.
        """
        tensors, run = save.tensors, save.run
        own = self._in_export_dtype(tensors) if run.weights_only else self.frozen.leave_out(tensors, run)
        if is_async:
            self._thread = threading.Thread(target=self._write_behind, args=(self.stager.copy(own), save), daemon=True)
            self._thread.start()
        else:
            self._write(self.stager.view(own), save)

    def _in_export_dtype(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        dtype = getattr(torch, self.settings.export_dtype)
        return {key: each.detach().to(dtype) if each.is_floating_point() else each for key, each in tensors.items()}

    def _write_behind(self, snapshot: Staged, save: Save) -> None:
        try:
            self._attempt(save, self._budget, lambda: self._write(snapshot, save))
        except BaseException as error:
            self._crash = error
            notice(f"Saving step {save.run.step} failed: {error}")

    def _write(self, snapshot: Staged, save: Save) -> None:
        run, ranks = save.run, self._writer.ranks
        folder, health = self.root / f"step-{run.step}", run.health
        ranks.first(save.prepare)
        ranks.first(lambda: self.store_tokenizer(save.tokenizer, replace=False))
        self._writer.write(folder, snapshot, run)
        ranks.first(lambda: _confirm(folder))
        self.saved, self._failures = run, {}
        doubts = "" if health.verdict == "healthy" else f", as {health.verdict}: {health.why}"
        notice(f"Saved {folder}{doubts}.")
        if not run.weights_only:  # That one cannot take the place of a checkpoint to resume from.
            ranks.first(lambda: retention.retire(self.root, self.settings, run, save.rollback_step))

    def _attempt(self, save: Save, budget: RetryBudget, work: Callable[[], None]) -> bool:
        try:
            with budget.applied():
                work()
        except StoreError as error:
            self._failures[save.run.step] = str(error)
            notice(f"Saving step {save.run.step} failed: {error}. Earlier checkpoints are untouched.")
            return False
        return True


def _answers(root: Location) -> bool:
    answered = threading.Event()

    def ask() -> None:
        with suppress(StoreError), RetryBudget(0).applied():
            (root / MANIFEST).size()
            answered.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_FIRST_TRY_SECONDS)
    return answered.is_set()


def _confirm(folder: Location) -> None:
    """Open a new checkpoint as a resume would, since something else may have removed files meanwhile."""
    try:
        SavedCheckpoint(folder).check_sizes()
    except DamagedError as error:
        with suppress(StoreError):
            catalog.delete(folder)
        raise StoreError(f"{folder} would not load: {error}") from None
