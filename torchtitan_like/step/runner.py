"""Forward and backward over one rank's share of a batch. Pipelining or not is hidden here."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.config import JobConfig
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import accepts
from torchtitan_like.objective.losses import Objective
from torchtitan_like.parallel.context import take_own_chunks
from torchtitan_like.parallel.fsdp import fsdp_modules
from torchtitan_like.parallel.pipeline import Pipeline
from torchtitan_like.protocols import IGNORE_INDEX, Batch, PipelineSchedule
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.layouts import divisors
from torchtitan_like.step.batches import denominator, each_tensor, pad_rows, split_rows

# Up to four cores gain nothing from more tokens at once, whose activations take memory and overflow the caches.
CPU_TOKENS = 1024


def cpu_rows(rows: int, seq_len: int) -> int:
    """The size of the equal parts in which a CPU takes a microbatch."""
    most = CPU_TOKENS * max(1, torch.get_num_threads() // 4)
    return max((part for part in divisors(rows) if part * seq_len <= most), default=1)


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
        self.sharded = fsdp_modules(parts)
        self.rows = pp_schedule.rows if isinstance(pp_schedule, Pipeline) else job_config.training.local_batch_size
        if parallel_dims.device.type == "cpu" and pp_schedule is None and not self.sharded:
            self.rows = cpu_rows(self.rows, job_config.training.seq_len)
        self.takes = {name for name in ("positions", "sample_weights") if accepts(parts[0], name)}

    def autocast(self) -> torch.autocast:
        """Mixed precision, unless FSDP already casts the weights as it gathers them."""
        enabled = self.dims.compute_dtype != torch.float32 and not self.sharded
        return torch.autocast(self.dims.device.type, torch.bfloat16, enabled=enabled)

    def accumulate(self, share: Batch) -> tuple[Tensor, Tensor]:
        """Add this share's part of the gradient. Returns the global batch's mean loss, and the highest of any rank."""
        inputs, labels = share = self._on_device(share)
        counts = self._by_data_rank(denominator(share), "batch")
        scale = (1 / counts.sum().where(counts.any(), 1)).float()
        if "sample_weights" in self.takes:
            real = inputs["loss_denominator"] != 0 if "loss_denominator" in inputs else (labels != IGNORE_INDEX).any(1)
            inputs["sample_weights"] = real * scale
        self.objective.scale = scale
        try:
            losses = self._run_all(share, train=True)
        finally:
            self.objective.scale = 1.0
        return losses.sum().float(), (losses / scale / counts.where(counts > 0, 1)).max().float()

    def evaluate(self, share: Batch) -> Tensor:
        """The sum of the loss over all ranks' shares."""
        with self.evaluating():
            return self._run_all(self._on_device(share), train=False).sum()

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

    def _on_device(self, batch: Batch) -> Batch:
        return each_tensor(batch, lambda tensor: tensor.to(self.dims.device, non_blocking=True))

    def _by_data_rank(self, value: Tensor, axis: str) -> Tensor:
        """One number for each data rank, summed over `axis`."""
        values = value.new_zeros(self.dims.size("batch"), dtype=torch.float64)
        values[self.dims.index("batch")] = value
        return self.dims.all_reduce(values, axis)

    def _run_all(self, share: Batch, train: bool) -> Tensor:
        if self.schedule is not None:
            share = pad_rows(share, self.rows)  # A schedule keeps its shapes.
        microbatches = split_rows(self._own_tokens(share), self.rows)
        total = torch.zeros((), dtype=torch.float64, device=self.dims.device)
        for microbatch in microbatches:
            if self.schedule is not None:
                total += self._run_schedule(self.schedule, microbatch, train)
                continue
            for module in self.sharded if self.dims.dp_replicate > 1 else ():  # Replicas need only meet once a step.
                module.set_requires_all_reduce(microbatch is microbatches[-1], recurse=False)
            total += self._run_model(microbatch, train)
        return self._by_data_rank(total * (self.dims.index("tp") == 0), "world")

    def _own_tokens(self, share: Batch) -> Batch:
        """What `forward` and the loss get: under context parallel, this rank's chunks of each sequence."""
        inputs, labels = dict(share[0]), share[1]
        inputs.pop("loss_denominator", None)
        if "document_ids" in inputs and "positions" not in self.takes:
            inputs.pop("positions", None)
        if self.dims.cp == 1:
            return inputs, labels
        inputs.setdefault("positions", torch.arange(labels.shape[1], device=labels.device).expand_as(labels))
        rank, size = self.dims.index("cp"), self.dims.cp
        return each_tensor(
            (inputs, labels), lambda x: take_own_chunks(x, rank, size) if x.shape[:2] == labels.shape else x
        )

    def _run_model(self, microbatch: Batch, train: bool) -> Tensor:
        (model,), (inputs, labels) = self.parts, microbatch
        tokens = inputs.pop("input")
        with self.autocast():
            if "stage" in vars(model):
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
