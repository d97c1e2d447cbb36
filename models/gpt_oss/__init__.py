"""gpt-oss (20B, 120B)."""

from functools import partial

from torchtitan_like.models.gpt_oss.hf import PUBLISHED_YARN, GptOssAdapter
from torchtitan_like.models.gpt_oss.model import GptOss, GptOssArgs
from torchtitan_like.train_spec import TrainSpec

_published = partial(
    GptOssArgs, dim=2880, n_heads=64, n_kv_heads=8, head_dim=64, vocab_size=201_088, rope_scaling=PUBLISHED_YARN
)

FLAVORS = {
    "tiny": GptOssArgs(dim=128, n_layers=4, n_heads=4, n_kv_heads=2, n_experts=8, top_k=2, window=32),
    "20B": _published(n_layers=24, n_experts=32),
    "120B": _published(n_layers=36, n_experts=128),
}


def get_train_spec() -> TrainSpec:
    return TrainSpec(model_cls=GptOss, model_args=FLAVORS, state_dict_adapter=GptOssAdapter)
