"""`Objective` turns a microbatch's last hidden state into one number to go backward from."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.names import whole
from torchtitan_like.nn import Decoder
from torchtitan_like.runtime.device import DeviceKind, kind_of
from torchtitan_like.runtime.torch_private import is_real
from torchtitan_like.step.microbatch import Microbatch, MicrobatchResult
from torchtitan_like.step.objective.chunked import chunked_loss
from torchtitan_like.step.objective.fused import ends_in_plain_linear, fused_loss
from torchtitan_like.step.objective.losses import CrossEntropy
from torchtitan_like.step.objective.tally import Tally
from torchtitan_like.step.objective.terms import MAIN, LastStage, Term

Head = Callable[[Tensor], Tensor]
Targets = dict[str, dict[str, Tensor]]
"""For each term that reads one head: its `labels`, and whatever else its loss gets by name."""
_MAIN_TERM = Term()


@dataclass
class Objective:
    """The main loss and the other terms. It holds nothing of a step: that comes in each `Microbatch`."""

    loss_fn: Any
    terms: dict[str, Term] = field(default_factory=dict)
    auxiliary: dict[str, int] = field(default_factory=dict)
    """How many `AuxiliaryLoss` modules of each name the whole model has."""
    unchunked: frozenset[str] = frozenset()
    """The heads that get whole sequences, since they or their losses are not known to take each token alone."""
    chunk_tokens: int | None = None
    first_call_checks: dict[str, Callable[..., None]] = field(default_factory=dict)
    """By term. Each is called once, with the term's loss, its predictions and its targets."""
    weight: float = 1.0
    """It multiplies the main term's gradient, and leaves its value alone."""
    compiled: bool = False
    """Whether the head and the loss are compiled, which pays only on a GPU."""
    _head_is_linear: bool | None = field(default=None, init=False)

    @property
    def figures(self) -> list[str]:
        """The names of what a result has in its `terms` only to be logged, also in evaluation."""
        return []

    def without_reference(self) -> "Objective":
        """The same, for a pass whose loss is not used."""
        return self

    def __call__(self, predictions: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """Returns the sum of the main loss. A spec's own validator gets this as its `loss_fn`."""
        return self.of_predictions(predictions, Microbatch({}, {MAIN: labels}, weights)).loss

    def of_predictions(self, predictions: Tensor, microbatch: Microbatch) -> MicrobatchResult:
        tally = Tally(microbatch.labels[MAIN])
        targets = {name: _targets_of(name, microbatch) for name in _names(microbatch)}
        return tally.result(self._weigh(microbatch, tally, predictions, targets))

    def of_hidden(self, last: LastStage, microbatch: Microbatch) -> MicrobatchResult:
        """Terms that apply the same head to the same hidden state share its predictions."""
        groups: dict[tuple[str, str], Targets] = defaultdict(dict)
        for name in _names(microbatch):
            term = self.terms.get(name, _MAIN_TERM)
            if term.hidden:
                last.hidden[name] = term.hidden(last)
            groups[term.head, name if term.hidden else MAIN][name] = _targets_of(name, microbatch)

        tally, losses = Tally(microbatch.labels[MAIN]), []
        for (head_name, source), targets in groups.items():
            hidden = last.split.gather(last.hidden[source])
            losses.append(self._through_head(microbatch, tally, last, head_name, hidden, targets))
        return tally.result(sum(losses[1:], losses[0]))

    def is_fusable(self, kind: DeviceKind) -> bool:
        """Whether, in training, plain cross-entropy is all that reads the model's own predictions."""
        is_shared = any(term.head == "head" and not term.hidden for term in self.terms.values())
        return type(self.loss_fn) is CrossEntropy and not is_shared and (self.compiled or not kind.is_accelerator)

    def _through_head(
        self, microbatch: Microbatch, tally: Tally, last: LastStage, name: str, hidden: Tensor, targets: Targets
    ) -> Tensor:
        """Applies one head and its terms in the fastest way that is right: fused, in chunks, or whole."""
        head = last.head if name == "head" else getattr(last.model, name)
        is_local = last.may_chunk and last.split.size == 1  # Otherwise the head has hooks that make collectives.
        if is_local and MAIN in targets and self._fuses(head, last.output, hidden, targets[MAIN]["labels"]):
            assert isinstance(last.output, nn.Linear)
            labels, weights = targets[MAIN]["labels"], _main_scale(microbatch) * targets[MAIN].get("weights", 1)
            return fused_loss(head, last.output, hidden, labels, weights, self.chunk_tokens, tally.add_tokens)

        # Other heads may do what no graph holds. That of `transformers` makes new modules at each call.
        if self.compiled and is_local and isinstance(last.model, Decoder):
            head = partial(_compiled_call(), head)
        weigh = partial(self._weigh, microbatch, tally, repeats=1 if name == "head" else last.split.size)
        is_by_token = all(x.shape[:2] == hidden.shape[:2] for target in targets.values() for x in target.values())
        if not (last.may_chunk and name not in self.unchunked and is_by_token):
            return weigh(head(hidden), targets)

        def of_chunk(predictions: Tensor, places: Tensor) -> Tensor:
            cut = {term: {key: x.flatten(0, 1)[places] for key, x in targets[term].items()} for term in targets}
            return weigh(predictions, cut)

        return chunked_loss(head, of_chunk, hidden, self.chunk_tokens)

    def _fuses(self, head: Head, output: nn.Module | None, hidden: Tensor, labels: Tensor) -> bool:
        if not (self.is_fusable(kind_of(hidden.device)) and is_real(hidden) and torch.is_grad_enabled()):
            return False
        if self._head_is_linear is None:
            self._head_is_linear = "head" not in self.unchunked and ends_in_plain_linear(head, output, hidden)
        return self._head_is_linear and labels.shape == hidden.shape[:2]

    def _weigh(
        self, microbatch: Microbatch, tally: Tally, predictions: Tensor, targets: Targets, repeats: int = 1
    ) -> Tensor:
        """Returns a loss with the value of the main term, and the weighted gradients of all terms in `targets`.

        Unless the predictions are split, `repeats` tensor-parallel ranks have them all, and each adds its share.
        """
        repeats = 1 if isinstance(predictions, DTensor) else repeats
        losses = []
        for name, target in targets.items():
            loss_fn = self.loss_fn if name == MAIN else self.terms[name].loss
            seen = _as_taken_by(loss_fn, predictions)
            if "teacher" in target:
                target = target | {"teacher": _as_taken_by(loss_fn, microbatch.teachers[name].head(target["teacher"]))}
            if "weights" in target and not _takes_weights(loss_fn):
                raise ConfigError("the batch has loss_weights, so the spec's losses must take them as `weights`")
            if name in self.first_call_checks and is_real(target["labels"]):
                self.first_call_checks.pop(name)(loss_fn, seen, target)
            if name == MAIN:
                loss = self._main_loss(microbatch, tally, seen, target).float() * _main_scale(microbatch)
                losses.append(loss if self.weight == 1 else loss.detach() + _only_gradient(loss) * self.weight)
            else:
                loss = _call(loss_fn, seen, target).float() * microbatch.scales[name]
                tally.add_term(name, loss)
                losses.append(_only_gradient(loss) * (self.terms[name].weight / repeats))
        return sum(losses[1:], losses[0])

    def _main_loss(
        self, microbatch: Microbatch, tally: Tally, predictions: Tensor, target: dict[str, Tensor]
    ) -> Tensor:
        scale = _main_scale(microbatch)
        if type(self.loss_fn) is CrossEntropy:
            losses = _call(self.loss_fn.by_token, predictions, target)
            tally.add_tokens(losses.detach() * scale)
            return losses.sum()

        def of_slice(at: tuple[slice, ...]) -> Tensor:
            return _call(self.loss_fn, predictions[at], {key: x[at] for key, x in target.items()}) * scale

        if microbatch.by_sample:
            with suppress(Exception):  # Some losses need a whole batch. The result then has no loss for each sample.
                tally.add_samples(of_slice, target["labels"])
        return _call(self.loss_fn, predictions, target)


def _names(microbatch: Microbatch) -> list[str]:
    """The terms to compute, with the main one first."""
    return [MAIN, *(name for name in microbatch.scales if name != MAIN)]


def _main_scale(microbatch: Microbatch) -> Tensor | float:
    return microbatch.scales.get(MAIN, 1.0)


def _targets_of(name: str, microbatch: Microbatch) -> dict[str, Tensor]:
    """A term without labels of its own takes the main term's, with their weights."""
    if name != MAIN and name in microbatch.labels:
        target = {"labels": microbatch.labels[name]}
    else:
        target = {"labels": microbatch.labels[MAIN]}
        if microbatch.weights is not None:
            target["weights"] = microbatch.weights
    if teacher := microbatch.teachers.get(name):
        target["teacher"] = teacher.split.gather(teacher.hidden)
    return target


def _only_gradient(loss: Tensor) -> Tensor:
    return loss - loss.detach()


def _as_taken_by(loss_fn: Any, predictions: Tensor) -> Tensor:
    return predictions if getattr(loss_fn, "vocabulary_parallel", False) else whole(predictions)


def _call(loss_fn: Callable[..., Tensor], predictions: Tensor, target: dict[str, Tensor]) -> Tensor:
    return loss_fn(predictions, target["labels"], **{key: x for key, x in target.items() if key != "labels"})


def _takes_weights(loss_fn: Any) -> bool:
    arguments = inspect.signature(loss_fn).parameters
    return "weights" in arguments or any(each.kind is each.VAR_KEYWORD for each in arguments.values())


@cache
def _compiled_call() -> Callable[..., Tensor]:
    return torch.compile(lambda head, hidden: head(hidden), dynamic=False)
