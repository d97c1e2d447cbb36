"""The frame that transformer models share: embed, blocks, head."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.nn.attention import Attention
from torchtitan_like.nn.context import Context, KVCache
from torchtitan_like.nn.masking import Masking
from torchtitan_like.nn.norm import RMSNorm
from torchtitan_like.nn.rotary import Rotary


@dataclass
class DecoderArgs:
    """The shape of a `Decoder`. Its `complete()` fills in the fields that are 0."""

    dim: int = 256
    """The width of the hidden state."""
    n_layers: int = 6
    """The number of blocks."""
    n_heads: int = 16
    """The number of query heads."""
    n_kv_heads: int = 0
    """The number of key and value heads. 0 takes `n_heads`."""
    head_dim: int = 0
    """The width of a head. 0 takes `dim / n_heads`."""
    ffn_dim: int = 0
    """The width of a feed-forward layer. 0 takes `3 * dim`."""
    vocab_size: int = 0
    """The number of tokens. 0 takes the tokenizer's."""
    tie_embeddings: bool = False
    """Whether the output layer shares the embedding's weight."""
    norm_eps: float = 1e-5
    """The epsilon of the norms."""
    rope_theta: float = 10_000.0
    """The base of the rotary position embedding."""
    init_std: float = 0.02
    """The standard deviation of the initial matrices."""
    pad_token_id: int | None = field(default=None, kw_only=True)
    """As an input, this token gives its embedding no gradient."""

    def complete(self) -> None:
        """Fill in the zeros and refuse impossible shapes. The trainer calls this once overrides are applied."""
        self.require_positive("dim", "n_layers", "n_heads", "norm_eps", "rope_theta", "init_std")
        for name in ("n_kv_heads", "head_dim", "ffn_dim", "vocab_size"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} = {getattr(self, name)} must be more than 0, or 0 for the default")
        if (self.pad_token_id or 0) < 0:
            raise ValueError(f'pad_token_id = {self.pad_token_id} must be the id of a token, or "none"')
        if not self.head_dim and self.dim % self.n_heads:
            raise ValueError(f"n_heads = {self.n_heads} does not divide dim = {self.dim}; change one, or set head_dim")
        self.n_kv_heads = self.n_kv_heads or self.n_heads
        self.head_dim = self.head_dim or self.dim // self.n_heads
        self.ffn_dim = self.ffn_dim or 3 * self.dim
        if self.n_heads % self.n_kv_heads:
            raise ValueError(f"n_kv_heads = {self.n_kv_heads} does not divide n_heads = {self.n_heads}; change one")
        if self.head_dim % 2:
            raise ValueError(f"head_dim = {self.head_dim} must be even, since rotary embeddings turn pairs")

    def require_positive(self, *names: str) -> None:
        for name in names:
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} = {getattr(self, name)} must be more than 0")


def layer_kinds(pattern: str, letters: str, n_layers: int) -> str:
    """Repeats a `layer_pattern` such as `SF`, and returns a letter for each layer."""
    if not pattern or set(pattern.upper()) - set(letters):
        raise ValueError(f"layer_pattern = {pattern!r:.80} must be made of the letters {' and '.join(letters)}")
    return (pattern.upper() * -(-n_layers // len(pattern)))[:n_layers]


class Block(nn.Module):
    """A pre-norm residual block, with the modules `attention_norm`, `attention`, `ffn_norm` and `feed_forward`."""

    def __init__(self, args: DecoderArgs, attention: nn.Module, feed_forward: nn.Module) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(args.dim, args.norm_eps)
        self.attention = attention
        self.ffn_norm = RMSNorm(args.dim, args.norm_eps)
        self.feed_forward = feed_forward

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.attention(self.attention_norm(x), context)
        return x + self.feed_forward(self.ffn_norm(x), context)


class Ends:
    """Where the hidden state comes from and goes to: here from `embed`, and through `head`.

    The trainer passes its own, in which a pipeline stage receives or sends it, tensor parallel takes a slice of the
    sequence and gathers it again, and the head runs inside the objective, a chunk of tokens at a time.
    """

    def enter(self, embed: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return embed(*args, **kwargs)

    def leave(self, head: Callable[[Tensor], Tensor], hidden: Tensor, context: Any = None) -> Tensor:
        return head(hidden)


_WHOLE_MODEL = Ends()


class Decoder(nn.Module):
    """A transformer around your blocks, which turns tokens [batch, seq] into logits [batch, seq, vocabulary].

    Its modules are `tok_embeddings`, `layers`, `norm` and `output`. Its `init_weights` sets vectors to one, or to zero
    for biases, and draws matrices with `init_std`. Those named `wo` or `w2` are scaled down by the depth.
    """

    def __init__(self, args: DecoderArgs, blocks: Iterable[nn.Module], rotary: Rotary, causal: bool = True) -> None:
        super().__init__()
        self.args = args
        self.rotary = rotary
        self.masking = Masking(causal)
        padding = args.pad_token_id if (args.pad_token_id or 0) < args.vocab_size else None
        self.tok_embeddings = nn.Embedding(args.vocab_size, args.dim, padding)
        self.layers = nn.ModuleList(blocks)
        self.norm = RMSNorm(args.dim, args.norm_eps)
        self.output = nn.Linear(args.dim, args.vocab_size, bias=False)
        if args.tie_embeddings:
            self.output.weight = self.tok_embeddings.weight
        windows = [getattr(module, "key_window", None) for module in self.modules() if isinstance(module, Attention)]
        self.masking.windows = tuple(dict.fromkeys(windows or [None]))

    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        """Gains are one, biases and sinks zero, and matrices normal, smaller where they write to the residual."""
        for name, parameter in self.named_parameters():
            if parameter.ndim == 1 or (".experts." in name and name.endswith("bias")):
                nn.init.constant_(parameter, 0.0 if name.endswith(("bias", "sink_scores")) else 1.0)
            else:
                residual = not {"wo", "w2"}.isdisjoint(name.split("."))
                depth = (2 * self.args.n_layers) ** 0.5 if residual else 1.0
                nn.init.normal_(parameter, std=self.args.init_std / depth)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.tok_embeddings(tokens)

    def head(self, hidden: Tensor) -> Tensor:
        return self.output(self.norm(hidden))

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        document_ids: Tensor | None = None,
        cache: KVCache | None = None,
        sample_weights: Tensor | None = None,
        ends: Ends = _WHOLE_MODEL,
        **extra_inputs: Tensor,
    ) -> Tensor:
        """`embed` gets any extra inputs by name, and the `positions` if it names them."""
        past = cache.length if cache else 0
        if positions is None:
            positions = torch.arange(past, past + tokens.shape[1], device=tokens.device)[None]
        cos, sin = self.rotary(positions)
        context = Context(tokens, cos, sin, self.masking(tokens, document_ids, past), cache, sample_weights)
        if "positions" in inspect.signature(self.embed).parameters:
            extra_inputs["positions"] = positions
        hidden = ends.enter(self.embed, tokens, **extra_inputs)
        for block in self.layers:  # Those of other pipeline stages hand the hidden state on untouched.
            hidden = block(hidden, context)
        if cache:
            cache.length += tokens.shape[1]
        return ends.leave(self.head, hidden, context)
