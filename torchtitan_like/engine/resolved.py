"""`resolve`: the one preflight. It settles and checks all that needs no other rank, data or GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from torchtitan_like.capabilities import does_only
from torchtitan_like.checkpoint import settle_config
from torchtitan_like.checkpoint.changes import another_run
from torchtitan_like.checkpoint.past import Past
from torchtitan_like.checkpoint.record import class_name
from torchtitan_like.config import JobConfig, to_dict
from torchtitan_like.config.ported import show_their_keys
from torchtitan_like.config.torchtitan import refuse_lacking
from torchtitan_like.console import quiet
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
from torchtitan_like.engine.settle import settle_compile, settle_precision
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
    """Its `config` has the plugins' changes, the batch size, steps, vocabulary, precision and whether to compile."""

    stored_config: JobConfig
    """What the run records: the given config with the batch size, the steps and an imported shape filled in."""
    layout: Layout
    world_size: int
    kind: DeviceKind
    runs_model: bool = True
    teachers: dict[str, "Teacher"] = field(default_factory=dict)
    """By term."""

    @cached_property
    def probes(self) -> Probes:
        return super().probes if self.runs_model else NoProbes(self.blueprint, 0)

    @cached_property
    def rules(self) -> LayoutRules:
        teachers = {each.place: rules_of(each.beside(self.config)) for each in self.teachers.values()}
        return replace(rules_of(self), teachers=teachers)

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.config.training.mixed_precision_param, torch.device(self.kind.name))


def _stop(error: ConfigError) -> None:
    raise error


@contextmanager
def _checking(refuse: Refuse) -> Iterator[None]:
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
    refuse: Refuse = _stop,
    runs_model: bool = True,
    trains_here: bool = False,
) -> ResolvedRun:
    """Settle and check a config, and leave the given one as it is. `world_size` defaults to the fewest ranks.

    A job that is only `planned` for some kind of device needs neither its files nor this machine, and its layout is
    still open. `refuse` gets each fault after which the checks can go on; the others are raised. Without
    `runs_model` nothing is probed, so that a model that hangs or crashes cannot take this process with it. A run that
    `trains_here` must fit this host's memory.
    """

    stored = config.model_copy(deep=True)
    stored.attach(past=None)  # It may be the config of an earlier Trainer.
    layout = wanted_layout(stored.parallelism, world_size)
    world_size, data_ranks = world_size or layout.world_size, layout.dp_replicate * layout.dp_shard
    kind = planned or _settle_from_past(stored, data_ranks, refuse)
    stored.training.settle(data_ranks)

    spec = spec or find_spec(stored)
    unsplit = build_unsplit(stored, _without_needless_tokenizer(spec) if planned else spec)
    unsplit.config.training.settle(data_ranks)  # A plugin may have given the length in tokens.
    if past := stored.past:
        past = _completed(past, stored, unsplit, refuse)
        stored.attach(past=past)
        unsplit.config.attach(past=past)
    effective = unsplit.config  # It is the copy that the plugins have changed.
    effective.model.args = effective.model.args | vocabulary_of(unsplit.model_args)
    settle_precision(effective, unsplit.blueprint, kind, past and past.resumed)
    if not planned:
        settle_compile(effective, unsplit.blueprint, unsplit.model_args, world_size, kind)
        show_their_keys(effective)
    parts = unsplit.tokenizer, unsplit.model_args, unsplit.blueprint, unsplit.plugins, unsplit.given
    run = ResolvedRun(effective, spec, *parts, stored, layout, world_size, kind, runs_model)
    if effective.training.exact:
        from torchtitan_like.step.exact import with_units_decided

        separate = run.probes.trait("separate_samples").holds is not False
        run = replace(run, config=with_units_decided(effective, kind, separate))
        for problem in inexact_settings(run, effective):
            refuse(ConfigError(problem))

    if trains_here:
        check_host_memory(run, layout, kind)
    _check_training(run, refuse, needs_weights=planned is None)
    if planned is None:
        _check_launch(run, refuse)
    return run


def _settle_from_past(stored: JobConfig, data_ranks: int, refuse: Refuse) -> DeviceKind:
    """Read the run's past, settle `stored` from it, and return the kind of this machine's device."""
    kind = CPU
    with _checking(refuse):
        refuse_lacking(stored)
    with _checking(refuse):
        kind = kind_of(device_type(stored.training.device))
    with _checking(refuse):
        settle_config(stored, data_ranks)
    with _checking(refuse):
        if stored.metrics.enable_wandb:
            require_extra("wandb", "wandb", "metrics.enable_wandb")
    return kind


def _completed(past: Past, stored: JobConfig, unsplit: UnsplitModel, refuse: Refuse) -> Past:
    """Add the model's class and the config to the record, and refuse a class other than the one that was trained."""
    record, model_class = past.record, class_name(unsplit.spec.model_cls)
    is_same_name = past.own and past.own.setting("model", "name") == stored.model.name
    if is_same_name and record.model_class not in (None, model_class):
        refuse(
            ConfigError(
                f"the run trained {record.model_class}, and model.name = {stored.model.name!r} is now {model_class}. "
                f"Resume it with its own spec, or start {another_run(stored)} from it (checkpoint.initial_load_path)"
            )
        )
    return past.noting(model_class=model_class, config=redact(to_dict(stored)))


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
    if refuse is not _stop:  # The caller wants every fault, and `check` has given only the first.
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
        return None if args.get("vocab_size", 1) or not spec.build_tokenizer_fn else spec.build_tokenizer_fn(config)

    return replace(spec, build_tokenizer_fn=spec.build_tokenizer_fn and build)
