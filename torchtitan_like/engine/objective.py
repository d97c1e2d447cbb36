"""Builds a spec's loss and terms into one `Objective`, and probes what they can be relied on for."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchtitan_like.config import JobConfig
from torchtitan_like.engine.unsplit import UnsplitModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.runtime.device import seeded
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.step.objective.losses import CrossEntropy, ZLoss, compiles_loss
from torchtitan_like.step.objective.probe import POSITIONS, SAMPLES, is_mean_of_positions, is_sum, made_up_labels
from torchtitan_like.step.objective.terms import MAIN, Term
from torchtitan_like.step.objective.total import Objective

if TYPE_CHECKING:
    from torchtitan_like.step.objective.sequences import SequenceLoss


def build_objective(unsplit: UnsplitModel, config: JobConfig, dims: ParallelDims) -> Objective:
    objective, probes = _objective_of(unsplit, config, dims), ObjectiveProbes(unsplit)
    _check_z_loss(config, objective.loss_fn)
    objective.unchunked = frozenset(head for head, _ in probes.not_tokenwise())
    objective.first_call_checks = probes.first_call_checks(dims)
    objective.compiled = compiles_loss(config) and dims.kind.is_accelerator
    return objective


def _objective_of(unsplit: UnsplitModel, config: JobConfig, dims: ParallelDims) -> Objective:
    spec, z_loss, info = unsplit.spec, config.training.z_loss, ModelInfo(unsplit.blueprint)
    terms = dict(spec.build_terms_fn(config, dims, unsplit.model_args)) if spec.build_terms_fn else {}
    distillation = config.distillation
    auxiliary = Counter(module.name for module in info.auxiliary_losses.values())
    built_in = [name for name, is_on in {"z": z_loss, "distill": distillation.teacher}.items() if is_on]
    for name, count in Counter([*terms, *auxiliary, *built_in]).items():
        if count > 1 or not re.fullmatch(r"\w+", name):
            raise ConfigError(
                f"{config.model.name} has a term named {name!r}; give each its own name, of letters, digits and _"
            )
    for name, term in terms.items():
        if not term.needs_only_predictions and not (info.has_head and callable(getattr(info.model, term.head, None))):
            raise ConfigError(
                f"the term {name} needs {info.name} to have `head` and `{term.head}`; see docs/contract.md"
            )
    if info.later_blocks and not any(term.hidden for term in terms.values()):
        raise ConfigError(
            f"{info.name} has {next(iter(info.later_blocks))}, which only a term with `hidden` runs, and "
            f"{config.model.name}'s build_terms_fn gives none"
        )
    loss_fn = spec.build_loss_fn(config, parallel_dims=dims)
    if z_loss:
        terms["z"] = Term(ZLoss(compiles_loss(config)), z_loss)
    if distillation.teacher:
        terms["distill"] = _distillation(config)
    if sequence_loss := sequence_loss_of(unsplit):
        from torchtitan_like.step.objective.sequences import SequenceObjective

        _check_alone(sequence_loss, config, loss_fn, terms)
        settings: Any = {"auxiliary": dict(auxiliary), "chunk_tokens": dims.kind.loss_chunk_tokens}
        return SequenceObjective(loss_fn, **settings, loss=sequence_loss, dims=dims)
    if config.data.pairs:
        raise ConfigError("data.pairs needs a loss for pairs; add [plugins.dpo]")
    weight = 1 - distillation.weight if distillation.teacher else 1
    return Objective(
        loss_fn, terms=terms, auxiliary=dict(auxiliary), chunk_tokens=dims.kind.loss_chunk_tokens, weight=weight
    )


def _check_z_loss(config: JobConfig, loss_fn: Any) -> None:
    if config.training.z_loss and type(loss_fn) is not CrossEntropy:
        name = config.model.name
        raise ConfigError(f"training.z_loss belongs to the default loss, and {name} has its own; set it to 0")


def sequence_loss_of(unsplit: UnsplitModel) -> "SequenceLoss | None":
    losses = {plugin.name: loss for plugin in unsplit.plugins if (loss := plugin.main_loss())}
    if len(losses) > 1:
        raise ConfigError(f"the plugins {' and '.join(losses)} each give the main loss; keep one")
    return next(iter(losses.values()), None)


def _check_alone(loss: "SequenceLoss", config: JobConfig, loss_fn: Any, terms: dict[str, Term]) -> None:
    """Refuse other terms beside a loss over sequences. It counts samples and not tokens, so their scale is wrong."""
    why = "a loss over whole sequences, such as that of [plugins.dpo],"
    if type(loss_fn) is not CrossEntropy:
        raise ConfigError(f"{why} needs the default loss, and {config.model.name} has its own")
    for name in terms:
        key = {"z": "training.z_loss", "distill": "distillation.teacher"}.get(name, "it from the model")
        raise ConfigError(f"{why} cannot have the term {name} beside it; remove {key}")
    if not config.data.document_masking:
        raise ConfigError(f"{why} needs data.document_masking = true, which keeps a sample's sequences apart")
    _ = loss.figures


def _distillation(config: JobConfig) -> Term:
    from torchtitan_like.step.objective.teaching import Divergence

    settings = config.distillation
    return Term(Divergence(settings.temperature), settings.weight, teacher=settings.teacher)


class ObjectiveProbes:
    """Tests whether each term of the loss is a sum. It builds the terms anew, for one process and without compiling."""

    def __init__(self, unsplit: UnsplitModel) -> None:
        self.unsplit, self.probes = unsplit, unsplit.probes
        config = unsplit.config
        if config.compile.enable:
            config = config.model_copy(deep=True)
            config.compile.enable = False
        try:
            objective = _objective_of(unsplit, config, ParallelDims())
            self.terms = {MAIN: Term(objective.loss_fn), **objective.terms}
        except ConfigError:
            raise
        except Exception:  # It may need the mesh, which does not exist yet.
            self.terms = {MAIN: Term(None)}
            if config.distillation.teacher:
                self.terms["distill"] = _distillation(config)
        self.teachers = {name: term.teacher for name, term in self.terms.items() if term.teacher}
        if (sequence_loss := sequence_loss_of(unsplit)) and sequence_loss.reference:
            self.teachers[MAIN] = sequence_loss.reference
        self.terms = {name: term.self_taught() for name, term in self.terms.items()}

    def _holds(self, name: str, check: Callable[..., bool]) -> bool | None:
        """Returns `check(loss_fn, predictions, given)`, or None if the loss does not take made-up labels."""
        term = self.terms[name]
        return self.probes.of_predictions(term.head, lambda x: check(term.loss, x, made_up_labels(term.loss, x))).holds

    @cached_property
    def _sums(self) -> dict[tuple[str, int], bool | None]:
        return {
            (name, dim): type(term.loss) in (CrossEntropy, ZLoss) or self._holds(name, partial(is_sum, dim=dim))
            for name, term in self.terms.items()
            for dim in (SAMPLES, POSITIONS)
        }

    def check(self, labels_are_next_tokens: bool) -> None:
        """Only a loader of the spec's own can give the `loss_denominator` that a mean over each sample needs."""
        if self.terms[MAIN].loss is not None:
            _check_z_loss(self.unsplit.config, self.terms[MAIN].loss)
        if MAIN in self.teachers:
            self._check_no_noise()
        for name in self.terms:
            if self._sums[name, SAMPLES] is False:
                raise self._no_sum(name, "the samples")
            counts_tokens = labels_are_next_tokens and not self.terms[name].labels
            if counts_tokens and self._sums[name, POSITIONS] is False and self._holds(name, is_mean_of_positions):
                raise self._no_sum(name, "each sample's tokens")

    def _check_no_noise(self) -> None:
        """Refuse a model that still draws random numbers, now that the dropout in its modules is off."""
        from torchtitan_like.model.dropout import random_part

        if (verdict := self.probes.verdict(random_part)).holds is False:
            raise ConfigError(
                f"{verdict.detail} draws random numbers as it trains, which the loss would take for a difference from "
                "the reference model; set its rates of dropout and noise to 0 in model.args, or use nn.Dropout"
            )

    def first_call_checks(self, dims: ParallelDims) -> dict[str, Callable[..., None]]:
        """A loss that the probe could not call is tried on the first labels that it really gets."""
        cuts = {SAMPLES: "the samples"} | ({POSITIONS: "positions, which are cut"} if dims.cp > 1 else {})

        def check(name: str, loss_fn: Any, predictions: Any, given: dict[str, Tensor]) -> None:
            if getattr(loss_fn, "is_sum", False):
                return
            for dim, over in cuts.items():
                try:
                    with seeded(0, dims.device):
                        holds = is_sum(loss_fn, predictions, given, dim)
                except Exception as error:
                    raise ConfigError(
                        f"{self._title(name)} fails on a part of a batch ({error!s:.200}), so nothing shows that it is "
                        f"a sum over {over}; let it take any shape, or if it is one, give it the attribute "
                        "`is_sum = True`"
                    ) from error
                if not holds:
                    raise self._no_sum(name, over)

        return {name: partial(check, name) for (name, _), holds in self._sums.items() if holds is None}

    def _no_sum(self, name: str, over: str) -> ConfigError:
        return ConfigError(
            f"{self._title(name)} is not a sum over {over}, and the trainer divides it by the count of tokens in the "
            'global batch; return the sum, as with reduction="sum"'
        )

    def not_tokenwise(self) -> Iterator[tuple[str, str | None]]:
        """Yields each head that must get whole sequences, with the reason, or None if it could not be probed."""
        for name, term in self.terms.items():
            holds, detail = self.probes.head(term.head) if self.probes.info.has_head else (True, "")
            if not holds:
                yield term.head, None if holds is None else f"{detail} reads other positions than its own"
            holds = self._sums[name, POSITIONS]
            if not holds:
                yield term.head, None if holds is None else f"{self._title(name)} is not a sum over positions"

    def problem(self, layout: Layout) -> str | None:
        if layout.cp > 1 and (reason := next((reason for _, reason in self.not_tokenwise() if reason), None)):
            return f"parallelism.context_parallel_degree = {layout.cp} cuts each sequence, but {reason}"
        return None

    def _title(self, name: str) -> str:
        return f"the loss of {self.unsplit.config.model.name}'s " + (f"term {name}" if name else "build_loss_fn")
