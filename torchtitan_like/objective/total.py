"""`Objective`: the main loss and the other terms, from the hidden state to one number to go backward from."""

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
from torchtitan_like.objective.chunked import chunked_loss
from torchtitan_like.objective.fused import ends_in_plain_linear, fused_loss
from torchtitan_like.objective.losses import CrossEntropy
from torchtitan_like.objective.tally import Tally
from torchtitan_like.objective.terms import MAIN, LastStage, Term
from torchtitan_like.runtime.device import DeviceKind, kind_of
from torchtitan_like.runtime.torch_private import is_real

Targets = dict[str, dict[str, Tensor]]
"""For each term that reads one head, its `labels` and what else its loss gets by name."""


@dataclass
class Objective:
    """Its value is the main term's, and its gradient that of all terms."""

    loss_fn: Any
    scale: Tensor | float = 1.0
    """Of the main term: in training, one over its count in the global batch."""
    terms: dict[str, Term] = field(default_factory=dict)
    auxiliary: dict[str, int] = field(default_factory=dict)
    """How many `AuxiliaryLoss` modules of each name the whole model has."""
    unchunked: frozenset[str] = frozenset()
    """The heads that get whole sequences, since they or their losses are not known to take each token alone."""
    chunk_tokens: int | None = None
    first_call_checks: dict[str, Callable[..., None]] = field(default_factory=dict)
    """By term. Each gets the loss, its predictions and its targets, once."""
    weight: float = 1.0
    """Of the main term's gradient."""
    compiled: bool = False
    """Whether the head and the loss are compiled, which pays only on a GPU."""

    def __post_init__(self) -> None:
        self.scales: dict[str, Tensor] = {}  # Of the other terms, which are left out while it is empty.
        self.totals: dict[str, Tensor | float] = defaultdict(float)  # This rank's part of each of those.
        self.tally: Tally | None = None  # Gets the main term's scaled losses.
        self.teachers: dict[str, Any] = {}  # The `Recording` of each term that has a teacher.
        self._plain_output: bool | None = None

    def __call__(self, predictions: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """From the predictions, for a model without `head`, and for a spec's own pipeline or validator."""
        given = {"labels": labels} | ({} if weights is None else {"weights": weights})
        return self._weigh(predictions, {name: given | self._taught(name) for name in [MAIN, *self.scales]})

    def of(self, last: LastStage, output: nn.Module | None, may_chunk: bool = True) -> Tensor:
        """From the hidden state. Terms that read the same head share its predictions."""
        groups: dict[tuple[str, str], Targets] = defaultdict(dict)
        for name in [MAIN, *self.scales]:
            term, given = self.terms.get(name, _PLAIN), {"labels": last.labels.get(name, last.labels[MAIN])}
            if term.labels is None and last.weights is not None:
                given["weights"] = last.weights
            if term.hidden:
                last.hidden[name] = term.hidden(last)
            groups[term.head, name if term.hidden else MAIN][name] = given | self._taught(name)

        losses = []
        for (name, source), targets in groups.items():
            head = last.head if name == "head" else getattr(last.model, name)
            hidden = last.split.gather(last.hidden[source])
            is_local = may_chunk and last.split.size == 1  # Else the head has hooks that make collectives.
            if is_local and MAIN in targets and self._fuses(head, output, hidden, targets):
                weights = self.scale * targets[MAIN].get("weights", 1)
                labels, note = targets[MAIN]["labels"], self.tally.add if self.tally else None
                losses.append(fused_loss(head, output, hidden, labels, weights, self.chunk_tokens, note))  # type: ignore[arg-type]
            else:
                # Other heads may do what no graph holds. That of `transformers` makes new modules at each call.
                if self.compiled and is_local and isinstance(last.model, Decoder):
                    head = partial(_compiled_call(), head)
                repeats = 1 if name == "head" else last.split.size
                losses.append(self._through(head, hidden, targets, may_chunk and name not in self.unchunked, repeats))
        return sum(losses[1:], losses[0])

    def is_fusable(self, kind: DeviceKind) -> bool:
        """Whether, in training, plain cross-entropy is all that reads the model's own predictions."""
        shared = any(term.head == "head" and not term.hidden for term in self.terms.values())
        is_plain = type(self.loss_fn) is CrossEntropy and not self.loss_fn.z_loss and not shared
        return is_plain and (self.compiled or not kind.is_accelerator)

    def _taught(self, name: str) -> dict[str, Tensor]:
        return {"teacher": self.teachers[name].take()} if name in self.teachers else {}

    def _fuses(
        self, head: Callable[[Tensor], Tensor], output: nn.Module | None, hidden: Tensor, targets: Targets
    ) -> bool:
        if not (self.is_fusable(kind_of(hidden.device)) and is_real(hidden) and torch.is_grad_enabled()):
            return False
        if self._plain_output is None:
            self._plain_output = "head" not in self.unchunked and ends_in_plain_linear(head, output, hidden)
        return self._plain_output and targets[MAIN]["labels"].shape == hidden.shape[:2]

    def _through(
        self, head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Targets, by_chunk: bool, repeats: int
    ) -> Tensor:
        rows, length = hidden.shape[:2]
        if not by_chunk or any(x.shape[:2] != (rows, length) for given in targets.values() for x in given.values()):
            return self._weigh(head(hidden), targets, repeats)

        def of_chunk(predictions: Tensor, places: Tensor, _: None) -> Tensor:
            cut = {name: {key: x.flatten(0, 1)[places] for key, x in given.items()} for name, given in targets.items()}
            return self._weigh(predictions, cut, repeats)

        places = torch.arange(rows * length, device=hidden.device).view(rows, length)
        return chunked_loss(head, of_chunk, hidden, places, size=self.chunk_tokens)

    def _weigh(self, predictions: Tensor, targets: Targets, repeats: int = 1) -> Tensor:
        """Unless the predictions are split, `repeats` tensor-parallel ranks have them, and each adds its share."""
        repeats, losses = 1 if isinstance(predictions, DTensor) else repeats, []
        for name, given in targets.items():
            loss_fn = self.loss_fn if name == MAIN else self.terms[name].loss
            view = (lambda x: x) if getattr(loss_fn, "vocabulary_parallel", False) else whole
            seen = view(predictions)
            if "teacher" in given:
                given = given | {"teacher": view(self.teachers[name].predict(given["teacher"]))}
            if "weights" in given and not _takes_weights(loss_fn):
                raise ConfigError("the batch has loss_weights, so the spec's losses must take them as `weights`")
            if name in self.first_call_checks and is_real(given["labels"]):
                self.first_call_checks.pop(name)(loss_fn, seen, given)
            if name == MAIN:
                loss = self._main(seen, given).float() * self.scale
                losses.append(loss if self.weight == 1 else loss.detach() + (loss - loss.detach()) * self.weight)
            else:
                loss = _call(loss_fn, seen, given).float() * self.scales[name]
                self.totals[name] += loss.detach().double()
                losses.append((loss - loss.detach()) * (self.terms[name].weight / repeats))
        return sum(losses[1:], losses[0])

    def _main(self, predictions: Tensor, given: dict[str, Tensor]) -> Tensor:
        if self.tally and type(self.loss_fn) is CrossEntropy:
            losses = _call(self.loss_fn.by_token, predictions, given)
            self.tally.add(losses.detach() * self.scale)
            return losses.sum()

        def of_slice(at: tuple[slice, ...]) -> Tensor:
            return _call(self.loss_fn, predictions[at], {key: x[at] for key, x in given.items()}) * self.scale

        if self.tally and self.tally.calls_again:
            with suppress(Exception):  # Some losses need a whole batch. The tally then stays short, and gives nothing.
                self.tally.add_sums(of_slice, given["labels"])
        return _call(self.loss_fn, predictions, given)


def _call(loss_fn: Callable[..., Tensor], predictions: Tensor, given: dict[str, Tensor]) -> Tensor:
    return loss_fn(predictions, given["labels"], **{key: x for key, x in given.items() if key != "labels"})


def _takes_weights(loss_fn: Any) -> bool:
    arguments = inspect.signature(loss_fn).parameters
    return "weights" in arguments or any(each.kind is each.VAR_KEYWORD for each in arguments.values())


@cache
def _compiled_call() -> Callable[..., Tensor]:
    return torch.compile(lambda head, hidden: head(hidden), dynamic=False)


_PLAIN = Term()
