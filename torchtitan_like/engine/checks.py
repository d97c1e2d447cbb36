"""Whether a config asks anything of its spec and model that they cannot do."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from torchtitan_like.capabilities import can, does_only
from torchtitan_like.checkpoint import stored_run_of
from torchtitan_like.config import JobConfig, config_from_dict
from torchtitan_like.config.data import Source
from torchtitan_like.console import notice
from torchtitan_like.data.listing.file_names import is_remote
from torchtitan_like.data.listing.files import STDLIB
from torchtitan_like.data.loader import Loader
from torchtitan_like.data.opening import edition_of, opener_class
from torchtitan_like.data.ordering.plan import find_saved_step, is_our_state, weight_phases
from torchtitan_like.data.sources import training_sources, validation_sources
from torchtitan_like.engine.objective import ObjectiveProbes
from torchtitan_like.engine.unsplit import UnsplitModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.contract import offered, own_objection
from torchtitan_like.model.ends import must_return_head
from torchtitan_like.model.info import accepts, is_causal, required_inputs
from torchtitan_like.model.ported import is_cut_by_name
from torchtitan_like.parallel.checks import LayoutRules
from torchtitan_like.plugins import layout_dependent_keys
from torchtitan_like.protocols import Validator
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.step.objective.terms import Term
from torchtitan_like.step.split_model import SplitModel
from torchtitan_like.step.stage import StageWithEnds
from torchtitan_like.step.validation import HeldOutLoss
from torchtitan_like.train_spec import TrainSpec


def rules_of(unsplit: UnsplitModel) -> LayoutRules:
    spec = unsplit.spec
    return LayoutRules(
        unsplit.blueprint,
        unsplit.model_args,
        unsplit.config,
        unsplit.probes,
        own_parallelize=not can(spec.parallelize_fn, "follows_sharding"),
        own_pipeline=not can(spec.pipelining_fn, "takes_microbatches"),
        can_pipeline=spec.pipelining_fn is not None,
        objective_problem=ObjectiveProbes(unsplit).problem,
    )


def gives_next_tokens(spec: TrainSpec) -> bool:
    """Tell whether the labels are known to be the next tokens before the loader is built.

    That needs the default builder itself, since a wrapper may give it a `transform`.
    """
    return does_only(spec.build_dataloader_fn, "reads_sources")


def model_problems(unsplit: UnsplitModel, labels_are_next_tokens: bool) -> Iterator[str]:
    """Yield a message for each thing that the run relies on in every layout, and that the model does not do."""
    probes, model, name = unsplit.probes, unsplit.blueprint, unsplit.config.model.name
    always_passed = ["sample_weights"]
    if unsplit.config.data.document_masking:
        always_passed += ["positions", "document_ids"]
    for argument in required_inputs(model):
        if argument in ("ends", "cache") or (labels_are_next_tokens and argument not in always_passed):
            default = "Ends()" if argument == "ends" else "None"
            yield f"model.name = {name!r}: {probes.info.name}.forward does not always get `{argument}`; add ={default}"
            return
    if probes.info.auxiliary_losses and not accepts(model, "sample_weights"):
        yield f"model.name = {name!r}: its AuxiliaryLoss needs {probes.info.name}.forward to take `sample_weights`"
    if is_causal(model) and probes.trait("causal").holds is False:  # Real batches settle what this leaves open.
        if labels_are_next_tokens:
            yield f"model.name = {name!r}: {probes.objection('causal')}"
        else:
            notice(f"{probes.objection('causal')}.")
    ends_in_head = probes.info.has_head and can(unsplit.spec.parallelize_fn, "follows_sharding")
    if ends_in_head and (probed := probes.probe_model()) and probed.predictions is not probed.of_head:
        yield f"model.name = {name!r}: {must_return_head(model)}"
    if unsplit.config.training.seq_len_schedule:
        for seq_len in unsplit.config.training.lengths:
            if failure := probes.fails_at(seq_len):
                yield f"training.seq_len_schedule: the model cannot take {seq_len} tokens ({failure})"
    masks = unsplit.config.data.document_masking and accepts(model, "document_ids")
    declared = masks and own_objection(model, "document_masking", True, unsplit.config.training.lengths[-1])
    if masks and (objection := declared or probes.objection("separate_documents")):
        yield f"data.document_masking is true, but {objection}"


def ignored_settings(spec: TrainSpec, blueprint: nn.Module, config: JobConfig) -> Iterator[str]:
    """Yield a message for each setting that this spec and model would ignore."""
    name = config.model.name
    if config.data.document_masking and not accepts(blueprint, "document_ids"):
        yield f"data.document_masking needs {type(blueprint).__name__}.forward to take `document_ids`"
    if config.validation.enable and spec.build_validator_fn is None:
        yield f"validation.enable is true, but {name} has no build_validator_fn; set it to false"
    if config.validation.tasks and not config.validation.enable:
        yield "validation.tasks are scored at each validation; set validation.enable = true, or validation.tasks = []"
    takes_text = spec.build_tokenizer_fn and is_causal(blueprint) and not offered(blueprint, "extra_inputs")
    if config.validation.tasks and not takes_text:
        yield f"validation.tasks need a causal model with a tokenizer and no other inputs, which {name} is not"
    if config.faults.audit_every and not config.training.exact:
        yield "faults.audit_every compares bits between ranks, which needs training.exact = true"
    if not config.distillation.teacher and (unread := config.distillation.model_dump(exclude_defaults=True)):
        yield f"distillation.{min(unread)} has no effect without distillation.teacher; set that, or remove this"
    if config.model.tokenizer and spec.build_tokenizer_fn is None:
        yield f"model.tokenizer is set, but {name} has no build_tokenizer_fn; remove it"


def check_loader(run: UnsplitModel, loader: Any) -> None:
    """Make the checks that depend on what the built loader says of itself."""
    config = run.config
    if getattr(loader, "labels_are_next_tokens", False) and not gives_next_tokens(run.spec):
        for problem in model_problems(run, labels_are_next_tokens=True):
            raise ConfigError(problem)
        ObjectiveProbes(run).check(labels_are_next_tokens=True)
    if config.training.seq_len_schedule and not getattr(loader, "follows_seq_len_schedule", False):
        raise ConfigError(
            f"training.seq_len_schedule: {config.model.name} has its own dataloader, which would ignore it; remove it, "
            "or let the loader follow `training.seq_len_at(step)` and have `follows_seq_len_schedule = True`"
        )


def check_split(unsplit: UnsplitModel, model: SplitModel, terms: Mapping[str, Term]) -> None:
    """Make the checks that depend on how a spec's `parallelize_fn` and `pipelining_fn` have really split the model."""
    config, layout, own_pipeline = unsplit.config, model.dims.layout, model.has_own_schedule
    if config.training.exact and (model.has_own_split or own_pipeline):
        raise inexact_builder(config, "pipelining_fn" if own_pipeline else "parallelize_fn")
    if own_pipeline and config.training.seq_len_schedule:
        raise ConfigError(
            f"training.seq_len_schedule: {config.model.name} has its own pipelining_fn, whose stages keep their first "
            "shapes"
        )
    for name, term in terms.items():
        if own_pipeline and (term.teacher or not term.needs_only_predictions):
            raise ConfigError(
                f"parallelism.pipeline_parallel_degree = {layout.pp}: the term {name} needs our pipelining_fn"
            )
        if not term.needs_only_predictions and not isinstance(model.stages[0], StageWithEnds):
            raise ConfigError("the spec's terms need its parallelize_fn to return the model itself, not a wrapper")
    check_layout_as_split(unsplit, model, layout)


def check_layout_as_split(unsplit: UnsplitModel, model: SplitModel, layout: Layout) -> None:
    """`resolve` leaves an axis to a builder that declares nothing. If that has called ours, our rules still apply."""
    spec = unsplit.spec
    is_declared = can(spec.parallelize_fn, "follows_sharding") and can(spec.pipelining_fn, "takes_microbatches")
    if is_declared or layout.world_size == 1:
        return
    rules = replace(rules_of(unsplit), own_parallelize=model.has_own_split, own_pipeline=model.has_own_schedule)
    if problem := rules.problem(layout):
        raise ConfigError(problem)


def inexact_builder(config: JobConfig, builder: str) -> ConfigError:
    return ConfigError(
        f"training.exact cannot order the sums of {config.model.name}'s own {builder}; use the default one, or turn "
        "it off"
    )


def check_validation(config: JobConfig, loader: Any, validator: Validator | None) -> None:
    """Refuse to validate on text that a spec's own loader trains on, and warn if the starting weights have seen it."""
    if not isinstance(validator, HeldOutLoss) or validator.has_given_rows or validation_sources(config):
        return
    if not is_our_state(getattr(loader, "state_dict", dict)()):
        raise ConfigError(
            f"validation.enable is true, but {config.model.name}'s own dataloader holds nothing out, so validation "
            f"would measure {', '.join(training_sources(config))}; set validation.dataset_path, or turn it off"
        )
    if isinstance(loader, Loader) and (parent := stored_run_of(config).initial_checkpoint):
        then = config_from_dict(parent.config, run_code=False)
        seen = {source.path for source in training_sources(then).values()}
        is_same_part = holds_out(then) and then.validation.fraction == config.validation.fraction
        for name, source in training_sources(config).items():
            if source.path in seen and not is_same_part:
                notice(
                    f"The starting weights were trained on the validation text of {name}, so val_loss will be too low."
                )


def holds_out(config: JobConfig) -> bool:
    """Whether the default loader keeps a part of each of its sources from training."""
    is_asked = (config.validation.enable or config.validation.fraction) and not validation_sources(config)
    return bool(is_asked) or all(source.path == STDLIB for source in training_sources(config).values())


def check_scaling(unsplit: UnsplitModel, runs_model: bool) -> None:
    if not unsplit.scaling:
        return
    optimizer = unsplit.config.optimizer
    for name in (optimizer.name, *(group.name for group in optimizer.groups)):
        if name not in (None, *unsplit.scaling.algorithms):
            raise ConfigError(f"model.base_args has rules for AdamW and Muon, not {name}; change optimizer.name")
    if runs_model:
        unsplit.scaling.factors.keys()  # Finding them probes the model.


def inexact_settings(unsplit: UnsplitModel, config: JobConfig) -> Iterator[str]:
    """Yield a message for each setting that rules out `training.exact`. `config` does not have its units yet."""
    name, unit = config.model.name, unsplit.config.training.local_batch_size
    if config.parallelism.pipeline_parallel_degree > 1 and is_cut_by_name(unsplit.blueprint):
        yield f"training.exact in a pipeline needs {name}'s model to have a `sharding`; add one, or turn it off"
    for key in layout_dependent_keys(config):
        yield f"training.exact cannot be used with {key}, whose rounding depends on the layout; remove one of them"
    if config.compile.autotune:
        yield "training.exact cannot be used with compile.autotune, which picks kernels by timing; remove one of them"
    if (size := config.parallelism.pipeline_parallel_microbatch_size) not in (None, unit):
        yield (
            f"parallelism.pipeline_parallel_microbatch_size = {size}, but training.exact takes units of {unit} samples "
            "in every layout; remove it, and set training.local_batch_size"
        )


def missing_inputs(spec: TrainSpec, config: JobConfig) -> Iterator[str]:
    """Yield a message for each local data file or initial checkpoint that training would fail to find."""
    settings, path = config.checkpoint, config.checkpoint.initial_load_path
    is_local = not any("://" in (place or "") for place in (config.job.dump_folder, settings.folder, path))
    if is_local and not settings.initial_load_in_hf and stored_run_of(config).resumed is None:
        if path is None and not settings.initial_load_model_only:
            yield "checkpoint.initial_load_model_only = false needs checkpoint.initial_load_path"
        if path and not os.path.exists(os.path.expanduser(path)):
            yield f"checkpoint.initial_load_path = {path!r} does not exist"
    if not can(spec.build_dataloader_fn, "reads_sources"):
        return
    weight_phases(config)
    opener = opener_class(edition_of(config, find_saved_step(config)[0]))
    for key, source in _local_sources(config):
        try:
            opener.list_files(source, key.startswith("validation"))
        except ConfigError as error:
            yield f"{key}: {error}"


def _local_sources(config: JobConfig) -> Iterator[tuple[str, Source]]:
    """Yield each source on a local disk, with the config key that names it."""
    separate = validation_sources(config) if config.validation.enable else {}
    for table, listing, sources in (
        ("training", "data", training_sources(config)),
        ("validation", "validation", separate),
    ):
        short = f"{table}.dataset_path" if getattr(config, table).dataset_path else f"{table}.dataset"
        key = f"{listing}.sources" if getattr(config, listing).sources else short
        yield from ((key, source) for source in sources.values() if not is_remote(source.path))
