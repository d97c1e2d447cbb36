import pytest
import torch

from tests.tiny import tiny_file


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("model.args.dim", 480000, "parameters, whose weights and gradients need"),
        ("model.args.vocab_size", 10**11, "parameters, whose weights and gradients need"),
        ("model.args.n_layers", 10**6, "over the limit of 10,000 layers"),
        ("training.global_batch_size", "4e11", "one batch would take"),
        ("job.description", "caf\udce9", "it must be UTF-8"),
    ],
)
def test_what_cannot_fit_or_be_stored_is_refused_in_one_line(tmp_path, cli, key, value, words):
    status, _, err = cli("train", tiny_file(tmp_path), f"--{key}", value)
    assert (status, len(err.splitlines())) == (2, 1) and words in err


def test_running_out_of_memory_is_one_line(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("torchtitan_like.trainer.Trainer.train_step", lambda self, _: self.step * torch.empty(10**15))
    status, _, err = cli("train", tiny_file(tmp_path))
    assert status == 1 and err.splitlines()[-1].startswith("error: out of memory; lower training.local_batch_size")


def test_an_empty_config_is_announced(tmp_path, cli):
    (tmp_path / "empty.toml").touch()
    assert "empty.toml has no settings" in cli("config", tmp_path / "empty.toml")[2]
