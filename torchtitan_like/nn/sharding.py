"""How a model says where it can be split, and what else the trainer may rely on."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class Sharding:
    """Says where a model can be split. `column`, `row`, `per_head` and `whole_sequence` are names within a block."""

    column: tuple[str, ...] = ()
    """Linears whose outputs are split between tensor-parallel ranks."""
    row: tuple[str, ...] = ()
    """Linears whose inputs are split. The module that holds one gets the whole sequence; all else gets a slice."""
    divisible: tuple[str, ...] = ()
    """Model args that the tensor-parallel degree must divide, such as head counts."""
    blocks: str = "layers"
    """The model's `ModuleList` or `ModuleDict` of blocks."""
    embedding: str = "tok_embeddings"
    """The token embedding, split by vocabulary."""
    output: str = "output"
    """The linear that gives the logits, split by vocabulary."""
    before: tuple[str, ...] = ()
    """Further modules with weights that `embed` uses. They go to the first pipeline stage."""
    after: tuple[str, ...] = ("norm",)
    """Further modules with weights that `head` uses. They go to the last pipeline stage."""
    context_parallel: bool = True
    """False rules out context parallel. Otherwise a probe decides whether it is allowed."""
    per_head: tuple[str, ...] = ()
    """Parameters whose first dimension counts the heads, such as sinks. They are split with the heads."""
    whole_sequence: tuple[str, ...] = ()
    """Modules that tensor parallel does not split, and that need the whole sequence from it."""
    towers: tuple[str, ...] = ()
    """Further lists of blocks that `embed` runs, such as an image encoder's. Tensor parallel leaves them whole."""
    later_blocks: tuple[str, ...] = ()
    """Further lists of blocks that a term of the objective runs on the last hidden state."""


@dataclass(frozen=True)
class Traits:
    """Declares what holds of a model, as its `traits` attribute. A trait left at None is probed when a run needs it."""

    causal: bool | None = None
    """No output depends on a later token."""
    separate_samples: bool | None = None
    """No output depends on another sample of the microbatch."""
    separate_documents: bool | None = None
    """Given `document_ids`, no output depends on another document."""
    context_parallel: bool | None = None
    """Positions meet only through `Context`, and are known only through `positions`."""
    tensor_parallel: bool | None = None
    """Blocks are right on a slice of the sequence, outside the modules to which `Sharding` gives all of it."""
    tokenwise_head: bool | None = None
    """`head` acts on each token alone."""
    pipeline_parallel: bool | None = None
    """`embed`, the blocks and `head` hand each other nothing but the hidden state."""
    cached_generation: bool | None = None
    """Fed a token at a time with a `cache`, it predicts as from the whole sequence."""
    recomputable: bool | None = None
    """A block does the same when it runs again after the later ones."""


class ExtraInput(NamedTuple):
    """Describes an input that each sample has once, such as an image. It is never cut along the sequence."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
