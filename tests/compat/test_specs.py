"""Specs that were written for torchtitan. scripts/port_torchtitan.py tries its own Llama."""

import pickle
from dataclasses import replace

import pytest
import torch

from tests.compat import ported
from tests.distributed.layouts import SGD, assert_same, check_layouts
from tests.tiny import logged, tiny_config
from torchtitan_like import ConfigError, Trainer, compat, load_config, resolve
from torchtitan_like.config import to_dict
from torchtitan_like.data.encoding.bpe import train_bpe
from torchtitan_like.data.encoding.tokenizer import HuggingFaceTokenizer
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.tools.verify.laptop import laptop_config

PORTED = {"job.imports": [ported.__name__], "model.name": "ported", "model.args": None}
SECTIONS = """
from dataclasses import dataclass, field
from torchtitan_like import compat

@dataclass
class Checks(compat.Validation):
    probes: int = 5

@dataclass
class JobConfig(compat.JobConfig):
    validation: Checks = field(default_factory=lambda: Checks(probes=6))
"""


def test_it_gives_the_run_of_one_process_under_its_own_fsdp_and_in_a_pipeline(tmp_path):
    flex = PORTED | SGD | {"model.args.attn_type": "flex", "training.steps": 2, "training.z_loss": 0.01}
    interleaved = {"parallelism.pipeline_parallel_schedule": "Interleaved1F1B", "activation_checkpoint.mode": "full"}
    validating = {"model.name": "ported_model", "validation": {"enable": True, "fraction": 0.2, "freq": 1}}
    cases = {"fsdp": ("dp_shard=2", flex), "interleaved": ("pp=2", flex | interleaved)}
    cases["validating"] = "pp=2", PORTED | SGD | {"model.args.attn_type": "varlen"} | validating
    cases["own schedule"] = "pp=2", PORTED | SGD | {"model.name": "own_schedule", "training.z_loss": 0.01}
    assert_same(check_layouts(tmp_path, cases))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.args.fault": "scales"}, "must only skip the modules that are None"),
        ({"model.args.fault": "always_embeds"}, "must only skip the modules that are None"),
        ({"model.args.fault": "tied"}, "ties its head to its embedding"),
        ({"training.exact": True}, "training.exact in a pipeline needs"),
    ],
)
def test_a_model_that_stages_would_change_is_refused(tmp_path, settings, message):
    config = tiny_config(tmp_path, PORTED | settings | {"parallelism.pipeline_parallel_degree": 2})
    with pytest.raises(ConfigError, match=message):
        resolve(config, spec=compat.TrainSpec(ported.Model, ported.SPEC.model_args))


@pytest.mark.parametrize("kind", ["flex", "varlen"])
def test_with_masks_each_document_is_predicted_as_if_alone(tmp_path, kind):
    masked = Trainer(tiny_config(tmp_path, PORTED | {"model.args.attn_type": kind}))
    masked.close()
    (model,), plain = masked.model_parts, ported.Model(ported.Args())
    plain.load_state_dict(model.state_dict())
    tokens = torch.tensor([[1, 2, 256, 3, 4, 5], [6, 7, 8, 9, 256, 1]])
    rows = [[plain(part[None])[0] for part in row.tensor_split([cut])] for row, cut in zip(tokens, [3, 5], strict=True)]
    torch.testing.assert_close(model(tokens), torch.stack([torch.cat(row) for row in rows]))


def test_its_loader_resumes_and_keeps_its_path_under_verify(tmp_path):
    settings = PORTED | {"training.mixed_precision_param": "auto", "lr_scheduler.decay_ratio": 0.0}
    Trainer(unbroken := tiny_config(tmp_path, settings, "unbroken")).train()
    for steps in (1, 3):
        Trainer(resumed := tiny_config(tmp_path, settings | {"training.steps": steps})).train()
    assert logged(resumed) == logged(unbroken)
    assert laptop_config(resumed, [Layout(pp=2)], tmp_path).training.dataset_path == resumed.training.dataset_path


def test_builders_read_torchtitans_keys_and_none_is_stored(tmp_path):
    given = tiny_config(tmp_path, {"data.num_workers": 2, "lr_scheduler.min_lr_factor": 0.25})
    config = pickle.loads(pickle.dumps(resolve(given).config))
    assert (config.training.dataloader.num_workers, config.lr_scheduler.lr_min) == (2, 0.25)
    assert (config.validation.seq_len, config.compile.backend, config.model.converters) == (16, "inductor", [])
    assert config.quantize.linear.float8.recipe_name is None and not config.parallelism.disable_loss_parallel
    assert not hasattr(config.training, "dtpe") and to_dict(config)["validation"] == to_dict(given)["validation"]


def test_a_custom_config_may_derive_from_the_stock_one(tmp_path):
    (module := tmp_path / "derived_sections.py").write_text(SECTIONS)
    config = load_config({"job": {"custom_config_module": str(module)}}, ["--validation.freq", "7"])
    assert (config.validation.probes, config.validation.freq) == (6, 7)


def test_torchtitans_fields_give_the_published_llama():
    fields = {"n_kv_heads": 8, "ffn_dim_multiplier": 1.3, "multiple_of": 1024, "rope_theta": 500_000}
    args = compat.TransformerModelArgs(max_seq_len=64, **fields)
    assert args == replace(compat.get_train_spec("llama3").model_args["8B"], head_dim=0)


@pytest.mark.parametrize(("bos", "before"), [("<s>", ["<s>"]), (None, [])])
def test_encode_adds_only_a_bos_of_the_tokenizers_own(bos, before):
    backend = train_bpe(["the loss falls"], 260, ["<s>", "</s>"])
    tokenizer = HuggingFaceTokenizer(backend, {"bos_token": bos, "eos_token": "</s>"})
    before, after = list(map(backend.token_to_id, before)), [backend.token_to_id("</s>")]
    assert tokenizer.encode("the", add_bos=True, add_eos=True) == before + tokenizer.encode("the") + after
