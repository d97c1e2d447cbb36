"""Forward and backward over one rank's share of a batch. Pipelining or not is hidden here."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.flops import sparsity_of
from torchtitan_like.model.info import ModelInfo, is_causal
from torchtitan_like.nn import BatchTotal
from torchtitan_like.objective.losses import CrossEntropy
from torchtitan_like.objective.tally import Tally
from torchtitan_like.objective.total import Objective
from torchtitan_like.parallel.casts import casts_of
from torchtitan_like.parallel.context import take_own_chunks
from torchtitan_like.parallel.fsdp import fsdp_modules
from torchtitan_like.parallel.gathering import Gathering
from torchtitan_like.parallel.pipeline import Pipeline
from torchtitan_like.parallel.rules import microbatch_rows
from torchtitan_like.parallel.stage import LABELS, stage_of
from torchtitan_like.protocols import IGNORE_INDEX, Batch, Pair, PipelineSchedule, Score
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.step.batches import (
    denominator,
    each_tensor,
    pad_rows,
    real_tokens,
    split_rows,
    with_padding_apart,
    without_padding,
)
from torchtitan_like.step.scoring import Scoreboard


def _rows(x: Tensor) -> Tensor:
    return x.reshape(len(x), -1)


class Runner:
    def __init__(
        self,
        parts: list[nn.Module],
        parallel_dims: ParallelDims,
        job_config: JobConfig,
        loss_fn: Any,
        pp_schedule: PipelineSchedule | None = None,
        has_first_stage: bool = True,
        has_last_stage: bool = True,
    ) -> None:
        self.parts, self.dims, self.schedule = parts, parallel_dims, pp_schedule
        self.has_first_stage, self.has_last_stage = has_first_stage, has_last_stage
        self.objective = loss_fn if isinstance(loss_fn, Objective) else Objective(loss_fn)
        self.sharded, self.is_compiled = fsdp_modules(parts), job_config.compile.enable is True
        self.gathering = Gathering(parts, parallel_dims, job_config)
        self.casts = casts_of(parts[0])
        self.rows = pp_schedule.rows if isinstance(pp_schedule, Pipeline) else job_config.training.local_batch_size
        if pp_schedule is None and not self.sharded:
            seq_len, sparsity = job_config.training.seq_len, sparsity_of(parts[0])
            self.rows = microbatch_rows(self.rows, seq_len, parallel_dims.kind, sparsity=sparsity)
        self.infos = [ModelInfo(part) for part in parts]
        self.takes = {name for name in ("positions", "document_ids", "sample_weights") if self.infos[0].takes(name)}
        self.is_causal = is_causal(parts[0])
        self.totals = [list(info.of_type(BatchTotal).values()) for info in self.infos]
        self._idle: set[str] = set()
        self.teachers: dict[str, Any] = {}  # The `RunningTeacher` of each term that has one.
        self.terms: dict[str, Tensor] = {}
        """After `accumulate`: the mean over the global batch of each term but the main one."""
        self.wants_samples = False
        """Whether a spec's own loss is to be called a second time, sample by sample. Ours needs no second call."""
        self.kernels: Callable[[], AbstractContextManager[None]] = nullcontext
        """Entered for all forward and backward passes."""
        self._latest: tuple[Batch, Tensor, Tally] | None = None

    def autocast(self) -> torch.autocast:
        """Mixed precision, unless FSDP already casts the weights as it gathers them."""
        enabled = self.dims.compute_dtype != torch.float32 and not self.sharded
        return torch.autocast(self.dims.device.type, torch.bfloat16, enabled=enabled)

    def accumulate(self, share: Batch) -> tuple[Tensor, Tensor]:
        """Add this share's part of the gradient. Returns the global batch's mean loss, and the highest of any rank."""
        objective, (inputs, labels) = self.objective, self._padded(self._hiding_padding(share))
        real = real_tokens((inputs, labels), self.is_causal)
        own_labels = {name: term.labels((inputs, labels)) for name, term in objective.terms.items() if term.labels}
        for name, given in own_labels.items():
            inputs[LABELS + name] = without_padding(given, (inputs, labels), real)
        counted = [real.sum(), *((inputs[LABELS + name] != IGNORE_INDEX).sum() for name in own_labels)]
        counts, others = self._sum_over("batch", denominator((inputs, labels)), counted)
        totals = torch.cat([counts.sum()[None], others])
        scale, token_scale, *scales = (1 / totals.where(totals != 0, 1)).float()
        if "sample_weights" in self.takes:
            inputs["sample_weights"] = real * token_scale

        self._count_totals((inputs, labels))
        objective.scale = scale
        objective.scales = dict.fromkeys(objective.terms, scale) | dict(zip(own_labels, scales, strict=True))
        try:
            with self._tallying((inputs, labels), scale, self.wants_samples):
                total = self._run_all((inputs, labels), train=True)
        finally:
            objective.scale, objective.scales = 1.0, {}
            for module in (module for of_part in self.totals for module in of_part):
                module.value = None
        own_terms = self._take_terms()
        losses, terms = self._sum_over("world", total, list(own_terms.values()))
        self.terms = {name: x / objective.auxiliary.get(name, 1) for name, x in zip(own_terms, terms, strict=True)}
        return losses.sum().float(), (losses / scale / counts.where(counts > 0, 1)).max().float()

    def sample_losses(self, may_rerun: bool = False) -> Tensor:
        """[rows, 2] of the latest `accumulate`: this rank's part of each sample's main loss, and of its count."""
        if self._latest is None:
            return torch.zeros(0, 2, dtype=torch.float64)
        (inputs, labels), scale, tally = self._latest
        if may_rerun and type(self.objective.loss_fn) is not CrossEntropy and not tally.calls_again:
            with self.evaluating(), self._tallying((inputs, labels), torch.ones_like(scale), calls_again=True):
                self._run_all((inputs, labels), train=False)
            _, scale, tally = self._latest
        if (losses := tally.by_sample()) is None or self.dims.index("tp"):
            return torch.zeros(0, 2, dtype=torch.float64)
        counts = _rows(inputs.get("loss_denominator", labels != IGNORE_INDEX)).sum(1) * (self.dims.index("cp") == 0)
        return torch.stack([losses / scale, counts.double()], 1)

    @contextmanager
    def _tallying(self, share: Batch, scale: Tensor, calls_again: bool) -> Iterator[None]:
        self.objective.tally = Tally(len(share[1]), share[1][0].numel() // self.dims.cp, calls_again)
        self._latest = share, scale, self.objective.tally
        try:
            yield
        finally:
            self.objective.tally = None

    def evaluate(self, share: Batch) -> Tensor:
        """The sum of the main loss over all ranks' shares."""
        with self.evaluating():
            total = self._run_all(self._padded(self._hiding_padding(share)), train=False)
        return self.dims.all_reduce(total, "world")

    def score(self, pairs: Sequence[Pair], window: int) -> list[Score]:
        """All ranks give the same pairs, and the data ranks divide them. The model sees `window` tokens at most."""
        if not self.is_causal or self.infos[0].extra_inputs:
            raise ConfigError(f"scoring needs a causal model that takes only tokens, which {self.infos[0].name} is not")
        board, loss_fn = Scoreboard(pairs, window, self.dims), self.objective.loss_fn
        self.objective.loss_fn = board
        try:
            with self.evaluating():
                for share in board.shares(self.rows, self.is_compiled or self.dims.exact or self.schedule is not None):
                    self._run_all(self._padded(share), train=False)
        finally:
            self.objective.loss_fn = loss_fn
        return board.scores()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [part.training for part in self.parts]
        try:
            for part in self.parts:
                part.eval()
            with torch.no_grad():
                yield
        finally:
            for part, mode in zip(self.parts, modes, strict=True):
                part.train(mode)
            for module in self.sharded:  # With no backward pass, FSDP would keep gathered weights that go stale.
                module.reshard()

    def _count_totals(self, share: Batch) -> None:
        """Fill each `BatchTotal`, whose copies on this rank's stages share one tensor."""
        values = [torch.zeros(module.size, dtype=torch.float64, device=self.dims.device) for module in self.totals[0]]
        if not values:
            return
        copies = [pair for of_part in self.totals for pair in zip(of_part, values, strict=True)]
        for module, value in copies:
            module.value, module.is_open = value, True
        with self.evaluating():
            self._run_all(share, train=False)
        for module, _ in copies:
            module.is_open = False
        for value in values:
            self.dims.all_reduce(value, "world")

    def _hiding_padding(self, share: Batch) -> Batch:
        """Decided while the share is on the host. Under `training.exact`, no unit may depend on the others."""
        mask = share[0].get("token_mask")
        if self.is_causal or mask is None or "document_ids" not in self.takes:
            return share
        return with_padding_apart(share) if self.dims.exact or not mask.all() else share

    def _padded(self, share: Batch) -> Batch:
        """On the device. A pipeline's schedule keeps its shapes, so it gets only whole passes."""
        share = each_tensor(share, lambda tensor: tensor.to(self.dims.device, non_blocking=True))
        return share if self.schedule is None else pad_rows(share, self.rows)

    def _sum_over(self, axis: str, value: Tensor, others: Sequence[Tensor | float]) -> tuple[Tensor, Tensor]:
        """In one collective: `value`, kept apart for each data rank, and the `others`."""
        ranks = self.dims.size("batch")
        table = value.new_zeros(ranks + len(others), dtype=torch.float64)
        for place, each in [(self.dims.index("batch"), value), *enumerate(others, ranks)]:
            table[place] = each
        self.dims.all_reduce(table, axis)
        return table[:ranks], table[ranks:]

    def _take_terms(self) -> dict[str, Tensor | float]:
        """This rank's part of each term. All tensor-parallel ranks have those at the head, but not those in blocks."""
        objective = self.objective
        terms = {name: objective.totals.pop(name, 0.0) * (self.dims.index("tp") == 0) for name in objective.terms}
        terms |= dict.fromkeys(objective.auxiliary, 0.0)
        for module in (module for info in self.infos for module in info.auxiliary_losses.values()):
            if not isinstance(module.total, Tensor) and module.name not in self._idle:
                self._idle.add(module.name)
                notice(f"An AuxiliaryLoss {module.name} added nothing. It needs sample_weights, and its result used.")
            if module.name in objective.auxiliary:
                terms[module.name] += module.total
            module.total = 0.0
        return terms

    def _run_all(self, share: Batch, train: bool) -> Tensor:
        """This rank's part of the main loss."""
        backward_passes = math.ceil(len(share[1]) / self.rows) if train else 0
        with self.kernels(), self.casts.in_use(backward_passes) if self.casts else nullcontext():
            return self._run_microbatches(share, train)

    def _run_microbatches(self, share: Batch, train: bool) -> Tensor:
        microbatches = split_rows(self._own_tokens(share), self.rows)
        total = torch.zeros((), dtype=torch.float64, device=self.dims.device)
        for microbatch in microbatches if self.schedule else self.gathering.each(microbatches, train):
            total += self.run(microbatch, train)
        return total * (self.dims.index("tp") == 0)

    def run(self, batch: Batch, train: bool) -> Tensor | float:
        """One microbatch of this rank's own tokens, or one pass of a pipeline."""
        for teacher in self.teachers.values() if train else ():
            teacher.run(batch)
        return (
            self._run_model(batch, train) if self.schedule is None else self._run_schedule(self.schedule, batch, train)
        )

    def _own_tokens(self, share: Batch) -> Batch:
        """What `forward` and the loss get: under context parallel, this rank's chunks of each sequence."""
        inputs, labels = dict(share[0]), share[1]
        inputs.pop("loss_denominator", None)
        inputs.pop("token_mask", None)
        if "document_ids" in inputs and "positions" not in self.takes:
            inputs.pop("positions", None)
        if self.dims.cp == 1:
            return inputs, labels
        shape, own = labels.shape[:2], partial(take_own_chunks, rank=self.dims.index("cp"), size=self.dims.cp)
        inputs.setdefault("positions", torch.arange(shape[1], device=labels.device).expand(shape))
        by_token = [
            name for name, x in inputs.items() if x.shape[:2] == shape and name not in self.infos[0].extra_inputs
        ]
        return inputs | {name: own(inputs[name]) for name in by_token}, own(labels)

    def _run_model(self, microbatch: Batch, train: bool) -> Tensor:
        (model,), (inputs, labels) = self.parts, microbatch
        tokens = inputs.pop("input")
        with nullcontext() if self.casts and self.casts.replaces_autocast else self.autocast():
            if stage_of(model):
                loss = model(tokens, labels=labels, **inputs)
            else:
                weights = inputs.pop("loss_weights", None)
                loss = self.objective(model(tokens, **inputs), labels, weights)
        if train:
            loss.backward()
        return loss.detach()

    def _run_schedule(self, schedule: PipelineSchedule, batch: Batch, train: bool) -> Tensor | float:
        inputs, labels = batch
        tokens = inputs.pop("input")
        if isinstance(schedule, Pipeline):
            inputs |= {"tokens": tokens, "labels": labels}
        elif "loss_weights" in inputs:
            raise ConfigError("batches with loss_weights need the default pipelining_fn, which hands them to the loss")
        losses: list[Tensor] = []
        targets = {"target": labels, "losses": losses} if self.has_last_stage else {}
        with self.autocast():
            run = schedule.step if train else schedule.eval
            run(*([tokens] if self.has_first_stage else []), **inputs, **targets, return_outputs=False)
        return torch.stack(losses).detach().sum(dtype=torch.float64) if losses else 0.0
