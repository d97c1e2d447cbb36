"""Training never takes what validation reads, and a run that has begun keeps its batches."""

import json

import pytest

from tests.data.corpora import all_tokens, byte_tokens, config_for, jsonl, loader_for, take, tokens_of, write
from tests.data.test_streaming import resumed
from tests.data.test_token_files import bare
from tests.data.test_validation import TEXTS, documents
from tests.tiny import tiny_file
from torchtitan_like.data import build_tokenizer, open_validation_sets
from torchtitan_like.data.encoding.bpe import train_bpe
from torchtitan_like.data.encoding.tokenizer import HuggingFaceTokenizer
from torchtitan_like.errors import ConfigError


def validating(path, **source):
    return {"validation.enable": True, "validation.sources": [{"path": str(path), **source}]}


@pytest.mark.parametrize("pattern", ["", "*.jsonl"])
def test_a_validation_file_inside_a_folder_or_a_glob_is_left_out(tmp_path, pattern):
    write(tmp_path / "data" / "a.jsonl", jsonl(TEXTS[:9]))
    held = write(tmp_path / "data" / "b.jsonl", jsonl(TEXTS[9:20]))
    assert tokens_of(tmp_path, tmp_path / "data" / pattern, validating(held)) == byte_tokens(TEXTS[:9])


def test_a_validation_file_is_left_out_even_if_training_cuts_it_into_other_documents(tmp_path):
    write(tmp_path / "data" / "a.txt", b"one\ntwo\n")
    held = write(tmp_path / "data" / "b.txt", b"three\nfour\n")
    assert tokens_of(tmp_path, tmp_path / "data", validating(held, format="lines")) == byte_tokens(["one\ntwo\n"])


def test_a_task_s_file_and_a_set_that_only_eval_will_read_are_left_out(tmp_path):
    write(tmp_path / "data" / "a.jsonl", jsonl(TEXTS[:9]))
    held = write(tmp_path / "data" / "b.jsonl", jsonl(TEXTS[9:20]))
    for settings in ({"validation.tasks": [{"path": str(held)}]}, {"validation.dataset_path": str(held)}):
        assert tokens_of(tmp_path, tmp_path / "data", settings) == byte_tokens(TEXTS[:9])


def test_a_copy_is_left_out_even_if_it_is_rearranged(tmp_path):
    specials = ["<|endoftext|>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>"]
    HuggingFaceTokenizer(train_bpe(TEXTS[:9], 270, specials), {"eos_token": specials[0]}).save(tmp_path / "own")
    own, held = {"model.tokenizer": str(tmp_path / "own")}, write(tmp_path / "held.jsonl", jsonl(TEXTS[9:15]))
    expected = tokens_of(tmp_path, write(tmp_path / "clean.jsonl", jsonl(TEXTS[:9])), own, fim_rate=1.0)
    path = write(tmp_path / "a.jsonl", jsonl(TEXTS[:15]))
    assert tokens_of(tmp_path, path, own | validating(held), fim_rate=1.0) == expected


def saved_as(path, texts):
    return write(path, jsonl(texts) if path.suffix == ".jsonl" else bare(byte_tokens(texts)))


@pytest.mark.parametrize("training", ["a.jsonl", "a.bin"])
@pytest.mark.parametrize("validation", ["b.jsonl", "b.bin"])
def test_copies_of_validation_documents_are_left_out_as_text_or_as_tokens(tmp_path, capsys, training, validation):
    ours, same_hash = "plumless", "buckeroo"  # These two have one CRC-32.
    path = saved_as(tmp_path / training, ["one", "two", ours, "three", "two"])
    settings = validating(saved_as(tmp_path / validation, ["four", same_hash, "three", "two"]))
    assert tokens_of(tmp_path, path, settings) == byte_tokens(["one", ours])
    loader_for(config_for(tmp_path, path, settings | {"training.seq_len": 4}))
    assert f"leaving out 14 tokens that validation reads too, the first at {path}, line 2" in capsys.readouterr().err


def test_one_file_may_hold_both_splits_and_its_examples_stay_whole(tmp_path):
    rows = [("a", "train"), ("b", "train"), ("b", "val"), ("c", "val"), ("d", "train")]
    records = [json.dumps({"prompt": "?", "completion": text, "split": split}) for text, split in rows]
    path = write(tmp_path / "a.jsonl", "\n".join(records).encode())
    config = config_for(
        tmp_path, [{"path": path, "where": "split == 'train'"}], validating(path, where="split == 'val'")
    )
    assert {chr(row[0]) for batch in take([loader_for(config)], 3) for row in batch["labels"]} == {"a", "d"}


def test_no_source_trains_on_a_copy_of_what_any_holds_out(tmp_path):
    few = write(tmp_path / "few" / "a.jsonl", jsonl(TEXTS[:30]))
    write(tmp_path / "few" / "b.jsonl", jsonl(TEXTS[:31]))  # Each source holds out only the one that hashes lowest.
    for sources in ([few.parent], [few, write(tmp_path / "all.jsonl", jsonl(TEXTS))]):
        config = config_for(
            tmp_path, [{"path": p} for p in sources], {"validation.fraction": 1e-6, "training.seq_len": 1}
        )
        held = {
            text
            for each in open_validation_sets(config, build_tokenizer(config))
            for text in documents(all_tokens(each.samples))
        }
        trained = {text for each in loader_for(config).corpus.opened for text in documents(all_tokens(each.training))}
        assert len(held) == len(sources) and held.isdisjoint(trained) and len(held | trained) in (31, 1000)


def test_naming_one_file_for_both_gives_the_training_loss_and_a_folder_without_splits_is_refused(tmp_path, capsys):
    path = write(tmp_path / "data" / "a.jsonl", jsonl(TEXTS[:9]))
    loader_for(config_for(tmp_path, path, validating(path)))
    assert "val_loss is a training loss" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="validation reads all of data"):
        loader_for(config_for(tmp_path, path.parent, validating(path.parent)))


@pytest.mark.parametrize(("before", "after"), [(None, 0), (0, None), (0, 1)])
def test_a_resume_keeps_its_batches_whatever_it_validates_on(tmp_path, capsys, before, after):
    path = write(tmp_path / "a.jsonl", jsonl(TEXTS[:40]))
    sets = {n: validating(write(tmp_path / f"held-{n}.jsonl", jsonl(TEXTS[n:20:2]))) for n in range(2)}
    take([loader := loader_for(config_for(tmp_path, path, sets.get(before)))], 2)
    state, expected = loader.state_dict(), take([loader], 9)
    assert take([resumed(config_for(tmp_path, path, sets.get(after)), state)], 9) == expected
    assert ("the run has been training on" in capsys.readouterr().err) == (after is not None)
    (unprepared := loader_for(config_for(tmp_path, path, sets.get(after)))).load_state_dict(state)
    assert take([unprepared], 9) == expected


def test_eval_says_which_text_the_run_has_trained_on(tmp_path, cli):
    path, held = write(tmp_path / "a.jsonl", jsonl(TEXTS[:40])), write(tmp_path / "b.jsonl", jsonl(TEXTS[:9]))
    settings = {"training.dataset_path": str(path), "training.steps": 1, "checkpoint.enable": True}
    assert cli("train", tiny_file(tmp_path, settings | validating(held)))[0] == 0
    status, _, err = cli("eval", tmp_path / "run", "--data", write(tmp_path / "c.jsonl", jsonl(TEXTS[5:10])))
    assert status == 0 and f"has 11 tokens that validation reads too, the first at {path}, line 10" in err
