"""Llama as `transformers` spells it. Both pair rotary features alike, so no weight is permuted."""

from typing import Any, ClassVar

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.adapter import DECODER_FIXED, TableAdapter
from torchtitan_like.models.llama3.model import Llama
from torchtitan_like.nn import Llama3Scaling, YarnScaling


class LlamaAdapter(TableAdapter):
    model_cls = Llama
    architectures: ClassVar = {"llama": "LlamaForCausalLM"}
    defaults: ClassVar = {
        "max_position_embeddings": 2048,
        "num_key_value_heads": 0,
        "head_dim": 0,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
    }
    fixed: ClassVar = DECODER_FIXED | {"mlp_bias": False, "sliding_window": None}
    rope_scalings: ClassVar = {"llama3": Llama3Scaling, "yarn": YarnScaling}

    def hf_config(self) -> dict[str, Any]:
        if self.args.dim % self.args.n_heads:
            raise ConfigError("its Llama needs n_heads to divide dim")
        return super().hf_config()
