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
    """What the last pipeline stage has of one microbatch, once the blocks have run."""

    model: nn.Module
    head: Callable[[Tensor], Tensor]
    hidden: dict[str, Tensor]
    """The last block's output under `MAIN`, and what the `hidden` of each term so far has made of it."""
    context: Any
    """What `forward` gave to `ends.leave`."""
    inputs: dict[str, Any]
    """Those of `forward`, with the tokens as `input`."""
    labels: dict[str, Tensor]
    """By term."""
    weights: Tensor | None
    split: SequenceSplit
    """Under tensor parallel, a hidden state has only `split.own` of the positions that inputs and labels have."""
    output: nn.Module | None = None
    """The layer that gives the logits, if the model's `sharding` names one."""
    may_chunk: bool = False
    """Whether `head` may be called more than once in a pass."""


@dataclass(frozen=True)
class Term:
    """`weight` times the sum of `loss(head(hidden), labels)` over the global batch, divided by the count of labels.

    Gradients of all terms are added up from the first microbatch on, so their counts must follow from the batch alone.
    """

    loss: Any = field(default_factory=CrossEntropy)
    """A `LossFunction`, to which a label of `IGNORE_INDEX` adds nothing."""
    weight: float = 1.0
    head: str = "head"
    """The name of the model's method or module that gives the predictions."""
    labels: Callable[[Batch], Tensor] | None = None
    """[rows, seq, ...] from whole samples, each by itself. Unset: the batch's labels, `loss_weights` and count."""
    hidden: Callable[[LastStage], Tensor] | None = None
    """The head's input. Unset: the last block's output."""
    teacher: str | None = None
    """A run or a Hugging Face model, which is sharded but not trained or saved. `loss` gets its predictions by name."""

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
