import pickle
import sys
import tomllib

import pytest
import torch

from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import ConfigError, Trainer, compat, load_config
from torchtitan_like.config import config_from_dict, to_dict, torchtitan

OLD = """
job = {print_args = true, use_for_integration_test = true}
model = {name = "llama3", flavor = "8B_flex", tokenizer_path = "tokenizer.model"}
lr_scheduler = {lr_min = 0.25}
training = {global_batch_size = -1, compile = false, deterministic = false, dataset = "c4"}
parallelism = {enable_async_tensor_parallel = false, expert_tensor_parallel_degree = 1}
checkpoint = {enable_checkpoint = false, last_save_model_weights_only = false, export_dtype = "float16"}
float8 = {enable_fsdp_float8_all_gather = true, filter_fqns = "output,wk"}
quantize.grouped_mm.float8.fqns = ["experts"]
experimental.custom_import = "my.models"
"""
SECTIONS = """
from dataclasses import dataclass, field

@dataclass
class Noise:
    level: float = 0.5
    bands: tuple[int, ...] = (1, 2)
    note: str | None = None

@dataclass
class Training:
    max_norm: float = 3.0
    curriculum: bool = False

@dataclass
class JobConfig:
    noise: Noise = field(default_factory=Noise)
    training: Training = field(default_factory=Training)
"""


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old.toml").write_text(OLD)
    return tmp_path / "old.toml"


def test_old_spellings_reach_our_keys_and_idle_ones_do_no_harm(old):
    config = load_config(old)
    assert (config.job.print_config, config.job.imports) == (True, ["my.models"])
    assert (config.model.flavor, config.data.document_masking) == ("8B", True)
    assert (config.model.tokenizer, config.lr_scheduler.min_lr_factor) == ("tokenizer.model", 0.25)
    assert (config.training.global_batch_size, config.compile.enable, config.checkpoint.enable) == (None, False, False)
    assert (config.plugins, config.checkpoint.export_dtype) == ({}, "float32")
    torchtitan.refuse_lacking(config)


def test_a_flag_in_either_spelling_beats_the_file(old):
    config = load_config(old, "--checkpoint.enable --training.compile --job.no-print-args --debug.seed=7".split())  # noqa: SIM905
    assert (config.checkpoint.enable, config.compile.enable) == (True, True)
    assert (config.job.print_config, config.training.seed) == (False, 7)


def test_two_spellings_that_differ_are_refused():
    with pytest.raises(ConfigError, match="training.compile is another name for compile.enable"):
        config_from_dict({"training": {"compile": True}, "compile": {"enable": False}})


def test_the_float8_converter_becomes_the_plugin(old):
    flags = ["--model.converters", "float8"]
    lacking = load_config(old, [*flags, "--float8.force_recompute_fp8_weight_in_bwd"])
    with pytest.raises(ConfigError, match="float8.force_recompute_fp8_weight_in_bwd = true: use activation"):
        torchtitan.refuse_lacking(config_from_dict(to_dict(lacking)))
    config = load_config(old, [*flags, "--float8.emulate"])
    torchtitan.refuse_lacking(config)
    table = {"filter_fqns": ["output", "wk"], "emulate": True, "enable_fsdp_float8_all_gather": True}
    assert config.plugins == {"float8": table}


@pytest.mark.parametrize(
    "flags",
    [
        "--parallelism.expert_tensor_parallel_degree 2",
        "--parallelism.pipeline_parallel_split_points layers.1,layers.2",
        "--parallelism.pipeline_parallel_schedule LoopedBFS",
        "--activation_checkpoint.mode memory_budget",
        "--model.converters quantize.linear.mx",
        "--validation.seq_len 64 --validation.enable",
    ],
)
def test_what_we_lack_is_printed_by_config_and_refused_by_name_when_training_starts(cli, tmp_path, flags):
    key = flags.split()[0][2:].replace("-", "_")
    status, printed, _ = cli("config", tiny_file(tmp_path), *flags.split())
    assert status == 0 and torchtitan.look_up(tomllib.loads(printed), key)
    (tmp_path / "printed.toml").write_text(printed)
    status, _, error = cli("train", tmp_path / "printed.toml", "--nproc", 2)
    assert status == 2 and f"{key} = " in error
    with pytest.raises(ConfigError, match=key):
        Trainer(load_config(tmp_path / "printed.toml"))
    assert not (tmp_path / "run").exists()


def test_export_dtype_alone_is_refused_since_torchtitan_would_save_only_weights():
    config = config_from_dict(to_dict(config_from_dict({"checkpoint": {"export_dtype": "bfloat16"}})))
    with pytest.raises(ConfigError, match="last_save_model_only = true"):
        torchtitan.refuse_lacking(config)


def test_a_misspelt_torchtitan_key_is_still_an_error():
    with pytest.raises(ConfigError, match="float8.emulat is not a setting"):
        config_from_dict({"float8": {"emulat": True}})


def test_outside_sections_are_typed_overridden_stored_and_resumed(cli, tmp_path):
    (module := tmp_path / "noise_sections.py").write_text(SECTIONS)
    file, flags = tiny_file(tmp_path), ["--job.custom-config-module", str(module), "--noise.bands", "[3]"]
    config = load_config(file, [*flags, "--training.curriculum"])
    assert (config.noise.level, config.noise.bands, config.noise.note) == (0.5, (3,), None)
    assert config.training.curriculum and to_dict(pickle.loads(pickle.dumps(config))) == to_dict(config)
    assert load_config({"job": {"custom_config_module": str(module)}}).training.max_norm == 3.0
    assert "noise.level = 'loud'" in cli("config", file, *flags, "--noise.level", "loud")[2]
    assert "did you mean noise.level" in cli("config", file, *flags, "--noise.levl", "1")[2]

    Trainer(config).train()
    resumed = Trainer(load_config(tmp_path / "run" / "config.toml", ["--training.steps", "4"]))
    assert (resumed.step, resumed.config.noise.bands) == (3, (3,))
    resumed.close()


def test_a_stored_config_can_be_read_without_running_its_module(tmp_path):
    (tmp_path / "never_run.py").write_text("raise SystemExit")
    raw = {"job": {"custom_config_module": str(tmp_path / "never_run.py")}, "noise": {"level": 2}}
    assert config_from_dict(raw, run_code=False).noise.level == 2 and "never_run" not in sys.modules


def test_a_spec_from_torchtitans_names_trains_as_the_default_one_does(tmp_path):
    llama = compat.get_train_spec("llama3")
    spec = compat.TrainSpec(
        model_cls=llama.model_cls,
        model_args=llama.model_args,
        parallelize_fn=compat.parallelize_llama,
        pipelining_fn=compat.pipeline_llm,
        build_optimizers_fn=compat.build_optimizers_with_moe_load_balancing,
        build_lr_schedulers_fn=compat.build_lr_schedulers,
        build_dataloader_fn=compat.build_text_dataloader,
        build_tokenizer_fn=compat.build_hf_tokenizer,
        build_loss_fn=lambda job_config, **kwargs: compat.cross_entropy_loss,
    )
    ported, default = tiny_config(tmp_path, run="ported"), tiny_config(tmp_path)
    Trainer(ported, spec=spec).train()
    Trainer(default).train()
    torch.testing.assert_close(logged(ported), logged(default))


def test_parallel_dims_take_torchtitans_arguments():
    dims = compat.ParallelDims(2, -1, 1, 4, 1, 1, 1, 24)
    assert (dims.dp_shard, dims.world_size, dims.non_data_parallel_size) == (3, 24, 4)
    assert (dims.dp_enabled, dims.tp_enabled, dims.pp_enabled, dims.cp_enabled) == (True, True, False, False)
    with pytest.raises(ConfigError, match="needs 8 processes"):
        compat.ParallelDims(dp_shard=2, tp=4, world_size=24)
