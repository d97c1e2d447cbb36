"""How a model says where it can be split."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sharding:
    """A model's `sharding` attribute. Every entry is a submodule's name; `column` and `row` are names within a block.

    The model's `forward` must call `self.embed(...)`, pass the hidden state [batch, seq, dim] as the first argument
    through each of its blocks, and return `self.head(hidden)`.
    """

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
    """False if positions meet anywhere but in `Context.attend`, as in a convolution or a shift."""
