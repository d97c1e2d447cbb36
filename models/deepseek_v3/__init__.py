"""DeepSeek-V3 (671B), and the same architecture in the shapes of DeepSeek-V2-Lite (16B) and DeepSeek-V2 (236B)."""

from functools import partial
from typing import Any

from torchtitan_like.models.deepseek_v3.hf import DeepSeekV3Adapter
from torchtitan_like.models.deepseek_v3.model import DeepSeekV3, DeepSeekV3Args
from torchtitan_like.models.deepseek_v3.mtp import build_terms
from torchtitan_like.nn import YarnScaling
from torchtitan_like.train_spec import TrainSpec

_debug = partial(DeepSeekV3Args, n_experts=8, n_shared_experts=2, top_k=3)
_yarn = YarnScaling(factor=40.0, mscale=1.0, mscale_all_dim=1.0)
_large = partial(DeepSeekV3Args, head_dim=128, route_scale=2.5, rope_scaling=_yarn)
_v2 = partial(_large, vocab_size=102_400, n_shared_experts=2, top_k=6)
_wide: dict[str, Any] = {"n_heads": 128, "q_lora_rank": 1536, "n_groups": 8}

FLAVORS = {
    "debugmodel": _debug(dim=256, n_layers=6, n_heads=16, head_dim=128, ffn_dim=1024, expert_dim=256),
    "tiny": _debug(dim=128, n_layers=4, n_heads=4, rope_dim=16, kv_lora_rank=64, expert_dim=64),
    "16B": _v2(dim=2048, n_layers=27, n_heads=16, ffn_dim=10_944, n_experts=64, expert_dim=1408),
    "236B": _v2(**_wide, dim=5120, n_layers=60, ffn_dim=12_288, n_experts=160, expert_dim=1536, top_groups=3),
    "671B": _large(
        **_wide,
        dim=7168,
        n_layers=61,
        vocab_size=129_280,
        n_dense_layers=3,
        ffn_dim=18_432,
        n_experts=256,
        expert_dim=2048,
        top_k=8,
        top_groups=4,
    ),
}


def get_train_spec() -> TrainSpec:
    return TrainSpec(DeepSeekV3, FLAVORS, state_dict_adapter=DeepSeekV3Adapter, build_terms_fn=build_terms)
