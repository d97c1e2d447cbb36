"""Build, shard and step one rank of a job on fake tensors, and report its memory."""

import io
import itertools
from collections.abc import Iterable
from contextlib import redirect_stderr, suppress
from fnmatch import fnmatchcase
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from torchtitan_like import engine
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import RunError
from torchtitan_like.model.init import materialise
from torchtitan_like.model.names import local, named_parameters
from torchtitan_like.parallel.gradients import Gradients
from torchtitan_like.parallel.pipeline import Pipeline, pipeline
from torchtitan_like.parallel.rules import is_interleaved, plan_microbatches
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.step.runner import Runner
from torchtitan_like.tools.plan import Entry, Job, Planner, draft_job, fake
from torchtitan_like.tools.plan.memory import Memory
from torchtitan_like.tools.plan.report import table, unit_for


def main(config: JobConfig, world_size: int) -> int:
    device_type = "cpu" if config.training.device == "cpu" else "cuda"
    job = draft_job(config, world_size, device_type)
    draft = job.draft
    engine.layout_rules(draft.spec, draft.blueprint, draft.model_args, draft.config).check(job.layout, world_size)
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


def _plan(config: JobConfig, job: Job) -> Entry | None:
    """What `plan` says of the same job, if it can follow the spec. Its notices have been given already."""
    with suppress(RunError), redirect_stderr(io.StringIO()):
        if not job.own_builders:
            hardware = "cpu" if job.device_type == "cpu" else "h100"
            return Planner(config, job.world_size, hardware).as_configured()
    return None


def dry_run(job: Job, rank: int = 0) -> Memory:
    """The trainer's own assembly, runner and optimizer, in eager mode, with no data and no initial weights."""
    draft, mode = job.draft, fake.fake_mode()
    draft.config.compile.enable = False
    left_out = _shorten_pipeline(job)

    def materialise_fake(*arguments: Any) -> None:
        with mode:
            materialise(*arguments)

    with fake.fake_world(job.world_size, rank), fake.kernels_of(job.device_type):
        dims = ParallelDims(**job.layout._asdict(), rank=rank)
        dims.connect(torch.device("cpu"), job.dtype)
        with patch.object(engine.build, "materialise", materialise_fake):
            runner = engine.build_runner(draft, dims)
        if runner.schedule is not None:
            fake.skip_shape_vote(runner.schedule.schedule if isinstance(runner.schedule, Pipeline) else runner.schedule)
        gradients = Gradients(runner.parts, draft.blueprint, dims)
        # Both of these need answers from other ranks.
        gradients.checked, gradients.stages = True, {name: [dims.index("pp")] for name in gradients.stages}
        if dims.pp > 1:  # As does the check that some stage has a group's parameters, which `_plan` made.
            groups = draft.config.optimizer.groups
            groups[:] = [g for g in groups if any(fnmatchcase(name, g.pattern) for name in gradients.parameters)]
        optimizers = draft.spec.build_optimizers_fn(runner.parts, draft.config.optimizer, dims)
        draft.spec.build_lr_schedulers_fn(optimizers, draft.config.lr_scheduler, draft.config.training.steps)
        with mode:
            memory = _step(job, runner, gradients, optimizers)
    buffers = left_out * fake.bytes_kept(runner.schedule.schedule) if isinstance(runner.schedule, Pipeline) else 0
    return memory._replace(activations=memory.activations + buffers)


def _shorten_pipeline(job: Job) -> int:
    """Leave out the microbatches that would only repeat the schedule's steady state, and return their number."""
    config, pp, data_ranks = job.draft.config, job.layout.pp, job.layout.dp_replicate * job.layout.dp_shard
    size, number = plan_microbatches(config, data_ranks, pp)
    holds_all = config.parallelism.pipeline_parallel_schedule == "GPipe"
    longer_rounds = is_interleaved(config.parallelism) and number // max(1, number // pp) != pp
    if pp == 1 or job.draft.spec.pipelining_fn is not pipeline or number <= 2 * pp or holds_all or longer_rounds:
        return 0
    notice(f"Stepping {2 * pp} of the pipeline's {number} microbatches; the others add only their buffers.")
    config.parallelism.pipeline_parallel_microbatch_size = size
    config.training.global_batch_size = 2 * pp * size * data_ranks
    return number - 2 * pp


def _step(job: Job, runner: Runner, gradients: Gradients, optimizers: Any) -> Memory:
    config, parameters = job.draft.config, list(named_parameters(runner.parts).values())
    for parameter in gradients.parameters.values():  # An update first, so that the step meets the optimizer's state.
        parameter.grad = torch.empty_like(parameter)
    optimizers.step()
    optimizers.zero_grad()
    state = fake.tensors_in([list(optimizer.state.values()) for optimizer in optimizers])

    rows = -(-config.training.batch_size_at(1) // runner.dims.size("batch"))
    rows = min(rows, runner.rows * (1 if runner.schedule else 2))  # Further microbatches repeat the second.
    live = _Timeline()
    for tensor in (*parameters, *state):
        live.add(tensor)
    with live:
        tokens = torch.zeros(rows, config.training.seq_len, dtype=torch.long)
        masking = {"document_ids": tokens, "positions": tokens} if config.data.document_masking else {}
        runner.accumulate(({"input": tokens, **masking}, tokens))
        gradients.finish()
        gradients.norm()
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        optimizers.step()
    if config.training.enable_cpu_offload and job.device_type == "cuda":
        return Memory(0, 0, 0, live.peak_without([*parameters, *grads, *state]))
    return Memory.of(_bytes(parameters), _bytes(grads), _bytes(state), live.peak)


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
