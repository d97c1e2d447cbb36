"""A user's loader or data set is checked, and no score is measured on the wrong text."""

from dataclasses import replace

import pytest
import torch

from tests.tiny import logged, tiny_config, tiny_file, write_corpus
from torchtitan_like import Callback, ConfigError, Trainer, get_train_spec
from torchtitan_like.tools.sweep.same_text import check_same_text

IDS = torch.randint(200, (10, 17), generator=torch.Generator().manual_seed(0))
NO_FILES = {"training.dataset_path": None}


def with_loader(batch):
    return replace(get_train_spec("llama3"), build_dataloader_fn=lambda **_: [batch] * 3)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((IDS[:4, :-1], IDS[:4, 1:]), r"is \(int64\[4, 16\], int64\[4, 16\]\)\. A batch is"),
        ({"input_ids": IDS[:4], "labels": IDS[:4]}, "is {'input_ids': int64"),
        (({"input": IDS[0, :-1]}, IDS[0, 1:]), "a row for each sample"),
        (({"input": IDS[:4, :-1]}, IDS[:4, :-1]), "not shifted"),
        (({"input": IDS[:4, :-1]}, IDS[:4, 1:].int()), "not int64"),
        (({"input": IDS[:4, :-1]}, IDS[:4]), r"int64\[4, 17\]"),
        (({"input": IDS[:4, :-1]}, IDS[:4, 1:] + 200), "the model predicts 257"),
        (({"input": IDS[:4, :8]}, IDS[:4, 1:9]), "samples of 8 tokens, and training.seq_len = 16"),
    ],
)
def test_a_batch_of_another_form_is_refused(tmp_path, batch, message):
    with pytest.raises(ConfigError, match=message):
        Trainer(tiny_config(tmp_path, {"checkpoint.enable": False}), spec=with_loader(batch)).train()


def test_an_own_loader_is_not_validated_on_other_data_unasked(tmp_path):
    with pytest.raises(ConfigError, match="would measure python-stdlib"):
        Trainer(tiny_config(tmp_path, NO_FILES | {"validation.enable": True}), spec=with_loader(None))


def first_batches(folder, dataset, count=5, ranks=1, settings=None):
    trainer = Trainer(tiny_config(folder, NO_FILES | (settings or {})), dataset=dataset)
    trainer.close()
    build = trainer.spec.build_dataloader_fn
    loaders = [iter(build(dp_world_size=ranks, dp_rank=rank, job_config=trainer.config)) for rank in range(ranks)]
    shares = [next(loader) for _ in range(count) for loader in loaders]
    rows = torch.cat([torch.cat([inputs["input"][:, :1], labels], 1) for inputs, labels in shares])
    return rows[rows[:, 1] >= 0]


def test_a_data_set_gives_each_row_once_an_epoch_in_any_form_and_on_any_ranks(tmp_path):
    datasets = pytest.importorskip("datasets")
    expected = first_batches(tmp_path, IDS)
    assert sorted(expected[:10].tolist()) == sorted(expected[10:].tolist()) == sorted(IDS.tolist())
    assert not expected[:10].equal(expected[10:]) and first_batches(tmp_path, IDS, ranks=3).equal(expected)
    padded = {"input_ids": [[0, *row] for row in IDS.tolist()], "attention_mask": [[0] + [1] * 17] * 10}
    pairs = torch.utils.data.TensorDataset(IDS[:, :-1], IDS[:, 1:])
    for form in (torch.utils.data.TensorDataset(IDS), pairs, IDS.numpy(), datasets.Dataset.from_dict(padded)):
        assert first_batches(tmp_path, form).equal(expected)
    assert len({*map(tuple, first_batches(tmp_path, IDS, settings={"validation.enable": True}).tolist())}) == 9


def test_a_copy_of_a_held_out_row_is_not_trained_on(tmp_path):
    validating = {"validation.enable": True}
    rows = first_batches(tmp_path, IDS.repeat(3, 1), count=8, settings=validating)
    assert len({*map(tuple, rows.tolist())}) == 9
    with pytest.raises(ConfigError, match="copies of those that validation holds out"):
        first_batches(tmp_path, IDS[:1].repeat(5, 1), settings=validating)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([{"text": "words"}], "row 0 of the data set: it has the keys text"),
        (IDS.repeat(1, 2), "34 ids, and training.seq_len = 16"),
        (IDS + 200, "outside the model's vocabulary"),
        ([{"input_ids": row[:-1], "labels": row[1:]} for row in IDS], "the trainer shifts them"),
        (iter(IDS), "counted and indexed"),
    ],
)
def test_a_data_set_of_another_form_is_refused(tmp_path, dataset, message):
    with pytest.raises(ConfigError, match=message):
        Trainer(tiny_config(tmp_path, NO_FILES), dataset=dataset)


def test_a_run_on_a_data_set_resumes_and_is_not_evaluated_on_the_default_corpus(tmp_path, cli):
    class Stop(Callback):
        def after_step(self, trainer, result):
            trainer.stop_reason = "stop"

    whole, broken = (tiny_config(tmp_path, NO_FILES | {"validation.enable": True}, run) for run in ("whole", "broken"))
    Trainer(whole, dataset=IDS).train()
    Trainer(broken, [Stop()], dataset=IDS).train()
    with pytest.raises(ConfigError, match="took other samples"):
        Trainer(broken, dataset=IDS.flip(0))
    Trainer(broken, dataset=IDS).train()
    assert logged(broken) == logged(whole) and logged(broken, "val_loss") == logged(whole, "val_loss") != []
    status, _, err = cli("eval", tmp_path / "whole")
    assert status == 2 and "data set of its own" in err


def test_eval_does_not_silently_measure_training_text(tmp_path, cli):
    assert cli("train", tiny_file(tmp_path))[0] == 0
    for flags in ((), ("--validation.fraction", "0.3")):
        status, _, err = cli("eval", tmp_path / "run", *flags)
        assert status == 2 and "held nothing out" in err
    assert "among the run's training data" in cli("eval", tmp_path / "run", "--data", tmp_path / "corpus.jsonl")[2]
    later = {"checkpoint.initial_load_path": str(tmp_path / "run"), "validation.enable": True}
    assert "trained on the validation text" in cli("train", tiny_file(tmp_path, later, "later"))[2]


def test_a_sweep_whose_arms_hold_out_different_text_is_refused(tmp_path, capsys):
    other = {"training.dataset_path": str(write_corpus(tmp_path / "other.jsonl", seed=1))}
    with pytest.raises(ConfigError, match="different text"):
        check_same_text("val_loss", [tiny_config(tmp_path), tiny_config(tmp_path, other)])
    same = {"validation.dataset_path": str(tmp_path / "other.jsonl"), "validation.steps": 2}
    check_same_text("val_loss", [tiny_config(tmp_path, same), tiny_config(tmp_path, same | other)])
    assert not capsys.readouterr().err
    check_same_text("val_loss", [tiny_config(tmp_path, same | {"training.global_batch_size": n}) for n in (4, 8)])
    assert "validation.steps times the batch size" in capsys.readouterr().err


def test_a_sweep_over_tokenizers_is_not_ranked_by_the_loss_of_a_token(tmp_path):
    configs = [tiny_config(tmp_path, {"model.tokenizer": name}) for name in (None, "bytes", "my_tokenizer")]
    check_same_text("val_loss", configs[:2])
    check_same_text("val_bits_per_byte", configs)
    for metric in ("val_loss", "val_loss/web", "loss"):
        with pytest.raises(ConfigError, match='set metric = "val_bits_per_byte'):
            check_same_text(metric, configs)
