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
    """A run as callbacks, plugins and checkpoints see it. `Trainer` is one."""

    step: int
    """Steps done; during a step, the number of that step."""
    tokens: int
    """Tokens in those steps, over all ranks."""
    stop_reason: str | None
    """Set on all ranks alike, it ends the loop after the current step."""
    config: JobConfig
    stored_config: JobConfig
    """Without the plugins' changes, which a rerun makes again."""
    parallel_dims: ParallelDims
    device: torch.device
    tokenizer: Any
    model_args: Any
    blueprint: nn.Module
    """The unsplit model, on the meta device."""
    model_parts: list[nn.Module]
    """This rank's share of the model: one part, or one for each of its pipeline stages."""
    dataloader: protocols.DataLoader
    optimizers: protocols.Optimizers
    optimizer_state: Any
    """The `OptimizerState` through which checkpoints read and write them."""
    lr_schedulers: protocols.LRSchedulers
    metrics: protocols.MetricsProcessor
    stopwatch: Stopwatch

    @property
    def spec(self) -> protocols.Spec: ...
    @property
    def runner(self) -> Passes: ...
    @property
    def gradients(self) -> WholeGradient: ...
    @property
    def run_folder(self) -> DumpFolder: ...
    @property
    def checkpointer(self) -> Saves: ...
    @property
    def callbacks(self) -> Sequence["Callback"]: ...
    def call(self, hook: str, *arguments: Any) -> None: ...


@dataclass
class StepResult:
    """One step as callbacks see it. `loss` and `grad_norm` are scalars on the device, equal on every rank."""

    loss: Tensor
    grad_norm: Tensor
    """The whole model's, before clipping."""
    max_rank_loss: Tensor
    """The highest mean loss of any data rank."""
    lr: float
    skipped: bool = False
    """Set in `before_update`, on every rank alike, to leave the weights and the optimizer untouched."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Further figures. A step that is not logged gets a line for them."""
    terms: dict[str, Tensor] = field(default_factory=dict)
    """The objective's terms beside `loss`, unweighted, and the figures of a `SequenceLoss`."""
    routine: set[str] = field(default_factory=set)
    """The keys of `metrics` that every step has, and that are wanted only on logged steps."""
    requested: frozenset[str] = frozenset()
    """What `request` has asked for after this step, on every rank alike: `save`, `validate` or `stop`."""
    batch: BatchResult | None = None
    """What the step's passes have found, down to each sample's loss."""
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
    """Every hook runs on every rank, in the order of `Trainer.callbacks`, so it may use collectives."""

    @property
    def name(self) -> str:
        """The key of this callback's state in a checkpoint."""
        return type(self).__name__

    def on_train_start(self, trainer: TrainState) -> None:
        """The weights are initialised or restored, and `trainer.step` steps are done."""

    def before_step(self, trainer: TrainState) -> None:
        """`trainer.step` is the step about to run, counted from 1."""

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        """The gradients are complete and not yet clipped."""

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        """The weights are updated and the gradients released."""

    def before_validation(self, trainer: TrainState) -> None:
        """Validation is about to read the weights."""

    def on_validation(self, trainer: TrainState, metrics: dict[str, float]) -> None:
        """Validation has ended. What is added to `metrics` is logged too."""

    def on_checkpoint(self, trainer: TrainState) -> None:
        """The state of `trainer.step` is about to be saved, or copied to memory."""

    def on_rollback(self, trainer: TrainState) -> None:
        """The run has gone back to `trainer.step`, and every state is that of its checkpoint."""

    def on_train_end(self, trainer: TrainState) -> None:
        """The loop has ended without an error: at the last step, or because `trainer.stop_reason` was set."""

    def close(self) -> None:
        """Release what is held. Also runs after an error, so it must not wait for other ranks."""

    def state_dict(self) -> dict[str, Any]:
        """What to save: JSON values that are equal on every rank, and tensors under layout-independent keys."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave, on any layout."""
