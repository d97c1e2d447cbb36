"""An objective that is a function of whole sequences' log-probabilities, such as DPO's.

The sequences of a sample are the documents of its row. A first pass through the head adds up their log-probabilities.
The function's gradient then gives each sequence a weight, and weighted cross-entropy has the gradient that is wanted.
So the fused and the chunked loss serve as they are, and whole logits never exist.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan_like.errors import ConfigError
from torchtitan_like.protocols import IGNORE_INDEX
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.torch_private import is_real
from torchtitan_like.step.microbatch import Microbatch, MicrobatchResult
from torchtitan_like.step.objective.losses import CrossEntropy
from torchtitan_like.step.objective.terms import MAIN, LastStage
from torchtitan_like.step.objective.total import Objective


class Sequences(NamedTuple):
    """What the function of a `SequenceLoss` gets. Each tensor is [samples, sequences], with the chosen answer first."""

    log_probs: Tensor
    """The sum over a sequence's trained tokens."""
    reference: Tensor
    """The same by the reference model, or zeros if there is none."""
    lengths: Tensor
    """The number of trained tokens."""


@dataclass(frozen=True)
class SequenceLoss:
    """A main loss that is the mean over samples of a function of their sequences' log-probabilities."""

    function: Callable[[Sequences], Mapping[str, Tensor]]
    """Gives `loss` and any figures to log, each with one value for each sample, computed from that sample alone."""
    reference: str | None = None
    """A run, a Hugging Face model, or `"start"` for the weights that the run starts from."""
    size: int = 2
    """The sequences in a sample."""

    @cached_property
    def figures(self) -> list[str]:
        """The names of the figures beside `loss`. Finding them also checks the function."""
        given = -1 - torch.arange(9.0 * self.size, dtype=torch.float64).sin().view(3, 3, self.size).abs()
        results = [self.function(Sequences(x[0], x[1], x[2].abs())) for x in (given, given[:, :1])]
        if "loss" not in results[0] or any(value.shape != (3,) for value in results[0].values()):
            raise ConfigError("a SequenceLoss's function must return `loss`, and one value of it for each sample")
        for name in (name for name, alone in results[1].items() if not torch.allclose(alone, results[0][name][:1])):
            raise ConfigError(f"a SequenceLoss's function must compute a sample's {name} from that sample alone")
        return [name for name in results[0] if name != "loss"]


@dataclass(frozen=True)
class LogProbabilities:
    """Adds up each sequence's log-probabilities, without gradients."""

    size: int
    dims: ParallelDims
    chunk_tokens: int | None
    """None for a head that needs whole sequences."""
    cross_entropy: CrossEntropy = field(default_factory=CrossEntropy)

    def may_chunk(self, last: LastStage) -> bool:
        return self.chunk_tokens is not None and last.may_chunk

    @torch.no_grad()
    def of_predictions(self, predictions: Tensor, microbatch: Microbatch) -> Tensor:
        return -self.by_sequence(self.cross_entropy.by_token(predictions, microbatch.labels[MAIN]), microbatch)

    @torch.no_grad()
    def of_hidden(self, last: LastStage, microbatch: Microbatch) -> Tensor:
        hidden, labels = last.split.gather(last.hidden[MAIN]), microbatch.labels[MAIN]
        if not self.may_chunk(last):
            return self.of_predictions(last.head(hidden), microbatch)
        states, wanted = (x.flatten(0, 1)[None].split(self.chunk_tokens, 1) for x in (hidden, labels))
        losses = [self.cross_entropy.by_token(last.head(x), y) for x, y in zip(states, wanted, strict=True)]
        torch.clear_autocast_cache()  # Its casts of the head's weights, made here, would take no gradient later.
        return -self.by_sequence(torch.cat(losses, 1).view_as(labels), microbatch)

    def by_sequence(self, values: Tensor, microbatch: Microbatch) -> Tensor:
        """Sums [rows, seq] into [rows, size], also over the chunks that context-parallel ranks have."""
        is_in = microbatch.inputs["document_ids"][..., None] == torch.arange(self.size, device=values.device)
        return self.dims.all_reduce((values.double()[..., None] * is_in).sum(1), "cp")


@dataclass(kw_only=True)
class SequenceObjective(Objective):
    """Its `loss_fn` is the cross-entropy that carries the gradient."""

    loss: SequenceLoss
    dims: ParallelDims

    @property
    def figures(self) -> list[str]:
        return self.loss.figures

    def without_reference(self) -> Objective:
        return replace(self, loss=replace(self.loss, reference=None))

    @property
    def log_probabilities(self) -> LogProbabilities:
        chunk_tokens = None if "head" in self.unchunked else self.chunk_tokens
        return LogProbabilities(self.loss.size, self.dims, chunk_tokens, self.loss_fn)

    def of_predictions(self, predictions: Tensor, microbatch: Microbatch) -> MicrobatchResult:
        log_probs, weigh = self.log_probabilities.of_predictions(predictions, microbatch), super().of_predictions
        return self._result(log_probs, microbatch, lambda weighted: weigh(predictions, weighted))

    def of_hidden(self, last: LastStage, microbatch: Microbatch) -> MicrobatchResult:
        if not self.log_probabilities.may_chunk(last):
            return self.of_predictions(last.head(last.split.gather(last.hidden[MAIN])), microbatch)
        log_probs, weigh = self.log_probabilities.of_hidden(last, microbatch), super().of_hidden
        return self._result(log_probs, microbatch, lambda weighted: weigh(last, weighted))

    def _result(
        self, log_probs: Tensor, microbatch: Microbatch, weigh: Callable[[Microbatch], MicrobatchResult]
    ) -> MicrobatchResult:
        lengths = self.log_probabilities.by_sequence(microbatch.labels[MAIN] != IGNORE_INDEX, microbatch)
        is_sample = lengths.sum(1) > 0  # Other rows only fill the pass.
        with torch.enable_grad():
            given = Sequences(log_probs.requires_grad_(), self._reference(log_probs, microbatch), lengths.clamp(min=1))
            values = {name: x.double().where(is_sample, 0) for name, x in self.loss.function(given).items()}
            (slopes,) = torch.autograd.grad(values["loss"].sum(), log_probs)

        # Every context-parallel rank has the whole value, and the runner adds up the ranks.
        share = microbatch.scales.get(MAIN, 1.0) / self.dims.cp
        samples = values.pop("loss").detach() * share
        loss = samples.sum().float()
        if torch.is_grad_enabled():
            sequence = microbatch.inputs["document_ids"].clamp(0, self.loss.size - 1)
            weights = -slopes.where(is_sample[:, None], 0).gather(1, sequence).float()
            carrier = weigh(replace(microbatch, weights=weights, teachers={})).loss
            loss = loss + (carrier - carrier.detach())
        return MicrobatchResult(loss, {name: x.detach().sum() * share for name, x in values.items()}, samples)

    def _reference(self, log_probs: Tensor, microbatch: Microbatch) -> Tensor:
        if self.loss.reference is None or not is_real(log_probs):  # `plan` traces the two models apart.
            return torch.zeros_like(log_probs)
        return microbatch.teachers[MAIN].hidden
