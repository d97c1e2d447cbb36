"""The one interface through which logging, validation, checkpoints, signals and plugins join the loop."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor, nn

from torchtitan_like import protocols
from torchtitan_like.config import JobConfig
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.stopwatch import Stopwatch
from torchtitan_like.runtime.store import Location


class SampleLosses(NamedTuple):
    """This rank's part of some samples' losses."""

    numbers: Sequence[int]
    """Each sample's number in the global batch, from 0."""
    values: Tensor
    """[samples, ...], in float64."""

    def add_to(self, table: Tensor) -> None:
        """Adds each value to the row of its number. Numbers past the table's end belong to padding."""
        rows = [row for row, number in enumerate(self.numbers) if number < len(table)]
        numbers = torch.tensor([self.numbers[row] for row in rows], dtype=torch.long, device=table.device)
        table.index_add_(0, numbers, self.values[rows])


@dataclass(frozen=True)
class BatchResult:
    """What the forward and backward passes over one global batch have found."""

    share: protocols.Batch
    """This data rank's samples."""
    loss: Tensor
    """The main term's mean over the global batch."""
    max_rank_loss: Tensor
    """The highest mean of any data rank."""
    terms: dict[str, Tensor]
    """The mean of each other term, without its weight."""
    samples: SampleLosses | None
    """The sum of the main loss over each sample's tokens. None on a rank that adds nothing to it."""
    checksums: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)
    """In a step that `faults.audit_every` checks: those of this rank's intermediate results."""
    pixel_values: int = 0
    """How many the images of the global batch have."""


class Passes(Protocol):
    """Runs the split model on each data rank's share of a batch. All ranks call it together."""

    def accumulate(self, share: protocols.Batch, step: int, by_sample: bool = False) -> BatchResult: ...
    def sample_losses(self, result: BatchResult, may_rerun: bool = False) -> Tensor: ...
    def evaluate(self, share: protocols.Batch) -> Tensor: ...
    def score(self, pairs: Sequence[protocols.Pair], window: int) -> list[protocols.Score]: ...
    def evaluating(self) -> AbstractContextManager[None]: ...


class WholeGradient(Protocol):
    def finish(self) -> None: ...
    def norm(self) -> Tensor: ...


class DumpFolder(Protocol):
    location: Location

    def finished_step(self) -> int | None: ...
    def record_start(self, config: JobConfig) -> None: ...
    def record_finish(self, step: int) -> None: ...
    def fetch_history(self) -> None: ...
    def before_save(self) -> None: ...
    def report(self, step: int, tokens: int, **fields: Any) -> None: ...
    def report_end(self, **fields: Any) -> None: ...
    def take_requests(self) -> set[str]: ...


class Saves(Protocol):
    root: Location
    resumed: bool
    already_finished: bool

    @property
    def saved_step(self) -> int | None: ...
    @property
    def may_roll_back(self) -> bool: ...
    def give_up(self, trainer: "TrainState") -> NoReturn: ...
    def save(self, trainer: "TrainState") -> None: ...


class TrainState(Protocol):
    """The `trainer` that callbacks and plugins get. A `Trainer` has all of these attributes."""

    step: int
    """The number of steps that are done. During a step, it is the number of that step."""
    tokens: int
    """The tokens in the finished steps, over all ranks."""
    stop_reason: str | None
    """Set it to any text, on all ranks, to end the run after the current step."""
    config: JobConfig
    """The run's config, with its sections as attributes."""
    stored_config: JobConfig
    """The config without the plugins' changes, as checkpoints store it."""
    parallel_dims: ParallelDims
    """The layout, and this process's `rank` in it."""
    device: torch.device
    """This rank's device."""
    tokenizer: Any
    """It has `encode(text)`, `decode(ids)` and `vocab_size`."""
    model_args: Any
    """The model's args, with all overrides."""
    blueprint: nn.Module
    """The whole model on the meta device, so with shapes but no values."""
    model_parts: list[nn.Module]
    """The modules that this rank trains: the model, or one module for each of its pipeline stages."""
    dataloader: protocols.DataLoader
    """This rank's loader."""
    optimizers: protocols.Optimizers
    """Iterating over it gives the torch optimizers."""
    optimizer_state: Any
    """The `OptimizerState` through which checkpoints read and write them."""
    lr_schedulers: protocols.LRSchedulers
    """The schedule of the learning rate."""
    metrics: protocols.MetricsProcessor
    """The log. Its `should_log(step)` says whether a step is one of those that are logged."""
    stopwatch: Stopwatch

    @property
    def spec(self) -> protocols.Spec: ...
    @property
    def runner(self) -> Passes:
        """Its `accumulate(share, step)` runs the forward and backward passes on this rank's samples."""

    @property
    def gradients(self) -> WholeGradient:
        """After those passes, its `finish()` completes the gradients, and `norm()` returns their norm."""

    @property
    def run_folder(self) -> DumpFolder: ...
    @property
    def checkpointer(self) -> Saves: ...
    @property
    def callbacks(self) -> Sequence["Callback"]: ...
    def call(self, hook: str, *arguments: Any) -> None: ...


@dataclass
class StepResult:
    """What a step has found, as the hooks `before_update` and `after_step` get it."""

    loss: Tensor
    """The main loss over the global batch. It is a scalar on the device, and equal on every rank."""
    grad_norm: Tensor
    """The norm of the whole model's gradient, before clipping."""
    max_rank_loss: Tensor
    """The highest mean loss of any data-parallel rank."""
    lr: float
    """The learning rate of the first parameter group."""
    skipped: bool = False
    """Set it in `before_update`, on all ranks, to leave the weights and the optimizer untouched."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Add your own figures here. They are logged even on a step that otherwise would not be."""
    terms: dict[str, Tensor] = field(default_factory=dict)
    """The further terms of the loss, without their weights, and the figures of a `SequenceLoss`."""
    routine: set[str] = field(default_factory=set)
    """Add a key of `metrics` here to have it written only on the steps that are logged anyway."""
    requested: frozenset[str] = frozenset()
    """What the command `request` has asked for after this step: `save`, `validate` or `stop`."""
    batch: BatchResult | None = None
    """The results of the step's passes. Its `share` is this rank's samples, as `(inputs, labels)`."""
    _read: dict[str, float] = field(default_factory=dict, init=False, repr=False)
    _read_norm: Tensor | None = field(default=None, init=False, repr=False)

    @classmethod
    def of(cls, batch: BatchResult, grad_norm: Tensor, lr: float) -> "StepResult":
        return cls(batch.loss, grad_norm, batch.max_rank_loss, lr, terms=batch.terms, batch=batch)

    def logged_terms(self) -> dict[str, float]:
        """`terms`, under the names that the log gives them."""
        return {name if "/" in name else f"loss/{name}": float(value) for name, value in self.terms.items()}

    def read(self, **others: Tensor) -> dict[str, float]:
        """`loss`, `grad_norm` and any other scalars, by name. The host waits for the device only for new ones."""
        if others or not self._read:
            scalars = {"loss": self.loss, "grad_norm": self.grad_norm, **others}
            values = torch.stack([x.to(self.loss.device).float() for x in scalars.values()]).tolist()
            self._read |= zip(scalars, values, strict=True)
            self._read_norm = self.grad_norm
        return self._read

    def nearest_norm(self) -> Tensor:
        """`grad_norm`, on the host if it has been read already and no callback has replaced it since."""
        return torch.tensor(self._read["grad_norm"]) if self._read_norm is self.grad_norm else self.grad_norm


class Callback:
    """Subclass it, and override the hooks that you need. Every hook runs on every rank, so it may use collectives."""

    @property
    def name(self) -> str:
        """The key of this callback's state in a checkpoint."""
        return type(self).__name__

    def on_train_start(self, trainer: TrainState) -> None:
        """The weights are initialised or restored, and `trainer.step` steps are done."""

    def before_step(self, trainer: TrainState) -> None:
        """`trainer.step` is the step about to run, counted from 1."""

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        """The gradients are complete, and are not yet clipped."""

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        """The weights are updated and the gradients released."""

    def before_validation(self, trainer: TrainState) -> None:
        """Validation is about to read the weights."""

    def on_validation(self, trainer: TrainState, metrics: dict[str, float]) -> None:
        """Validation has ended. Any figure that you add to `metrics` is logged with its results."""

    def on_checkpoint(self, trainer: TrainState) -> None:
        """The state of `trainer.step` is about to be saved, or copied to memory."""

    def on_rollback(self, trainer: TrainState) -> None:
        """After a fault, the run has gone back to its checkpoint of `trainer.step`."""

    def on_train_end(self, trainer: TrainState) -> None:
        """The loop has ended without an error: at the last step, or because `trainer.stop_reason` was set."""

    def close(self) -> None:
        """Release what is held. Also runs after an error, so it must not wait for other ranks."""

    def state_dict(self) -> dict[str, Any]:
        """Return what checkpoints should save. Values other than tensors must be equal on every rank."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, perhaps in another layout."""
