"""`Term`: what a spec adds to the main loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import Tensor, nn

from torchtitan_like.config import JobConfig
from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.protocols import Batch
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.step.objective.losses import CrossEntropy

MAIN = ""
"""The main term's name."""


@dataclass
class LastStage:
    """What a `Term`'s `hidden` gets: one microbatch on the last pipeline stage, once the blocks have run."""

    model: nn.Module
    """The model, or this stage's part of it."""
    head: Callable[[Tensor], Tensor]
    hidden: dict[str, Tensor]
    """The last block's output under an empty name, and the result of each earlier term's `hidden` under its name."""
    context: Any
    """The blocks' `Context`, or whatever else `forward` gave to `ends.leave`."""
    inputs: dict[str, Any]
    """The arguments of `forward`, with the tokens as `input`."""
    labels: dict[str, Tensor]
    """Each term's labels, by its name."""
    weights: Tensor | None
    split: SequenceSplit
    """Under tensor parallel, a hidden state has only a slice of the sequence. `split.own(x)` cuts `x` to that slice."""
    output: nn.Module | None = None
    """The layer that gives the logits, if the model's `sharding` names one."""
    may_chunk: bool = False
    """Whether `head` may be called more than once in a pass."""


@dataclass(frozen=True)
class Term:
    """A further term of the loss: `weight` times the mean of `loss(head(hidden), labels)` over the global batch.

    The labels are counted before the model runs, so they must follow from the batch alone.
    """

    loss: Any = field(default_factory=CrossEntropy)
    """Returns the sum over tokens, in which a label of -100 adds nothing. By default it is cross-entropy."""
    weight: float = 1.0
    """The term's factor in the objective."""
    head: str = "head"
    """The name of the model's method or module that gives the predictions."""
    labels: Callable[[Batch], Tensor] | None = None
    """Makes the labels [rows, seq, ...] from a batch, each row by itself. Unset: the main term's labels and weights."""
    hidden: Callable[[LastStage], Tensor] | None = None
    """Makes the head's input from a `LastStage`. Unset: the last block's output."""
    teacher: str | None = None
    """A frozen run or Hugging Face model. `loss` then gets its predictions as the argument `teacher`."""

    @property
    def needs_only_predictions(self) -> bool:
        return self.head == "head" and not (self.labels or self.hidden)

    def self_taught(self) -> "Term":
        """Returns the term for probes and plans, in which the model's own negated predictions act as the teacher's."""

        def loss(predictions: Tensor, labels: Tensor, **given: Tensor) -> Tensor:
            return self.loss(predictions, labels, teacher=-predictions.detach(), **given)

        vars(loss)["vocabulary_parallel"] = getattr(self.loss, "vocabulary_parallel", False)
        return replace(self, loss=loss, teacher=None) if self.teacher else self


class BuildTermsFn(Protocol):
    def __call__(
        self, job_config: JobConfig, parallel_dims: ParallelDims, model_args: Any, /
    ) -> Mapping[str, Term]: ...
