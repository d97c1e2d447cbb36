"""A ViT whose patches take the place of some of a decoder's tokens, as in LLaVA."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.models.deepseek_v3.model import DeepSeekV3, DeepSeekV3Args
from torchtitan_like.models.gpt_oss.model import GptOss, GptOssArgs
from torchtitan_like.models.llama3.model import Llama, LlamaArgs
from torchtitan_like.models.qwen3.model import Qwen3, Qwen3Args
from torchtitan_like.models.qwen3_next.model import Qwen3Next, Qwen3NextArgs
from torchtitan_like.models.vision.vit import ViT, ViTArgs
from torchtitan_like.nn import Decoder, Sharding
from torchtitan_like.nn.images import Images


class Vision(Decoder):
    """It goes before a decoder among a class's bases. The decoder's weights keep their names."""

    image_encoder = ("encoder", "projector")
    args: Any
    sharding: Sharding

    def __init__(self, args: Any) -> None:
        super().__init__(args)  # type: ignore[call-arg]  # It is the decoder's.
        self.encoder = ViT(args)
        merged = args.vit_dim * args.merge**2
        self.projector = nn.Sequential(nn.Linear(merged, args.dim), nn.GELU(), nn.Linear(args.dim, args.dim))
        before = (*self.sharding.before, *self.image_encoder)
        self.sharding = replace(self.sharding, before=before, towers=("encoder.blocks",))

    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        super().init_weights(buffer_device)
        nn.init.normal_(self.encoder.class_token, std=self.args.init_std)

    def embed(self, tokens: Tensor, image_slots: Tensor | None = None, images: Images | None = None) -> Tensor:
        """`image_slots` counts each sample's patches from 1. Under context parallel a rank has only some of them."""
        words = super().embed(tokens)
        if image_slots is None or images is None or not images.has_any:
            return words
        features, merge = self.encoder(images.joined()["pixel_values"]), self.args.merge
        patches = self.projector(features.unfold(1, merge, merge).unfold(2, merge, merge).flatten(3)).flatten(0, 2)
        counts = [len(sample.get("pixel_values", ())) * self.args.image_tokens for sample in images.samples]
        rows = [slots + before for slots, before in zip(image_slots, accumulate(counts, initial=-1), strict=False)]
        chosen = F.embedding(torch.stack(rows).clamp(min=0), patches)
        return torch.where(image_slots[..., None] > 0, chosen.to(words.dtype), words)

    def image_example(self) -> tuple[list[int], dict[str, Tensor], dict[str, Tensor]]:
        count, side = self.args.image_tokens, self.args.image_size
        pixels = torch.linspace(-1, 1, 3 * side * side).view(1, 3, side, side)
        return [0] * count, {"image_slots": torch.arange(1, count + 1)}, {"pixel_values": pixels}


@dataclass
class VisionLlamaArgs(ViTArgs, LlamaArgs): ...


class VisionLlama(Vision, Llama): ...


@dataclass
class VisionQwen3Args(ViTArgs, Qwen3Args): ...


class VisionQwen3(Vision, Qwen3): ...


@dataclass
class VisionQwen3NextArgs(ViTArgs, Qwen3NextArgs): ...


class VisionQwen3Next(Vision, Qwen3Next): ...


@dataclass
class VisionDeepSeekV3Args(ViTArgs, DeepSeekV3Args): ...


class VisionDeepSeekV3(Vision, DeepSeekV3): ...


@dataclass
class VisionGptOssArgs(ViTArgs, GptOssArgs): ...


class VisionGptOss(Vision, GptOss): ...


def build_model(args: ViTArgs) -> Vision:
    classes: dict[type, type[Vision]] = {
        VisionLlamaArgs: VisionLlama,
        VisionQwen3Args: VisionQwen3,
        VisionQwen3NextArgs: VisionQwen3Next,
        VisionDeepSeekV3Args: VisionDeepSeekV3,
        VisionGptOssArgs: VisionGptOss,
    }
    return classes[type(args)](args)
