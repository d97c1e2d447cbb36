"""`rope_scaling` names its rule, and stretches only a length that the model has had."""

import json

import pytest
import torch
import transformers

from tests.families import DEEPSEEK, GPT_OSS, QWEN3, QWEN3_NEXT
from tests.hub.models import importing, save_random_llama, train
from tests.tiny import tiny_config
from torchtitan_like import ConfigError, engine
from torchtitan_like.checkpoint.changes import changed_model_args
from torchtitan_like.checkpoint.manifest import SavedState

YARN = {"rope_type": "yarn", "factor": 3.0}
LENGTH = "original_max_position_embeddings"


def scaling_of(folder, settings, table):
    config = tiny_config(folder, settings | {"model.args.rope_scaling": table})
    return engine.build_unsplit(config).model_args.rope_scaling


@pytest.mark.parametrize("family", [{}, QWEN3, DEEPSEEK, GPT_OSS, QWEN3_NEXT])
def test_every_family_takes_yarn_by_name_and_assumes_no_length(tmp_path, family):
    assert scaling_of(tmp_path, family, YARN | {"rope_type": "YaRN", LENGTH: 8}).rope_type == "yarn"
    with pytest.raises(ConfigError, match="rope_type = 'linear': expected .*yarn"):
        scaling_of(tmp_path, family, {"rope_type": "linear", LENGTH: 8})
    for factor in (4.0, 8.0, 32.0, 40.0):
        with pytest.raises(ConfigError, match="needs the length to stretch"):
            scaling_of(tmp_path, family, YARN | {"factor": factor})


def test_a_table_without_a_rule_keeps_its_meaning_and_so_does_a_stored_one(tmp_path):
    scaling = scaling_of(tmp_path, {}, {"factor": 8.0})
    assert (scaling.rope_type, scaling.original_max_position_embeddings) == ("llama3", 8192)
    stored = {name: value for name, value in vars(scaling).items() if name != "rope_type"}
    old, same, other = (
        SavedState(step=1, config={}, model_args={"rope_scaling": table})
        for table in (stored, vars(scaling), vars(scaling_of(tmp_path, {}, YARN | {"factor": 8.0, LENGTH: 8192})))
    )
    assert not changed_model_args(old, same) and changed_model_args(old, other)


@pytest.mark.parametrize(
    ("rope", "length"),
    [(YARN | {LENGTH: 12, "beta_fast": 2.0, "beta_slow": 0.5}, 12), ({"rope_type": "default"}, 24), (None, 16)],
    ids=["imported", "added", "in the place of Llama 3's rule"],
)
def test_a_llama_with_yarn_has_the_logits_of_transformers_before_and_after_an_export(tmp_path, cli, rope, length):
    changes = {"rope_parameters": rope | {"rope_theta": 100.0}} if rope else {}
    theirs = save_random_llama(tmp_path / "base", max_position_embeddings=24, **changes)
    is_imported = rope and rope["rope_type"] == "yarn"
    run, ours = train(importing(tmp_path, tmp_path / "base", {} if is_imported else {"model.args.rope_scaling": YARN}))
    assert cli("export", run, tmp_path / "out")[0] == 0
    written = json.loads((tmp_path / "out/config.json").read_text())["rope_scaling"]
    assert written.items() >= (YARN | {LENGTH: length}).items()

    tokens, exported = torch.arange(40)[None], transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(ours(tokens), exported(tokens).logits, atol=1e-4, rtol=0)
    assert torch.allclose(ours(tokens), theirs(tokens).logits, atol=1e-4) == bool(is_imported)
