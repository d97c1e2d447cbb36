"""Each row of `verify`, as the processes that it starts run it."""

import shutil
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torchtitan_like import engine
from torchtitan_like.config import JobConfig
from torchtitan_like.data.sources import training_sources
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.kernels.library import library
from torchtitan_like.model.info import ModelInfo, is_causal
from torchtitan_like.protocols import Batch
from torchtitan_like.runtime import world
from torchtitan_like.runtime.device import kind_of, missing_for_compile
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.tools.verify import reshaping
from torchtitan_like.tools.verify.files import read_batch, write_batch
from torchtitan_like.tools.verify.findings import Findings, NotCheckedError
from torchtitan_like.tools.verify.laptop import changed, in_layout, look_at
from torchtitan_like.tools.verify.reference import record_plain
from torchtitan_like.tools.verify.runs import Setup, Start, compare, gather, record, silent

_SHORT = 2
"""The steps of a row without a resume. After the first, no weight is still at a zero that would hide a fault."""
_UNSAVED = {"checkpoint.enable": False, "optimizer.state_dtype": "float32"}
_SWITCHED_OFF = {"activation_checkpoint.mode": "none", "compile.enable": False}


def prepare(config: JobConfig, folder: Path, must_save: bool) -> tuple["Rows", list[str]]:
    """Record what the rows must match. Also returns what the user should know."""
    (plain := folder / "plain").mkdir(parents=True)
    alone = changed(in_layout(config, Layout(), folder / "gathering"), _SWITCHED_OFF)
    start = gather(alone, plain, must_save)
    with silent():
        borrowed = record_plain(changed(alone, _UNSAVED), plain, plain, config.training.steps)
    rows, notes = Rows(config, folder, start), start.notes()
    if borrowed:
        notes.append(f"The plain loop cannot compute these alone, and takes them from the spec: {'; '.join(borrowed)}.")
    if rows.unbroken != plain:
        what = ", ".join(start.callbacks) or "optimizer.state_dtype"
        notes.append(f"The plain loop runs without {what}. Resumes have that, and are compared with an unbroken run.")
        rows.unbroken.mkdir()
        record(rows.alone("unbroken"), rows.unbroken)
    return rows, notes


@dataclass
class Rows:
    config: JobConfig
    folder: Path
    start: Start

    @property
    def plain(self) -> Path:
        return self.folder / "plain"

    @property
    def unbroken(self) -> Path:
        """Returns the record that resumes must match: the plain loop's, unless the run does what that loop cannot."""
        is_plain = not self.start.callbacks and self.config.optimizer.state_dtype == "float32"
        return self.plain if is_plain or not self.start.saves else self.folder / "unbroken-record"

    def alone(self, run: str, changes: dict[str, Any] | None = None) -> JobConfig:
        """One process, with nothing recomputed or compiled."""
        return changed(in_layout(self.config, Layout(), self.folder / run), _SWITCHED_OFF | (changes or {}))

    def each(self, names: Sequence[str]) -> list[Findings]:
        """The checks of these names, one after another in this process."""
        return [self._attempt(getattr(self, name.replace(" ", "_"))) for name in names]

    def _attempt(self, check: Callable[[], Findings]) -> Findings:
        try:
            with silent():
                return check()
        except NotCheckedError as error:
            return Findings(skipped=str(error))
        except (ConfigError, RunError) as error:
            return Findings(error=str(error))
        except Exception:
            return Findings(error=traceback.format_exc())

    # A layout's row. The run stops one step short, and the last step is taken in the other layout.
    def one_process(self) -> Findings:
        setup, findings = Setup(kernels=False), Findings()
        if not self.start.loader_saves:
            setup = setup._replace(replays=True)
        findings.merge(self._until_stop(self.alone("stopped"), setup))
        if self.start.saves:
            shutil.copytree(self.folder / "stopped", self.folder / "resumed")
            findings.merge(compare(self.alone("resumed"), self.unbroken, setup=setup))
            if self.start.replays:  # The other layouts need a checkpoint without the loader's own state.
                shutil.rmtree(self.folder / "stopped")
                compare(self.alone("stopped"), self.unbroken, self._stop, setup=Setup(replays=True))
        return findings

    def there(self, layout: Layout) -> Findings:
        setup, fresh, resumed = Setup(replays=self.start.replays), self._run(layout), self._run(layout, "resumed")
        if world.rank() == 0 and self.start.saves:
            shutil.copytree(self.folder / "stopped", resumed)
        findings = self._until_stop(in_layout(self.config, layout, fresh), setup)
        world.wait_for_all()
        if self.start.saves:
            findings.merge(compare(in_layout(self.config, layout, resumed), self.unbroken, setup=setup))
        return findings

    def and_back(self, layout: Layout) -> Findings:
        return compare(self.alone(self._run(layout).name), self.unbroken, setup=Setup(replays=self.start.replays))

    def _run(self, layout: Layout, kind: str = "fresh") -> Path:
        return self.folder / f"{kind}-{'-'.join(map(str, layout))}"

    @property
    def _stop(self) -> int:
        return self.config.training.steps - 1

    def _until_stop(self, config: JobConfig, setup: Setup) -> Findings:
        if self.start.saves and self.unbroken == self.plain:
            return compare(config, self.plain, self._stop, setup=setup)
        apart = changed(config, _UNSAVED | {"job.dump_folder": f"{config.job.dump_folder}-plain"})
        findings = compare(apart, self.plain, setup=setup._replace(callbacks=False))
        if self.start.saves:
            world.wait_for_all()
            for check, (size, where) in compare(config, self.unbroken, self._stop, setup=setup).worst.items():
                findings.add("resume", size, f"{check}, before the stop: {where}")
        return findings

    # What must not matter. Each differs from `one_process` in that alone.
    def _varied(self, run: str, changes: dict[str, Any], record: Path | None = None, kernels: bool = False) -> Findings:
        config = self.alone(run, _UNSAVED | changes)
        with _unless_refused():
            engine.resolve(config, 1)
        setup = Setup(replays=self.start.replays or record is not None, callbacks=False, kernels=kernels)
        return compare(config, record or self.plain, _SHORT, setup=setup)

    def _reshaped(
        self, run: str, changes: dict[str, Any], ours: Callable[[Batch], Batch], plain: Callable[[Batch], Batch]
    ) -> Findings:
        """The trainer gets each batch as `ours` makes it, and the plain loop gets `plain` of that."""
        inputs, labels = read_batch(self.plain, 1)
        if labels.shape[:2] != inputs["input"].shape[:2]:
            raise NotCheckedError("the batch does not have a label for each token")
        config, record = self.alone(run, _UNSAVED | changes), self.folder / f"{run}-record"
        with _unless_refused():
            engine.resolve(config, 1)
        record.mkdir()
        for step in range(1, _SHORT + 1):
            write_batch(record, step, ours(read_batch(self.plain, step)))
        try:
            record_plain(config, self.plain, record, _SHORT, lambda batch: plain(ours(batch)))
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise NotCheckedError(f"the model takes no shorter rows ({error!s:.200})") from None
        return self._varied(run, changes, record)

    @cached_property
    def _info(self) -> ModelInfo:
        return ModelInfo(look_at(self.config).blueprint)

    def padding(self) -> Findings:
        causal = is_causal(self._info.model)
        if not causal and "token_mask" not in read_batch(self.plain, 1)[0]:
            raise NotCheckedError("the model is not causal, and the batch has no token_mask that shows its padding")
        crop = partial(reshaping.cropped, causal=causal, whole=self._info.extra_inputs)
        return self._reshaped("padding", {}, partial(reshaping.padded, causal=causal), crop)

    def _skip_for_pairs(self, why: str) -> None:
        if look_at(self.config).config.data.pairs:
            raise NotCheckedError(why)

    def packing(self) -> Findings:
        self._skip_for_pairs("the two sides of a pair must share a row")
        unpack = partial(reshaping.unpacked, whole=self._info.extra_inputs)
        return self._reshaped("packing", {"data.document_masking": True}, reshaping.packed, unpack)

    def local_batch_size(self) -> Findings:
        training = self.config.training
        size = 1 if training.local_batch_size > 1 else training.batch_size_at(1)
        return self._varied("batches", {"training.local_batch_size": size, _MICROBATCH: None})

    def recomputation(self) -> Findings:
        findings = Findings()
        for mode in ("full", "selective"):
            found = self._varied(mode, {"activation_checkpoint.mode": mode})
            for check, (size, where) in found.worst.items():
                findings.add(check, size, f"{where}, in mode {mode}," if check in found.failures else where)
        return findings

    def compiling(self) -> Findings:
        if missing := missing_for_compile(kind_of(self.config.training.device)):
            raise NotCheckedError(f"torch.compile needs {missing}")
        return self._varied("compiled", {"compile.enable": True})

    def kernels(self) -> Findings:
        if self.config.training.device != "cpu":
            raise NotCheckedError("on a GPU, every row has its kernels")
        if library() is None:
            raise NotCheckedError("our C++ kernels could not be built")
        return self._varied("kernels", {}, kernels=True)

    def transformers(self) -> Findings:
        from torchtitan_like.tools.verify.outside import against_transformers

        (folder := self.folder / "transformers").mkdir()
        return against_transformers(self.alone("unused", _UNSAVED), self.plain, folder)

    @cached_property
    def _trained(self) -> tuple[TrainedModel, Any]:
        """The run validates on its own training data, which is enough to compare two figures."""
        from torchtitan_like.tools.verify.outside import trained_briefly

        if not (self.start.saves and self.start.loader_saves):
            raise NotCheckedError("the run cannot be saved")
        spec = engine.find_spec(self.config)
        sources = [
            source.model_dump(exclude={"weight"}, exclude_defaults=True)
            for source in training_sources(self.config).values()
        ]
        validation = {"enable": True, "steps": 1, "sources": sources} if spec.build_validator_fn else None
        try:
            return trained_briefly(self.alone("finished", {"validation": validation}), self.plain)
        except ConfigError:  # A loader of the spec's own need not read anything that validation can.
            return trained_briefly(self.alone("unvalidated"), self.plain)

    def eval(self) -> Findings:
        from torchtitan_like.tools.verify.outside import against_eval

        self._skip_for_pairs("`eval` measures text, and the run's loss is of pairs")
        return against_eval(*self._trained)

    def export(self) -> Findings:
        from torchtitan_like.tools.verify.outside import against_export

        return against_export(*self._trained, self.folder / "export")


_MICROBATCH = "parallelism.pipeline_parallel_microbatch_size"


@contextmanager
def _unless_refused() -> Iterator[None]:
    """A run that is refused is not wrong."""
    try:
        yield
    except ConfigError as error:
        raise NotCheckedError(f"such a run is refused: {error}") from None
