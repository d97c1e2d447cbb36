"""Each way to write a pair gives the same sample, and a bad pair is named by its line."""

import pytest

from tests.preferences.pairs import pairs_config
from torchtitan_like import ConfigError, Trainer

ASKED = [{"role": "user", "content": "Hi?"}]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("yes", "no"))
CHATS = {
    "explicit": {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
    "implicit": {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    "ultrafeedback": {"prompt": "Hi?", "messages": ASKED + GOOD, "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    "alpaca": {"instruction": "Hi?", "input": "", "Chosen": "yes", "Rejected": "no", "score_chosen": 8},
    "history": {"history": [["A?", "B."]], "instruction": "Hi?", "chosen": "yes", "rejected": "no"},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Hi?"}],
        "chosen": {"from": "gpt", "value": "yes"},
        "rejected": {"from": "gpt", "value": "no"},
    },
}
TEXT = {"prompt": "Sky is", "chosen": " blue", "rejected": " red"}
ONE_ROW = {"training.seq_len": 96, "training.global_batch_size": 1, "training.local_batch_size": 1}


def sides(folder, records, more=None):
    """Of the first sample: each document's text, and the part of it that counts."""
    trainer = Trainer(pairs_config(folder, ONE_ROW | {"data.shuffle": False} | (more or {}), records=records))
    inputs, labels = next(trainer.batches())
    trainer.close()
    found = []
    for side in (0, 1):
        is_own = inputs["document_ids"] == side
        text = trainer.tokenizer.decode([id for id in inputs["input"][is_own].tolist() if id])
        found.append((text, bytes(id for id in labels[is_own].tolist() if 0 <= id < 256).decode()))
    return found


@pytest.mark.parametrize("form", CHATS)
def test_every_form_of_a_chat_has_the_prompt_twice_and_counts_only_the_answers(tmp_path, form):
    (chosen, counted), (rejected, other) = sides(tmp_path, [CHATS[form]], {"training.seq_len": 160})
    assert (counted.strip(), other.strip()) == ("yes", "no")
    assert chosen.count("Hi?") == rejected.count("Hi?") == 1
    assert chosen.partition("yes")[0] == rejected.partition("no")[0]


@pytest.mark.parametrize("record", [TEXT, {"chosen": "Sky is blue", "rejected": "Sky is red"}])
def test_text_has_an_explicit_or_an_implicit_prompt(tmp_path, record):
    assert [counted for _, counted in sides(tmp_path, [record])] == [" blue", " red"]


def test_fields_name_the_sides(tmp_path):
    source = {"path": str(tmp_path / "pairs.jsonl"), "fields": {"prompt": "q", "chosen": "b", "rejected": "a"}}
    more = {"training.dataset_path": None, "data.sources": [source]}
    assert [counted for _, counted in sides(tmp_path, [{"q": "1+1=", "a": "3", "b": "2"}], more)] == ["2", "3"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (TEXT | {"rejected": " blue"}, "are equal"),
        (TEXT | {"rejected": None}, "'rejected' is missing"),
        (TEXT | {"chosen": " "}, "'chosen' has no answer"),
        (TEXT | {"chosen": GOOD}, "both be text"),
        ({"chosen": "a", "rejected": "b"}, "no 'prompt'"),
        ({"chosen": ASKED + GOOD, "rejected": ASKED}, "answer"),
        (TEXT | {"chosen": "x" * 90}, "seq_len = 1.. would hold"),
    ],
)
def test_a_bad_pair_stops_the_run_unless_it_is_to_be_skipped(tmp_path, record, message):
    records = [TEXT] * 19 + [record]
    with pytest.raises(ConfigError, match=f"line 20.*{message}"):
        sides(tmp_path, records)
    skipping = {"data.on_error": "skip", "job.dump_folder": str(tmp_path / "skipping")}
    assert [counted for _, counted in sides(tmp_path, records[::-1], skipping)] == [" blue", " red"]
