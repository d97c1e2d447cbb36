"""A model's one `forward` in three parts: up to its blocks, the calls of those, and from them to the logits.

Each part runs the library's own `forward`, with stand-ins for the modules of the other parts. So whatever the model
does on the way, such as scaling the embedding or capping the logits, happens as it would there.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.model.ends import first_output, input_name
from torchtitan_like.models.transformers import attention


@dataclass
class BlockCall:
    """What a block is given beside the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    balance: Any = None
    around: Any = None
    """If set, `around(block, hidden)` makes the call."""


class _Reached(Exception):
    """Ends a pass early, and carries a value out of it."""


def stop(value: Any) -> Any:
    raise _Reached(value)


def logits_of(model: Any, tokens: Tensor, positions: Tensor | None = None, **given: Tensor) -> Tensor:
    """A cache, or a jump in the positions without a mask of ones, would make the library build masks of its own.

    Even looking for such a jump makes the host wait for the device. Our attention never reads the mask of ones.
    """
    if positions is not None:
        given["position_ids"] = positions
    if positions is not None or model.config._attn_implementation == attention.NAME:
        given["attention_mask"] = torch.ones_like(tokens)
    return model(input_ids=tokens, use_cache=False, **given).logits


@dataclass
class Cuts:
    """With no `body` there is no cut, and the hidden state is the logits."""

    blank: nn.Module
    """The model on the meta device. Its modules stand in, since `forward` may look at their types and attributes."""
    body: str = ""
    """The list of blocks; or, where `forward` does more than pass the hidden state along that, the module around it."""
    results: dict[int, Any] = field(default_factory=dict)
    """For each block that is called, by its number, an example of what it returns."""
    before: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The modules with weights that run before the blocks, and the shape of their output for one token."""
    after: tuple[str, ...] = ()
    token_shape: tuple[int, ...] = ()

    @property
    def has_blocks(self) -> bool:
        return bool(self.body) and isinstance(self.blank.get_submodule(self.body), nn.ModuleList)

    def embed(self, model: nn.Module, tokens: Tensor, positions: Tensor | None) -> Tensor:
        with self.standing_in(model, lambda number, hidden, call: stop(hidden), dict.fromkeys(self.after)):
            return until_stopped(model, tokens, positions)

    def calls(
        self, model: nn.Module, tokens: Tensor, positions: Tensor | None, like: Tensor, **given: Tensor
    ) -> dict[int, BlockCall]:
        """They depend on no weight, so every pipeline stage can work them out."""
        calls: dict[int, BlockCall] = {}
        last, handed = max(self.results), list[Any]()

        def note(number: int, hidden: Tensor, call: BlockCall) -> Tensor:
            if handed and (hidden is not handed[0] or hidden._version != handed[1] or number <= max(calls)):
                raise NotImplementedError("its forward does more than hand the hidden state from block to block")
            calls[number], handed[:] = call, (hidden, hidden._version)
            return stop(calls) if number == last else hidden

        with self.without_weights(model, note, tokens, like):
            return until_stopped(model, tokens, positions, **given)

    def without_weights(self, model: nn.Module, block: Callable[..., Any], tokens: Tensor, like: Tensor) -> Any:
        """Within it, the modules before the blocks give zeros, and `block` stands for each block."""
        return self.standing_in(model, block, self._zeros(tokens, like) | dict.fromkeys(self.after))

    def body_output(self, model: nn.Module, tokens: Tensor, positions: Tensor | None, **given: Tensor) -> Tensor:
        """In place of `embed` and `calls`, for a model without `has_blocks`."""
        if not self.body:
            return logits_of(model, tokens, positions, **given)
        with model.get_submodule(self.body).register_forward_hook(lambda _, args, output: stop(first_output(output))):
            return until_stopped(model, tokens, positions, **given)

    def head(self, model: nn.Module, hidden: Tensor) -> Tensor:
        """Each token is a sequence of its own here, so that no mask or position has a cost or a limit."""
        if not self.body:
            return hidden
        rows = hidden.flatten(0, 1)[:, None]
        tokens = rows.new_zeros(rows.shape[:2], dtype=torch.long)
        with self.standing_in(model, lambda number, given, call: rows, self._zeros(tokens, hidden)):
            logits = logits_of(model, tokens)
        is_shaped = logits.shape[:2] == hidden.shape[:2]
        return logits if is_shaped else logits.reshape(len(hidden), -1, logits.shape[-1])

    def _zeros(self, tokens: Tensor, like: Tensor) -> dict[str, Any]:
        def zeros(shape: tuple[int, ...], *args: Any, **kwargs: Any) -> Tensor:
            return like.new_zeros(*tokens.shape, *shape)

        return {name: partial(zeros, shape) for name, shape in self.before.items()}

    @contextmanager
    def standing_in(self, model: nn.Module, block: Callable[..., Tensor], others: Mapping[str, Any]) -> Iterator[None]:
        """`block(number, hidden, call)` takes the place of the body, and `others` of the modules that they name."""

        def run(number: int, original: nn.Module, *args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs.pop(input_name(original), None)
            return shaped_like(self.results[number], block(number, hidden, BlockCall(args[1:], kwargs)))

        body = self.blank.get_submodule(self.body)
        members = body if isinstance(body, nn.ModuleList) else [body]
        blocks = [_with_forward(member, partial(run, number, member)) for number, member in enumerate(members)]
        stand_ins: dict[str, Any] = {self.body: blocks if members is body else blocks[0]}
        stand_ins |= {name: _with_forward(self.blank.get_submodule(name), forward) for name, forward in others.items()}
        # An attribute hides the submodule of its name, which stays registered where it is.
        places = [(vars(model.get_submodule(name.rpartition(".")[0])), name.rpartition(".")[2]) for name in stand_ins]
        hidden = [place.get(key) for place, key in places]
        try:
            for (place, key), stand_in in zip(places, stand_ins.values(), strict=True):
                place[key] = stand_in
            yield
        finally:
            for (place, key), earlier in zip(places, hidden, strict=True):
                place.pop(key) if earlier is None else place.update({key: earlier})


def until_stopped(model: nn.Module, tokens: Tensor, positions: Tensor | None, **given: Tensor) -> Any:
    try:
        logits_of(model, tokens, positions, **given)
    except _Reached as reached:
        return reached.args[0]
    raise NotImplementedError("its forward does not always call the same blocks")


def _with_forward(module: nn.Module, forward: Callable[..., Any] | None) -> nn.Module:
    stand_in = copy.copy(module)
    vars(stand_in)["forward"] = forward
    return stand_in


def shaped_like(example: Any, hidden: Tensor) -> Any:
    if isinstance(example, Mapping):  # A `ModelOutput`.
        return type(example)(**{next(iter(example)): hidden})
    return hidden if isinstance(example, Tensor) else (hidden, *[None] * (len(example) - 1))
