"""Build, shard and step one rank of a job on fake tensors, and report its memory."""

from collections.abc import Iterable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from torchtitan_like import assembly
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.parallel.dims import ParallelDims
from torchtitan_like.parallel.gradients import Gradients
from torchtitan_like.parallel.init import materialise
from torchtitan_like.parallel.names import local, named_parameters
from torchtitan_like.parallel.pipeline import Pipeline
from torchtitan_like.step.runner import Runner
from torchtitan_like.tools.plan import Job, Planner, draft_job, fake
from torchtitan_like.tools.plan.memory import Memory
from torchtitan_like.tools.plan.report import table, unit_for


def main(config: JobConfig, world_size: int) -> int:
    device_type = "cpu" if config.training.device == "cpu" else "cuda"
    job = draft_job(config, world_size, device_type)
    draft = job.draft
    assembly.layout_rules(draft.spec, draft.blueprint, draft.model_args, draft.config).check(job.layout, world_size)
    planned = Planner(config, world_size, "cpu" if device_type == "cpu" else "h100").as_configured()
    rank = planned.fullest_stage * world_size // job.layout.pp if planned else 0
    notice(f"Dry run: stepping rank {rank} of {world_size} ({job.layout}) on fake tensors.")
    memory = dry_run(job, rank)

    unit, scale = unit_for(memory.total)
    columns = {"dry run": memory} | ({"plan": planned.memory} if planned else {})
    rows = [
        [name, *(f"{getattr(m, name) / scale:.2f}" for m in columns.values())] for name in (*Memory._fields, "total")
    ]
    name = f"{draft.config.model.name} {draft.config.model.flavor}"
    print(f"The dry run passed: {name}, rank {rank} of {world_size} ({job.layout}). Its peak memory:")
    print(table([[unit, *columns], *rows]))
    return 0


def dry_run(job: Job, rank: int = 0) -> Memory:
    """The trainer's own assembly, runner and optimizer, in eager mode, with no data and no initial weights."""
    draft, mode = job.draft, fake.fake_mode()
    draft.config.compile.enable = False

    def materialise_fake(*arguments: Any) -> None:
        with mode:
            materialise(*arguments)

    with fake.fake_world(job.world_size, rank), fake.kernels_of(job.device_type):
        dims = ParallelDims(**job.layout._asdict(), rank=rank)
        dims.connect(torch.device("cpu"), job.dtype)
        with patch.object(assembly.runner, "materialise", materialise_fake):
            runner = assembly.build_runner(draft, dims)
        if runner.schedule is not None:
            fake.skip_shape_vote(runner.schedule.schedule if isinstance(runner.schedule, Pipeline) else runner.schedule)
        gradients = Gradients(runner.parts, draft.blueprint, dims)
        # Both of these need answers from other ranks.
        gradients.checked, gradients.stages = True, {name: [dims.index("pp")] for name in gradients.stages}
        optimizers = draft.spec.build_optimizers_fn(runner.parts, draft.config.optimizer, dims)
        draft.spec.build_lr_schedulers_fn(optimizers, draft.config.lr_scheduler, draft.config.training.steps)
        with mode:
            return _step(job, runner, gradients, optimizers)


def _step(job: Job, runner: Runner, gradients: Gradients, optimizers: Any) -> Memory:
    config, parameters = job.draft.config, list(named_parameters(runner.parts).values())
    for parameter in gradients.parameters.values():  # An update first, so that the step meets the optimizer's state.
        parameter.grad = torch.empty_like(parameter)
    optimizers.step()
    optimizers.zero_grad()
    state = fake.tensors_in([list(optimizer.state.values()) for optimizer in optimizers])

    rows = -(-config.training.batch_size_at(1) // runner.dims.size("batch"))
    rows = min(rows, runner.rows * (1 if runner.schedule else 2))  # Further microbatches repeat the second.
    live = fake.LiveTensors()
    for tensor in (*parameters, *state):
        live.add(tensor)
    with live:
        tokens = torch.zeros(rows, config.training.seq_len, dtype=torch.long)
        masking = {"document_ids": tokens, "positions": tokens} if config.data.document_masking else {}
        runner.accumulate(({"input": tokens, **masking}, tokens))
        gradients.finish()
        gradients.norm()
        sizes = [_bytes(parameters), _bytes(p.grad for p in parameters if p.grad is not None), _bytes(state)]
        optimizers.step()
    if config.training.enable_cpu_offload and job.device_type == "cuda":
        return Memory(0, 0, 0, max(0, live.peak - sum(sizes)))
    return Memory.of(sizes[0], sizes[1], sizes[2], live.peak)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(local(tensor.detach()).nbytes for tensor in tensors)
