"""DeepSeek-V3 as `transformers` spells it. The model reads interleaved rotary features, so no weight is permuted."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

from torch import Tensor

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.adapter import DECODER_FIXED, DECODER_NAMES, DECODER_SETTINGS, TableAdapter, in_layers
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
    "embedding_norm.weight": "enorm.weight",
    "hidden_norm.weight": "hnorm.weight",
    "join.weight": "eh_proj.weight",
    "norm.weight": "shared_head.norm.weight",
}
_COPIES = {"embed_tokens.weight": "tok_embeddings.weight", "shared_head.head.weight": "output.weight"}
"""What a published prediction block repeats of the model."""


def _prediction_layers(n_layers: int, hf_names: Collection[str]) -> list[int]:
    """They follow the model's own. config.json is no guide: `transformers` keeps their number when it drops them."""
    return list(
        itertools.takewhile(lambda n: f"model.layers.{n}.eh_proj.weight" in hf_names, itertools.count(n_layers))
    )


class DeepSeekV3Adapter(TableAdapter):
    model_cls = DeepSeekV3
    architectures: ClassVar = {"deepseek_v3": "DeepseekV3ForCausalLM"}
    names: ClassVar = DECODER_NAMES | in_layers(_IN_A_LAYER)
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
        "max_position_embeddings": 4096,
        "num_key_value_heads": 0,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "q_lora_rank": 0,
        "rope_interleave": True,
    }
    fixed: ClassVar = DECODER_FIXED | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    rope_scalings: ClassVar = {"yarn": YarnScaling}

    @property
    def depth(self) -> int:
        return getattr(self.args, "mtp_layers", 0)

    @classmethod
    def args_from_tensors(cls, args: Mapping[str, Any], hf_names: Callable[[], list[str]]) -> dict[str, Any]:
        layers = _prediction_layers(args["n_layers"], set(hf_names())) if type(args["n_layers"]) is int else []
        return {"mtp_layers": len(layers)} if layers else {}

    def ignores(self, hf_name: str) -> bool:
        is_unused = self.args.n_layers == 61 and not self.depth and hf_name.startswith("model.layers.61.")
        return (
            super().ignores(hf_name)
            or is_unused
            or (hf_name.startswith("model.layers.") and hf_name.endswith(tuple(_COPIES)))
        )

    def unread(self, hf_names: Collection[str]) -> set[str]:
        """With the prediction blocks beyond those that the run has."""
        beyond = tuple(f"model.layers.{n}." for n in _prediction_layers(self.args.n_layers + self.depth, hf_names))
        return super().unread(hf_names) | {name for name in hf_names if name.startswith(beyond)}

    def to_hf(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        def as_layer(name: str) -> str:
            return re.sub(r"^mtp\.(\d+)", lambda found: f"layers.{self.args.n_layers + int(found[1])}", name)

        return super().to_hf({as_layer(name): tensor for name, tensor in state_dict.items()})

    def from_hf(self, hf_state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        def own(found: re.Match[str]) -> str:
            return found[0] if (index := int(found[1]) - self.args.n_layers) < 0 else f"mtp.{index}"

        return {re.sub(r"^layers\.(\d+)", own, name): x for name, x in super().from_hf(hf_state_dict).items()}

    def copies(self) -> dict[str, str]:
        layers = range(self.args.n_layers, self.args.n_layers + self.depth)
        return {f"model.layers.{layer}.{theirs}": ours for layer in layers for theirs, ours in _COPIES.items()}

    def imported_config(self, theirs: Mapping[str, Any]) -> dict[str, Any]:
        return super().imported_config(theirs) | ({"num_nextn_predict_layers": self.depth} if self.depth else {})

    def hf_config(self) -> dict[str, Any]:
        if not self.args.n_shared_experts:
            raise ConfigError("its DeepSeek-V3 always has a shared expert")
        if getattr(self.args, "score_function", "sigmoid") != "sigmoid":
            raise ConfigError("its DeepSeek-V3 scores experts by a sigmoid")
        extra = {"q_lora_rank": self.args.q_lora_rank or None, "num_nextn_predict_layers": self.depth}
        return super().hf_config() | extra
