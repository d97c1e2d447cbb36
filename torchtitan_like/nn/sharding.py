"""How a model says where it can be split, and what else the trainer may rely on."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class Sharding:
    """A model's `sharding` attribute. `column`, `row`, `per_head` and `whole_sequence` are names within a block."""

    column: tuple[str, ...] = ()
    """Linears whose outputs are split between tensor-parallel ranks."""
    row: tuple[str, ...] = ()
    """Linears whose inputs are split. The module that holds one gets the whole sequence; all else gets a slice."""
    divisible: tuple[str, ...] = ()
    """Model args that the tensor-parallel degree must divide, such as head counts."""
    blocks: str = "layers"
    """The `ModuleList` or `ModuleDict` of blocks."""
    embedding: str = "tok_embeddings"
    """The token embedding, split by vocabulary."""
    output: str = "output"
    """The linear that gives the logits, split by vocabulary."""
    before: tuple[str, ...] = ()
    """Other modules with weights that `embed` uses, for the first pipeline stage."""
    after: tuple[str, ...] = ("norm",)
    """Other modules with weights that `head` uses, for the last pipeline stage."""
    context_parallel: bool = True
    """False refuses context parallel. Otherwise a probe decides."""
    per_head: tuple[str, ...] = ()
    """Parameters beside those linears whose first dimension is split with the heads, such as sinks."""
    whole_sequence: tuple[str, ...] = ()
    """Modules that tensor parallel does not split, and that need the whole sequence from it."""
    towers: tuple[str, ...] = ()
    """Further lists of blocks that `embed` runs, such as an image encoder's. Tensor parallel leaves them whole."""
    later_blocks: tuple[str, ...] = ()
    """Further lists of blocks that a term of the objective runs on the last hidden state."""


@dataclass(frozen=True)
class Traits:
    """A model's `traits` attribute: what it declares of itself. What is left at None is probed when a run needs it."""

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
    """An input that each sample has once, such as an image. No layout cuts it."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
