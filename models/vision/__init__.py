"""A ViT joined to any of the other families. A flavor such as `qwen3-0.6B` names the decoder and its own flavor."""

from typing import Any

from torchtitan_like.models import deepseek_v3, gpt_oss, llama3, qwen3, qwen3_next
from torchtitan_like.models.deepseek_v3.mtp import build_terms
from torchtitan_like.models.vision.hf import published_encoder
from torchtitan_like.models.vision.model import (
    VisionDeepSeekV3Args,
    VisionGptOssArgs,
    VisionLlamaArgs,
    VisionQwen3Args,
    VisionQwen3NextArgs,
    build_model,
)
from torchtitan_like.train_spec import TrainSpec

_DECODERS: dict[str, tuple[type, dict[str, Any]]] = {
    "llama3": (VisionLlamaArgs, llama3.FLAVORS),
    "qwen3": (VisionQwen3Args, qwen3.FLAVORS),
    "qwen3_next": (VisionQwen3NextArgs, qwen3_next.FLAVORS),
    "deepseek_v3": (VisionDeepSeekV3Args, deepseek_v3.FLAVORS),
    "gpt_oss": (VisionGptOssArgs, gpt_oss.FLAVORS),
}
_tiny_vit: dict[str, Any] = {"vit_dim": 64, "vit_layers": 2, "vit_heads": 4, "vit_ffn_dim": 128}

FLAVORS = {"tiny": VisionLlamaArgs(dim=64, n_layers=2, n_heads=4, image_size=32, patch_size=8, **_tiny_vit)} | {
    f"{family}-{name}": args_class(**vars(flavor))
    for family, (args_class, flavors) in _DECODERS.items()
    for name, flavor in flavors.items()
}


def build_image_processor(args: Any, tokenizer: Any) -> Any:
    from torchtitan_like.data.images.processor import SquareImages

    return SquareImages(args.image_size, args.image_tokens, filler=tokenizer.settings["eos_token"])


def get_train_spec() -> TrainSpec:
    return TrainSpec(
        build_model,
        FLAVORS,
        build_image_processor_fn=build_image_processor,
        build_terms_fn=build_terms,
        read_encoder_fn=published_encoder,
    )
