"""`ReadsImages` gives a wrapped model's passes the images of a batch, with the positions and masks that they bring."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.model.info import Absent
from torchtitan_like.models.transformers.cuts import BlockCall, stop, until_stopped
from torchtitan_like.models.transformers.images.examples import Example
from torchtitan_like.models.transformers.wrapper import WrappedModel, Wrapping
from torchtitan_like.nn import Ends, KVCache
from torchtitan_like.nn.images import Images
from torchtitan_like.nn.sequence import SequenceSplit

_WHOLE_MODEL = Ends()


@dataclass(frozen=True)
class ImageWrapping:
    """How one architecture takes images. `survey.py` finds it."""

    encoder: tuple[str, ...]
    example: Example
    attention: Mapping[str, str] = field(default_factory=dict)
    """The implementation for each module of the encoder that has a config of its own. Ours is for text alone."""
    additions: tuple[int, ...] = ()
    """The blocks before which the model adds further features of the images to the hidden state."""
    own_positions: bool = False
    """Whether the tokens of an image have other positions than text would, as with M-RoPE."""
    own_masks: bool = False
    """Whether they see other tokens than text would."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self


@dataclass(frozen=True)
class _Streams:
    """Runs one block of a model with `additions`.

    Those travel beside the hidden state, as [batch, seq, 1 + additions, dim], so that every layout carries them along.
    """

    added: int
    """The stream that is added before this block, or 0."""
    has_later: bool

    def __call__(self, block: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        if hidden.ndim == 3:
            return block(hidden)
        output = block(hidden[:, :, 0] + hidden[:, :, self.added] if self.added else hidden[:, :, 0].contiguous())
        return torch.cat([output[:, :, None].to(hidden.dtype), hidden[:, :, 1:]], dim=2) if self.has_later else output


class ReadsImages(WrappedModel):
    """It is mixed into a `WrappedModel`. A pass without images is that of the language model alone."""

    images: ImageWrapping

    @property
    def image_encoder(self) -> tuple[str, ...]:
        return self.images.encoder

    def image_example(self) -> Example:
        return self.images.example

    def wrap(self, wrapping: Wrapping) -> None:
        super().wrap(wrapping)
        self._restore_encoder_attention()

    def _restore_encoder_attention(self) -> None:
        """Setting a config's implementation sets that of the configs within it."""
        modules = dict(self.named_modules())
        for name in (name for name in self.images.attention if name in modules):
            modules[name].config._attn_implementation = self.images.attention[name]

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        document_ids: Tensor | None = None,
        cache: KVCache | None = None,
        sample_weights: Tensor | None = None,
        ends: Ends = _WHOLE_MODEL,
        images: Images | None = None,
        **token_inputs: Tensor,
    ) -> Tensor:
        given = {}
        if images is not None and images.has_any:
            given = {name: self._split.gather(x) for name, x in token_inputs.items()} | images.joined()
        if cache is not None:
            return self._with_cache(tokens, cache, **self._cast(given))
        if not self.wrapping.cuts.has_blocks:  # The step must see the encoder's work within `enter`.
            return ends.leave(self.head, ends.enter(self._body, tokens, positions, document_ids, given))
        hidden = ends.enter(self.embed, tokens, positions, **given)
        calls = self.block_calls(tokens, positions, document_ids, hidden, **given)
        hidden = self._through_blocks(hidden, calls, sample_weights)
        if self.images.additions and isinstance(self.inner.get_output_embeddings(), Absent):
            hidden = self._as_streams(hidden)  # A pipeline's stages all send one shape.
        return ends.leave(self.head, hidden)

    def embed(self, tokens: Tensor, positions: Tensor | None = None, **given: Tensor) -> Tensor:
        """Under context parallel, each rank embeds the whole sequence, and keeps its own chunks."""
        if not given:
            return self._as_streams(super().embed(tokens, positions))
        tokens = self._split.gather(tokens)
        places = _counted(tokens) if positions is None else self._split.gather(positions)
        states = self.block_inputs(tokens, places, (0, *self.images.additions), **self._cast(given))
        return self._split.own(torch.stack(states, dim=2) if self.images.additions else states[0])

    def head(self, hidden: Tensor) -> Tensor:
        return super().head(hidden[:, :, 0] if self.images.additions and hidden.ndim == 4 else hidden)

    def block_inputs(
        self, tokens: Tensor, positions: Tensor, numbers: tuple[int, ...], **given: Tensor
    ) -> list[Tensor]:
        """Returns what some blocks get if all blocks give zeros. Number 0 stands for the first that is called."""
        cuts, states = self.wrapping.cuts, list[Tensor]()

        def block(number: int, hidden: Tensor, call: BlockCall) -> Tensor:
            if not states or number in numbers:
                states.append(hidden)
            return stop(states) if len(states) == len(numbers) else torch.zeros_like(hidden)

        with cuts.standing_in(self.inner, block, dict.fromkeys(cuts.after)):
            return until_stopped(self.inner, tokens, positions, **given)

    def block_calls(
        self, tokens: Tensor, positions: Tensor | None, document_ids: Tensor | None, hidden: Tensor, **given: Tensor
    ) -> dict[int, Any]:
        """Positions and masks follow from the images' sizes. So a stage without the encoder needs no pixels."""
        sizes = {name: x for name, x in given.items() if not x.is_floating_point()}
        if sizes and positions is not None and self.images.own_positions and self._has_blocks_here():
            positions = self._positions(tokens, positions, hidden, sizes)
        if self._split.size > 1 and not self.images.own_masks:
            sizes = {}
        by_index = bool(sizes) and self.images.own_masks
        calls = super().block_calls(tokens, positions, document_ids, hidden, by_index=by_index, **sizes)
        additions = self.images.additions
        for number, call in calls.items():
            if call and additions:
                call.around = _Streams(
                    additions.index(number) + 1 if number in additions else 0, number < additions[-1]
                )
        return calls

    def _body(self, tokens: Tensor, positions: Tensor | None, documents: Tensor | None, given: Any) -> Tensor:
        if given and positions is not None and self.images.own_positions:
            positions = self._positions(
                tokens, positions, None, {n: x for n, x in given.items() if not x.is_floating_point()}
            )
        run, by_index = self.wrapping.cuts.body_output, bool(given) and self.images.own_masks
        return self.with_masks(run, tokens, positions, documents, by_index=by_index, **self._cast(given))

    def _positions(self, tokens: Tensor, positions: Tensor, like: Tensor | None, sizes: dict[str, Tensor]) -> Tensor:
        """Returns the model's own positions, counted from each document's start, for this rank's tokens."""
        tokens = self._split.gather(tokens)
        own = self.decoder_positions(tokens, like, sizes)
        assert own is not None
        starts = _counted(tokens) - self._split.gather(positions)
        own = own - own.gather(-1, starts.expand_as(own))
        return self._split.own(own.flatten(0, -2)).unflatten(0, own.shape[:-1])

    @torch.no_grad()
    def decoder_positions(self, tokens: Tensor, like: Tensor | None, sizes: dict[str, Tensor]) -> Tensor | None:
        """Returns the `position_ids` that the model hands to its language model, if it is given none."""
        cuts = self.wrapping.cuts
        weightless = nullcontext() if like is None else cuts.without_weights(self.inner, stop, tokens, like)
        hook = partial(self.inner.get_decoder().register_forward_pre_hook, with_kwargs=True)
        with weightless, hook(lambda _, args, kwargs: stop(kwargs.get("position_ids"))):
            return until_stopped(self.inner, tokens, None, **sizes)

    @property
    def _split(self) -> SequenceSplit:
        return self.masking.context_split or SequenceSplit()

    def _as_streams(self, hidden: Tensor) -> Tensor:
        count = len(self.images.additions)
        return F.pad(hidden[:, :, None], (0, 0, 0, count)) if count and hidden.ndim == 3 else hidden

    def _cast(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """Pixels come in the precision of the weights."""
        dtype = self.inner.get_input_embeddings().weight.dtype
        return {name: x.to(dtype) if x.is_floating_point() else x for name, x in given.items()}

    @contextmanager
    def _with_native_attention(self) -> Iterator[None]:
        try:
            with super()._with_native_attention():
                self._restore_encoder_attention()
                yield
        finally:
            self._restore_encoder_attention()


def _counted(tokens: Tensor) -> Tensor:
    return torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
