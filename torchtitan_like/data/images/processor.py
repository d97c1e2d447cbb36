"""What the data asks of a model that reads images, and the answer for an encoder of one fixed size."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE = "\ufdd4"
"""It stands for an image in a text until the processor's placeholder does. Unicode keeps it for a program's own use."""
Span = tuple[int, int]


class ImageProcessor(Protocol):
    """A tokenizer's `images`. The placeholders are asked for when the data is prepared, and the inputs at each step."""

    @property
    def fingerprint(self) -> str:
        """Everything that decides the placeholders."""

    @property
    def marker(self) -> str:
        """What a chat template writes for an image. The placeholder takes its place."""

    @property
    def in_document(self) -> str:
        """How a text without a template has an image: the marker, with any tokens that go around it."""

    @property
    def starts_chats(self) -> bool:
        """Whether a chat gets the tokenizer's BOS where the template writes none."""

    def placeholder(self, width: int, height: int) -> str:
        """The text whose tokens stand for an image of this size. A `ValueError` refuses the size."""

    def token_inputs(self, tokens: np.ndarray, spans: Sequence[Span]) -> dict[str, Tensor]:
        """The inputs that have a value for each token of a sample, whose images have these tokens. Padding gets 0."""

    def image_inputs(self, images: Sequence["Image"]) -> dict[str, Tensor]:
        """The pixels and sizes of one sample's images, which are upright and RGB. There is at least one."""

    def save(self, folder: Path) -> None:
        """Write whatever belongs beside the tokenizer's files."""


@dataclass(frozen=True)
class SquareImages:
    """Stretches each image to a square with values from -1 to 1, as ViT's own processor does.

    `image_slots` tells the model where the patches go, so the vocabulary needs no token for images.
    """

    side: int
    tokens: int
    filler: str
    """The spelling of any special token, which holds the places."""

    marker = in_document = IMAGE
    starts_chats = False

    @property
    def fingerprint(self) -> str:
        return repr(self)

    def placeholder(self, width: int, height: int) -> str:
        return self.filler * self.tokens

    def token_inputs(self, tokens: np.ndarray, spans: Sequence[Span]) -> dict[str, Tensor]:
        """`image_slots` is 0 for text, and counts the patches of the sample's images from 1."""
        slots = np.zeros(len(tokens), np.int64)
        for number, (start, stop) in enumerate(spans):
            slots[start:stop] = np.arange(self.tokens) + number * self.tokens + 1
        return {"image_slots": torch.from_numpy(slots)}

    def image_inputs(self, images: Sequence["Image"]) -> dict[str, Tensor]:
        from PIL.Image import Resampling

        squares = np.stack([np.asarray(image.resize((self.side, self.side), Resampling.BILINEAR)) for image in images])
        return {"pixel_values": torch.from_numpy(squares.transpose(0, 3, 1, 2).astype(np.float32, "C") / 127.5 - 1)}

    def save(self, folder: Path) -> None:
        """The model's args say all that there is to know."""
