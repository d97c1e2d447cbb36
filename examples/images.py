"""A Llama that reads an image in place of its first tokens, through a tower of blocks. The images are made up.

torchtitan-like verify debug --job.imports examples/images.py --model.name images --model.flavor small
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from torchtitan_like import TrainSpec, register_train_spec
from torchtitan_like.data import build_dataloader
from torchtitan_like.models.llama3.model import Llama, LlamaArgs
from torchtitan_like.nn import ExtraInput
from torchtitan_like.protocols import Batch
from torchtitan_like.step.validation import build_validator

SIDE, PATCH = 16, 8
PATCHES = (SIDE // PATCH) ** 2


class Encoder(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, dim, PATCH, stride=PATCH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(dim, 2, dim, 0.0, batch_first=True, norm_first=True) for _ in range(2)
        )

    def forward(self, image: Tensor) -> Tensor:
        x = self.patches(image[:, None].to(self.patches.weight.dtype)).flatten(2).mT
        for layer in self.layers:
            x = layer(x)
        return x


class Images(Llama):
    sharding = replace(Llama.sharding, before=("encoder",), towers=("encoder.layers",))
    extra_inputs = {"image": ExtraInput((SIDE, SIDE))}

    def __init__(self, args: LlamaArgs) -> None:
        super().__init__(args)
        self.encoder = Encoder(args.dim)

    def embed(self, tokens: Tensor, positions: Tensor | None = None, image: Tensor | None = None) -> Tensor:
        """Under context parallel a rank has only some of the positions, and always the whole image."""
        words = self.tok_embeddings(tokens)
        if image is None:
            return words
        places = positions.expand_as(tokens)[..., None]
        patches = self.encoder(image).take_along_dim(places.clamp(max=PATCHES - 1), dim=1)
        return torch.where(places < PATCHES, patches, words)


def add_image(inputs: dict[str, Tensor], labels: Tensor, generator: torch.Generator) -> Batch:
    return inputs | {"image": torch.rand(SIDE, SIDE, generator=generator)}, labels


SPEC = TrainSpec(
    Images,
    {"small": LlamaArgs(dim=64, n_layers=4, n_heads=4)},
    build_dataloader_fn=partial(build_dataloader, transform=add_image),
    build_validator_fn=partial(build_validator, transform=add_image),
)
register_train_spec("images", SPEC)
