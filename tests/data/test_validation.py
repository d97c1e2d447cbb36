import math

import pytest
import torch
import torch.nn.functional as F

from tests.data.corpora import EOS, all_tokens, byte_tokens, config_for, jsonl, loader_for, write
from tests.data.test_token_files import bare
from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer
from torchtitan_like.data import build_tokenizer, open_validation_sets
from torchtitan_like.data.corpus import Corpus
from torchtitan_like.errors import ConfigError

TEXTS = [f"document {number}" for number in range(1000)]


def split(folder, path, overrides):
    """The tokens that training and validation get."""
    config = config_for(folder, path, {"training.seq_len": 1, **overrides})
    (opened,) = Corpus(config, build_tokenizer(config)).opened
    return all_tokens(opened.training), all_tokens(opened.validation)


def documents(tokens):
    return bytes(0 if token == EOS else token for token in tokens).decode().split("\0")[:-1]


def labels_of(validation_set, ranks):
    by_rank = [[share for share, _ in validation_set.shares(ranks, rank)] for rank in range(ranks)]
    labels = torch.cat([labels for shares in zip(*by_rank, strict=True) for _, labels in shares])
    return labels[labels != -100].tolist()


def test_a_fraction_holds_out_whole_documents_by_their_text_alone(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(TEXTS))
    trained, held = map(documents, split(tmp_path, path, {"validation.fraction": 0.1}))
    assert sorted(trained + held) == sorted(TEXTS) and 70 < len(held) < 130
    for number, part in enumerate([TEXTS[:400][::-1], TEXTS[400:], held]):  # Elsewhere, reordered, and repeated.
        write(tmp_path / "again" / f"{number}.jsonl", jsonl(part))
    _, again = split(tmp_path, tmp_path / "again", {"validation.fraction": 0.1, "training.seed": 5})
    assert sorted(documents(again)) == sorted(held * 2)


def test_a_few_documents_still_give_one_to_validation(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(TEXTS[:30]))
    trained, held = map(documents, split(tmp_path, path, {"validation.fraction": 1e-6}))
    assert len(held) == 1 and sorted(trained + held) == sorted(TEXTS[:30])


def test_one_big_text_holds_out_its_end_and_says_so(tmp_path, capsys):
    text = "\n".join(TEXTS * 3) + "\n"
    path, tokens = write(tmp_path / "a.txt", text.encode()), byte_tokens([text])
    trained, held = split(tmp_path, path, {"validation.enable": True})
    assert trained + held == tokens and len(held) == len(tokens) // 100
    loader_for(config_for(tmp_path, path, {"validation.enable": True}))
    assert "validation holds out its end" in capsys.readouterr().err


def test_tokens_of_another_tokenizer_are_not_split_at_this_ones_eos(tmp_path):
    tokens = [token for number in range(1000, 2000) for token in (number, 7, EOS)]
    path = write(tmp_path / "a.bin", bare(tokens))
    assert split(tmp_path, path, {"validation.fraction": 0.1, "model.args.vocab_size": 2000})[1] == tokens[-300:]


def test_a_missing_validation_set_is_refused_before_anything_is_prepared(tmp_path):
    settings = {"validation.enable": True, "validation.dataset_path": "missing.jsonl"}
    with pytest.raises(ConfigError, match="missing.jsonl matches no file"):
        loader_for(config_for(tmp_path, write(tmp_path / "a.jsonl", jsonl(TEXTS)), settings))
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("format", "name", "data"),
    [
        ("uint32", "b.bin", bare(byte_tokens(["one", "two"]), "<u4")),
        ("uint32", "b.jsonl", jsonl(["one", "two"])),
        ("lines", "b.txt", b"one\ntwo\n"),
        ("lines", "b.jsonl", jsonl(["one", "two"])),
    ],
)
def test_a_validation_path_takes_the_training_format_where_its_name_allows(tmp_path, format, name, data):
    config = config_for(tmp_path, [{"path": "a", "format": format}])
    (held,) = open_validation_sets(config, build_tokenizer(config), str(write(tmp_path / name, data)))
    assert all_tokens(held.samples) == byte_tokens(["one", "two"])


@pytest.mark.parametrize("ranks", [1, 3, 5])
def test_every_label_counts_once_on_any_number_of_ranks(tmp_path, ranks):
    config, path = tiny_config(tmp_path), write(tmp_path / "held.jsonl", jsonl(TEXTS[:13]))
    (validation_set,) = open_validation_sets(config, build_tokenizer(config), str(path))
    assert labels_of(validation_set, ranks) == byte_tokens(TEXTS[:13])[1:]


def test_steps_limits_the_sets_together_and_leaves_none_out(tmp_path):
    paths = [write(tmp_path / f"{size}.jsonl", jsonl(TEXTS[:size])) for size in (500, 2, 900)]
    sources = [{"path": str(path)} for path in paths]
    config = tiny_config(tmp_path, {"validation.sources": sources, "validation.steps": 3})
    sets = open_validation_sets(config, build_tokenizer(config))
    assert [len(labels_of(each, 1)) for each in sets] == [5 * 16, 21, 5 * 16]
    assert labels_of(sets[0], 3) == labels_of(sets[0], 1)


def test_a_run_without_held_out_data_says_what_to_set(tmp_path):
    config = tiny_config(tmp_path)
    with pytest.raises(ConfigError, match="set validation.dataset_path"):
        open_validation_sets(config, build_tokenizer(config))


def test_a_run_reports_the_loss_and_bits_per_byte_of_plain_pytorch_for_each_source(tmp_path):
    sets = {"english": TEXTS[:13], "french": ["d\u00e9j\u00e0 vu"] * 3}
    sources = [{"path": str(write(tmp_path / f"{name}.jsonl", jsonl(texts)))} for name, texts in sets.items()]
    config = tiny_config(tmp_path, {"validation.enable": True, "validation.sources": sources, "validation.freq": 2})
    trainer = Trainer(config)
    trainer.train()
    (model,), sums = trainer.model_parts, {}
    for name, texts in sets.items():
        tokens = torch.tensor(byte_tokens(texts))
        pairs = zip(tokens[:-1].split(16), tokens[1:].split(16), strict=True)
        loss = sum(F.cross_entropy(model(inputs[None])[0], labels, reduction="sum").item() for inputs, labels in pairs)
        sums[f"/{name}"] = (loss, len(tokens) - 1, len("".join(texts).encode()) - 1)
    sums[""] = tuple(map(sum, zip(*sums.values(), strict=True)))
    for suffix, (loss, tokens, size) in sums.items():
        assert logged(config, f"val_loss{suffix}")[-1] == pytest.approx(loss / tokens, rel=1e-5)
        assert logged(config, f"val_bits_per_byte{suffix}")[-1] == pytest.approx(loss / size / math.log(2), rel=1e-5)
    assert len(logged(config, "val_loss")) == 2  # At step 2, and at the last.


def test_each_packed_document_gets_the_logits_that_it_gets_alone(tmp_path):
    trainer = Trainer(tiny_config(tmp_path, {"data.document_masking": True, "training.seq_len": 96}))
    trainer.close()
    (model,), (inputs, _) = trainer.model_parts, next(iter(trainer.dataloader))
    tokens = inputs.pop("input")
    for row, logits in zip(tokens, model(tokens, **inputs), strict=True):
        ends = ((row == EOS).nonzero()[:, 0] + 1).tolist()
        alone = [model(document[None])[0] for document in row.tensor_split(ends) if len(document)]
        assert len(alone) > 1
        torch.testing.assert_close(logits, torch.cat(alone), rtol=1e-5, atol=1e-6)
