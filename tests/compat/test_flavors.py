"""A torchtitan file means torchtitan's model, where our flavor of that name is the published one."""

import math
import shutil

import pytest
import tomli_w
import torch

from torchtitan_like import ConfigError, get_train_spec, load_config
from torchtitan_like.config import config_from_dict, shipped_configs, to_dict, to_toml, torchtitan
from torchtitan_like.engine import resolve_model_args

THEIRS = {"parallelism": {"expert_tensor_parallel_degree": 1}, "quantize": {"linear": {"float8": {"filter_fqns": []}}}}


def loaded(name, flavor, *flags, file=THEIRS):
    config = load_config(file | {"model": {"name": name, "flavor": flavor}}, flags)
    config = config_from_dict(to_dict(config))  # As a checkpoint has it.
    return config, resolve_model_args(get_train_spec(name), config, None)


@pytest.mark.parametrize(("seq_len", "gain"), [(4096, 1), (8192, 1 + 0.07 * math.log(40))])
def test_deepseek_has_its_router_its_masks_and_yarn_only_past_4096(capsys, seq_len, gain):
    config, args = loaded("deepseek_v3", "16B", f"--training.seq_len={seq_len}", "--model.args.n_layers=2")
    assert config.data.document_masking and "score_function = softmax" in capsys.readouterr().err
    spec = get_train_spec("deepseek_v3")
    with torch.device("meta"):
        block = spec.model_cls(args).layers[1]
    assert block.attention.scale == pytest.approx(192**-0.5 * gain**2)
    router, x = block.feed_forward.router.to_empty(device="cpu"), torch.randn(1, 3, args.dim)
    torch.nn.init.normal_(router.weight, std=0.02)
    router.reset_balance()
    torch.testing.assert_close(router(x)[0], (x @ router.weight.T).softmax(-1).topk(6).values)
    with pytest.raises(ConfigError, match="sigmoid"):
        spec.state_dict_adapter(args, None).hf_config()


def test_other_flavors_follow_their_version():
    assert loaded("qwen3", "235B-A22B")[1].rope_theta == 5e6
    assert loaded("llama3", "debugmodel", "--model.args.vocab_size=9")[1].rope_scaling.factor == 8
    assert loaded("llama3", "8B")[1].rope_scaling.factor == 8
    assert loaded("llama3", "8B", file=THEIRS | {"training": {"compile": False}})[1].rope_scaling is None


@pytest.mark.parametrize(
    "file",
    [
        {"parallelism": {"expert_tensor_parallel_degree": 1}},
        {"optimizer": {"implementation": "fused"}},
        {"debug": {"seed": 1, "deterministic": False}},
    ],
)
def test_a_file_that_is_cut_down_to_few_of_their_keys_still_means_their_model(file):
    assert loaded("deepseek_v3", "16B", file=file)[1] == loaded("deepseek_v3", "16B")[1]


def test_our_own_files_get_only_the_masks_and_what_is_set_stays(capsys):
    config, args = loaded("deepseek_v3", "16B", file={})
    assert "also means data.document_masking = true." in capsys.readouterr().err
    assert (config.data.document_masking, args) == (True, loaded("deepseek_v3", "16B", file={"debug": {"seed": 1}})[1])
    assert args.score_function == "sigmoid" and args.rope_scaling
    assert not load_config("deepseek_v3_671b").data.document_masking
    config, args = loaded("deepseek_v3", "16B", "--data.document_masking=false", "--model.args.route_scale=3")
    assert (config.data.document_masking, args.route_scale) == (False, 3)
    assert loaded("qwen3", "235B-A22B", "--job.imports=mine")[0].model.args == {}
    assert "If qwen3 is the built-in model here, set model.args" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "flavor"), [("llama3", "debugmodel"), ("deepseek_v3", "16B"), ("qwen3", "30B-A3B")])
def test_a_run_that_began_without_those_settings_goes_on_without_them(tmp_path, capsys, name, flavor):
    file = THEIRS | {"model": {"name": name, "flavor": flavor}, "job": {"dump_folder": str(tmp_path)}}
    file |= {"validation": {"enable": True}}
    new, released = load_config(file), config_from_dict(file)
    assert to_dict(new) != to_dict(released)
    (tmp_path / "config.toml").write_text(tomli_w.dumps(file))
    assert to_dict(load_config(tmp_path / "config.toml")) == to_dict(new)
    for begun in (new, released):
        (tmp_path / "config.toml").write_text(to_toml(begun))
        assert to_dict(load_config(file)) == to_dict(begun)
        assert ("goes on as it began" in capsys.readouterr().err) == (begun is released)


def test_validation_alone_is_c4_every_ten_steps():
    validation = load_config(THEIRS, ["--validation.enable"]).validation
    assert (validation.dataset, validation.freq) == ("c4_validation", 10)
    assert load_config(THEIRS, ["--validation.enable", "--validation.fraction=0.1"]).validation.dataset is None


def test_the_flight_recorder_can_be_switched_off():
    torchtitan.refuse_lacking(config := load_config({"comm": {"trace_buf_size": 0}}))
    assert config.comm.trace_buf_size == 0


@pytest.mark.parametrize("name", shipped_configs())
def test_a_copy_of_a_shipped_config_means_the_same(tmp_path, name):
    copy = shutil.copy(shipped_configs()[name], tmp_path)
    assert load_config(copy) == load_config(name)
