"""Qwen3 as `transformers` spells it: `qwen3` when dense, and `qwen3_moe` with experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.adapter import DECODER_FIXED, DECODER_NAMES, TableAdapter, require
from torchtitan_like.models.qwen3.model import Qwen3
from torchtitan_like.nn import YarnScaling

_EXPERT_SETTINGS = {
    "n_experts": "num_experts",
    "top_k": "num_experts_per_tok",
    "expert_dim": "moe_intermediate_size",
    "normalise_top_k": "norm_topk_prob",
    "aux_loss_weight": "router_aux_loss_coef",
}
_EXPERTS_FIXED = {"decoder_sparse_step": 1, "mlp_only_layers": []}


class Qwen3Adapter(TableAdapter):
    model_cls = Qwen3
    architectures: ClassVar = {"qwen3": "Qwen3ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}
    names: ClassVar = DECODER_NAMES | {
        "layers.{}.attention.q_norm.weight": "model.layers.{}.self_attn.q_norm.weight",
        "layers.{}.attention.k_norm.weight": "model.layers.{}.self_attn.k_norm.weight",
        "layers.{}.feed_forward.router.weight": "model.layers.{}.mlp.gate.weight",
        "layers.{}.feed_forward.experts.w1": "model.layers.{}.mlp.experts.{}.gate_proj.weight",
        "layers.{}.feed_forward.experts.w2": "model.layers.{}.mlp.experts.{}.down_proj.weight",
        "layers.{}.feed_forward.experts.w3": "model.layers.{}.mlp.experts.{}.up_proj.weight",
    }
    defaults: ClassVar = {
        "max_position_embeddings": 32_768,
        "head_dim": 128,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
    }
    fixed: ClassVar = DECODER_FIXED | {"use_sliding_window": False}
    rope_scalings: ClassVar = {"yarn": YarnScaling}

    def model_type(self) -> str:
        return "qwen3_moe" if self.args.n_experts else "qwen3"

    @classmethod
    def args_from_hf(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        for kind in config.get("layer_types") or ():
            require("layer_types", kind, "full_attention")
        if config.get("model_type") != "qwen3_moe":
            return super().args_from_hf(config)
        given: dict[str, Any] = {"head_dim": 0, "norm_topk_prob": False, "router_aux_loss_coef": 1e-3}
        given["num_experts"] = config.get("num_local_experts")  # The spelling of transformers 5.
        given |= {key: value for key, value in config.items() if value is not None}
        for key, only in _EXPERTS_FIXED.items():
            require(key, given.get(key, only), only)
        if missing := [key for key in _EXPERT_SETTINGS.values() if given.get(key) is None]:
            raise ConfigError(f"{missing[0]} is missing")
        return super().args_from_hf(given) | {ours: given[theirs] for ours, theirs in _EXPERT_SETTINGS.items()}

    def hf_config(self) -> dict[str, Any]:
        experts = {theirs: getattr(self.args, ours) for ours, theirs in _EXPERT_SETTINGS.items()}
        return super().hf_config() | (experts | _EXPERTS_FIXED if self.args.n_experts else {})
