"""gpt-oss as `transformers` spells it: experts' matrices transposed, with the features of gate and up alternating."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.adapter import DECODER_NAMES, DECODER_SETTINGS, TableAdapter, in_layers, layer_pattern
from torchtitan_like.models.gpt_oss.model import GptOss, GptOssYarn
from torchtitan_like.nn import layer_kinds

PUBLISHED_YARN = GptOssYarn(factor=32.0, truncate=False)
_LAYER_TYPES = {"S": "sliding_attention", "F": "full_attention"}
_IN_A_LAYER = {
    **{f"attention.w{x}.bias": f"self_attn.{x}_proj.bias" for x in "qkvo"},
    "attention.sink_scores": "self_attn.sinks",
    "feed_forward.router.weight": "mlp.router.weight",
    "feed_forward.router.bias": "mlp.router.bias",
    "feed_forward.experts.w1": "mlp.experts.gate_up_proj",
    "feed_forward.experts.w3": "mlp.experts.gate_up_proj",
    "feed_forward.experts.w2": "mlp.experts.down_proj",
    "feed_forward.experts.w1_bias": "mlp.experts.gate_up_proj_bias",
    "feed_forward.experts.w3_bias": "mlp.experts.gate_up_proj_bias",
    "feed_forward.experts.w2_bias": "mlp.experts.down_proj_bias",
}


class GptOssAdapter(TableAdapter):
    model_cls = GptOss
    architectures: ClassVar = {"gpt_oss": "GptOssForCausalLM"}
    names: ClassVar = DECODER_NAMES | in_layers(_IN_A_LAYER)
    settings: ClassVar = {ours: theirs for ours, theirs in DECODER_SETTINGS.items() if ours != "ffn_dim"} | {
        "expert_dim": "intermediate_size",
        "n_experts": "num_local_experts",
        "top_k": "num_experts_per_tok",
        "window": "sliding_window",
        "swiglu_alpha": "swiglu_alpha",
        "swiglu_limit": "swiglu_limit",
    }
    defaults: ClassVar = {
        "max_position_embeddings": 131_072,
        "head_dim": 64,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "rope_theta": 150_000.0,
        "rope_parameters": {"rope_type": "yarn", **asdict(PUBLISHED_YARN)},
    }
    fixed: ClassVar = {"attention_bias": True, "attention_dropout": 0.0}
    rope_scalings: ClassVar = {"yarn": GptOssYarn}

    def pack(self, hf_name: str, *ours: Tensor) -> Tensor:
        if ".experts." not in hf_name:
            return ours[0]
        return torch.stack([x.transpose(1, -1) for x in ours], dim=-1).flatten(-2)

    def unpack(self, hf_name: str, theirs: Tensor) -> Sequence[Tensor]:
        if ".experts." not in hf_name:
            return [theirs]
        return [x.transpose(1, -1) for x in theirs.unflatten(-1, (-1, 2 if "gate_up" in hf_name else 1)).unbind(-1)]

    @classmethod
    def args_from_hf(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """The published experts are MXFP4, which is decoded as it is read."""
        quantised = config.get("quantization_config")
        if isinstance(quantised, dict) and quantised.get("quant_method") == "mxfp4":
            config = {**config, "quantization_config": None}
        return super().args_from_hf(config) | {"layer_pattern": layer_pattern(config, _LAYER_TYPES, "SF")}

    def hf_config(self) -> dict[str, Any]:
        if not self.args.normalise_top_k:
            raise ConfigError("its gpt-oss always normalises the weights of a token's experts")
        layers = [_LAYER_TYPES[kind] for kind in layer_kinds(self.args.layer_pattern, "SF", self.args.n_layers)]
        return {"rope_scaling": {"rope_type": "default"}, "layer_types": layers} | super().hf_config()  # Null is YaRN.
