"""Llama 3.1 (8B, 70B, 405B) and 3.2 (1B, 3B)."""

from functools import partial

from torchtitan_like.models.llama3.hf import LlamaAdapter
from torchtitan_like.models.llama3.model import Llama, LlamaArgs
from torchtitan_like.nn import Llama3Scaling
from torchtitan_like.train_spec import TrainSpec

_large = partial(LlamaArgs, vocab_size=128_256, n_kv_heads=8, rope_scaling=Llama3Scaling(factor=8.0))
_small = partial(_large, ffn_dim=8192, tie_embeddings=True, rope_scaling=Llama3Scaling(factor=32.0))

FLAVORS = {
    "debugmodel": LlamaArgs(dim=256, n_layers=6, n_heads=16),
    "1B": _small(dim=2048, n_layers=16, n_heads=32),
    "3B": _small(dim=3072, n_layers=28, n_heads=24),
    "8B": _large(dim=4096, n_layers=32, n_heads=32, ffn_dim=14_336),
    "70B": _large(dim=8192, n_layers=80, n_heads=64, ffn_dim=28_672),
    "405B": _large(dim=16_384, n_layers=126, n_heads=128, ffn_dim=53_248),
}


def get_train_spec() -> TrainSpec:
    return TrainSpec(model_cls=Llama, model_args=FLAVORS, state_dict_adapter=LlamaAdapter)
