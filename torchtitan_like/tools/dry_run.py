"""Build, shard and step one rank of a job on fake tensors, and report its memory."""

import itertools
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from torchtitan_like import engine
from torchtitan_like.capabilities import can
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice, quiet
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.model.names import local, named_parameters
from torchtitan_like.parallel.pipeline import Pipeline
from torchtitan_like.parallel.pipeline_rules import is_interleaved, plan_microbatches
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.step.runner import Runner
from torchtitan_like.step.split_model import SplitModel
from torchtitan_like.tools.plan import Candidate, PlannedJob, Planner, fake, plan_job
from torchtitan_like.tools.plan.memory import Memory
from torchtitan_like.tools.plan.report import table, unit_for
from torchtitan_like.trainer import Trainer


def main(config: JobConfig, world_size: int) -> int:
    device_type = "cpu" if config.training.device == "cpu" else "cuda"
    job = plan_job(config, world_size, device_type)
    job.run.rules.check(job.layout, world_size)
    planned = _plan(config, job)
    rank = planned.fullest_stage * world_size // job.layout.pp if planned else 0
    notice(f"Dry run: stepping rank {rank} of {world_size} ({job.layout}) on fake tensors.")
    memory = dry_run(job, rank)

    unit, scale = unit_for(memory.total)
    columns = {"dry run": memory} | ({"plan": planned.memory} if planned else {})
    rows = [
        [name, *(f"{getattr(m, name) / scale:.2f}" for m in columns.values())] for name in (*Memory._fields, "total")
    ]
    print(f"The dry run passed: {job.title}, rank {rank} of {world_size} ({job.layout}). Its peak memory:")
    print(table([[unit, *columns], *rows]))
    return 0


def _plan(config: JobConfig, job: PlannedJob) -> Candidate | None:
    """What `plan` says of the same job, if it can follow the spec. Its notices have been given already."""
    with suppress(RunError), quiet():
        if not job.own_builders:
            hardware = "cpu" if job.device_type == "cpu" else "h100"
            eager = config.model_copy(deep=True)
            eager.compile.enable = False  # As the dry run is.
            return Planner(eager, job.world_size, hardware).as_configured()
    return None


def dry_run(job: PlannedJob, rank: int = 0) -> Memory:
    """The trainer's own parts and step, in eager mode, with no data and no initial weights."""
    config, mode = job.run.config.model_copy(deep=True), fake.fake_mode()
    config.compile.enable = False
    left_out = _shorten_pipeline(job, config)
    with fake.fake_world(job.world_size, rank), fake.kernels_of(job.device_type):
        dims = ParallelDims(**job.layout._asdict(), rank=rank, exact=config.training.exact)
        dims.connect(torch.device("cpu"), job.dtype, job.run.kind)
        trainer = _DryTrainer(replace(job.run, config=config), dims, mode)
        schedule = trainer.runner.model.schedule
        for model in _models(trainer.runner) if schedule else []:
            fake.skip_shape_vote(model.schedule.schedule if isinstance(model.schedule, Pipeline) else model.schedule)
        with mode:
            memory = trainer.measure_step()
    buffers = left_out * fake.bytes_kept(schedule.schedule) if isinstance(schedule, Pipeline) else 0
    return memory._replace(activations=memory.activations + buffers)


def _models(runner: Runner) -> list[SplitModel]:
    return [runner.model, *(teacher.model for teacher in runner.teachers.values())]


def _shorten_pipeline(job: PlannedJob, config: JobConfig) -> int:
    """Leave out the microbatches that would only repeat the schedule's steady state, and return their number."""
    pp, data_ranks = job.layout.pp, job.layout.dp_replicate * job.layout.dp_shard
    size, number = plan_microbatches(config, data_ranks, pp)
    holds_all = config.parallelism.pipeline_parallel_schedule == "GPipe"
    longer_rounds = is_interleaved(config.parallelism) and number // max(1, number // pp) != pp
    is_ours = can(job.run.spec.pipelining_fn, "takes_microbatches")
    if pp == 1 or not is_ours or number <= 2 * pp or holds_all or longer_rounds:
        return 0
    notice(f"Stepping {2 * pp} of the pipeline's {number} microbatches; the others add only their buffers.")
    config.parallelism.pipeline_parallel_microbatch_size = size
    config.training.global_batch_size = 2 * pp * size * data_ranks
    return number - 2 * pp


class _DryTrainer(Trainer):
    """It has only the parts that `train_step` uses."""

    def __init__(self, run: engine.ResolvedRun, dims: ParallelDims, mode: AbstractContextManager[Any]) -> None:
        self.config, self.parallel_dims, self.device, self.step, self.tokens = run.config, dims, dims.device, 1, 0
        self.runner, self.stopwatch = engine.build_runner(run, dims, mode), engine.Stopwatch(dims.device)
        self.gradients = engine.Gradients(self.runner.parts, run.blueprint, dims, alone=True)
        # `resolve` has checked that each group has parameters on some stage.
        for name in run.config.optimizer.outside_names:
            raise ConfigError(f"a dry run has no values for {name} to step; give --optimizer.name AdamW, or use `plan`")
        groups = run.config.optimizer.groups
        groups[:] = [
            g for g in groups if dims.pp == 1 or any(fnmatchcase(name, g.pattern) for name in self.gradients.parameters)
        ]
        self.optimizers = run.spec.build_optimizers_fn(self.runner.parts, run.config.optimizer, dims)
        self.lr_schedulers = run.spec.build_lr_schedulers_fn(
            self.optimizers, run.config.lr_scheduler, run.config.training.steps
        )
        self.dataloader: Any = None
        self.grads: list[Tensor] = []

    def call(self, hook: str, *arguments: Any) -> None:
        self.grads = [parameter.grad for parameter in self.gradients.parameters.values() if parameter.grad is not None]

    def measure_step(self) -> Memory:
        training, runner, ranks = self.config.training, self.runner, self.parallel_dims.size("batch")
        for parameter in self.gradients.parameters.values():  # An update first, so that the step meets the state.
            parameter.grad = torch.empty_like(parameter)
        self.optimizers.step()
        self.optimizers.zero_grad()
        parameters = [parameter for each in _models(runner) for parameter in named_parameters(each.parts).values()]
        state = fake.tensors_in([list(optimizer.state.values()) for optimizer in self.optimizers])

        # Further microbatches repeat the second.
        rows = min(-(-training.batch_size_at(1) // ranks), runner.rows * (1 if runner.model.schedule else 2))
        training.global_batch_size, live = rows * ranks, _Timeline()
        for tensor in (*parameters, *state):
            live.add(tensor)
        with live:
            tokens = torch.zeros(rows, training.seq_len, dtype=torch.long)
            masking = {"document_ids": tokens, "positions": tokens} if self.config.data.document_masking else {}
            self.train_step(iter([({"input": tokens, **masking, **fake.extra_inputs(runner.parts[0], rows)}, tokens)]))
        if training.enable_cpu_offload and self.parallel_dims.kind.is_accelerator:
            return Memory(0, 0, 0, live.peak_without([*parameters, *self.grads, *state]))
        return Memory.of(_bytes(parameters), _bytes(self.grads), _bytes(state), live.peak)


class _Timeline(fake.LiveTensors):
    def __init__(self) -> None:
        super().__init__()
        self.deltas: list[int] = []
        self.latest: dict[int, int] = {}  # For each storage, its last place in `deltas`.

    def changed(self, key: int, delta: int) -> None:
        super().changed(key, delta)
        self.latest[key] = len(self.deltas)
        self.deltas.append(delta)

    def peak_without(self, tensors: list[Tensor]) -> int:
        """Had these tensors, which still live, been made in the host's memory."""
        places = {self.latest.get(id(local(tensor.detach()).untyped_storage())) for tensor in tensors}
        return max(itertools.accumulate(delta for place, delta in enumerate(self.deltas) if place not in places))


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(local(tensor.detach()).nbytes for tensor in tensors)
