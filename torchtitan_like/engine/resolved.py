"""`resolve` fills in what a config leaves open, and checks all that needs no other rank, data or GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from torchtitan_like.capabilities import does_only
from torchtitan_like.checkpoint import apply_stored_run
from torchtitan_like.checkpoint.changes import another_run
from torchtitan_like.checkpoint.record import class_name
from torchtitan_like.checkpoint.stored_run import StoredRun
from torchtitan_like.config import JobConfig, to_dict
from torchtitan_like.config.ported import show_their_keys
from torchtitan_like.config.torchtitan import refuse_lacking
from torchtitan_like.console import quiet
from torchtitan_like.engine.auto_settings import decide_compile, decide_precision
from torchtitan_like.engine.checks import (
    check_scaling,
    gives_next_tokens,
    ignored_settings,
    inexact_settings,
    model_problems,
    rules_of,
)
from torchtitan_like.engine.host_memory import check_host_memory
from torchtitan_like.engine.model_args import given_args, vocabulary_of
from torchtitan_like.engine.objective import ObjectiveProbes
from torchtitan_like.engine.start import check_start
from torchtitan_like.engine.unsplit import UnsplitModel, build_unsplit, find_spec
from torchtitan_like.errors import ConfigError, require_extra
from torchtitan_like.model.args import fields_of
from torchtitan_like.model.probes import NoProbes, Probes
from torchtitan_like.optim.groups import parameter_groups
from torchtitan_like.parallel.checks import LayoutRules
from torchtitan_like.redact import redact
from torchtitan_like.runtime.device import CPU, DeviceKind, compute_dtype, device_type, kind_of
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.layouts import Layout, wanted_layout
from torchtitan_like.train_spec import TrainSpec

if TYPE_CHECKING:
    from torchtitan_like.engine.teachers import Teacher

Refuse = Callable[[ConfigError], None]


@dataclass(frozen=True)
class ResolvedRun(UnsplitModel):
    """All that is known of a run before its ranks meet.

    Its `config` is the effective one, which builders and the loop read. That is `stored_config` with the plugins'
    changes, the vocabulary's size, and a decision in the place of `auto` for the precision and for compiling.
    """

    stored_config: JobConfig
    """The user's config with the batch size, the steps and an imported shape filled in. Checkpoints store this one."""
    layout: Layout
    world_size: int
    kind: DeviceKind
    runs_model: bool = True
    """Whether the probes may call the model."""
    teachers: dict[str, "Teacher"] = field(default_factory=dict)
    """Each teacher, by the name of the loss term that it teaches."""

    @cached_property
    def probes(self) -> Probes:
        return super().probes if self.runs_model else NoProbes(self.blueprint, 0)

    @cached_property
    def rules(self) -> LayoutRules:
        """What a layout must satisfy to split the model and its teachers."""
        teachers = {each.place: rules_of(each.beside(self.config)) for each in self.teachers.values()}
        return replace(rules_of(self), teachers=teachers)

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.config.training.mixed_precision_param, torch.device(self.kind.name))


def _raise(error: ConfigError) -> None:
    raise error


@contextmanager
def _checking(refuse: Refuse) -> Iterator[None]:
    """Pass a `ConfigError` of the block to `refuse`. If that only collects it, the next check still runs."""
    try:
        yield
    except ConfigError as error:
        refuse(error)


def resolve(
    config: JobConfig,
    world_size: int | None = None,
    spec: TrainSpec | None = None,
    *,
    planned: DeviceKind | None = None,
    refuse: Refuse = _raise,
    runs_model: bool = True,
    trains_here: bool = False,
) -> ResolvedRun:
    """Fill in and check a copy of the config, and build the model on the meta device.

    `world_size` defaults to the fewest ranks that the layout needs. `planned` is the kind of device of a job that is
    only being planned, whose files and layout are not checked. `refuse` gets each fault after which the checks can go
    on, and other faults are raised. Without `runs_model` nothing is probed, so a model that hangs or crashes cannot
    take this process with it. With `trains_here`, the run must fit this host's memory.
    """
    stored_config = config.model_copy(deep=True)
    stored_config.attach(stored_run=None)  # The config of an earlier Trainer has an outdated one.
    layout = wanted_layout(stored_config.parallelism, world_size)
    world_size = world_size or layout.world_size
    data_ranks = layout.dp_replicate * layout.dp_shard
    kind = planned or _read_device_and_stored_run(stored_config, data_ranks, refuse)
    stored_config.training.fill_in(data_ranks)

    spec = spec or find_spec(stored_config)
    unsplit = build_unsplit(stored_config, _without_needless_tokenizer(spec) if planned else spec)
    effective = unsplit.config  # The plugins have changed this copy, and not the stored config.
    effective.training.fill_in(data_ranks)  # A plugin may have given the length in tokens.
    stored_run = stored_config.stored_run  # A planned job has none.
    if stored_run:
        stored_run = _with_model_recorded(stored_run, stored_config, spec, refuse)
        stored_config.attach(stored_run=stored_run)
        effective.attach(stored_run=stored_run)
    effective.model.args = effective.model.args | vocabulary_of(unsplit.model_args)
    decide_precision(effective, unsplit.blueprint, kind, stored_run.resumed if stored_run else None)
    if not planned:
        decide_compile(effective, unsplit.blueprint, unsplit.model_args, world_size, kind)
        show_their_keys(effective)

    run = ResolvedRun(
        config=effective,
        spec=spec,
        tokenizer=unsplit.tokenizer,
        model_args=unsplit.model_args,
        blueprint=unsplit.blueprint,
        plugins=unsplit.plugins,
        given=unsplit.given,
        stored_config=stored_config,
        layout=layout,
        world_size=world_size,
        kind=kind,
        runs_model=runs_model,
    )
    if effective.training.exact:
        from torchtitan_like.step.exact import with_units_decided

        may_split_batch = run.probes.trait("separate_samples").holds is not False
        run = replace(run, config=with_units_decided(effective, kind, may_split_batch))
        for problem in inexact_settings(run, effective):
            refuse(ConfigError(problem))

    if trains_here:
        check_host_memory(run, layout, kind)
    _check_training(run, refuse, needs_weights=planned is None)
    if planned is None:
        _check_launch(run, refuse)
    return run


def _read_device_and_stored_run(config: JobConfig, data_ranks: int, refuse: Refuse) -> DeviceKind:
    """Fill in `config` from the stored run, refuse what this installation lacks, and return the kind of device."""
    kind = CPU
    with _checking(refuse):
        refuse_lacking(config)
    with _checking(refuse):
        kind = kind_of(device_type(config.training.device))
    with _checking(refuse):
        apply_stored_run(config, data_ranks)
    with _checking(refuse):
        if config.metrics.enable_wandb:
            require_extra("wandb", "wandb", "metrics.enable_wandb")
    return kind


def _with_model_recorded(stored_run: StoredRun, config: JobConfig, spec: TrainSpec, refuse: Refuse) -> StoredRun:
    """Add the model's class and the config to the record, and refuse a class other than the one that was trained."""
    trained_class, model_class = stored_run.record.model_class, class_name(spec.model_cls)
    newest = stored_run.own_checkpoint
    is_same_name = newest and newest.setting("model", "name") == config.model.name
    if is_same_name and trained_class not in (None, model_class):
        refuse(
            ConfigError(
                f"the run trained {trained_class}, and model.name = {config.model.name!r} is now {model_class}. "
                f"Resume it with its own spec, or start {another_run(config)} from it (checkpoint.initial_load_path)"
            )
        )
    return stored_run.with_record(model_class=model_class, config=redact(to_dict(config)))


def _check_training(run: ResolvedRun, refuse: Refuse, needs_weights: bool) -> None:
    """Check the model, the objective and the optimizer, whatever the layout. This fills in `run.teachers`."""
    for problem in (
        *ignored_settings(run.spec, run.blueprint, run.config),
        *model_problems(run, gives_next_tokens(run.spec)),
    ):
        refuse(ConfigError(problem))
    with _checking(refuse):
        objective = ObjectiveProbes(run)
        objective.check(gives_next_tokens(run.spec))
        if objective.teachers and run.runs_model:
            from torchtitan_like.engine.teachers import find_teachers  # It imports `hub`.

            run.teachers.update(find_teachers(run, needs_weights=needs_weights))
    if does_only(run.spec.build_optimizers_fn, "follows_optimizer_config"):
        with _checking(refuse), quiet():
            parameter_groups([run.blueprint], run.config.optimizer, ParallelDims())
    with _checking(refuse):
        check_scaling(run, run.runs_model)
    if run.config.optimizer.qk_clip:
        from torchtitan_like.optim.qk_clip import check_qk_clip

        with _checking(refuse):
            check_qk_clip(run.blueprint, run.probes)


def _check_launch(run: ResolvedRun, refuse: Refuse) -> None:
    """Check the layout, and the files of tasks and imported weights."""
    with _checking(refuse):
        run.rules.check(run.layout, run.world_size)
    if refuse is not _raise:  # The caller wants every fault, and `check` has given only the first.
        for problem in list(run.rules.problems(run.layout, run.world_size))[1:]:
            refuse(ConfigError(problem))
    with _checking(refuse):  # The harness's tasks may have to be downloaded, so they wait for the run's start.
        if files := [task for task in run.config.validation.tasks if task.path and run.tokenizer]:
            from torchtitan_like.step.tasks import open_tasks

            open_tasks(files, run.tokenizer, run.config.training.lengths[0])
    with _checking(refuse):
        check_start(run)


def _without_needless_tokenizer(spec: TrainSpec) -> TrainSpec:
    """Return a spec that loads its tokenizer only if the model takes its vocabulary from it."""

    def build(config: JobConfig) -> Any:
        args = fields_of(given_args(spec, config))
        needs_vocabulary = "vocab_size" in args and not args["vocab_size"]
        return spec.build_tokenizer_fn(config) if needs_vocabulary and spec.build_tokenizer_fn else None

    return replace(spec, build_tokenizer_fn=spec.build_tokenizer_fn and build)
