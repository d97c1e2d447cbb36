"""Two made-up images as the model's processor gives them. The args keep them, so the model needs no processor."""

import base64
import json
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtitan_like.errors import ConfigError

_SIZES = [(448, 336), (224, 336)]
_FEW = 256


class Example(NamedTuple):
    ids: list[int]
    token_inputs: dict[str, Tensor]
    """Each has a value for each id. That of a token of text is 0."""
    image_inputs: dict[str, Tensor]


def describe_examples(tokenizer: Any) -> str:
    """Returns the examples as a short text. Of pixels it has only the shape."""
    from torchtitan_like.data.images.prompt import made_up

    try:
        examples = [made_up(tokenizer, [size]) for size in _SIZES]
    except ValueError as error:
        raise ConfigError(f"model.tokenizer: {error}") from None
    table = [
        [ids, *({name: _described(x) for name, x in each.items()} for each in inputs)] for ids, *inputs in examples
    ]
    return base64.b64encode(zlib.compress(json.dumps(table).encode())).decode()


def read_examples(text: str) -> list[Example]:
    """The first is the typical one. Pixels are random, and the same each time."""
    generator = torch.Generator().manual_seed(0)
    return [
        Example(ids, *({name: _tensor(generator, **x) for name, x in each.items()} for each in inputs))
        for ids, *inputs in json.loads(zlib.decompress(base64.b64decode(text)))
    ]


def _described(x: Tensor) -> dict[str, Any]:
    described: dict[str, Any] = {"dtype": str(x.dtype).removeprefix("torch."), "shape": list(x.shape)}
    if not x.is_floating_point() or x.numel() <= _FEW:
        described["runs"] = [each.tolist() for each in x.flatten().unique_consecutive(return_counts=True)]
    return described


def _tensor(generator: torch.Generator, dtype: str, shape: list[int], runs: Any = None) -> Tensor:
    if runs is None:
        return torch.randn(shape, generator=generator, dtype=getattr(torch, dtype), device="cpu")
    values, counts = torch.tensor(runs[0], dtype=getattr(torch, dtype), device="cpu"), runs[1]
    return values.repeat_interleave(torch.tensor(counts, dtype=torch.long, device="cpu")).view(shape)
