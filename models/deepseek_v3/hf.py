"""DeepSeek-V3 as `transformers` spells it. The model reads interleaved rotary features, so no weight is permuted."""

from typing import Any, ClassVar

from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.adapter import DECODER_FIXED, DECODER_NAMES, DECODER_SETTINGS, TableAdapter
from torchtitan_like.models.deepseek_v3.model import DeepSeekV3
from torchtitan_like.nn import YarnScaling

_IN_A_LAYER = {
    "attention.wq_a.weight": "self_attn.q_a_proj.weight",
    "attention.q_norm.weight": "self_attn.q_a_layernorm.weight",
    "attention.wq_b.weight": "self_attn.q_b_proj.weight",
    "attention.wkv_a.weight": "self_attn.kv_a_proj_with_mqa.weight",
    "attention.kv_norm.weight": "self_attn.kv_a_layernorm.weight",
    "attention.wkv_b.weight": "self_attn.kv_b_proj.weight",
    "feed_forward.router.weight": "mlp.gate.weight",
    "feed_forward.router.expert_bias": "mlp.gate.e_score_correction_bias",
    "feed_forward.experts.w1": "mlp.experts.{}.gate_proj.weight",
    "feed_forward.experts.w2": "mlp.experts.{}.down_proj.weight",
    "feed_forward.experts.w3": "mlp.experts.{}.up_proj.weight",
    "feed_forward.shared.w1.weight": "mlp.shared_experts.gate_proj.weight",
    "feed_forward.shared.w2.weight": "mlp.shared_experts.down_proj.weight",
    "feed_forward.shared.w3.weight": "mlp.shared_experts.up_proj.weight",
}


class DeepSeekV3Adapter(TableAdapter):
    model_cls = DeepSeekV3
    architectures: ClassVar = {"deepseek_v3": "DeepseekV3ForCausalLM"}
    names: ClassVar = DECODER_NAMES | {
        "layers.{}." + ours: "model.layers.{}." + theirs for ours, theirs in _IN_A_LAYER.items()
    }
    settings: ClassVar = DECODER_SETTINGS | {
        "head_dim": "qk_nope_head_dim",
        "rope_dim": "qk_rope_head_dim",
        "v_head_dim": "v_head_dim",
        "q_lora_rank": "q_lora_rank",
        "kv_lora_rank": "kv_lora_rank",
        "rope_interleave": "rope_interleave",
        "n_dense_layers": "first_k_dense_replace",
        "n_experts": "n_routed_experts",
        "n_shared_experts": "n_shared_experts",
        "expert_dim": "moe_intermediate_size",
        "top_k": "num_experts_per_tok",
        "normalise_top_k": "norm_topk_prob",
        "n_groups": "n_group",
        "top_groups": "topk_group",
        "route_scale": "routed_scaling_factor",
    }
    defaults: ClassVar = {
        "num_key_value_heads": 0,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "q_lora_rank": 0,
        "rope_interleave": True,
    }
    fixed: ClassVar = DECODER_FIXED | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    rope_scalings: ClassVar = {"yarn": YarnScaling}

    def ignores(self, hf_name: str) -> bool:
        """The published model has a 62nd layer, for multi-token prediction."""
        return super().ignores(hf_name) or (self.args.n_layers == 61 and hf_name.startswith("model.layers.61."))

    def hf_config(self) -> dict[str, Any]:
        if not self.args.n_shared_experts:
            raise ConfigError("its DeepSeek-V3 always has a shared expert")
        return super().hf_config() | {"q_lora_rank": self.args.q_lora_rank or None, "num_nextn_predict_layers": 0}
