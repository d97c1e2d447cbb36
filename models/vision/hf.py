"""The encoder's weights from a ViT of `transformers`, such as google/vit-base-patch16-224."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.errors import ConfigError
from torchtitan_like.models.vision.vit import ViT, ViTArgs

FIELDS = {
    "image_size": "image_size",
    "patch_size": "patch_size",
    "vit_dim": "hidden_size",
    "vit_layers": "num_hidden_layers",
    "vit_heads": "num_attention_heads",
    "vit_ffn_dim": "intermediate_size",
    "vit_norm_eps": "layer_norm_eps",
}
FIXED = {"model_type": "vit", "hidden_act": "gelu", "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
NAMES = {
    "^patches": "embeddings.patch_embeddings.projection",
    "^class_token": "embeddings.cls_token",
    "^positions": "embeddings.position_embeddings",
    "^norm": "layernorm",
    "^blocks": "encoder.layer",
    "attention_norm": "layernorm_before",
    "ffn_norm": "layernorm_after",
    "(query|key|value)": r"attention.attention.\1",
    r"\bout\b": "attention.output.dense",
    r"\bup\b": "intermediate.dense",
    r"\bdown\b": "output.dense",
}


def published_encoder(args: ViTArgs, files: Any) -> dict[str, Callable[[], Tensor]]:
    """Return what reads each weight of the encoder, once it is clear that they all fit."""
    place = files.place
    theirs = files.read_json("preprocessor_config.json") | files.read_json("config.json", required=True)
    for name, value in FIXED.items():
        if theirs.get(name, value) != value:
            raise ConfigError(f"{place} has {name} = {theirs[name]!r}, and this encoder needs {value!r}")
    shape = {ours: theirs.get(name, getattr(ViTArgs, ours)) for ours, name in FIELDS.items()}
    if other := [f"{name} = {value}" for name, value in shape.items() if value != getattr(args, name)]:
        raise ConfigError(f"{place} has another shape; in [model.args], set {', '.join(other)}")

    def read(name: str, shape: torch.Size) -> Tensor:
        return files.read(name).reshape(shape)

    with torch.device("meta"):
        encoder = ViT(args)
    prefix, readers = "vit." if "vit.layernorm.weight" in files.tensors else "", dict[str, Callable[[], Tensor]]()
    for ours, parameter in encoder.named_parameters():
        name = ours
        for pattern, replacement in NAMES.items():
            name = re.sub(pattern, replacement, name)
        if prefix + name not in files.tensors:
            raise ConfigError(f"{place} lacks the tensor {prefix + name}")
        readers[f"encoder.{ours}"] = partial(read, prefix + name, parameter.shape)
    return readers
