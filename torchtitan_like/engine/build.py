"""Splitting the model over the ranks, and giving it storage."""

import copy
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from torchtitan_like import optim
from torchtitan_like.config import JobConfig
from torchtitan_like.config.ported import show_their_keys
from torchtitan_like.console import quiet
from torchtitan_like.engine.objective import build_objective
from torchtitan_like.engine.own_optimizers import OptimizerTrial
from torchtitan_like.engine.unsplit import UnsplitModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.kernels.own import kernels_for_steps
from torchtitan_like.model.flops import flops_per_token, width_of
from torchtitan_like.model.info import has_head
from torchtitan_like.model.init import copy_shard, initialise, materialise
from torchtitan_like.model.names import named_parameters
from torchtitan_like.objective.teaching import Recording
from torchtitan_like.objective.total import Objective
from torchtitan_like.optim.optimizer import ShardedOptimizer
from torchtitan_like.optim.state import Habits
from torchtitan_like.parallel.context import apply_context_parallel
from torchtitan_like.parallel.fsdp import sum_gradients
from torchtitan_like.parallel.recompute import should_compile
from torchtitan_like.parallel.rules import casts_weights, uses_fsdp
from torchtitan_like.parallel.stage import Stage, stage_of
from torchtitan_like.protocols import MetricsProcessor, Optimizers, Validator
from torchtitan_like.runtime import world
from torchtitan_like.runtime.device import DeviceKind, compute_dtype, has_triton
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.runtime.threads import on_threads
from torchtitan_like.step.exact import runner_class
from torchtitan_like.step.runner import Runner
from torchtitan_like.step.teacher import RunningTeacher
from torchtitan_like.train_spec import TrainSpec

if TYPE_CHECKING:
    from torchtitan_like.engine.teachers import Teacher


def with_compile_decided(config: JobConfig, unsplit: UnsplitModel, world_size: int, kind: DeviceKind) -> JobConfig:
    training, config = config.training, config.model_copy(deep=True)
    ranks = 1 if training.exact else world_size  # There the choice is part of the run.
    flops = training.cost_after(
        training.steps, partial(flops_per_token, unsplit.blueprint, unsplit.model_args, runs_model=False)
    )
    config.compile.enable = should_compile(config.compile.enable, flops / ranks, torch.device(kind.name))
    show_their_keys(config)
    return config


def join(config: JobConfig, layout: Layout) -> ParallelDims:
    """Claim this rank's device, meet the other ranks, and build the mesh."""
    dims, device = ParallelDims(**layout._asdict(), rank=world.rank(), exact=config.training.exact), world.join(config)
    dims.connect(device, compute_dtype(config.training.mixed_precision_param, device))
    if dims.disagreements({"precision": str(dims.compute_dtype)}):
        raise ConfigError(
            "training.mixed_precision_param comes to bfloat16 on some ranks and to float32 on others, since their "
            "devices differ; set it to one of the two"
        )
    return dims


def build_runner(draft: UnsplitModel, dims: ParallelDims, storage: AbstractContextManager[Any] | None = None) -> Runner:
    """The parameters are made inside `storage`, and left uninitialised. Without one, teachers get their weights."""
    config = with_compile_decided(draft.config, draft, dims.world_size, dims.kind)
    if config.training.exact and not dims.exact:
        raise ConfigError("training.exact needs today's Trainer, and this one is an earlier release's; eject it again")
    objective = build_objective(draft, config, dims)
    taught = [name for name, term in objective.terms.items() if term.teacher]
    teachers = _teachers_of(draft) if taught else {}
    models = [draft.blueprint, *(teachers[name].unsplit.blueprint for name in taught)]
    dims.casts_weights = dist.is_initialized() and all(casts_weights(dims.kind, dims.compute_dtype, m) for m in models)
    runner = _split(draft, config, dims, objective, storage)
    for name in taught:
        runner.teachers[name] = _build_teacher(teachers[name], config, dims, storage)
        objective.teachers[name] = runner.teachers[name].recording
    return runner


def _teachers_of(draft: UnsplitModel) -> dict[str, "Teacher"]:
    """A `ResolvedRun` has found them already."""
    from torchtitan_like.engine.teachers import find_teachers  # It imports `hub`.

    return getattr(draft, "teachers", None) or find_teachers(draft)


def _build_teacher(
    teacher: "Teacher", student: JobConfig, dims: ParallelDims, storage: AbstractContextManager[Any] | None
) -> RunningTeacher:
    """Where the weights would be cast for every use, they are kept cast."""
    is_cast = dims.casts_weights or uses_fsdp(dims, student)
    draft = teacher.beside(student, dims.compute_dtype if is_cast else torch.float32)
    recording = Recording(is_tokenwise=has_head(draft.blueprint) and bool(teacher.unsplit.probes.head("head").holds))
    with quiet():
        runner = _split(draft, draft.config, dims, recording, storage)
    recording.autocast = runner.autocast
    checksum = "" if storage else teacher.load([part.eval() for part in runner.parts], dims)
    return RunningTeacher(runner, recording, (teacher.place, checksum))


def _split(
    draft: UnsplitModel,
    config: JobConfig,
    dims: ParallelDims,
    objective: Objective,
    storage: AbstractContextManager[Any] | None,
) -> Runner:
    spec, blueprint, model_args, probes = draft.spec, draft.blueprint, draft.model_args, draft.probes
    model = copy.deepcopy(blueprint)
    schedule, has_first, has_last = None, True, True
    if dims.pp > 1 and spec.pipelining_fn is not None:
        schedule, parts, has_first, has_last = spec.pipelining_fn(
            model, dims, config, dims.device, model_args, spec.parallelize_fn, objective
        )
        vars(schedule)["scale_grads"] = False  # By default, torch's schedules divide by the number of microbatches.
    else:
        parts = [spec.parallelize_fn(model, dims, config)]
        if parts[0] is model and has_head(model):
            Stage(model, objective)
    for part in parts if dims.cp > 1 else ():  # The runner splits the sequence, whatever a spec's parallelize_fn does.
        apply_context_parallel(part, dims.get_mesh("cp"))
    sum_gradients(parts)
    stage = stage_of(parts[0])
    # `resolve` leaves a spec's own parallelize_fn unchecked, and only now does it show that one has called ours.
    if stage and stage.split.size > 1 and (objection := probes.objection("tensor_parallel")):
        raise ConfigError(f"parallelism.tensor_parallel_degree = {dims.tp}, but {objection}")
    if not stage and not all(term.needs_only_predictions for term in objective.terms.values()):
        raise ConfigError("the spec's terms need its parallelize_fn to return the model itself, not a wrapper")

    with _drawing(config):
        draft.fill_buffers(dims.device)
    for part in parts:
        with storage or nullcontext():
            materialise(part.train(), blueprint, dims.device, config.training.enable_cpu_offload)
    runner = runner_class(dims)(parts, dims, config, objective, schedule, has_first, has_last)
    if storage is None and not dims.kind.is_accelerator:
        runner.kernels = kernels_for_steps(width_of(blueprint), config.compile.enable is True)
    elif storage is None and has_triton(dims.device):
        import torchtitan_like.kernels.scan  # noqa: F401
    is_cut_finer = runner.rows < config.training.local_batch_size and not schedule
    if is_cut_finer and probes.trait("separate_samples").holds is False:
        runner.rows = config.training.local_batch_size
    return runner


def fill_weights(draft: UnsplitModel, parts: list[nn.Module], device: torch.device, loaded: set[str]) -> None:
    """Give each parameter that was not loaded a plugin's value, which is then released, or else its initial one."""
    for name, parameter in named_parameters(parts).items():
        if name in draft.given and name not in loaded:
            copy_shard(parameter, draft.given[name].detach())
    seed, kept = draft.config.training.seed, loaded | set(draft.given)
    with _drawing(draft.config):
        initialise(parts, draft.blueprint, seed, device, skip=kept)
        if draft.scaling:
            draft.scaling.scale_weights(
                {n: p for n, p in named_parameters(parts).items() if n not in kept}, seed, device
            )
    draft.given.clear()


def _drawing(config: JobConfig) -> AbstractContextManager[None]:
    """`init_weights` may compute, as for an orthogonal matrix, with kernels that depend on the threads."""
    return on_threads(1) if config.training.exact else nullcontext()


def build_optimizers(draft: UnsplitModel, parts: list[nn.Module], dims: ParallelDims) -> Optimizers:
    optimizers = draft.spec.build_optimizers_fn(parts, draft.config.optimizer, dims)
    for optimizer in optimizers:
        if isinstance(optimizer, ShardedOptimizer):
            optimizer.seed = draft.config.training.seed
    if draft.scaling:
        draft.scaling.scale_optimizers(optimizers, named_parameters(parts))
    return optimizers


def try_optimizers(draft: UnsplitModel, parts: list[nn.Module], dims: ParallelDims) -> Habits:
    """A spec's own are tried before the weights are filled, and refused unless they can be relied on."""
    if draft.spec.build_optimizers_fn is optim.build_optimizers:
        return Habits()
    return OptimizerTrial(draft, parts, dims).check()


def build_validator(
    spec: TrainSpec, config: JobConfig, tokenizer: Any, runner: Runner, metrics: MetricsProcessor
) -> Validator | None:
    if not config.validation.enable or spec.build_validator_fn is None:
        return None
    return spec.build_validator_fn(
        job_config=config,
        dp_world_size=runner.dims.size("batch"),
        dp_rank=runner.dims.index("batch"),
        tokenizer=tokenizer,
        parallel_dims=runner.dims,
        loss_fn=runner.objective,
        validation_context=nullcontext,
        maybe_enable_amp=runner.autocast(),
        metrics_processor=metrics,
        pp_schedule=runner.schedule,
        pp_has_first_stage=runner.has_first_stage,
        pp_has_last_stage=runner.has_last_stage,
    )
