"""Qwen3-Next (80B-A3B), a hybrid of gated DeltaNet and attention."""

from functools import partial

from torchtitan_like.models.qwen3_next.hf import Qwen3NextAdapter
from torchtitan_like.models.qwen3_next.model import Qwen3Next, Qwen3NextArgs
from torchtitan_like.train_spec import TrainSpec

_tiny = partial(Qwen3NextArgs, dim=128, n_layers=4, n_heads=4, n_kv_heads=2, linear_key_heads=2, linear_value_heads=4)

FLAVORS = {
    "tiny": _tiny(n_experts=8, top_k=2, expert_dim=64, aux_loss_weight=1e-2),
    "tiny_dense": _tiny(),
    "80B-A3B": Qwen3NextArgs(
        dim=2048,
        n_layers=48,
        n_heads=16,
        n_kv_heads=2,
        head_dim=256,
        ffn_dim=5120,
        vocab_size=151_936,
        n_experts=512,
        top_k=10,
        expert_dim=512,
        linear_key_heads=16,
        linear_value_heads=32,
        linear_key_dim=128,
    ),
}


def get_train_spec() -> TrainSpec:
    return TrainSpec(model_cls=Qwen3Next, model_args=FLAVORS, state_dict_adapter=Qwen3NextAdapter)
