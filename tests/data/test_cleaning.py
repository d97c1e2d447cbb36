"""`where`, `dedup`, `data.decontaminate` and `fim_rate`, each against the plain way of doing it."""

import csv
import json
import random
import re
import unicodedata
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
import torch

from tests.data.corpora import EOS, all_tokens, byte_tokens, config_for, jsonl, loader_for, take, tokens_of, write
from tests.data.test_remote import REPOSITORY, hub  # noqa: F401
from torchtitan_like.config import to_toml
from torchtitan_like.data import load_tokenizer, open_validation_sets
from torchtitan_like.data.cleaning import duplicates
from torchtitan_like.data.encoding.bpe import train_bpe
from torchtitan_like.data.encoding.tokenizer import HuggingFaceTokenizer
from torchtitan_like.data.preparing import convert
from torchtitan_like.errors import ConfigError

RECORDS = [
    {"text": f"text {n}" * bool(n % 9), "score": n % 5, "lang": ["en", "de", "fr"][n % 3], "good": n % 4 == 0}
    for n in range(30)
]
CONDITIONS = {
    "good and score / 2 > 0.5": lambda r: r["good"] and r["score"] > 1,
    "score >= 3": lambda r: r["score"] >= 3,
    "score < 1.5 or lang in ['de'] and not text | length > 6": lambda r: (
        r["score"] < 1.5 or (r["lang"] == "de" and len(r["text"]) <= 6)
    ),
}
SKIPPING = {"data.on_error": "skip", "training.seq_len": 1}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def texts_of(tokens):
    return bytes(0 if token == EOS else token for token in tokens).decode().split("\0")[:-1]


@pytest.mark.parametrize("name", ["a.jsonl", "one_line.json", "a.csv", "a.parquet"])
def test_where_keeps_the_matching_records_and_another_condition_tokenises_nothing(tmp_path, monkeypatch, name):
    path = write(tmp_path / name, lines(RECORDS) if name == "a.jsonl" else json.dumps(RECORDS).encode())
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path)
    if name == "a.csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([RECORDS[0], *(record.values() for record in RECORDS)])
    for where, matches in CONDITIONS.items():
        assert tokens_of(tmp_path, path, where=where) == byte_tokens(
            r["text"] for r in RECORDS if r["text"] and matches(r)
        )
        monkeypatch.setattr(convert, "tokenise", None)


def test_where_streams_with_one_download_and_counts_the_records_that_lack_a_field(hub, tmp_path, capsys):  # noqa: F811
    hub.files = {
        "a.jsonl": lines(
            [{"text": "abc"[n % 3] * 9, "meta": {"score": n % 3 * 3} if n % 3 else None} for n in range(30)]
        )
    }
    config = config_for(tmp_path, [{"path": f"hf://{REPOSITORY}/a.jsonl", "where": "meta.score >= 4"}])
    assert {token for batch in take([loader_for(config)], 9) for row in batch["input"] for token in row} == {
        ord("c"),
        EOS,
    }
    assert hub.downloads == ["a.jsonl"]
    assert re.search(
        r"where dropped 20 of 30 documents, .*a.jsonl, line 1; 10 lack meta.score", capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("scor >= 3", "names 'scor', which no record"),
        ("lang is defined and not scor < 3", "names 'scor', which no record"),
        ("score != '3'", "compares 'score' with text"),
        ("score in ['1', '2']", "compares 'score' with text"),
        ("score >= 9", "0 tokens to train on.*where dropped 26 of 26"),
        ("lang >= 3", 'line 2: .*lang holds "de", not a number'),
        ("score", "gives 1, not true or false"),
        ("score != none", "is defined"),
        ("score = 3", "cannot be read"),
        ("text.upper() == 'A'", "may have only"),
        ("9 ** 9 ** 9 > 1", "may have only"),
        ("text.__class__ == 1", "which no record"),
        ("true %}{% include 'a.jsonl'", "more than one condition"),
    ],
)
def test_a_condition_that_is_wrong_or_would_run_code_is_refused(tmp_path, where, message):
    with pytest.raises(ConfigError, match=message):
        tokens_of(tmp_path, write(tmp_path / "a.jsonl", lines(RECORDS)), where=where)


@pytest.mark.parametrize("at_once", [7, 2**22])
def test_dedup_keeps_the_first_matching_copy_and_tells_texts_with_one_hash_apart(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr(duplicates, "DOCUMENTS_AT_ONCE", at_once)
    draw = random.Random(0)
    texts = ["plumless", "buckeroo", *(f"text {n}" for n in range(20))]  # The first two have the same CRC-32.
    records = [{"text": text, "good": draw.random() < 0.8} for text in draw.choices(texts, k=150)]
    for number in range(3):
        write(tmp_path / "data" / f"{number}.jsonl", lines(records[50 * number : 50 * number + 50]))
    expected = dict.fromkeys(record["text"] for record in records if record["good"])
    assert {"plumless", "buckeroo"} <= expected.keys()
    assert texts_of(tokens_of(tmp_path, tmp_path / "data", dedup=True, where="good")) == list(expected)


def contaminated(folder):
    """Returns the settings, the documents, and those that quote nothing."""
    draw = random.Random(1)

    def words(count):
        return " ".join(f"\u00e9{draw.randrange(10**4)}" for _ in range(count))

    licence, short, popular = words(20), words(9), words(15)
    validation = [f"{licence} {words(40)}", words(40)]
    questions = [
        {"question": text, "choices": ["yes", "no"], "answer": 0} for text in (short, popular, f"{licence} {words(5)}")
    ]
    clean = [f"{licence} {words(9)}" for _ in range(12)] + [
        " ".join(validation[1].split()[:12]),
        short.rpartition(" ")[0],
    ]
    quoting = [f"{words(5)} {popular}? Yes. {words(5)}" for _ in range(12)]
    quoting += [
        unicodedata.normalize("NFD", f"{words(3)}\n{short}"),
        f"{words(5)} " + ",\n".join(validation[1].upper().split()[9:22]),
        validation[0],
    ]
    documents = draw.sample(clean + quoting + [words(30) for _ in range(9)], 38)
    settings = {
        "validation.enable": True,
        "validation.dataset_path": str(write(folder / "val.jsonl", jsonl(validation))),
    }
    settings["validation.tasks"] = [{"path": str(write(folder / "task.jsonl", lines(questions)))}]
    write(folder / "a.jsonl", jsonl(documents))
    return settings, documents, [text for text in documents if text not in quoting]


def test_decontaminate_drops_quotes_but_not_boilerplate(tmp_path):
    settings, _, clean = contaminated(tmp_path)
    settings["data.decontaminate"] = True
    assert texts_of(tokens_of(tmp_path, tmp_path / "a.jsonl", settings)) == clean
    config = config_for(tmp_path, [{"path": tmp_path / "a.jsonl", "stream": True}], settings | {"data.shuffle": False})
    tokens = [token for batch in take([loader_for(config)], 20) for row in batch["input"] for token in row]
    assert tokens == byte_tokens(clean)[: len(tokens)]
    with pytest.raises(ConfigError, match="no text to look for"):
        tokens_of(tmp_path, tmp_path / "a.jsonl", {"data.decontaminate": True})


def test_decontaminate_looks_for_a_short_text_as_a_whole_unless_it_is_a_common_phrase(tmp_path):
    validation = ["Zugzwang", "Thank you.", "Nine words are fewer than a quote usually has", "..."]
    question = {"question": "Who wrote Hamlet?", "choices": ["Marlowe", "Shakespeare"], "answer": 1}
    quoting = ["a ZUGZWANG!", "So: nine words are fewer than a quote usually has.", "Q: Who wrote Hamlet? A: He did."]
    clean = [*(f"Thank you, number {n}." for n in range(11)), "Who wrote Faust?", "Nine words are fewer than a quote"]
    settings = {"data.decontaminate": True, "validation.enable": True}
    settings["validation.dataset_path"] = str(write(tmp_path / "val.jsonl", jsonl(validation)))
    settings["validation.tasks"] = [{"path": str(write(tmp_path / "task.jsonl", lines([question])))}]
    assert texts_of(tokens_of(tmp_path, write(tmp_path / "a.jsonl", jsonl(quoting + clean)), settings)) == clean


def test_where_compares_a_table_s_dates_times_and_decimals(tmp_path):
    days, east = [date(2024, 1, day) for day in (1, 2, 3)], timezone(timedelta(hours=2))
    columns = {"text": [*"ABCD"], "day": [*days, None], "at": [time(hour) for hour in (8, 9, 10, 11)]}
    columns["seen"] = [datetime(2024, 1, 2, hour, tzinfo=east) for hour in (1, 2, 3, 4)]
    columns["price"] = [Decimal(f"0.{tenth}") for tenth in (1, 2, 3, 4)]
    pyarrow.parquet.write_table(pyarrow.table(columns), path := tmp_path / "a.parquet")
    for where, kept in {
        "day >= '2024-01-02'": "BC",
        "'2024-01-01' < day <= '2024-01-02 12:00'": "B",
        "day in ['2024-01-01', '2024-01-03']": "AC",
        "day != '2024-01-02'": "ACD",
        "seen > '2024-01-02'": "CD",
        "seen == '2024-01-02T01:00+02:00'": "A",
        "seen >= day": "AB",
        "at < '09:30'": "AB",
        "price == 0.1 or price + 0.5 > 0.85": "AD",
    }.items():
        assert "".join(texts_of(tokens_of(tmp_path, path, where=where))) == kept, where
    for where in ("day > '2 Jan 2024'", "day == 2024"):
        with pytest.raises(ConfigError, match="is no date, such as '2024-01-31'"):
            tokens_of(tmp_path, path, where=where)


def test_decontaminate_protects_held_out_documents_and_the_harness_s_questions(tmp_path):
    def text(number):
        return " ".join(f"w{number}x{place}" for place in range(14))

    write(tmp_path / "q.jsonl", lines([{"q": text(0), "a": 1}]))
    task = {"task": "mine", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": str(tmp_path / "q.jsonl"), "cache_dir": str(tmp_path / "hf")}}
    task |= {"doc_to_text": "Q: {{q}}", "doc_to_choice": ["no", "yes"], "doc_to_target": "a"}
    write(tmp_path / "tasks" / "mine.yaml", json.dumps(task).encode())
    path = write(tmp_path / "a.jsonl", jsonl(f"{text(number)} {end}" for number in range(20) for end in "ab"))
    settings = {
        "validation.fraction": 0.2,
        "validation.tasks": [{"name": "mine", "include_path": str(tmp_path / "tasks")}],
    }
    config = config_for(tmp_path, path, settings | {"data.decontaminate": True})
    held = {
        each[:-2] for each in texts_of(all_tokens(open_validation_sets(config, load_tokenizer("bytes"))[0].samples))
    }
    trained = {each[:-2] for each in texts_of(tokens_of(tmp_path, path, settings | {"data.decontaminate": True}))}
    assert held and trained == set(map(text, range(1, 20))) - held


def test_prepare_reports_what_cleaning_would_drop_and_a_resume_refuses_another_cleaning(tmp_path, cli):
    settings, documents, _ = contaminated(tmp_path)
    write(tmp_path / "a.jsonl", jsonl([*documents, "twice", "twice"]))
    config = config_for(tmp_path, tmp_path / "a.jsonl", settings)
    said = cli("prepare", write(tmp_path / "run.toml", to_toml(config).encode()))[2]
    assert re.search(r"dedup = true would drop 1 of 40 documents, .* line 40, which is a copy of .* line 39", said)
    assert "data.decontaminate = true would drop 14 of 40 documents" in said  # The exact copy is left out anyway.
    take([loader := loader_for(config)], 1)
    with pytest.raises(ConfigError, match="dedup of a was None and is now True"):
        other = config_for(tmp_path, [{"path": tmp_path / "a.jsonl", "dedup": True}], settings)
        loader_for(other).load_state_dict(loader.state_dict())


def test_fim_rearranges_its_share_of_the_documents_and_loses_nothing(tmp_path):
    texts = [f"def é{number}(): return {number}" for number in range(200)] + [f"{n} long " * 10_000 for n in range(3)]
    path = write(tmp_path / "a.jsonl", jsonl(texts))
    with pytest.raises(ConfigError, match="has no tokens such as"):
        tokens_of(tmp_path, path, fim_rate=0.5)
    specials = ["<|endoftext|>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>"]
    tokenizer = HuggingFaceTokenizer(train_bpe(texts[:9], 280, specials), {"eos_token": specials[0]})
    tokenizer.save(tmp_path / "tokenizer")
    for rate, least, most in ((0.3, 40, 80), (1.0, 203, 203)):
        config = config_for(
            tmp_path, [{"path": path, "fim_rate": rate}], {"model.tokenizer": str(tmp_path / "tokenizer")}
        )
        stream = loader_for(config).corpus.opened[0].stream
        decoded = tokenizer.decode(stream.read(0, stream.tokens)).split("<|endoftext|>")[:-1]
        form = re.compile("<fim_prefix>(.*)<fim_suffix>(.*)<fim_middle>(.*)")
        assert [form.sub(r"\1\3\2", text) for text in decoded] == texts
        assert least <= sum(bool(form.fullmatch(text)) for text in decoded) <= most


def test_a_spec_transforms_the_documents_of_one_source(tmp_path):
    sources = [{"path": write(tmp_path / f"{name}.jsonl", jsonl([name] * 40))} for name in ("abc", "xyz")]
    config = config_for(tmp_path, sources, {"data.document_masking": True})

    def backwards(ids, generator):
        return torch.cat([ids[ids != EOS].flip(0), ids[ids == EOS]])

    batch = take([loader_for(config, document_transforms={"xyz": backwards})], 1)[0]
    assert {texts_of(row)[0] for row in batch["input"]} == {"abc", "zyx"}
    assert all(row == [0, 1, 2, 3] * 4 for row in batch["positions"])
    with pytest.raises(ConfigError, match="the sources are abc, xyz"):
        loader_for(config, document_transforms={"code": backwards})


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("a == b", "A"),
        ("a != b", "BC"),
        ("a | length < 5", "AB"),
        ("a | wordcount < 5", "AB"),
        ("a | lower | trim < 'z'", "AB"),
        ("a in 'xyz'", "AB"),
        ("a not in 'xyz'", "C"),
        ("b in [a]", "A"),
        ("'x' in a", "AB"),
    ],
)
def test_a_missing_field_equals_nothing_and_has_no_size(tmp_path, where, kept):
    path = write(
        tmp_path / "a.jsonl", lines([{"text": "A", "a": "x", "b": "x"}, {"text": "B", "a": "x"}, {"text": "C"}])
    )
    assert "".join(texts_of(tokens_of(tmp_path, path, where=where))) == kept


def test_a_record_that_the_condition_fails_on_is_skipped_only_if_asked(tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", lines({"text": f"{n}", "score": n} for n in (1, "n/a", 0, 2)))
    loader = loader_for(config_for(tmp_path, [{"path": path, "where": "1 / score > 0"}], SKIPPING))
    assert texts_of(all_tokens(loader.corpus.opened[0].training)) == ["1", "2"]
    assert re.search(r"it fails on 2, the first at .*a.jsonl, line 2", capsys.readouterr().err)
    with pytest.raises(ConfigError, match=r"line 2: .* not a number.*on_error"):
        tokens_of(tmp_path, path, where="1 / score > 0")
