"""A ViT joined to any of the other families. A flavor such as `qwen3-0.6B` names the decoder and its own flavor."""

from typing import Any

from torchtitan_like.capabilities import declares
from torchtitan_like.config import JobConfig
from torchtitan_like.data import build_tokenizer
from torchtitan_like.engine.model_args import given_args
from torchtitan_like.models import deepseek_v3, gpt_oss, llama3, qwen3, qwen3_next
from torchtitan_like.models.deepseek_v3.mtp import build_terms
from torchtitan_like.models.vision import model
from torchtitan_like.models.vision.hf import published_encoder
from torchtitan_like.train_spec import TrainSpec

_DECODERS: dict[str, tuple[type, dict[str, Any]]] = {
    "llama3": (model.VisionLlamaArgs, llama3.FLAVORS),
    "qwen3": (model.VisionQwen3Args, qwen3.FLAVORS),
    "qwen3_next": (model.VisionQwen3NextArgs, qwen3_next.FLAVORS),
    "deepseek_v3": (model.VisionDeepSeekV3Args, deepseek_v3.FLAVORS),
    "gpt_oss": (model.VisionGptOssArgs, gpt_oss.FLAVORS),
}
_tiny_vit: dict[str, Any] = {"vit_dim": 64, "vit_layers": 2, "vit_heads": 4, "vit_ffn_dim": 128}

FLAVORS = {"tiny": model.VisionLlamaArgs(dim=64, n_layers=2, n_heads=4, image_size=32, patch_size=8, **_tiny_vit)} | {
    f"{family}-{name}": args_class(**vars(flavor))
    for family, (args_class, flavors) in _DECODERS.items()
    for name, flavor in flavors.items()
}


@declares("loads_named_tokenizer")
def build_tokenizer_with_images(job_config: JobConfig) -> Any:
    from torchtitan_like.data.images.processor import SquareImages

    tokenizer, args = build_tokenizer(job_config), given_args(get_train_spec(), job_config)
    tokenizer.images = SquareImages(args.image_size, args.image_tokens, filler=tokenizer.settings["eos_token"])
    return tokenizer


def get_train_spec() -> TrainSpec:
    return TrainSpec(
        model.build_model,
        FLAVORS,
        build_tokenizer_fn=build_tokenizer_with_images,
        build_terms_fn=build_terms,
        read_encoder_fn=published_encoder,
    )
