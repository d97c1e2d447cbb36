"""What goes into one forward pass, and what comes out of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch import Tensor

from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.step.objective.terms import LastStage


@dataclass(frozen=True)
class TeacherOutput:
    """A teacher's predictions are `head(split.gather(hidden))`, which the loss computes a chunk of tokens at a time."""

    hidden: Tensor
    head: Callable[[Tensor], Tensor]
    split: SequenceSplit


@dataclass(frozen=True)
class Microbatch:
    """Some samples, with all that the model and the objective need to know about them.

    The tensors are on the device and have a row for each sample. Under context parallel they hold only this rank's
    chunks of each sequence.
    """

    inputs: dict[str, Tensor]
    """The arguments of `forward`, with the tokens as `input`. Its `sample_weights` say which positions are real."""
    labels: dict[str, Tensor]
    """By term: those of the main term, and those of each term that has its own."""
    weights: Tensor | None = None
    """The batch's `loss_weights`."""
    samples: Sequence[int] = ()
    """Each row's number in the global batch. A row that only fills a pass has a number past the batch's end."""
    step: int = 0
    scales: Mapping[str, Tensor] = field(default_factory=dict)
    """By term: one over its count in the global batch. Evaluation has none, and gets the plain sum of the main term."""
    teachers: Mapping[str, TeacherOutput] = field(default_factory=dict)
    """By term: what its teacher has made of these samples."""
    by_sample: bool = False
    """Whether a spec's own loss is called again for each sample. The default loss always gives each sample's."""
    around_embedding: Callable[[Callable[[], Tensor]], Tensor] | None = None
    """In training with images, this wraps the call of the model's `embed`."""

    @property
    def tokens(self) -> Tensor:
        return self.inputs["input"]

    @property
    def other_inputs(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.inputs.items() if name != "input"}

    def split(self, size: int) -> list["Microbatch"]:
        """Cuts it into microbatches of `size` rows, before any teacher has seen it."""
        return [self._rows(slice(start, start + size)) for start in range(0, len(self.tokens), size)]

    def _rows(self, rows: slice) -> "Microbatch":
        return replace(
            self,
            inputs={name: x[rows] for name, x in self.inputs.items()},
            labels={name: x[rows] for name, x in self.labels.items()},
            weights=None if self.weights is None else self.weights[rows],
            samples=self.samples[rows],
        )


@dataclass(frozen=True)
class MicrobatchResult:
    """This rank's part of what a microbatch adds to the step. Each term has been multiplied by its scale."""

    loss: Tensor
    """It has the value of the main term, and the gradient of all terms."""
    terms: Mapping[str, Tensor] = field(default_factory=dict)
    """The other terms, without their weights."""
    samples: Tensor | None = None
    """[rows, ...]: what each sample adds to `loss`, if that is known."""
    teacher_output: TeacherOutput | None = None


class Readout(Protocol):
    """Turns the end of a forward pass into its result. `Objective` does so for training and validation."""

    def of_hidden(self, last: LastStage, microbatch: Microbatch) -> MicrobatchResult:
        """Starts from the last block's output, for a model that has a `head`."""

    def of_predictions(self, predictions: Tensor, microbatch: Microbatch) -> MicrobatchResult:
        """Starts from what `forward` has returned."""
