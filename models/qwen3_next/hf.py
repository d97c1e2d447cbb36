"""Qwen3-Next as `transformers` spells it. There the convolution has all queries, then all keys, then all values."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.adapter import (
    DECODER_FIXED,
    DECODER_NAMES,
    DECODER_SETTINGS,
    TableAdapter,
    in_layers,
    layer_pattern,
)
from torchtitan_like.models.qwen3_next.model import Qwen3Next
from torchtitan_like.nn import YarnScaling, layer_kinds

_LAYER_TYPES = {"L": "linear_attention", "F": "full_attention"}
_SWIGLU = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_IN_A_LAYER = {
    "attention.q_norm.weight": "self_attn.q_norm.weight",
    "attention.k_norm.weight": "self_attn.k_norm.weight",
    "attention.wqkvz.weight": "linear_attn.in_proj_qkvz.weight",
    "attention.wba.weight": "linear_attn.in_proj_ba.weight",
    "attention.taps": "linear_attn.conv1d.weight",
    "attention.log_rate": "linear_attn.A_log",
    "attention.step_bias": "linear_attn.dt_bias",
    "attention.norm.weight": "linear_attn.norm.weight",
    "attention.w_out.weight": "linear_attn.out_proj.weight",
    "feed_forward.router.weight": "mlp.gate.weight",
    "feed_forward.shared.gate.weight": "mlp.shared_expert_gate.weight",
    **{f"feed_forward.experts.{ours}": f"mlp.experts.{{}}.{theirs}.weight" for ours, theirs in _SWIGLU.items()},
    **{f"feed_forward.shared.{ours}.weight": f"mlp.shared_expert.{theirs}.weight" for ours, theirs in _SWIGLU.items()},
}


class Qwen3NextAdapter(TableAdapter):
    model_cls = Qwen3Next
    architectures: ClassVar = {"qwen3_next": "Qwen3NextForCausalLM"}
    names: ClassVar = DECODER_NAMES | in_layers(_IN_A_LAYER)
    settings: ClassVar = DECODER_SETTINGS | {
        "linear_key_heads": "linear_num_key_heads",
        "linear_value_heads": "linear_num_value_heads",
        "linear_key_dim": "linear_key_head_dim",
        "linear_value_dim": "linear_value_head_dim",
        "linear_taps": "linear_conv_kernel_dim",
        "n_experts": "num_experts",
        "top_k": "num_experts_per_tok",
        "expert_dim": "moe_intermediate_size",
        "shared_dim": "shared_expert_intermediate_size",
        "normalise_top_k": "norm_topk_prob",
        "aux_loss_weight": "router_aux_loss_coef",
    }
    defaults: ClassVar = {
        "max_position_embeddings": 32_768,
        "head_dim": 256,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "linear_conv_kernel_dim": 4,
        "norm_topk_prob": True,
        "router_aux_loss_coef": 1e-3,
    }
    fixed: ClassVar = DECODER_FIXED | {"decoder_sparse_step": 1, "mlp_only_layers": []}
    rope_scalings: ClassVar = {"yarn": YarnScaling}

    def ignores(self, hf_name: str) -> bool:
        """The published model has a module for multi-token prediction."""
        return super().ignores(hf_name) or hf_name.startswith("mtp.")

    def pack(self, hf_name: str, *ours: Tensor) -> Tensor:
        if not hf_name.endswith("conv1d.weight"):
            return ours[0]
        by_group = ours[0].unflatten(0, (self.args.linear_key_heads, -1))
        return torch.cat([part.flatten(0, 1) for part in by_group.tensor_split(self._cuts(1), dim=1)])

    def unpack(self, hf_name: str, theirs: Tensor) -> Sequence[Tensor]:
        if not hf_name.endswith("conv1d.weight"):
            return [theirs]
        groups = self.args.linear_key_heads
        parts = [part.unflatten(0, (groups, -1)) for part in theirs.tensor_split(self._cuts(groups))]
        return [torch.cat(parts, dim=1).flatten(0, 1)]

    def _cuts(self, groups: int) -> list[int]:
        return [groups * self.args.linear_key_dim, 2 * groups * self.args.linear_key_dim]

    @classmethod
    def args_from_hf(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        plain = dict(config)
        share = plain.pop("partial_rotary_factor", 0.25)
        for key in ("rope_parameters", "rope_scaling"):
            if isinstance(plain.get(key), dict):
                plain[key] = dict(plain[key])
                share = plain[key].pop("partial_rotary_factor", share)
        if type(every := plain.get("full_attention_interval", 4)) is not int or not 0 < every < 2**16:
            raise ConfigError("full_attention_interval must be a whole number of layers")
        pattern = layer_pattern(config, _LAYER_TYPES, "L" * (every - 1) + "F")
        return super().args_from_hf(plain) | {"rope_share": 1.0 if share is None else share, "layer_pattern": pattern}

    def hf_config(self) -> dict[str, Any]:
        layers = [_LAYER_TYPES[kind] for kind in layer_kinds(self.args.layer_pattern, "LF", self.args.n_layers)]
        return super().hf_config() | {"layer_types": layers, "partial_rotary_factor": self.args.rope_share}
