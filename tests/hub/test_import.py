import json
import shutil
from dataclasses import replace
from typing import ClassVar

import pytest
import torch
from safetensors.torch import save_file

from tests.hub.models import ROPE, edit_json, importing, save_random_llama, tensors_in, train
from tests.tiny import logged
from torchtitan_like import ConfigError, Trainer, get_train_spec
from torchtitan_like.hub import TableAdapter

TOKENS = torch.arange(80).view(2, 40) * 3


@pytest.fixture
def source(imported, tmp_path):
    return shutil.copytree(imported[0], tmp_path / "source")


def imported_model(config, spec=None):
    trainer = Trainer(config, spec=spec)
    trainer.close()
    return trainer.model_parts[0]


def rewrite_tensors(folder, changes):
    tensors = tensors_in(folder) | changes
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


@pytest.mark.parametrize("changes", [{}, {"tie_word_embeddings": True, "dtype": torch.bfloat16}])
def test_an_imported_model_gives_the_logits_of_transformers(tmp_path, changes):
    theirs = save_random_llama(tmp_path / "source", **changes)
    ours = imported_model(importing(tmp_path, tmp_path / "source"))
    torch.testing.assert_close(ours(TOKENS), theirs(TOKENS).logits, atol=1e-4, rtol=0)


def test_a_config_json_of_transformers_4_in_utf_16_means_the_same(imported, source, tmp_path):
    config = json.loads((source / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type"), **rope}}
    (source / "config.json").write_text(json.dumps(config, indent=2), "utf-16", newline="\r\n")
    ours = imported_model(importing(tmp_path, source))
    torch.testing.assert_close(ours(TOKENS), imported[1](TOKENS).logits, atol=1e-4, rtol=0)


def test_a_resume_needs_nothing_of_the_imported_model(source, tmp_path):
    settings = {"optimizer.lr": 1e-2, "lr_scheduler.total_steps": 2}
    unbroken = importing(tmp_path, source, settings | {"training.steps": 2}, "unbroken")
    train(unbroken)
    train(importing(tmp_path, source, settings))
    shutil.rmtree(source)
    train(resumed := importing(tmp_path, source, settings | {"training.steps": 2}))
    assert logged(resumed) == logged(unbroken)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu" is not implemented'),
        ({"attention_bias": True}, "attention_bias = true"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2}}, 'rope_parameters.rope_type = "linear"'),
        ({"rope_parameters": ROPE | {"attention_factor": 2}}, "rope_parameters.attention_factor"),
        ({"model_type": "gpt2"}, 'model_type = "gpt2" is not llama; set model.name'),
        ({"hidden_size": None}, "hidden_size is missing"),
    ],
)
def test_a_setting_that_we_do_not_implement_is_named(source, tmp_path, changes, named):
    edit_json(source / "config.json", **changes)
    with pytest.raises(ConfigError, match=named):
        Trainer(importing(tmp_path, source))


def test_missing_and_misshapen_tensors_are_named_before_the_run_has_a_folder(source, tmp_path):
    changes = {"model.norm.weight": None, "model.spare": torch.ones(1), "lm_head.weight": torch.ones(32, 261)}
    changes["model.layers.0.input_layernorm.weight"] = torch.ones(32, dtype=torch.int8)
    rewrite_tensors(source, changes | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)})
    with pytest.raises(ConfigError) as refusal:
        Trainer(importing(tmp_path, source))
    assert str(refusal.value).splitlines()[1:] == [
        "  missing: model.norm.weight",
        "  misshapen: lm_head.weight is [32, 261], not [261, 32]",
        "  unusable: model.layers.0.input_layernorm.weight is quantised to I8",
        'If they are new, checkpoint.initial_fresh = ["norm.weight", "output.weight"] starts them anew',
    ]
    assert not (tmp_path / "run").exists()


def test_damaged_and_pickled_files_are_refused(source, tmp_path):
    def refused(words):
        with pytest.raises(ConfigError, match=words):
            Trainer(importing(tmp_path, source))

    shard, index = sorted(source.glob("*.safetensors"))[0], source / "model.safetensors.index.json"
    shard.write_bytes(shard.read_bytes()[:-1])
    refused(f"{shard.name} is not a whole safetensors file")
    shard.unlink()
    refused(f"has no {shard.name}")
    edit_json(index, weight_map={"lm_head.weight": "../model.safetensors"})
    refused("must name .safetensors files beside it")
    index.rename(source / "pytorch_model.bin")
    refused("Pickled weights .* are never loaded")
    (source / "config.json").write_text('{"hidden_size": 32,\n}')
    refused("config.json is not valid JSON.*line")


def test_a_flavor_may_differ_from_config_json_only_where_model_args_says_so(imported, tmp_path):
    shape = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": 12, "ffn_dim": 40, "vocab_size": 261}
    shape |= {"norm_eps": 1e-6, "rope_scaling": "none"}
    with pytest.raises(ConfigError, match=r"has rope_theta = 100.0, and model.flavor = 'debugmodel' has 500000"):
        Trainer(importing(tmp_path, imported[0], {"model.flavor": "debugmodel", "model.args": shape}))
    longer = importing(tmp_path, imported[0], {"model.args": {"rope_theta": 5000.0, "rope_scaling": {"factor": 9.0}}})
    rotary = imported_model(longer).rotary
    assert (rotary.theta, rotary.scaling.factor, rotary.scaling.original_max_position_embeddings) == (5000, 9, 16)


def test_an_adapter_with_only_to_hf_and_from_hf_imports(imported, tmp_path):
    llama = get_train_spec("llama3")

    class Bare:
        def __init__(self, model_args, hf_assets_path):
            inner = llama.state_dict_adapter(model_args, hf_assets_path)
            self.to_hf, self.from_hf = inner.to_hf, inner.from_hf

    args = llama.state_dict_adapter.args_from_hf(json.loads((imported[0] / "config.json").read_text()))
    config = importing(tmp_path, imported[0], {"model.flavor": "debugmodel", "model.args": args})
    ours = imported_model(config, replace(llama, state_dict_adapter=Bare))
    torch.testing.assert_close(ours(TOKENS), imported[1](TOKENS).logits, atol=1e-4, rtol=0)


def test_a_stack_of_experts_becomes_a_tensor_for_each_and_comes_back_in_order():
    class Stacked(TableAdapter):
        names: ClassVar = {"layers.{}.w1": "h.{}.experts.{}.gate"}

    stack = torch.randn(12, 3, 2)
    theirs = Stacked(None).to_hf({"layers.7.w1": stack})
    assert len(theirs) == 12 and torch.equal(theirs["h.7.experts.10.gate"], stack[10])
    assert torch.equal(Stacked(None).from_hf(dict(sorted(theirs.items())))["layers.7.w1"], stack)
