"""A tiny config.json for each causal type of `transformers`, with windows, caps and scales that 32 tokens can show."""

import copy
import dataclasses
import json
import re
from contextlib import suppress
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 272

_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size "
    "pronunciation_vocab_size ngram_vocab_size_base encoder_hash_byte_group_vocab",
    128: "max_position_embeddings n_positions max_target_positions max_seq_len context_length n_ctx",
    64: "hidden_size d_model n_embd emb_dim embedding_dim word_embed_proj_dim lru_width attention_hidden_size "
    "hidden_size_global out_hidden_size embedding_size input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff mlp_dim "
    "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size "
    "feed_forward_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size q_lora_rank "
    "shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size o_lora_rank ple_embed_dim "
    "image_size router_hidden_size",
    16: "head_dim d_head dim_head kv_channels swa_head_dim v_head_dim qk_head_dim kv_lora_rank index_head_dim "
    "indexer_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim attention_head_size hc_lowrank "
    "hidden_size_per_layer_input global_head_dim patch_size mamba_chunk_size chunk_size",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_d_state state_size ssm_state_size sliding_window "
    "window_size attention_chunk_size attention_window_size sliding_window_size local_attention index_topk "
    "indexer_budget num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num keep_window_size "
    "adapter_rank",
    4: "num_attention_heads n_head "
    "n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads num_decoder_attention_heads "
    "num_encoder_attention_heads swa_num_attention_heads index_n_heads index_num_heads indexer_n_heads "
    "linear_num_heads linear_num_value_heads split_ngram_parts",
    2: "num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk "
    "moe_k top_k_experts num_query_groups num_layers_per_stack",
    1: "encoder_layers num_encoder_layers depth n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_decoder_layers")
_LIMITS = {name: size for size, names in _SIZES.items() for name in names.split()} | dict.fromkeys(DEPTHS, 4)
# Published models have these, and the default configs, which leave them out or at 1, would hide them.
_SHOWN = {
    "is_decoder": True,
    "logits_scaling": 2.0,
    "logit_scale": 0.5,
    "lm_head_multiplier": 0.5,
    "embedding_multiplier": 3.0,
    "final_logit_softcapping": 2.0,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window_pattern": 2,
}
_MLA = {"num_key_value_heads": 4, "head_dim": 8}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_INKLING = {"layer_types": ["hybrid_sliding", "hybrid"] * 2}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 128, "n_mamba_heads": 2}
_OWN = {
    "bailing_hybrid": _HYBRID | {"num_expert_group": 1, "num_experts_per_token": 2},
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "big_bird": {"attention_type": "original_full"},
    "blt": {"vocab_size": VOCABULARY},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2, "num_hidden_layers": 6},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "emu3": {"vocabulary_map": {"<image>": 270, "<|extra_200|>": 271}},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gemma3_text": _WINDOWS,
    "gemma3n_text": _WINDOWS | {"num_kv_shared_layers": 2},
    "gemma4_assistant": {  # The library refuses its own default here.
        "text_config": {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        | {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID | _MAMBA,
    "inkling2_loop_text": _INKLING
    | {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "inkling2_text": _INKLING,
    "inkling_text": _INKLING,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID | {"num_experts_per_token": 2},
    "kolibri1": _WINDOWS,
    "kolibri1_1": {"index_num_heads": 2, "index_pool_size": 16, "num_hidden_layers": 6},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 32},
    "mllama_text_model": {"cross_attention_layers": [2]},
    "nemotron_h": {"mamba_num_heads": 4, "mamba_head_dim": 32},
    "phi4_multimodal_audio": {"num_blocks": 1, "nemo_conv_channels": 16, "ext_pw_out_channel": 64},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4, "local_attn_chunk_length": 8},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"num_key_value_heads": 4},
    "zamba2": _ZAMBA | {"num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_fields(cls):
    """The arguments for a config class. What it derives from them, it derives anew."""
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    fields = {name: value for name, value in _SHOWN.items() if name in defaults}
    for name, value in defaults.items():
        if type(value) is int and value > _LIMITS.get(name, value):
            fields[name] = _LIMITS[name]
        elif type(value) is int and name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            fields[name] = 260 + value % 12
    if "kv_lora_rank" in defaults:
        fields |= {name: value for name, value in _MLA.items() if name in defaults}
    own = _OWN.get(cls.model_type, {})
    for name in cls.sub_configs:
        if name not in own and isinstance(inner := getattr(cls(), name, None), PreTrainedConfig):
            named = {"model_type": inner.model_type} if inner.model_type else {}
            fields[name] = tiny_fields(type(inner)) | named
    return fields | own


def _variety(cls, fields):
    """The kinds of weights and of layers that a model has, however often."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(cls(**copy.deepcopy(fields)))
    weights = {(re.sub(r"\.\d+\.", ".", name), weight.shape) for name, weight in model.named_parameters()}
    settings = (item for module in model.modules() for item in vars(module).items() if "idx" not in item[0])
    lists = {(key, str(x)) for key, value in vars(model.config).items() if type(value) is list for x in value}
    return weights, lists, {(key, value) for key, value in settings if isinstance(value, int | str | None)}


def tiny_folder(folder, kind, **changes):
    """A folder with only a config.json, of two layers if four have nothing more."""
    cls, path = CONFIG_MAPPING[kind], Path(folder)
    fields = tiny_fields(cls)
    shallow = {name: 2 if name in DEPTHS else value for name, value in fields.items()}
    with suppress(Exception):
        fields = shallow if kind not in _OWN and _variety(cls, shallow) == _variety(cls, fields) else fields
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps({**fields, "model_type": kind, **changes}))
    return path
