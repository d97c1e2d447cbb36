"""Tiny members of each family, as overrides for `tiny_config`."""

import torch
from torch import nn

from tests.tiny import tiny_config
from torchtitan_like import engine
from torchtitan_like.nn import ZeroCentredRMSNorm

QWEN3 = {"model.name": "qwen3", "model.flavor": "tiny", "model.args.head_dim": 12}
QWEN3_MOE = QWEN3 | {"model.flavor": "tiny_moe", "model.args.expert_dim": 16, "model.args.aux_loss_weight": 0.5}
DEEPSEEK = {
    "model.name": "deepseek_v3",
    "model.flavor": "tiny",
    "model.args.n_layers": 3,
    "model.args.n_kv_heads": None,
    "model.args.rope_dim": 8,
    "model.args.v_head_dim": 10,
    "model.args.q_lora_rank": 20,
    "model.args.kv_lora_rank": 12,
    "model.args.expert_dim": 16,
    "model.args.n_groups": 4,
    "model.args.top_groups": 2,
    "model.args.route_scale": 2.5,
    "model.args.bias_update_rate": 0.01,
}
MTP = DEEPSEEK | {"model.args.n_layers": 2, "model.args.mtp_layers": 2}
GPT_OSS = {
    "model.name": "gpt_oss",
    "model.args.ffn_dim": None,
    "model.args.expert_dim": 16,
    "model.args.window": 5,
    "model.args.swiglu_limit": 1.5,
    "model.args.aux_loss_weight": 0.5,
}
QWEN3_NEXT = {
    "model.name": "qwen3_next",
    "model.args.layer_pattern": "LF",
    "model.args.rope_share": 0.5,
    "model.args.linear_key_dim": 6,
    "model.args.linear_value_dim": 10,
    "model.args.expert_dim": 16,
    "model.args.shared_dim": 24,
}
DIFFUSION = {"model.name": "diffusion"}


def random_model(folder, settings):
    """Every weight is random, norms and balancing state too: default values would hide a swap."""
    config = tiny_config(folder, {"model.args.vocab_size": 50, **settings})
    spec = engine.find_spec(config)
    model = spec.model_cls(engine.resolve_model_args(spec, config, None))
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        is_offset = isinstance(model.get_submodule(name.rpartition(".")[0]), ZeroCentredRMSNorm)
        nn.init.normal_(tensor, mean=float("norm" in name and not is_offset), std=0.3)
    return model
