"""What the start of a run says about text that would otherwise be trained on in silence."""

import pytest

from tests.data.corpora import batches_of, byte_tokens, config_for, jsonl, loader_for, tokens_of, write
from tests.data.test_token_files import bare
from torchtitan_like.errors import ConfigError

STORIES = b"\nOne.\n<|endoftext|>Two.\n<|endoftext|>\n"


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        (
            "a.txt",
            STORIES,
            "1 document with a special token's spelling (<|endoftext|>) that is read as text, the first at {}, line 3",
        ),
        ("a.jsonl", jsonl(["fine", "<|endoftext|>", "a <|endoftext|>"]), "2 documents with a special token's spelling"),
        (
            "a.txt",
            b"a line\n" * 9,
            '1 of its files is one document, the first {} (64 tokens); in [[data.sources]], format = "',
        ),
        ("a.txt", jsonl(["a record"] * 3), "1 document read as plain text, though starting like JSON"),
        ("a.bin", bare(range(44)), "no id 256 divides its files"),
        ("a.jsonl", b'{"text": "some words and more", "messages": []}', "'text' is read, and not 'messages' beside it"),
        (
            "a.jsonl",
            b'{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}',
            "1 document whose last answer ends with no stop token",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_surprise_is_reported_at_every_start(tmp_path, capsys, name, data, said):
    config = config_for(tmp_path, write(tmp_path / name, data))
    for _ in ("from the file", "from the cache"):
        loader_for(config)
        assert said.format(tmp_path / name) in capsys.readouterr().err


def test_clean_data_gets_no_remark(tmp_path, capsys):
    loader_for(config_for(tmp_path, write(tmp_path / "a.jsonl", jsonl(["a < b | c"] * 9))))
    assert len(capsys.readouterr().err.splitlines()) == 3  # "preparing", and the table.


def test_with_the_setting_an_eos_in_a_text_file_ends_a_document(tmp_path, capsys):
    path, on = write(tmp_path / "a.txt", STORIES), {"data.parse_special_tokens": True}
    assert tokens_of(tmp_path, path, on) == byte_tokens(["One.\n", "Two.\n"]) != tokens_of(tmp_path, path)
    assert tokens_of(tmp_path, path, on, parse_special_tokens=False) == tokens_of(tmp_path, path)
    loader = loader_for(config_for(tmp_path, path, on | {"training.seq_len": 11}))
    assert [origin[::2] for origin in loader.corpus.opened[0].training.origins(0)] == [(0, 2), (6, 3)]
    assert "spelling" not in capsys.readouterr().err
    pair = write(tmp_path / "a.jsonl", b'{"prompt": "Q", "completion": "A<|endoftext|>"}')
    assert batches_of(config_for(tmp_path, pair, on), 1)[0]["labels"][0][:3] == [ord("A"), 256, -100]


def test_sources_without_weights_are_not_told_to_raise_one(tmp_path, monkeypatch):
    monkeypatch.setattr("torchtitan_like.data.ordering.plan.SMALLEST_SHARE", 0.1)
    paths = [write(tmp_path / f"{size}.txt", b"x" * size) for size in (20, 999)]
    with pytest.raises(ConfigError, match="mix by their sizes, so give each of data.sources a weight"):
        loader_for(config_for(tmp_path, [{"path": path} for path in paths]))
