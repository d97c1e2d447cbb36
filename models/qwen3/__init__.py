"""Qwen3, dense (0.6B to 32B) and with experts (30B-A3B, 235B-A22B)."""

from functools import partial

from torchtitan_like.models.qwen3.hf import Qwen3Adapter
from torchtitan_like.models.qwen3.model import Qwen3, Qwen3Args
from torchtitan_like.train_spec import TrainSpec

_tiny = partial(Qwen3Args, dim=128, n_layers=4, n_heads=4, n_kv_heads=2)
_debug = partial(Qwen3Args, dim=256, n_layers=8, n_heads=16, n_kv_heads=8, head_dim=128, ffn_dim=3072)
_dense = partial(Qwen3Args, vocab_size=151_936, n_kv_heads=8, head_dim=128)
_sparse = partial(_dense, n_kv_heads=4, n_experts=128, top_k=8)

FLAVORS = {
    "debugmodel": _debug(tie_embeddings=True),
    "debugmodel_moe": _debug(n_experts=64, top_k=8, expert_dim=768),
    "tiny": _tiny(tie_embeddings=True),
    "tiny_moe": _tiny(n_experts=8, top_k=2, expert_dim=192, aux_loss_weight=1e-2),
    "0.6B": _dense(dim=1024, n_layers=28, n_heads=16, ffn_dim=3072, tie_embeddings=True),
    "1.7B": _dense(dim=2048, n_layers=28, n_heads=16, ffn_dim=6144, tie_embeddings=True),
    "4B": _dense(dim=2560, n_layers=36, n_heads=32, ffn_dim=9728, tie_embeddings=True),
    "8B": _dense(dim=4096, n_layers=36, n_heads=32, ffn_dim=12_288),
    "14B": _dense(dim=5120, n_layers=40, n_heads=40, ffn_dim=17_408),
    "32B": _dense(dim=5120, n_layers=64, n_heads=64, ffn_dim=25_600),
    "30B-A3B": _sparse(dim=2048, n_layers=48, n_heads=32, expert_dim=768),
    "235B-A22B": _sparse(dim=4096, n_layers=94, n_heads=64, expert_dim=1536),
}


def get_train_spec() -> TrainSpec:
    return TrainSpec(model_cls=Qwen3, model_args=FLAVORS, state_dict_adapter=Qwen3Adapter)
