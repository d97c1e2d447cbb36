import json
from dataclasses import replace

import pytest
import torch

from tests.data.corpora import batches_of, jsonl, write
from tests.tiny import tiny_config, tiny_file, write_corpus
from torchtitan_like import get_train_spec, train_spec
from torchtitan_like.data import load_tokenizer


def test_peek_shows_the_batch_that_the_run_takes_and_each_documents_line(cli, tmp_path):
    settings = {"data.skip_steps": [2], "data.document_masking": True, "validation.fraction": 0.2}
    status, out, _ = cli("peek", tiny_file(tmp_path, settings), "--step", 7, "--json")
    found, batch = json.loads(out), batches_of(tiny_config(tmp_path, settings), 7, ranks=3)[-1]
    assert (status, found["inputs"], found["labels"], found["batch"]) == (0, batch["input"], batch["labels"], 8)
    lines = (tmp_path / "corpus.jsonl").read_text().splitlines()
    for sample, ids in zip(found["samples"], found["document_ids"], strict=True):
        assert len(sample["documents"]) == ids[-1] + 1
        for document in sample["documents"]:
            assert document["text"].strip("\ufffd") in json.loads(lines[document["line"] - 1])["text"] + "<|endoftext|>"
    assert not (tmp_path / "run").exists()


def test_peek_prints_text_that_cannot_steer_the_terminal(cli, tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(["red \x1b[31m \x9b \u00e9"] * 9))
    status, out, _ = cli("peek", tiny_file(tmp_path), "--training.dataset_path", path, "--data.no-shuffle")
    assert status == 0 and f'{path}:1\n    "red \\u001b[31m \\x9b \u00e9" <|endoftext|>' in out


def test_peek_tells_tokens_from_their_spellings_and_answers_from_context(cli, tmp_path):
    path = write(tmp_path / "a.jsonl", b'{"prompt": "Q:", "completion": "<|endoftext|>"}')
    out = cli("peek", tiny_file(tmp_path), "--training.dataset_path", path)[1]
    assert f'{path}:1\n    context: "Q:"\n    trained: "<|endoftext|>" <|endoftext|>\n' in out


def test_peek_does_not_show_padding_as_part_of_a_chat(cli, tmp_path):
    path = write(tmp_path / "a.jsonl", b'{"prompt": "1 + 1 =", "completion": " 2"}')
    found = json.loads(cli("peek", tiny_file(tmp_path), "--training.dataset_path", path, "--json")[1])
    assert found["samples"][0]["documents"][0]["text"] == "1 + 1 = 2"


def test_peek_reads_a_specs_own_loader(cli, tmp_path, monkeypatch):
    def own_loader(**_):
        return (({"input": torch.full((2, 3), 96 + n)}, torch.zeros(2, 3)) for n in range(1, 9))

    monkeypatch.setitem(
        train_spec._registered, "own", replace(get_train_spec("llama3"), build_dataloader_fn=own_loader)
    )
    status, out, _ = cli("peek", tiny_file(tmp_path), "--model.name", "own", "--step", 2)
    assert status == 0 and out.count('"ccc"') == out.count('"ddd"') == 2


def test_peek_decodes_around_a_transforms_negative_ids(cli, tmp_path, monkeypatch):
    def own_loader(**_):
        return iter([({"input": torch.tensor([[97, -1, 98]] * 4)}, torch.zeros(4, 3))])

    monkeypatch.setitem(
        train_spec._registered, "own", replace(get_train_spec("llama3"), build_dataloader_fn=own_loader)
    )
    load_tokenizer("bytes").save(tmp_path / "saved")  # As a tokenizer.json, whose library refuses negative ids.
    status, out, _ = cli("peek", tiny_file(tmp_path), "--model.name", "own", "--model.tokenizer", tmp_path / "saved")
    assert status == 0 and out.count('"ab"') == 4


def test_prepare_leaves_nothing_for_the_run_to_do(cli, tmp_path):
    held = write_corpus(tmp_path / "held.jsonl", seed=1)
    config = tiny_file(tmp_path, {"validation.enable": True, "validation.dataset_path": str(held)})
    status, out, err = cli("prepare", config)
    assert status == 0 and "corpus: 1,941 tokens" in out and "held (validation)" in out and err.count("preparing") == 2
    status, _, err = cli("train", config)
    assert status == 0 and "preparing" not in err


def test_tokenizer_train_writes_a_tokenizer_that_a_run_uses(cli, tmp_path):
    corpus, out = write_corpus(tmp_path / "corpus.jsonl"), tmp_path / "my tokenizer"
    arguments = ["tokenizer", "train", corpus, "--out", out, "--vocab-size", 280, "--special-token", "<|user|>"]
    assert cli(*arguments)[0] == 0
    tokenizer = load_tokenizer(out)
    assert tokenizer.vocab_size == 280 and tokenizer.decode([278, 279]) == "<|endoftext|><|user|>"
    assert len(tokenizer.encode(" the")) == 1 and tokenizer.decode(tokenizer.encode("\u4e2d")) == "\u4e2d"
    found = json.loads(cli("peek", tiny_file(tmp_path), "--model.tokenizer", out, "--json")[1])
    assert any(tokenizer.eos_id in row for row in found["inputs"])
    status, _, err = cli(*arguments)
    assert status == 2 and "already has a tokenizer" in err


def test_tokenizer_train_takes_the_sources_of_a_config_each_by_its_own_fields(cli, tmp_path):
    records = {"a": {"body": "aaaa"}, "b": {"instruction": "bbbb", "output": "cccc"}, "never": {"text": "dddd"}}
    paths = [str(write(tmp_path / f"{name}.jsonl", json.dumps(record).encode())) for name, record in records.items()]
    sources = [{"path": path, "weight": weight} for path, weight in zip(paths, (1, 1, 0), strict=True)]
    config = tiny_file(tmp_path, {"training.dataset_path": None, "data.sources": sources})
    assert cli("tokenizer", "train", config, "--out", tmp_path / "out", "--data.sources.0.text_field", "body")[0] == 0
    assert [len(load_tokenizer(tmp_path / "out").encode(letter * 4)) for letter in "abcd"] == [1, 1, 1, 4]


@pytest.mark.parametrize(
    ("data", "more", "message"),
    [(b"{", [], "line 1: broken JSON"), (b"", [], "holds no text"), (b"", ["--vocab-size", 9], "between 257")],
)
def test_tokenizer_train_refuses_bad_input(cli, tmp_path, data, more, message):
    status, _, err = cli("tokenizer", "train", write(tmp_path / "a.jsonl", data), "--out", tmp_path / "out", *more)
    assert status == 2 and message in err and not (tmp_path / "out" / "tokenizer.json").exists()
