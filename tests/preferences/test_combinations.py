"""`[plugins.dpo]` beside other runs, other features and other sources."""

import json
import math
from dataclasses import replace

import pytest
import torch

from tests.any_model.cases import BASE
from tests.any_model.shrink import tiny_folder
from tests.preferences.pairs import made_up_pairs, pairs_config, write_records
from tests.preferences.test_dpo import IN_ORDER, LORA, Stop, assert_follows, plain_run
from tests.tiny import logged, tiny_config
from torchtitan_like import ConfigError, Trainer, get_train_spec
from torchtitan_like.checkpoint import open_checkpoint

SECOND_COPY = "StartingWeights"


def test_adapters_that_an_earlier_run_has_trained_are_part_of_the_reference(tmp_path):
    Trainer(tiny_config(tmp_path, LORA | {"optimizer.lr": 0.05, "model.args.init_std": 0.1}, "tuned")).train()
    config = pairs_config(tmp_path, IN_ORDER | LORA | {"checkpoint.initial_load_path": str(tmp_path / "tuned")})
    first = Trainer(config, [Stop()])
    steps = plain_run(first)[0]
    first.train()
    Trainer(config).train()
    assert logged(config)[0] == pytest.approx(math.log(2))
    assert_follows(config, steps)


@pytest.mark.parametrize("more", [{}, LORA])
def test_an_exact_run_replays_and_only_without_adapters_saves_its_reference(tmp_path, cli, more):
    exact = {"training.exact": True, "checkpoint.interval": 2, "faults.audit_every": 2}
    Trainer(pairs_config(tmp_path, exact | more)).train()
    assert bool(open_checkpoint(tmp_path / "run").callback_tensor_names(SECOND_COPY)) == (not more)
    assert cli("replay", tmp_path / "run", "--step", 3)[0] == 0


def test_a_teacher_in_a_folder_named_start_is_not_the_student(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Trainer(tiny_config(tmp_path, {"training.seed": 7}, "start")).train()
    places = {"relative": "start", "absolute": str(tmp_path / "start")}
    configs = [tiny_config(tmp_path, {"distillation.teacher": place}, run) for run, place in places.items()]
    for config in configs:
        Trainer(config).train()
    assert logged(configs[0], "loss/distill") == logged(configs[1], "loss/distill")


def test_the_pass_without_adapters_adds_nothing_to_a_total_over_the_batch(tmp_path):
    flavor = tiny_folder(tmp_path / "config", "mixtral", output_router_logits=True)
    model = BASE | {"model.flavor": str(flavor), "model.args.init_std": None, "training.seq_len": 64}
    configs = [pairs_config(tmp_path, model | more, run) for run, more in {"whole": {}, "adapted": LORA}.items()]
    for config in configs:
        Trainer(config).train()
    assert logged(configs[1], "loss/balance") == pytest.approx(logged(configs[0], "loss/balance"), rel=1e-5)


def test_sources_of_pairs_are_filtered_streamed_and_mixed(tmp_path):
    records = [pair | {"score": number % 2} for number, pair in enumerate(made_up_pairs())]
    (tmp_path / "array.json").write_text(json.dumps(records))
    streamed = write_records(tmp_path / "streamed.jsonl", [pair | {"prompt": "x?"} for pair in records])
    sources = [{"path": str(tmp_path / "array.json")}, {"path": str(streamed), "stream": True}]
    sources = [source | {"where": "score > 0", "weight": 1} for source in sources]
    config = pairs_config(tmp_path, {"training.dataset_path": None, "data.sources": sources, "training.steps": 1})
    trainer = Trainer(config)
    rows = next(trainer.batches())[1]
    trainer.close()
    kept = {pair["chosen"] + pair["rejected"] for pair in records[1::2]}
    assert {bytes(id for id in row if 0 <= id < 256).decode() for row in rows.tolist()} <= kept
    Trainer(config).train()
    by_source = logged(config, "train_loss/array") + logged(config, "train_loss/streamed")
    assert by_source == pytest.approx([math.log(2)] * 2)


@pytest.mark.parametrize("more", [{}, LORA])
def test_dropout_is_off_so_that_a_model_begins_as_its_own_reference(tmp_path, more):
    rates = {"model.args.resid_pdrop": 0.3, "model.args.attn_pdrop": 0.3, "model.args.init_std": None}
    model = BASE | {"model.flavor": str(tiny_folder(tmp_path / "config", "gpt2")), "training.seq_len": 64}
    Trainer(config := pairs_config(tmp_path, model | rates | more | {"training.steps": 1})).train()
    assert logged(config, "rewards/chosen") == pytest.approx([0], abs=1e-5)


def test_dropout_with_a_rate_in_the_code_is_refused(tmp_path):
    llama = get_train_spec("llama3")

    class Dropping(llama.model_cls):
        def embed(self, tokens):
            return torch.nn.functional.dropout(super().embed(tokens), 0.01, self.training)

    with pytest.raises(ConfigError, match="Dropping draws random numbers"):
        Trainer(pairs_config(tmp_path), spec=replace(llama, model_cls=Dropping))
