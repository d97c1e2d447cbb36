"""A vision transformer (Dosovitskiy et al., 2021), without its classifier."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(kw_only=True)
class ViTArgs:
    """The encoder's fields, beside those of a decoder. The defaults are ViT-B/16's."""

    image_size: int = 224
    """The side of the square, in pixels, to which each image is stretched."""
    patch_size: int = 16
    """The side of a patch, in pixels."""
    merge: int = 1
    """A square of this many patches a side becomes one token."""
    vit_dim: int = 768
    """The width of the encoder."""
    vit_layers: int = 12
    """The number of its blocks."""
    vit_heads: int = 12
    """The number of its attention heads."""
    vit_ffn_dim: int = 3072
    """The width of its feed-forward layers."""
    vit_norm_eps: float = 1e-12
    """The epsilon of its norms."""

    @property
    def image_tokens(self) -> int:
        return (self.image_size // max(1, self.patch_size * self.merge)) ** 2

    def __init_subclass__(cls) -> None:
        """`verify` shrinks the encoder too."""
        own = {"vit_dim": 32, "vit_layers": 2, "vit_heads": 2, "vit_ffn_dim": 32}
        cls.laptop_limits = {**getattr(cls, "laptop_limits", {}), **own}  # type: ignore[attr-defined]

    def complete(self) -> None:
        decoder: Any = super()
        decoder.complete()
        decoder.require_positive("image_size", "patch_size", "merge", "vit_dim", "vit_layers", "vit_heads")
        decoder.require_positive("vit_ffn_dim", "vit_norm_eps")
        if self.image_size % (side := self.patch_size * self.merge):
            raise ValueError(f"image_size = {self.image_size} must be a multiple of patch_size * merge = {side}")
        if self.vit_dim % self.vit_heads:
            raise ValueError(f"vit_heads = {self.vit_heads} does not divide vit_dim = {self.vit_dim}; change one")


class ViTBlock(nn.Module):
    def __init__(self, args: ViTArgs) -> None:
        super().__init__()
        dim, self.n_heads = args.vit_dim, args.vit_heads
        self.attention_norm, self.ffn_norm = (nn.LayerNorm(dim, args.vit_norm_eps) for _ in range(2))
        self.query, self.key, self.value, self.out = (nn.Linear(dim, dim) for _ in range(4))
        self.up, self.down = nn.Linear(dim, args.vit_ffn_dim), nn.Linear(args.vit_ffn_dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        normed, projections = self.attention_norm(x), (self.query, self.key, self.value)
        q, k, v = (project(normed).unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for project in projections)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.ffn_norm(x))))


class ViT(nn.Module):
    """Pixels [images, 3, side, side] in, features [images, rows, columns, vit_dim] out."""

    def __init__(self, args: ViTArgs) -> None:
        super().__init__()
        self.patch_size, self.side = args.patch_size, args.image_size // args.patch_size
        self.patches = nn.Linear(3 * args.patch_size**2, args.vit_dim)
        self.class_token = nn.Parameter(torch.empty(args.vit_dim))
        self.positions = nn.Parameter(torch.empty(1 + self.side**2, args.vit_dim))
        self.blocks = nn.ModuleList(ViTBlock(args) for _ in range(args.vit_layers))
        self.norm = nn.LayerNorm(args.vit_dim, args.vit_norm_eps)

    def forward(self, pixels: Tensor) -> Tensor:
        size = self.patch_size
        squares = pixels.unfold(2, size, size).unfold(3, size, size)  # [images, 3, rows, columns, size, size]
        x = self.patches(squares.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2).to(self.positions.dtype))
        x = torch.cat([self.class_token.to(x.dtype).expand(len(x), 1, -1), x], 1) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.norm(x)[:, 1:].unflatten(1, (self.side, self.side))
