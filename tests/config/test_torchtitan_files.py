"""Whole files and a spec as torchtitan's users have them, with every key of its stock files."""

import base64
import math
from dataclasses import dataclass
from pathlib import Path
from string import Template

import pytest
from torch import nn

from tests.tiny import logged, tiny_config, write_corpus
from torchtitan_like import Trainer, compat, load_config
from torchtitan_like.config import torchtitan
from torchtitan_like.data.encoding.bpe import train_bpe

SHARED = """
profiling = {enable_profiling = false, save_traces_folder = "traces", profile_freq = 10, \
enable_memory_snapshot = false, save_memory_snapshot_folder = "snapshots"}
metrics = {log_freq = 1, disable_color_printing = false, enable_tensorboard = false, save_tb_folder = "tb", \
enable_wandb = false}
optimizer = {name = "AdamW", lr = 8e-4, eps = 1e-8}
activation_checkpoint = {mode = "selective", selective_ac_option = "$every"}

[parallelism]
data_parallel_replicate_degree = 1
data_parallel_shard_degree = -1
fsdp_reshard_after_forward = "default"
tensor_parallel_degree = 1
enable_async_tensor_parallel = false
pipeline_parallel_degree = 1
pipeline_parallel_schedule = "1F1B"
context_parallel_degree = 1
"""
FILES = {
    "0.1": """
job = {dump_folder = "./outputs", description = "a run", print_args = false, use_for_integration_test = true}
model = {name = "$name", flavor = "debugmodel", tokenizer_path = "./assets/old/tokenizer.model"}
lr_scheduler = {warmup_steps = 2, decay_ratio = 0.8, decay_type = "linear", lr_min = 0.0}
training = {local_batch_size = 8, seq_len = 2048, max_norm = 1.0, steps = 10, compile = false, dataset = "c4_test"}
checkpoint = {enable_checkpoint = false, folder = "checkpoint", interval = 10, \
last_save_model_weights_only = false, export_dtype = "$dtype", async_mode = "disabled"}
float8 = {enable_fsdp_float8_all_gather = false, precompute_float8_dynamic_scale_for_fsdp = false, \
filter_fqns = ["output"]}
"""
    + SHARED,
    "0.2": """
job = {dump_folder = "./outputs", description = "a run", print_config = false}
model = {name = "$name", flavor = "debugmodel", hf_assets_path = "./assets/new", converters = []}
lr_scheduler = {warmup_steps = 2, decay_ratio = 0.8, decay_type = "cosine", min_lr_factor = 0.1}
training = {local_batch_size = 8, global_batch_size = -1, seq_len = 2048, max_norm = 1.0, steps = 10, \
dataset = "c4_test"}
checkpoint = {enable = false, folder = "checkpoint", interval = 10, last_save_model_only = false, \
export_dtype = "$dtype", async_mode = "disabled"}
compile = {enable = false, components = ["model", "loss"]}
validation = {enable = false, dataset = "c4_validation", freq = 5, steps = 10}
quantize.linear.float8 = {enable_fsdp_float8_all_gather = false, precompute_float8_dynamic_scale_for_fsdp = false, \
filter_fqns = ["output", "router.gate"]}
quantize.grouped_mm.float8.fqns = ["experts"]
quantize.linear.mx.filter_fqns = ["output"]
"""
    + SHARED
    + "expert_parallel_degree = 1\nexpert_tensor_parallel_degree = 1\n",
}


def write_project(folder, version, **values):
    """The file, with the tokenizers and the corpus that it names."""
    write_corpus(folder / "tests/assets/c4_test/data.json")
    for name in ("old", "new"):
        (folder / "assets" / name).mkdir(parents=True, exist_ok=True)
    ranks = (b"%s %d\n" % (base64.b64encode(bytes([byte])), byte) for byte in range(256))
    (folder / "assets/old/tokenizer.model").write_bytes(b"".join(ranks))
    train_bpe(["the loss falls"], 260, ["<|endoftext|>"]).save(str(folder / "assets/new/tokenizer.json"))
    (folder / "theirs.toml").write_text(Template(FILES[version]).substitute(values))


@pytest.mark.parametrize(
    ("version", "name", "dtype", "every"),
    [("0.1", "llama3", "float32", "2"), ("0.2", "qwen3", "float16", "op"), ("0.2", "deepseek_v3", "bfloat16", "op")],
)
def test_a_torchtitan_file_trains_its_debug_flavor(cli, tmp_path, monkeypatch, version, name, dtype, every):
    write_project(tmp_path, version, name=name, dtype=dtype, every=every)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CONFIG_FILE", "./theirs.toml")
    monkeypatch.setenv("TRAIN_FILE", "torchtitan.train")
    flags = "--training.steps 2 --training.seq_len 8 --training.local-batch-size 1 --model.args.n_layers 2"
    status, _, error = cli("train", "--from-environment", *flags.split())
    assert status == 0, error
    losses = logged(load_config("theirs.toml"))
    assert len(losses) == 2 and losses[0] == pytest.approx(math.log(260), rel=0.2)
    assert not (tmp_path / "outputs/checkpoint").exists()


def test_export_dtype_is_not_refused_while_checkpoints_are_off():
    config = load_config({"checkpoint": {"enable_checkpoint": False, "export_dtype": "bfloat16"}})
    torchtitan.refuse_lacking(config)
    assert config.checkpoint.export_dtype == "float32"


def test_the_docs_name_every_key_that_is_renamed_or_refused():
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    keys = [*torchtitan.RENAMED, *torchtitan.LACKING]
    assert [key for key in keys if f"`{key}`" not in page and f", `{key.rpartition('.')[2]}`" not in page] == []


@dataclass
class PortedArgs(compat.BaseModelArgs):
    vocab_size: int = 300
    max_seq_len: int = 0

    def update_from_config(self, job_config, **kwargs):
        self.max_seq_len = job_config.training.seq_len

    def get_nparams_and_flops(self, model, seq_len):
        return 0, 10**9


class Ported(compat.ModelProtocol):
    def __init__(self, model_args):
        super().__init__()
        self.words, self.places = nn.Embedding(model_args.vocab_size, 8), nn.Embedding(model_args.max_seq_len, 8)
        self.output = nn.Linear(8, model_args.vocab_size)

    def init_weights(self, buffer_device=None):
        for module in self.children():
            module.reset_parameters()

    def forward(self, tokens, attention_masks=None, positions=None):
        return self.output(self.words(tokens) + self.places.weight)


def test_a_model_written_for_torchtitan_gets_its_hooks_called(tmp_path):
    spec = compat.TrainSpec(
        model_cls=Ported,
        model_args={"small": PortedArgs()},
        parallelize_fn=compat.parallelize_llama,
        pipelining_fn=None,
        build_optimizers_fn=compat.build_optimizers,
        build_lr_schedulers_fn=compat.build_lr_schedulers,
        build_dataloader_fn=compat.build_hf_dataloader,
        build_tokenizer_fn=compat.build_tiktoken_tokenizer,
        build_loss_fn=compat.build_cross_entropy_loss,
        build_validator_fn=compat.build_validator,
        build_metrics_processor_fn=compat.build_metrics_processor,
    )
    config = tiny_config(tmp_path, {"model.args": None, "validation.enable": True, "validation.fraction": 0.2})
    Trainer(config, spec=spec).train()
    assert logged(config, "tflops")[-1] == pytest.approx(logged(config, "tokens_per_second")[-1] / 1000)
    assert len(logged(config, "val_loss")) == 1
