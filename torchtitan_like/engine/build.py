"""Building the parts of a resolved run: the split model and its runner, its weights, the optimizers, the validator."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from torchtitan_like.capabilities import does_only
from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import JobConfig
from torchtitan_like.console import quiet
from torchtitan_like.engine.checks import check_layout_as_split, check_split, inexact_builder
from torchtitan_like.engine.objective import build_objective, sequence_loss_of
from torchtitan_like.engine.unsplit import UnsplitModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.kernels.own import kernels_for_steps
from torchtitan_like.model.flops import sparsity_of, width_of
from torchtitan_like.model.info import has_head, mixtures_of
from torchtitan_like.model.init import copy_shard, initialise, materialise
from torchtitan_like.model.names import local, named_parameters
from torchtitan_like.optim.optimizer import ShardedOptimizer
from torchtitan_like.optim.state import OptimizerState, OptimizerTraits, PacksItself
from torchtitan_like.parallel.data_parallel import sum_gradients
from torchtitan_like.parallel.rules import casts_weights, microbatch_rows, uses_fsdp
from torchtitan_like.protocols import MetricsProcessor, Optimizers, Validator
from torchtitan_like.runtime import world
from torchtitan_like.runtime.device import compute_dtype, has_triton
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.runtime.threads import on_threads
from torchtitan_like.step.objective.terms import MAIN
from torchtitan_like.step.objective.total import Objective
from torchtitan_like.step.runner import KernelContext, Runner
from torchtitan_like.step.split_model import SplitModel
from torchtitan_like.step.stage import Stage, StageWithEnds
from torchtitan_like.step.validation import RunnerContext
from torchtitan_like.train_spec import TrainSpec

if TYPE_CHECKING:
    from torchtitan_like.engine.resolved import ResolvedRun
    from torchtitan_like.engine.teachers import Teacher
    from torchtitan_like.step.teacher import RunningTeacher


def join(config: JobConfig, layout: Layout) -> ParallelDims:
    """Claim this rank's device, meet the other ranks, and build the mesh."""
    dims = ParallelDims(**layout._asdict(), rank=world.rank(), exact=config.training.exact)
    device = world.join(config)
    dims.connect(device, compute_dtype(config.training.mixed_precision_param, device))
    if dims.disagreements({"precision": str(dims.compute_dtype)}):
        raise ConfigError(
            "training.mixed_precision_param = auto gives bfloat16 on some ranks and float32 on others, since their "
            "devices differ; set it to one of the two"
        )
    return dims


def build_runner(run: "ResolvedRun", dims: ParallelDims, storage: AbstractContextManager[Any] | None = None) -> Runner:
    """Split the model and any teachers, and return their runner. The parameters get storage, but no values yet.

    A dry run gives the `storage` in which its tensors are made. It needs neither the teachers' weights nor kernels.
    """
    objective = build_objective(run, run.config, dims)
    blueprints = [run.blueprint, *(teacher.unsplit.blueprint for teacher in run.teachers.values())]
    can_cast = all(casts_weights(dims.kind, dims.compute_dtype, blueprint) for blueprint in blueprints)
    dims.casts_weights = dist.is_initialized() and can_cast
    model = _split(run, dims, objective, storage)
    check_split(run, model, objective.terms)
    teachers = {name: _build_teacher(each, run.config, dims, storage) for name, each in run.teachers.items()}
    if (sequence_loss := sequence_loss_of(run)) and sequence_loss.reference:
        teachers[MAIN] = _as_reference(teachers.get(MAIN), model, objective)
    kernels = nullcontext if storage else _kernels(run.blueprint, run.config, dims)
    rows = _rows_in_a_pass(model, run, run.config)
    if not dims.exact:
        return Runner(model, objective, run.config, rows, kernels, teachers)
    from torchtitan_like.step.exact import ExactRunner

    return ExactRunner(model, objective, run.config, rows, kernels, teachers)


def build_whole_runner(unsplit: UnsplitModel, model: nn.Module, config: JobConfig, dims: ParallelDims) -> Runner:
    """Return a runner that evaluates an unsplit `model`, which has its weights already, in one process."""
    whole = SplitModel([model], dims, [StageWithEnds(model) if has_head(model) else Stage(model)])
    objective, rows = build_objective(unsplit, config, dims), _rows_in_a_pass(whole, unsplit, config)
    return Runner(whole, objective, config, rows, _kernels(unsplit.blueprint, config, dims), teachers={})


def _split(
    unsplit: UnsplitModel, dims: ParallelDims, objective: Objective, storage: AbstractContextManager[Any] | None
) -> SplitModel:
    """Take a copy of the blueprint through the spec's `pipelining_fn` or `parallelize_fn`, and give it storage."""
    config, whole = unsplit.config, copy.deepcopy(unsplit.blueprint)
    if dims.pp > 1:
        from torchtitan_like.engine.stages import split_into_stages

        model = split_into_stages(whole, unsplit, dims, objective)
    else:
        part = unsplit.spec.parallelize_fn(whole, dims, config)
        takes_ends = part is whole and has_head(part)  # A wrapper, such as DDP, is called as a whole.
        model = SplitModel([part], dims, [StageWithEnds(part) if takes_ends else Stage(part)])
    if dims.cp > 1:
        from torchtitan_like.parallel.context import apply_context_parallel

        for part in model.parts:
            apply_context_parallel(part, dims.get_mesh("cp"))
    sum_gradients(model.parts)

    with _repeatable_init(config):
        unsplit.fill_buffers(dims.device)
    for part in model.parts:
        with storage or nullcontext():
            materialise(part.train(), unsplit.blueprint, dims.device, config.training.enable_cpu_offload)
    return model


def _build_teacher(
    teacher: "Teacher", student: JobConfig, dims: ParallelDims, storage: AbstractContextManager[Any] | None
) -> "RunningTeacher":
    """Split a teacher as the student is split, and load it. Weights that every use would cast are stored cast."""
    from torchtitan_like.step.teacher import RunningTeacher

    is_cast = dims.casts_weights or uses_fsdp(dims, student)
    unsplit = teacher.beside(student, dims.compute_dtype if is_cast else torch.float32)
    has_tokenwise_head = has_head(unsplit.blueprint) and bool(teacher.unsplit.probes.head("head").holds)
    with quiet():
        model = _split(unsplit, dims, Objective(loss_fn=None), storage)  # Only a spec's own schedule would call it.
    if model.has_own_schedule:
        raise ConfigError(
            f"the teacher {teacher.place} needs our pipelining_fn for parallelism.pipeline_parallel_degree"
        )
    check_layout_as_split(unsplit, model, dims.layout if mixtures_of(unsplit.blueprint) else dims.layout._replace(ep=1))
    checksum = "" if storage else teacher.load([part.eval() for part in model.parts], dims)
    return RunningTeacher(model, has_tokenwise_head, (teacher.place, checksum))


def _as_reference(teacher: "RunningTeacher | None", student: SplitModel, objective: Any) -> "RunningTeacher":
    """Without a teacher, the reference is the student without its adapters."""
    from torchtitan_like.step.reference import START, RunningReference

    if not student.stages:
        raise ConfigError("a reference model needs the default pipelining_fn; use it, or another axis")
    if teacher is None:
        return RunningReference(student, True, (START, ""), objective, is_student=True)
    return RunningReference(teacher.model, teacher.has_tokenwise_head, teacher.identity, objective)


def _rows_in_a_pass(model: SplitModel, unsplit: UnsplitModel, config: JobConfig) -> int:
    """Return the samples in one pass: `local_batch_size`, or fewer on a CPU without FSDP, where that is faster."""
    training = config.training
    if model.schedule is not None and not model.has_own_schedule:
        return model.schedule.rows
    if model.schedule is not None or model.sharded:
        return training.local_batch_size
    sparsity = sparsity_of(model.parts[0])
    rows = microbatch_rows(training.local_batch_size, training.seq_len, model.dims.kind, sparsity=sparsity)
    if rows < training.local_batch_size and unsplit.probes.trait("separate_samples").holds is False:
        return training.local_batch_size
    return rows


def _kernels(blueprint: nn.Module, config: JobConfig, dims: ParallelDims) -> KernelContext:
    """Return the context in which passes use our CPU kernels. A GPU's kernel needs only to be imported."""
    if not dims.kind.is_accelerator:
        return kernels_for_steps(width_of(blueprint), config.compile.enable is True)
    if has_triton(dims.device):
        import torchtitan_like.kernels.scan  # noqa: F401
    return nullcontext


def fill_weights(run: UnsplitModel, parts: list[nn.Module], device: torch.device, loaded: set[str]) -> None:
    """Give each parameter that was not loaded a plugin's value, which is then released, or else its initial one."""
    for name, parameter in named_parameters(parts).items():
        if name in run.given and name not in loaded:
            copy_shard(parameter, run.given[name].detach())
    seed = run.config.training.seed
    has_values = loaded | set(run.given)
    if run.config.checkpoint.initial_encoder and not stored_run_of(run.config).own_checkpoint:
        from torchtitan_like.engine.encoder import load_encoder

        has_values |= load_encoder(run, parts, but=loaded)
    with _repeatable_init(run.config):
        initialise(parts, run.blueprint, seed, device, skip=has_values)
        if run.scaling:
            drawn = {name: p for name, p in named_parameters(parts).items() if name not in has_values}
            run.scaling.scale_weights(drawn, seed, device)
    run.given.clear()


def _repeatable_init(config: JobConfig) -> AbstractContextManager[None]:
    """Use one thread in an exact run, since the bits of an initialiser such as `orthogonal_` depend on the threads."""
    return on_threads(1) if config.training.exact else nullcontext()


def build_optimizers(run: UnsplitModel, parts: list[nn.Module], dims: ParallelDims) -> Optimizers:
    """Call the spec's builder, seed its optimizers, and scale their settings from `model.base_args`."""
    optimizers = run.spec.build_optimizers_fn(parts, run.config.optimizer, dims)
    for optimizer in optimizers:
        if isinstance(optimizer, ShardedOptimizer | PacksItself):
            optimizer.seed = run.config.training.seed
    is_default = does_only(run.spec.build_optimizers_fn, "follows_optimizer_config")
    if dims.exact and not is_default and not all(isinstance(each, ShardedOptimizer) for each in optimizers):
        raise inexact_builder(run.config, "build_optimizers_fn")
    if run.scaling:
        run.scaling.scale_optimizers(optimizers, named_parameters(parts))
    return optimizers


def try_optimizers(run: UnsplitModel, parts: list[nn.Module], dims: ParallelDims) -> OptimizerTraits:
    """Take trial steps with a spec's own optimizers, and refuse those that cannot be relied on.

    The trial overwrites the weights, so it comes before they are filled.
    """
    if does_only(run.spec.build_optimizers_fn, "follows_optimizer_config"):
        return OptimizerTraits()
    from torchtitan_like.engine.own_optimizers import OptimizerTrial

    return OptimizerTrial(run, parts, dims).check()


def follow_weights(run: UnsplitModel, parts: list[nn.Module], dims: ParallelDims, state: OptimizerState) -> None:
    """Refresh any tensors that the optimizers made when they were built, from optimizers that are built now.

    They may be copies of the weights, which had no values then.
    """
    if state.was_loaded:
        return
    tensors_on_all_ranks = dims.all_reduce(torch.tensor(len(state.pack().tensors), device=dims.device), "world")
    if not tensors_on_all_ranks:
        return
    from torchtitan_like.engine.own_optimizers import OptimizerTrial

    with quiet():
        fresh = OptimizerTrial(run, parts, dims).build(run.config.optimizer, state.traits).pack()
    for key, tensor in state.pack().tensors.items():
        local(tensor).copy_(local(fresh.tensors[key]))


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
        validation_context=RunnerContext(runner),
        maybe_enable_amp=runner.model.autocast(),
        metrics_processor=metrics,
        pp_schedule=runner.model.schedule,
        pp_has_first_stage=runner.model.has_first_stage,
        pp_has_last_stage=runner.model.has_last_stage,
    )
