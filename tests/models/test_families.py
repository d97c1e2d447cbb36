"""The families beside Llama against `transformers`, with every weight random."""

import copy
import json
from contextlib import closing

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.families import DEEPSEEK, DIFFUSION, GPT_OSS, MTP, QWEN3, QWEN3_MOE, QWEN3_NEXT, random_model
from tests.tiny import tiny_config
from torchtitan_like import ConfigError, Trainer, get_train_spec
from torchtitan_like.model.adapter import differing_args
from torchtitan_like.model.flops import flops_per_token
from torchtitan_like.model.names import named_weights
from torchtitan_like.nn import KVCache

YARN = {"factor": 8.0, "original_max_position_embeddings": 64, "beta_fast": 4.0}
STRETCHED = {"model.args.rope_theta": 50.0, "model.args.rope_scaling": YARN}
CASES = {
    "qwen3": QWEN3,
    "qwen3 untied with YaRN": QWEN3 | STRETCHED | {"model.args.tie_embeddings": False},
    "qwen3_moe": QWEN3_MOE,
    "qwen3_moe unaligned": QWEN3_MOE | {"model.args.expert_dim": 13, "model.args.normalise_top_k": False},
    "deepseek": DEEPSEEK | STRETCHED | {"model.args.rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "deepseek plain": DEEPSEEK
    | {"model.args.q_lora_rank": 0, "model.args.rope_interleave": False, "model.args.norm_eps": 1e-2}
    | {"model.args.n_groups": 1, "model.args.top_groups": 1, "model.args.v_head_dim": 24},
    "gpt_oss": GPT_OSS | STRETCHED | {"model.args.rope_scaling": YARN | {"truncate": False}},
    "gpt_oss plain": GPT_OSS | {"model.args.layer_pattern": "FS", "model.args.swiglu_alpha": 1.0},
    "qwen3_next": QWEN3_NEXT | STRETCHED,
    "qwen3_next dense": QWEN3_NEXT
    | {"model.flavor": "tiny_dense", "model.args.expert_dim": None, "model.args.layer_pattern": "FL"}
    | {"model.args.linear_value_heads": 2, "model.args.linear_taps": 2, "model.args.tie_embeddings": True},
}
if not hasattr(transformers.GptOssConfig(), "swiglu_alpha"):  # 5.17 computes with the published values alone.
    for name in ("gpt_oss", "gpt_oss plain"):
        CASES[name] |= {"model.args.swiglu_alpha": 1.702, "model.args.swiglu_limit": 7.0}
every_case = pytest.mark.parametrize("settings", CASES.values(), ids=list(CASES))


def adapter_of(model, settings):
    return get_train_spec(settings["model.name"]).state_dict_adapter(model.args)


def load_in_transformers(folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs, report = load(folder, output_loading_info=True, experts_implementation="eager")
    assert not any(report.values())
    return theirs


def in_transformers(model, adapter, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(adapter.hf_config() | {"max_position_embeddings": 512}))
    tensors = adapter.to_hf(named_weights([model]))
    save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return load_in_transformers(folder)


@every_case
def test_logits_and_gradients_equal_those_of_transformers(tmp_path, settings):
    ours = random_model(tmp_path, settings)
    adapter = adapter_of(ours, settings)
    theirs = in_transformers(ours, adapter, tmp_path / "weights")
    tokens, direction = torch.randint(50, (2, 40)), torch.randn(2, 40, 50)
    logits, expected = ours(tokens), theirs(tokens).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)

    logits.backward(direction)
    expected.backward(direction)
    for parameter in theirs.parameters():  # Saving gives the gradients their published names, one for each expert.
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path / "gradients")
    wanted = adapter.from_hf(load_file(tmp_path / "gradients" / "model.safetensors"))
    for name, parameter in ours.named_parameters():
        assert (parameter.grad - wanted[name]).norm() < 1e-4 * wanted[name].norm(), name


def imported(folder, name, source, overrides=None):
    settings = {"model.name": name, "model.args": None, "checkpoint.initial_load_in_hf": True}
    return tiny_config(folder, settings | {"checkpoint.initial_load_path": str(source)} | (overrides or {}))


@pytest.mark.parametrize(
    "case", ["qwen3 untied with YaRN", "qwen3_moe", "deepseek", "deepseek plain", "gpt_oss", "qwen3_next"]
)
def test_a_model_saved_by_transformers_imports_trains_and_exports(tmp_path, cli, case):
    settings = CASES[case] | {"model.args.vocab_size": 260}
    source, tokens = random_model(tmp_path, settings), torch.randint(256, (2, 20))
    theirs = in_transformers(source, adapter_of(source, settings), tmp_path / "first")
    theirs.save_pretrained(tmp_path / "saved")
    trainer = Trainer(imported(tmp_path, settings["model.name"], tmp_path / "saved"))
    (ours,) = trainer.model_parts
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)

    trainer.train()
    assert cli("export", tmp_path / "run", tmp_path / "out", "--dtype", "float32")[0] == 0
    exported = load_in_transformers(tmp_path / "out")
    assert type(exported) is type(theirs)
    torch.testing.assert_close(ours(tokens), exported(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("case", "name", "changes"),
    [
        ("qwen3_moe", "normalise_top_k", {"norm_topk_prob": False}),
        ("deepseek", "rope_interleave", {"rope_interleave": False}),
        ("deepseek", "rope_scaling", {"rope_scaling": YARN | {"rope_type": "yarn"}}),
    ],
)
def test_a_flavor_may_not_overrule_what_config_json_switches_off_or_leaves_out(tmp_path, case, name, changes):
    model = random_model(tmp_path, CASES[case])
    adapter = adapter_of(model, CASES[case])
    assert not differing_args(model.args, adapter.args_from_hf(adapter.hf_config()))
    assert list(differing_args(model.args, adapter.args_from_hf(adapter.hf_config() | changes))) == [name]


@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [
        (QWEN3, "use_sliding_window", True),
        (QWEN3, "layer_types", ["full_attention", "sliding_attention"]),
        (QWEN3_MOE, "mlp_only_layers", [0]),
        (QWEN3_MOE, "num_experts", None),
        (DEEPSEEK, "scoring_func", "softmax"),
        (GPT_OSS, "quantization_config", {"quant_method": "fp8"}),
        (GPT_OSS, "layer_types", ["full_attention"]),
        (QWEN3_NEXT, "layer_types", ["full_attention", "sliding_attention"]),
        (QWEN3_NEXT, "decoder_sparse_step", 2),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, settings, key, value):
    adapter = adapter_of(random_model(tmp_path, settings), settings)
    with pytest.raises(ConfigError, match=f"^{key} "):
        adapter.args_from_hf(adapter.hf_config() | {key: value})


@pytest.mark.parametrize(
    ("name", "flavor", "count"),
    [
        ("qwen3", "0.6B", 596_049_920),
        ("qwen3", "1.7B", 1_720_574_976),
        ("qwen3", "4B", 4_022_468_096),
        ("qwen3", "8B", 8_190_735_360),
        ("qwen3", "14B", 14_768_307_200),
        ("qwen3", "32B", 32_762_123_264),
        ("qwen3", "30B-A3B", 30_532_122_624),
        ("qwen3", "235B-A22B", 235_093_634_560),
        ("deepseek_v3", "16B", 15_706_484_224),
        ("deepseek_v3", "236B", 235_741_434_880),
        ("deepseek_v3", "671B", 671_026_404_352),
        ("gpt_oss", "20B", 20_914_757_184),
        ("gpt_oss", "120B", 116_829_156_672),
        ("qwen3_next", "80B-A3B", 79_674_391_296),
    ],
)
def test_flavors_have_the_published_parameter_counts(name, flavor, count):
    spec = get_train_spec(name)
    with torch.device("meta"):
        model = spec.model_cls(copy.copy(spec.model_args[flavor]))
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize(
    ("name", "flavor", "published"),
    [
        ("deepseek_v3", "671B", {"rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}}),
        ("gpt_oss", "120B", {}),
        ("qwen3_next", "80B-A3B", {"intermediate_size": 5120, "rope_theta": 1e7}),
    ],
)
def test_the_largest_flavors_have_the_default_settings_of_transformers(name, flavor, published):
    spec = get_train_spec(name)
    args = copy.copy(spec.model_args[flavor])
    args.complete()
    theirs = transformers.AutoConfig.for_model(name, **published).to_dict()
    assert not differing_args(args, spec.state_dict_adapter.args_from_hf(theirs))


@pytest.mark.parametrize("settings", [QWEN3, QWEN3_MOE, DEEPSEEK, DIFFUSION], ids=["qwen3", "moe", "deepseek", "diff"])
def test_flops_equal_those_that_torch_counts(tmp_path, settings):
    """On the meta device, attention is plain batched products over all keys, and routing is even."""
    model, counter = random_model(tmp_path, settings).to("meta"), FlopCounterMode(display=False)
    with counter:
        model(torch.zeros(1, 24, dtype=torch.long, device="meta")).sum().backward()
    attention = counter.get_flop_counts()["Global"][torch.ops.aten.bmm]
    masked_out = attention // 2 if model.masking.causal else 0
    assert 24 * flops_per_token(model, model.args, 24) == counter.get_total_flops() - masked_out


@pytest.mark.parametrize("case", ["qwen3_moe", "deepseek", "gpt_oss", "qwen3_next"])
@torch.no_grad()
def test_generating_from_the_cache_follows_one_whole_pass(tmp_path, case):
    model, cache = random_model(tmp_path, CASES[case]), KVCache()
    tokens = torch.randint(50, (2, 9))
    stepwise = torch.cat([model(piece, cache=cache) for piece in tokens.split([4, 1, 3, 1], dim=1)], dim=1)
    torch.testing.assert_close(stepwise, model(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "name", "value"),
    [
        (QWEN3_MOE, "top_k", 9),
        (QWEN3_MOE, "n_experts", -1),
        (QWEN3_MOE, "aux_loss_weight", -1),
        (DEEPSEEK, "n_kv_heads", 2),
        (DEEPSEEK, "n_groups", 3),
        (DEEPSEEK, "top_groups", 1),
        (DEEPSEEK, "rope_dim", 7),
        (DEEPSEEK, "rope_scaling", {"factor": 0}),
        (MTP, "mtp_layers", -1),
        (GPT_OSS, "window", 0),
        (GPT_OSS, "ffn_dim", 48),
        (GPT_OSS, "layer_pattern", "LF"),
        (QWEN3_NEXT, "linear_key_heads", 3),
        (QWEN3_NEXT, "rope_share", 0.4),
        (DIFFUSION, "sample_block", 0),
    ],
)
def test_an_impossible_shape_is_refused_by_its_key(tmp_path, settings, name, value):
    with pytest.raises(ConfigError, match=f"^model.args.{name}"):
        random_model(tmp_path, settings | {f"model.args.{name}": value})


def test_mxfp4_experts_import_as_transformers_decodes_them(tmp_path):
    source = random_model(tmp_path, GPT_OSS | {"model.args.expert_dim": 64, "model.args.vocab_size": 260})
    adapter, folder = adapter_of(source, GPT_OSS), tmp_path / "published"
    tensors, decoded = {name: x.detach().clone() for name, x in adapter.to_hf(named_weights([source])).items()}, {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inner, outer = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, outer, inner // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(118, 130, blocks.shape[:-1], dtype=torch.uint8)
        decoded[name] = convert_moe_packed_tensors(blocks, scales).float()
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    quantised = {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(adapter.hf_config() | quantised))
    with closing(Trainer(imported(tmp_path, "gpt_oss", folder))) as trainer:
        loaded = adapter.to_hf(named_weights(trainer.model_parts))
    assert len(decoded) == 4 and all(torch.equal(loaded[name], weight) for name, weight in decoded.items())

    del tensors["model.layers.1.mlp.experts.down_proj_scales"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=r"missing: model\.layers\.1\.mlp\.experts\.down_proj\n"):
        Trainer(imported(tmp_path, "gpt_oss", folder))


def test_a_window_makes_attention_cheaper_in_the_kernels_and_in_the_count(tmp_path):
    def flops(pattern):
        model = random_model(tmp_path, GPT_OSS | {"model.args.layer_pattern": pattern, "model.args.window": 64})
        scores = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, *_, **__: q[1] * q[2] * k[2]}
        with FlopCounterMode(display=False, custom_mapping=scores) as counter, torch.no_grad():
            model(torch.zeros(1, 1024, dtype=torch.long))
        counted = flops_per_token(model, model.args, 1024) - flops_per_token(model, model.args, 0)
        return counter.get_flop_counts()["Global"][next(iter(scores))], counted

    (computed, counted), (computed_in_full, counted_in_full) = flops("S"), flops("F")
    assert computed < computed_in_full / 7
    assert counted / counted_in_full == pytest.approx(sum(min(n, 64) for n in range(1025)) / sum(range(1025)), rel=1e-2)
