"""Tiny members of each family, as overrides for `tiny_config`."""

import torch
from torch import nn

from tests.tiny import tiny_config
from torchtitan_like import engine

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
DIFFUSION = {"model.name": "diffusion"}


def random_model(folder, settings):
    """Every weight is random, norms and balancing state too: default values would hide a swap."""
    config = tiny_config(folder, {"model.args.vocab_size": 50, **settings})
    spec = engine.find_spec(config)
    model = spec.model_cls(engine.resolve_model_args(spec, config, None))
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        nn.init.normal_(tensor, mean=float("norm" in name), std=0.3)
    return model
