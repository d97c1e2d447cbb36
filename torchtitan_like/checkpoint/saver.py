"""`Saver`: writing checkpoints, at once or behind the training, and living through saves that fail."""

import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.checkpoint import catalog, retention
from torchtitan_like.checkpoint.frozen import FrozenWeights
from torchtitan_like.checkpoint.manifest import DamagedError, Run
from torchtitan_like.checkpoint.reader import SavedCheckpoint
from torchtitan_like.checkpoint.writer import Staged, Stager, Writer
from torchtitan_like.config.checkpoint import Checkpoint
from torchtitan_like.console import notice
from torchtitan_like.errors import RunError
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location, StoreError

_CLOSING_PATIENCE = 60.0  # Seconds that a failing job gives a save in flight, which other ranks may never finish.


class Saver:
    """All ranks call it together."""

    def __init__(self, settings: Checkpoint, root: Location, dims: ParallelDims, ranks: Ranks) -> None:
        self.settings, self.root, self._ranks = settings, root, ranks
        self.saved: Run | None = None  # Of the newest complete checkpoint.
        self.stager = Stager(dims.index("pp"), pin=settings.async_mode == "async_with_pinned_mem")
        self.frozen = FrozenWeights(root, ranks, self.stager)
        writes_behind = settings.enable and settings.async_mode != "disabled"
        self._writer = Writer(Ranks(dims) if writes_behind else ranks)  # A thread needs its own group.
        self._thread: threading.Thread | None = None
        self._crash: BaseException | None = None
        self._failures: list[str] = []  # Since the last complete save.

    def save(self, tensors: dict[str, Tensor], run: Run, tokenizer: Any, is_last: bool, way_back: int | None) -> None:
        """The last save has no training to overlap, so it is direct. `way_back` is for `retention.retire`."""
        is_async = self.settings.async_mode != "disabled" and not is_last
        if not is_last:
            self._stop_after(self.settings.max_failed_saves)

        def begin() -> None:
            self._ranks.first(lambda: self.store_tokenizer(tokenizer, replace=False))
            own = self._in_export_dtype(tensors) if run.weights_only else self.frozen.leave_out(tensors, run)
            if is_async:
                arguments = (self.stager.copy(own), run, way_back)
                self._thread = threading.Thread(target=self._write_behind, args=arguments, daemon=True)
                self._thread.start()
            else:
                self._write(self.stager.view(own), run, way_back)

        self._attempt(run.step, begin)
        if not is_async:
            self._stop_after(1 if is_last else self.settings.max_failed_saves)

    def wait(self) -> None:
        """Until the save in flight, if any, is complete or has failed."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if self._crash is not None:
            raise self._crash

    def close(self) -> None:
        if self._thread is not None:
            self._thread.join(_CLOSING_PATIENCE if self._ranks.size > 1 else None)
        if self._thread is None or not self._thread.is_alive():
            self._writer.ranks.close()
        self.stager.release()

    def store_tokenizer(self, tokenizer: Any, replace: bool) -> None:
        """On rank 0."""
        target = self.root / catalog.TOKENIZER
        if hasattr(tokenizer, "save") and (replace or not target.names()):
            with tempfile.TemporaryDirectory() as folder:
                tokenizer.save(Path(folder))
                for file in filter(Path.is_file, Path(folder).iterdir()):
                    (target / file.name).write(file.read_bytes())

    def _in_export_dtype(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        dtype = getattr(torch, self.settings.export_dtype)
        return {key: each.detach().to(dtype) if each.is_floating_point() else each for key, each in tensors.items()}

    def _write_behind(self, snapshot: Staged, run: Run, way_back: int | None) -> None:
        try:
            self._attempt(run.step, lambda: self._write(snapshot, run, way_back))
        except BaseException as error:
            self._crash = error
            notice(f"Saving step {run.step} failed: {error}")

    def _write(self, snapshot: Staged, run: Run, way_back: int | None) -> None:
        folder, standing = self.root / f"step-{run.step}", run.standing
        self._writer.write(folder, snapshot, run)
        self._writer.ranks.first(lambda: _confirm(folder))
        self.saved, self._failures = run, []
        notice(f"Saved {folder}{f', as {standing.verdict}: {standing.why}' * (standing.verdict != 'healthy')}.")
        if not run.weights_only:  # That one cannot take the place of a checkpoint to resume from.
            self._writer.ranks.first(lambda: retention.retire(self.root, self.settings, run, way_back))

    def _attempt(self, step: int, work: Callable[[], None]) -> None:
        try:
            work()
        except StoreError as error:
            self._failures.append(str(error))
            notice(f"Saving step {step} failed: {error}. Earlier checkpoints are untouched.")

    def _stop_after(self, failures: int) -> None:
        if len(self._failures) >= failures:
            kept = "There is no checkpoint" if self.saved is None else f"Step {self.saved.step} is saved"
            count = f"{len(self._failures)} saves in a row" if len(self._failures) > 1 else "the save"
            raise RunError(f"{count} failed: {self._failures[-1]}. {kept}; mend that, then run the same command")


def _confirm(folder: Location) -> None:
    """Open it as a resume would, since something else may have removed files while they were written."""
    try:
        SavedCheckpoint(folder).check_sizes()
    except DamagedError as error:
        with suppress(StoreError):
            catalog.delete(folder)
        raise StoreError(f"{folder} would not load: {error}") from None
