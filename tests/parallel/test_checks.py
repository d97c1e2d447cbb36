import torch
from torch import nn

from tests.families import QWEN3, random_model
from tests.tiny import tiny_config
from torchtitan_like.model.probes import NoProbes
from torchtitan_like.parallel.checks import LayoutRules
from torchtitan_like.runtime.layouts import Layout


def test_a_scalar_parameter_is_refused_only_where_fsdp_would_meet_it(tmp_path):
    model = nn.ParameterDict({"gain": nn.Parameter(torch.tensor(1.0))})
    rules = LayoutRules(model, None, tiny_config(tmp_path), NoProbes(model, 0))
    assert rules.problem(Layout()) is None
    assert rules.problem(Layout(dp_shard=2)).startswith("gain is a scalar")


def test_head_counts_are_read_from_a_mapping_and_a_missing_one_is_named(tmp_path):
    model, config = random_model(tmp_path, QWEN3), tiny_config(tmp_path)
    probes = NoProbes(model, 0)
    assert LayoutRules(model, {"n_heads": 4, "n_kv_heads": 2}, config, probes).problem(Layout(tp=2)) is None
    assert "divisible names 'n_kv_heads'" in LayoutRules(model, {"n_heads": 4}, config, probes).problem(Layout(tp=2))
