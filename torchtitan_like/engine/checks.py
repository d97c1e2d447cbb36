"""Whether a config asks anything of its spec and model that they cannot do."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.data import build_dataloader
from torchtitan_like.engine.objective import ObjectiveProbes
from torchtitan_like.engine.unsplit import UnsplitModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.contract import own_objection
from torchtitan_like.model.info import accepts, is_causal
from torchtitan_like.objective.losses import build_cross_entropy_loss
from torchtitan_like.optim import build_optimizers
from torchtitan_like.optim.scaling import ALGORITHMS
from torchtitan_like.parallel.checks import LayoutRules
from torchtitan_like.parallel.parallelize import parallelize
from torchtitan_like.parallel.pipeline import pipeline
from torchtitan_like.plugins import layout_dependent_keys
from torchtitan_like.train_spec import TrainSpec


def layout_rules(spec: TrainSpec, blueprint: nn.Module, model_args: Any, config: JobConfig) -> LayoutRules:
    return LayoutRules(
        blueprint,
        model_args,
        config,
        own_parallelize=spec.parallelize_fn is not parallelize,
        own_pipeline=spec.pipelining_fn is not pipeline,
        can_pipeline=spec.pipelining_fn is not None,
    )


def rules_of(unsplit: UnsplitModel) -> LayoutRules:
    """`layout_rules`, with what the objective asks of a layout."""
    rules = layout_rules(unsplit.spec, unsplit.blueprint, unsplit.model_args, unsplit.config)
    return replace(rules, probes=unsplit.probes, objective_problem=ObjectiveProbes(unsplit).problem)


def model_problems(unsplit: UnsplitModel) -> Iterator[str]:
    """What the run relies on in every layout, and the model does not do."""
    probes, model = unsplit.probes, unsplit.blueprint
    if unsplit.spec.build_dataloader_fn is build_dataloader and is_causal(model):  # Each label is the next token.
        if (holds := probes.trait("causal").holds) is None:
            notice(f"{probes.objection('causal')}.")
        elif not holds:
            yield f"model.name = {unsplit.config.model.name!r}: {probes.objection('causal')}"
    masks = unsplit.config.data.document_masking and accepts(model, "document_ids")
    own = masks and own_objection(model, "document_masking", True, unsplit.config.training.seq_len)
    if masks and (objection := own or probes.objection("separate_documents")):
        yield f"data.document_masking is true, but {objection}"


def ignored_settings(spec: TrainSpec, blueprint: nn.Module, config: JobConfig) -> Iterator[str]:
    name = config.model.name
    if config.data.document_masking and not accepts(blueprint, "document_ids"):
        yield f"data.document_masking needs {type(blueprint).__name__}.forward to take `document_ids`"
    if config.validation.enable and spec.build_validator_fn is None:
        yield f"validation.enable is true, but {name} has no build_validator_fn; set it to false"
    if config.training.z_loss and spec.build_loss_fn is not build_cross_entropy_loss:
        yield f"training.z_loss belongs to the default loss, and {name} has its own; set it to 0"
    if config.faults.audit_every and not config.training.exact:
        yield "faults.audit_every compares bits between ranks, which needs training.exact = true"
    if config.model.tokenizer and spec.build_tokenizer_fn is None:
        yield f"model.tokenizer is set, but {name} has no build_tokenizer_fn; remove it"


def check_scaling(unsplit: UnsplitModel, runs_model: bool) -> None:
    optimizer = unsplit.config.optimizer
    for name in (optimizer.name, *(group.name for group in optimizer.groups)) if unsplit.scaling else ():
        if name not in (None, *ALGORITHMS):
            raise ConfigError(f"model.base_args has rules for AdamW and Muon, not {name}; change optimizer.name")
    if unsplit.scaling and runs_model:
        unsplit.scaling.factors.keys()  # Finding them probes the model.


def inexact_settings(unsplit: UnsplitModel, given: JobConfig) -> Iterator[str]:
    """What `training.exact` cannot answer for. `given` is the config before its units were decided."""
    spec, name, unit = unsplit.spec, given.model.name, unsplit.config.training.local_batch_size
    stock = {"parallelize_fn": parallelize, "pipelining_fn": pipeline, "build_optimizers_fn": build_optimizers}
    for builder, ours in stock.items():
        is_used = builder != "pipelining_fn" or given.parallelism.pipeline_parallel_degree > 1
        if is_used and getattr(spec, builder) not in (ours, None):
            yield f"training.exact cannot order the sums of {name}'s own {builder}; use the default one, or turn it off"
    for key in layout_dependent_keys(given):
        yield f"training.exact cannot hold with {key}, whose rounding depends on the layout; remove one of them"
    if (size := given.parallelism.pipeline_parallel_microbatch_size) not in (None, unit):
        yield (
            f"parallelism.pipeline_parallel_microbatch_size = {size}, but training.exact takes units of {unit} samples "
            "in every layout; remove it, and set training.local_batch_size"
        )


def check_settings(spec: TrainSpec, blueprint: nn.Module, config: JobConfig) -> None:
    """Refuse settings that this spec would ignore, or the loop of release 0.1.0, whose ejected files call this."""
    if config.model.base_args:
        raise ConfigError("this file's copy of the loop predates model.base_args; eject it again")
    for problem in ignored_settings(spec, blueprint, config):
        raise ConfigError(problem)
