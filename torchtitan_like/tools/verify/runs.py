"""What each rank of a check runs: the real trainer, with a callback that records or compares all it does."""

import dataclasses
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from torchtitan_like import engine
from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.config import JobConfig
from torchtitan_like.errors import RunError
from torchtitan_like.model.names import first_names, named_parameters, named_weights, whole
from torchtitan_like.optim import build_lr_schedulers, build_optimizers
from torchtitan_like.protocols import IGNORE_INDEX, Batch
from torchtitan_like.runtime.device import random_state
from torchtitan_like.step.batches import pad_rows, split_rows
from torchtitan_like.tools.verify.findings import Findings
from torchtitan_like.train_spec import TrainSpec
from torchtitan_like.trainer import Trainer

# A gradient that is zero in theory, such as a key bias's, is pure rounding. So no tensor counts as smaller than this
# share of the size that it would have if its elements were as large as the model's are on average.
GRADIENT_FLOOR = 1e-2


def record(config: JobConfig, folder: Path, bitwise: bool = False) -> list[str]:
    """Run, and leave in `folder` what other runs must match. Returns what the user should know.

    A `bitwise` check leaves dropout and the loader as they are, since `training.exact` answers for them.
    """
    recorder = _Recorder(folder, bitwise)
    _train(config, _spec(config), recorder)
    notes = ["Dropout is off in these checks: its random draws depend on the layout."] if recorder.had_dropout else []
    if recorder.drew and not bitwise:
        notes.append(
            "The model draws random numbers in a step, and they depend on the layout, so expect differences. "
            "Turn its dropout or noise off for this check, with --model.args.KEY 0."
        )
    if engine.find_spec(config).build_optimizers_fn is not build_optimizers:
        notes.append("These checks use the stock SGD in place of the spec's own optimizers.")
    if (folder / "replay").exists():
        notes.append("The spec's dataloader depends on the ranks, so every layout replays the batches of one process.")
    return notes


def compare(
    config: JobConfig, folder: Path, stop: int | None = None, floor: float = GRADIENT_FLOOR, bitwise: bool = False
) -> Findings:
    """Run, or resume, until step `stop`, and compare all that this rank sees with the record."""
    spec = _spec(config)
    if (folder / "replay").exists():
        spec.build_dataloader_fn = lambda *, dp_world_size, dp_rank, **_: _Replay(folder, dp_world_size, dp_rank)
    comparer = _Comparer(folder, stop, floor, bitwise)
    _train(config, spec, comparer)
    return comparer.findings


def _spec(config: JobConfig) -> TrainSpec:
    """The stock optimizers, because a spec's own need not know SGD, and Adam hides a gradient's wrong scale."""
    return dataclasses.replace(
        engine.find_spec(config),
        build_optimizers_fn=build_optimizers,
        build_lr_schedulers_fn=build_lr_schedulers,
        build_metrics_processor_fn=None,
    )


def _train(config: JobConfig, spec: TrainSpec, watcher: "_Watcher") -> None:
    # Gathering a weight that is split along two axes makes every rank warn that it could be done faster.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    speaker, os.environ["LOG_RANK"] = os.environ.get("LOG_RANK", ""), "none"
    try:
        trainer = Trainer(config, [watcher], spec)
        if isinstance(watcher, _Comparer) and not watcher.bitwise:  # Chunks that end inside sequences, however short.
            trainer.runner.objective.chunk_tokens = 3 * config.training.seq_len // 2 - 1
        trainer.train()
    finally:
        os.environ["LOG_RANK"] = speaker


def _stop_dropout(module: nn.Module) -> bool:
    """Zero a dropout layer's rate, and any rate that a module keeps for a functional call, as attention does."""
    is_layer = "drop" in type(module).__name__.lower()
    rates = [
        name
        for name, value in vars(module).items()
        if ("drop" in name.lower() or (is_layer and name == "p")) and isinstance(value, float) and 0 < value < 1
    ]
    vars(module).update(dict.fromkeys(rates, 0.0))
    return bool(rates)


class _Watcher(Callback):
    """Passes everything about each step to `see`, as whole tensors by name."""

    name = "verify"

    def __init__(self, folder: Path, bitwise: bool) -> None:
        self.folder, self.bitwise = folder, bitwise
        self.had_dropout = self.drew = False

    def see(self, trainer: TrainState, kind: str, tensors: dict[str, Tensor]) -> None:
        raise NotImplementedError

    def path(self, kind: str, step: int) -> Path:
        return self.folder / f"{kind}-{step}.safetensors"

    def on_train_start(self, trainer: TrainState) -> None:
        for module in (module for part in trainer.model_parts for module in part.modules() if not self.bitwise):
            self.had_dropout |= _stop_dropout(module)
        accumulate = trainer.runner.accumulate

        def watched(share: Batch) -> tuple[Tensor, Tensor]:
            self.see(trainer, "batch", {**share[0], "labels": share[1]})
            before, losses = random_state(trainer.device), accumulate(share)
            self.drew |= not torch.equal(before, random_state(trainer.device))
            return losses

        vars(trainer.runner)["accumulate"] = watched
        self._see_whole(trainer, "weights", named_weights(trainer.model_parts))

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        terms = {f"loss/{name}": value for name, value in result.terms.items()}
        self.see(trainer, "result", {"loss": result.loss, "gradient norm": result.grad_norm, **terms})
        trained = {name: p for name, p in named_parameters(trainer.model_parts).items() if p.requires_grad}
        gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained.items()}
        self._see_whole(trainer, "gradients", gradients)

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        self._see_whole(trainer, "weights", named_weights(trainer.model_parts))

    def _see_whole(self, trainer: TrainState, kind: str, tensors: dict[str, Tensor]) -> None:
        same = first_names(trainer.blueprint)  # A pipeline stage may know a tied weight by its second name.
        self.see(trainer, kind, {same.get(name, name): whole(t.detach()).cpu() for name, t in tensors.items()})


class _Recorder(_Watcher):
    def see(self, trainer: TrainState, kind: str, tensors: dict[str, Tensor]) -> None:
        if kind == "result" and not all(value.isfinite() for value in tensors.values()):
            raise RunError(f"the loss or gradient of step {trainer.step} is not finite even in one process")
        dims, tensors = trainer.parallel_dims, {name: t.cpu().contiguous().clone() for name, t in tensors.items()}
        if kind == "batch" and dims.size("batch") > 1:
            shares: list[Any] = [None] * dims.size("batch")
            dist.all_gather_object(shares, tensors, dims.get_group("batch"))
            tensors = {name: torch.cat([share[name] for share in shares]) for name in tensors}
        if dims.rank == 0:
            save_file(tensors, self.path(kind, trainer.step))

    def on_train_end(self, trainer: TrainState) -> None:
        if not self.bitwise and not trainer.dataloader.state_dict().get("layout_independent"):
            (self.folder / "replay").touch()


class _Comparer(_Watcher):
    def __init__(self, folder: Path, stop: int | None, floor: float, bitwise: bool) -> None:
        super().__init__(folder, bitwise)
        self.stop, self.floor, self.findings = stop, floor, Findings()
        self.resumed = False

    def on_train_start(self, trainer: TrainState) -> None:
        self.resumed = trainer.step > 0
        super().on_train_start(trainer)

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        super().after_step(trainer, result)
        if trainer.step == self.stop:
            trainer.stop_reason = "the check goes on in another layout"

    def see(self, trainer: TrainState, kind: str, tensors: dict[str, Tensor]) -> None:
        expected = load_file(self.path(kind, trainer.step))
        if kind == "batch":
            inputs, labels = _share(expected, trainer.parallel_dims.size("batch"), trainer.parallel_dims.index("batch"))
            trained = (labels != IGNORE_INDEX) | (tensors["labels"].cpu() != IGNORE_INDEX)
            real = trained.any(1)  # Padding may hold anything.
            for name, wanted in {**inputs, "labels": labels}.items():
                equal = name in tensors and torch.equal(tensors[name].cpu()[real], wanted[real])
                self._add("batches", 0.0 if equal else math.inf, f"{name} of step {trainer.step}")
        elif kind == "result":
            for name, value in tensors.items():
                check, _, term = name.partition("/")
                size = _relative(value.cpu(), expected[name], _norm(expected[name]))
                self._add(check, size, f"step {trainer.step}" + f" of the term {term}" * bool(term))
        elif kind == "gradients":
            for name, size in _sizes(expected, self.floor).items():
                if name in tensors:
                    self._add("gradients", _relative(tensors[name], expected[name], size), name)
        else:
            self._compare_weights(trainer.step, tensors, expected)

    def _compare_weights(self, step: int, weights: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
        """Relative to how far the steps moved a weight, since beside the weight itself a wrong update looks small."""
        initial = load_file(self.path("weights", 0))
        moved = _sizes({name: expected[name].double() - initial[name].double() for name in expected}, self.floor)
        for name, weight in weights.items():
            if step == 0:
                self._add("initial weights", _relative(weight, expected[name], _norm(expected[name])), name)
            else:  # Each update rounds the weight to float32, which the tolerance must leave room for.
                self._add("weights", _relative(weight, expected[name], moved[name] + 1e-3 * _norm(weight)), name)

    def _add(self, check: str, size: float, where: str) -> None:
        self.findings.add("resume" if self.resumed else check, size, f"{check}: {where}" if self.resumed else where)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor if tensor.is_complex() else tensor.double()))


def _relative(actual: Tensor, expected: Tensor, size: float) -> float:
    if actual.shape != expected.shape:
        return math.inf
    if torch.equal(actual, expected):
        return 0.0
    return _norm(actual.double() - expected.double()) / size if size else math.inf


def _sizes(tensors: dict[str, Tensor], floor: float) -> dict[str, float]:
    norms = {name: _norm(tensor) for name, tensor in tensors.items()}
    mean_square = sum(norm**2 for norm in norms.values()) / max(1, sum(t.numel() for t in tensors.values()))
    return {name: max(norm, floor * math.sqrt(mean_square * tensors[name].numel())) for name, norm in norms.items()}


def _share(recorded: dict[str, Tensor], data_ranks: int, rank: int) -> Batch:
    inputs = dict(recorded)
    labels = inputs.pop("labels")
    batch = pad_rows((inputs, labels), data_ranks)
    return split_rows(batch, len(batch[1]) // data_ranks)[rank]


@dataclasses.dataclass
class _Replay:
    """The recorded batches, as a loader that any layout can share out."""

    folder: Path
    data_ranks: int
    rank: int
    step: int = 0

    def __iter__(self) -> Iterator[Batch]:
        while True:
            self.step += 1
            yield _share(load_file(self.folder / f"batch-{self.step}.safetensors"), self.data_ranks, self.rank)

    def state_dict(self) -> dict[str, Any]:
        return {"layout_independent": True, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
