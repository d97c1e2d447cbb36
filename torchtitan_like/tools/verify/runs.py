"""What each rank of a check runs: the real trainer, with a callback that records or compares all it does."""

import dataclasses
import itertools
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from torchtitan_like import engine
from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.config import JobConfig
from torchtitan_like.errors import ConfigError
from torchtitan_like.kernels.own import LEAST_WIDTH, kernels_for_steps
from torchtitan_like.model.dropout import stop_dropout
from torchtitan_like.model.init import copy_shard
from torchtitan_like.model.names import first_names, named_parameters, named_weights, whole
from torchtitan_like.plugins.record import PluginRecord
from torchtitan_like.protocols import IGNORE_INDEX, Batch
from torchtitan_like.runtime.device import random_state, seed_step
from torchtitan_like.step.batches import each_tensor, pad_rows, split_rows, take_share
from torchtitan_like.tools.verify.files import as_batch, as_tensors, path_of, read_batch, write, write_batch
from torchtitan_like.tools.verify.findings import Findings
from torchtitan_like.trainer import Trainer

# A gradient that is zero in theory, such as a key bias's, is pure rounding. So no tensor counts as smaller than this
# share of the size that it would have if its elements were as large as the model's are on average.
GRADIENT_FLOOR = 1e-2


class Setup(NamedTuple):
    """How a run differs from what its config says."""

    replays: bool = False
    """The recorded batches take the place of the spec's loader."""
    callbacks: bool = True
    """Whether those of the plugins run."""
    kernels: bool | None = None
    """Whether our C++ kernels are in use. None leaves that to the trainer."""


_AS_CONFIGURED = Setup()


@dataclasses.dataclass
class Start:
    """What building the run has shown of it."""

    callbacks: list[str]
    """Those of its plugins."""
    saves: bool
    loader_saves: bool
    replays: bool
    """Whether its loader depends on the ranks."""
    has_dropout: bool
    draws: bool

    def notes(self) -> list[str]:
        notes = []
        if self.has_dropout:
            notes.append("Dropout is off in these checks: its random draws depend on the layout.")
        if self.draws:
            notes.append(
                "The model draws random numbers in a step, and they depend on the layout, so expect differences. "
                "Turn its dropout or noise off for this check, with --model.args.KEY 0."
            )
        if not self.saves:
            notes.append("The run saves nothing, and its optimizer could not be saved, so no resume is checked.")
        elif not self.loader_saves:
            notes.append("The run saves nothing, and its dataloader has no state, so resumes replay its batches.")
        if self.replays:
            notes.append("The spec's dataloader depends on the ranks, so each layout replays the batches of one.")
        return notes


def _is_equal(ours: Any, wanted: Any, rows: Tensor) -> bool:
    """Compares two tensors, or two `Images`, in the rows that are marked."""
    if isinstance(wanted, Tensor):
        return torch.equal(ours.cpu()[rows], wanted[rows])
    pairs = itertools.compress(zip(ours.to("cpu").samples, wanted.samples, strict=True), rows.tolist())
    return all(one.keys() == two.keys() and all(torch.equal(one[n], two[n]) for n in one) for one, two in pairs)


def gather(config: JobConfig, folder: Path, must_save: bool) -> Start:
    """Leave the run's initial weights and its batches in `folder`. Unless it `must_save`, it need not be able to."""
    saves, end = True, Callback()
    with silent():
        try:
            trainer = _Trainer(config, end, _AS_CONFIGURED, folder)
        except ConfigError:
            if must_save:
                raise
            saves, config.checkpoint.enable = False, False
            trainer = _Trainer(config, end, _AS_CONFIGURED, folder)
        with closing(trainer):
            write(folder, "weights", 0, named_weights(trainer.model_parts))
            has_dropout = any([stop_dropout(module) for module in trainer.model_parts[0].modules()])  # noqa: C419
            batches, training = trainer.batches(), trainer.config.training
            for step in range(1, training.steps + 1):
                seed_step(training.seed, step, 0, trainer.device)
                write_batch(folder, step, take_share(batches, training.batch_size_at(step), 1))
            draws = _draws(trainer, split_rows(read_batch(folder, 1), trainer.runner.rows)[0])
            has_state = hasattr(trainer.dataloader, "state_dict")
            state: Any = trainer.dataloader.state_dict() if has_state else None
    replays = not (isinstance(state, dict) and state.get("layout_independent"))
    callbacks = [callback.name for callback in _of_plugins(trainer)]
    return Start(callbacks, saves, has_state or must_save, replays, has_dropout, draws)


def _draws(trainer: Trainer, batch: Batch) -> bool:
    """Whether a pass draws random numbers."""
    before = random_state(trainer.device)
    loss = trainer.runner.accumulate(batch, step=1).loss
    if trainer.config.training.exact:  # It seeds the generators itself, anew for each step.
        return not torch.equal(loss, trainer.runner.accumulate(batch, step=2).loss)
    return not torch.equal(before, random_state(trainer.device))


def record(config: JobConfig, folder: Path, bitwise: bool = False) -> None:
    """Run, and leave in `folder` what other runs must match.

    A `bitwise` check leaves dropout and the loader as they are, since `training.exact` answers for them.
    """
    with silent():
        _Trainer(config, _Recorder(folder, bitwise), _AS_CONFIGURED, folder).train()


def compare(
    config: JobConfig,
    folder: Path,
    stop: int | None = None,
    floor: float = GRADIENT_FLOOR,
    bitwise: bool = False,
    setup: Setup | None = None,
) -> Findings:
    """Run, or resume, until step `stop`, and compare all that this rank sees with the record."""
    comparer = _Comparer(folder, stop, floor, bitwise)
    with silent():
        trainer = _Trainer(config, comparer, setup or Setup(replays=(folder / "replay").exists()), folder)
        if not bitwise:  # Chunks that end inside sequences, however short.
            trainer.runner.objective.chunk_tokens = 3 * config.training.seq_len // 2 - 1
        trainer.train()
    return comparer.findings


@contextmanager
def silent() -> Iterator[None]:
    # Gathering a weight that is split along two axes makes every rank warn that it could be done faster.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    speaker, os.environ["LOG_RANK"] = os.environ.get("LOG_RANK", ""), "none"
    try:
        yield
    finally:
        os.environ["LOG_RANK"] = speaker


class _Trainer(Trainer):
    def __init__(self, config: JobConfig, watcher: Callback, setup: Setup, folder: Path) -> None:
        self.setup, spec = setup, dataclasses.replace(engine.find_spec(config), build_metrics_processor_fn=None)
        if setup.replays:
            spec.build_dataloader_fn = lambda *, dp_world_size, dp_rank, **_: _Replay(folder, dp_world_size, dp_rank)
        super().__init__(config, [watcher], spec)
        self.watcher = watcher
        if setup.kernels is not None:
            self.runner.kernels = kernels_for_steps(LEAST_WIDTH, True) if setup.kernels else nullcontext

    def _attach(self, own_callbacks: Sequence[Callback]) -> None:
        self.plugins = self.plugins if self.setup.callbacks else []
        super()._attach(own_callbacks)

    def batches(self) -> Iterator[Batch]:
        """Replayed ones have been checked as they were recorded."""
        return iter(self.dataloader) if self.setup.replays else super().batches()


def _of_plugins(trainer: Any) -> list[Callback]:
    """They come between the plugins' record and the caller's own."""
    first = next((n for n, callback in enumerate(trainer.callbacks) if isinstance(callback, PluginRecord)), None)
    return [] if first is None else trainer.callbacks[first + 1 : trainer.callbacks.index(trainer.watcher)]


class _Watcher(Callback):
    """Passes everything about each step to `see`, as whole tensors by name."""

    name = "verify"

    def __init__(self, folder: Path, bitwise: bool) -> None:
        self.folder, self.bitwise = folder, bitwise

    def see(self, trainer: TrainState, kind: str, tensors: dict[str, Tensor]) -> None:
        raise NotImplementedError

    def see_batch(self, trainer: TrainState, share: Batch) -> None:
        raise NotImplementedError

    def on_train_start(self, trainer: TrainState) -> None:
        for module in (module for part in trainer.model_parts for module in part.modules() if not self.bitwise):
            stop_dropout(module)
        self._see_whole(trainer, "weights", named_weights(trainer.model_parts))

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        assert result.batch is not None
        self.see_batch(trainer, result.batch.share)
        terms = {f"loss/{name}": value for name, value in result.terms.items()}
        self.see(trainer, "result", {"loss": result.loss, "gradient norm": result.grad_norm, **terms})
        trained = {name: p for name, p in named_parameters(trainer.model_parts).items() if p.requires_grad}
        gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained.items()}
        self._see_whole(trainer, "gradients", gradients)

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        self._see_whole(trainer, "weights", named_weights(trainer.model_parts))
        state = {}
        for callback in _of_plugins(trainer):
            for path, value in tree_flatten_with_path(callback.state_dict())[0]:
                if isinstance(value, Tensor | int):  # Its other numbers may be times.
                    state[callback.name + keystr(path)] = whole(torch.as_tensor(value).detach()).cpu()
        if state:
            self.see(trainer, "callbacks", state)

    def _see_whole(self, trainer: TrainState, kind: str, tensors: dict[str, Tensor]) -> None:
        same = first_names(trainer.blueprint)  # A pipeline stage may know a tied weight by its second name.
        self.see(trainer, kind, {same.get(name, name): whole(t.detach()).cpu() for name, t in tensors.items()})


class _Recorder(_Watcher):
    def see(self, trainer: TrainState, kind: str, tensors: dict[str, Tensor]) -> None:
        if trainer.parallel_dims.rank == 0:
            write(self.folder, kind, trainer.step, tensors)

    def see_batch(self, trainer: TrainState, share: Batch) -> None:
        dims = trainer.parallel_dims
        shares = [each_tensor(share, lambda x: x.to("cpu"))] * dims.size("batch")
        if len(shares) > 1:
            dist.all_gather_object(shares, shares[0], dims.get_group("batch"))
        self.see(trainer, "batch", as_tensors(take_share(iter(shares), len(shares) * len(share[1]), 1)))

    def on_train_end(self, trainer: TrainState) -> None:
        state = trainer.dataloader.state_dict()
        if not self.bitwise and not (isinstance(state, dict) and state.get("layout_independent")):
            (self.folder / "replay").touch()


class _Comparer(_Watcher):
    def __init__(self, folder: Path, stop: int | None, floor: float, bitwise: bool) -> None:
        super().__init__(folder, bitwise)
        self.stop, self.floor, self.findings = stop, floor, Findings()
        self.resumed = False

    def on_train_start(self, trainer: TrainState) -> None:
        self.resumed = trainer.step > 0
        super().on_train_start(trainer)

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        """Once compared, the gradients give way to the record's. Adam would make a whole step of their rounding."""
        super().before_update(trainer, result)
        if self.bitwise:
            return
        gradients, same = load_file(path_of(self.folder, "gradients", trainer.step)), first_names(trainer.blueprint)
        for name, parameter in named_parameters(trainer.model_parts).items():
            if parameter.grad is not None and same.get(name, name) in gradients:
                copy_shard(parameter.grad, gradients[same.get(name, name)])
        norm = load_file(path_of(self.folder, "result", trainer.step))["gradient norm"]
        result.grad_norm = norm.to(result.grad_norm)

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        super().after_step(trainer, result)
        if trainer.step == self.stop:
            trainer.stop_reason = "the check goes on in another layout"

    def see(self, trainer: TrainState, kind: str, tensors: dict[str, Tensor]) -> None:
        expected = load_file(path_of(self.folder, kind, trainer.step))
        runner: Any = trainer.runner
        figures = [] if self.bitwise else [f"loss/{name}" for name in runner.objective.figures]
        if kind == "result":
            # The figures of a `SequenceLoss` are differences that may be zero, or flip with the last bit.
            for name, value in ((name, value) for name, value in tensors.items() if name not in figures):
                check, _, term = name.partition("/")
                size = _relative(value.cpu(), expected[name], _norm(expected[name]))
                self._add(check, size, f"step {trainer.step} of the term {term}" if term else f"step {trainer.step}")
        elif kind == "gradients":
            for name, size in _sizes(expected, self.floor).items():
                if name in tensors:
                    self._add("gradients", _relative(tensors[name], expected[name], size), name)
        elif kind == "callbacks":
            for name in tensors.keys() & expected.keys():
                self._add(
                    "weights", _relative(tensors[name], expected[name], _norm(expected[name])), f"the state {name}"
                )
        else:
            self._compare_weights(trainer.step, tensors, expected)

    def see_batch(self, trainer: TrainState, share: Batch) -> None:
        recorded, dims = load_file(path_of(self.folder, "batch", trainer.step)), trainer.parallel_dims
        inputs, labels = _share(recorded, dims.size("batch"), dims.index("batch"))
        if labels.shape != share[1].shape:
            return self._add("batches", math.inf, f"the shape of step {trainer.step}")
        trained = (labels != IGNORE_INDEX) | (share[1].cpu() != IGNORE_INDEX)
        real = trained.reshape(len(labels), -1).any(1)  # Padding may hold anything.
        ours = {**share[0], "labels": share[1]}
        for name, wanted in {**inputs, "labels": labels}.items():
            equal = name in ours and _is_equal(ours[name], wanted, real)
            self._add("batches", 0.0 if equal else math.inf, f"{name} of step {trainer.step}")

    def _compare_weights(self, step: int, weights: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
        """Relative to how far the steps moved a weight, since beside the weight itself a wrong update looks small."""
        initial = load_file(path_of(self.folder, "weights", 0))
        moved = _sizes({name: _minus(expected[name], initial[name]) for name in expected}, self.floor)
        for name, weight in weights.items():
            if step == 0:
                self._add("initial weights", _relative(weight, expected[name], _norm(expected[name])), name)
            else:  # Each update rounds the weight to float32, which the tolerance must leave room for.
                self._add("weights", _relative(weight, expected[name], moved[name] + 1e-3 * _norm(weight)), name)

    def _add(self, check: str, size: float, where: str) -> None:
        self.findings.add("resume" if self.resumed else check, size, f"{check}: {where}" if self.resumed else where)


def _norm(tensor: Tensor) -> float:
    is_wide = tensor.is_complex() or tensor.dtype == torch.float32
    return float(torch.linalg.vector_norm(tensor if is_wide else tensor.double()))


def _relative(actual: Tensor, expected: Tensor, size: float) -> float:
    if actual.shape != expected.shape:
        return math.inf
    if torch.equal(actual, expected):
        return 0.0
    # A difference too small for its square must not pass for none.
    return max(_norm(_minus(actual, expected)), 1e-30) / size if size else math.inf


def _minus(one: Tensor, other: Tensor) -> Tensor:
    return one - other if one.dtype == other.dtype == torch.float32 else one.double() - other.double()


def _sizes(tensors: dict[str, Tensor], floor: float) -> dict[str, float]:
    norms = {name: _norm(tensor) for name, tensor in tensors.items()}
    mean_square = sum(norm**2 for norm in norms.values()) / max(1, sum(t.numel() for t in tensors.values()))
    return {name: max(norm, floor * math.sqrt(mean_square * tensors[name].numel())) for name, norm in norms.items()}


def _share(recorded: dict[str, Tensor], data_ranks: int, rank: int) -> Batch:
    batch = pad_rows(as_batch(recorded), data_ranks)
    return split_rows(batch, len(batch[1]) // data_ranks)[rank]


@dataclasses.dataclass
class _Replay:
    """The recorded batches, as a loader that any layout can share out."""

    folder: Path
    data_ranks: int
    rank: int
    step: int = 0
    follows_seq_len_schedule = True

    def __iter__(self) -> Iterator[Batch]:
        while True:
            self.step += 1
            yield _share(load_file(path_of(self.folder, "batch", self.step)), self.data_ranks, self.rank)

    def state_dict(self) -> dict[str, Any]:
        return {"layout_independent": True, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
