"""A trained model is never opened with other tokens than those that it was trained on."""

import json
import shutil

import pytest

from tests.checkpoint.runs import train
from torchtitan_like.data.encoding.tokenizer import ByteTokenizer
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import ConfigError


def swap_a_and_b(folder):
    """Leave a valid tokenizer of the same size."""
    content = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(content))


@pytest.fixture
def run(tmp_path):
    ByteTokenizer().save(tmp_path / "mine")
    train(tmp_path, {"model.tokenizer": str(tmp_path / "mine"), "training.steps": 1})
    return tmp_path / "run"


def test_a_copy_that_has_changed_is_refused_until_its_checksums_are_deleted(run):
    swap_a_and_b(run / "checkpoint/tokenizer")
    with pytest.raises(ConfigError, match=r"tokenizer\.json is missing, or is not the file that the run saved"):
        TrainedModel(run)
    (run / "checkpoint/tokenizer/checksums.json").unlink()
    assert TrainedModel(run).tokenizer.encode("ab") == list(b"ba")


def test_without_the_copy_the_original_is_used_only_while_it_is_unchanged(run, tmp_path):
    shutil.rmtree(run / "checkpoint/tokenizer")
    assert TrainedModel(run).tokenizer.encode("ab") == list(b"ab")
    swap_a_and_b(tmp_path / "mine")
    with pytest.raises(ConfigError, match="mine is no longer the tokenizer that the run was trained with"):
        TrainedModel(run)
