"""A job that cannot work is refused from numbers alone: here no other rank exists to wait for."""

import pytest

from tests.tiny import tiny_config
from torchtitan_like import ConfigError, Trainer

TP, PP, CP = (f"parallelism.{axis}_parallel_degree" for axis in ("tensor", "pipeline", "context"))


@pytest.mark.parametrize(
    ("ranks", "settings", "message"),
    [
        (6, {TP: 4}, r"needs 4 processes, but the job has 6. Nearest layouts for 6 processes:\s+dp_shard=3,tp=2"),
        (1, {TP: 2}, "Start 2 processes"),
        (4, {TP: 4}, r"does not divide the model's n_kv_heads = 2; use 1 or 2.*\s+dp_shard=2,tp=2"),
        (2, {TP: 2, "training.seq_len": 15}, "training.seq_len = 15 must be a multiple of 2"),
        (2, {CP: 2, "training.seq_len": 18}, "cuts a sequence into 4 chunks"),
        (2, {PP: 2, "training.global_batch_size": 1}, "would get 1; raise training.global_batch_size to 2"),
        (2, {PP: 2, "parallelism.pipeline_parallel_stage_layers": [2, 1]}, "adds up to 3, but the model has 2"),
        (8, {PP: 8, "training.global_batch_size": 8}, "8 stages, too many for 2 layers"),
        (2, {"parallelism.expert_parallel_degree": 2}, "the model has no experts"),
        (2, {PP: 2, "model.name": "plain"}, "Plain has no `sharding`. Give it `embed` and `head`"),
        (2, {PP: 2, "model.name": "stock_torch"}, "pipelining_fn is None"),
        (1, {"model.name": "plain", "data.document_masking": True}, "take `document_ids`"),
        (1, {"model.flavor": "8b2"}, r"did you mean 8B\?"),
        (1, {"model.args.n_layer": 2}, r"model.args.n_layer is not a field.*did you mean n_layers\?"),
        (1, {"model.args.dim": "wide"}, "model.args.dim = 'wide': expected int"),
        (1, {"model.args.n_kv_heads": 3}, "model.args.n_kv_heads = 3 does not divide n_heads = 4"),
        (1, {"model.args.vocab_size": 100}, "more than the model's vocab_size of 100"),
    ],
)
def test_the_message_names_the_cause_and_the_fix(tmp_path, monkeypatch, ranks, settings, message):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    with pytest.raises(ConfigError, match=message):
        Trainer(tiny_config(tmp_path, {"job.imports": ["tests.specs"], **settings}))
    assert not (tmp_path / "run").exists()
