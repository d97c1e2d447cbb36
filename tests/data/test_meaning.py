"""What a file's author meant is read, or the run is refused with advice that works when it is followed."""

import datetime
import gzip
import io
import json
import re
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tomli

from tests.data.corpora import byte_tokens, config_for, tokens_of, write
from tests.data.test_chat import chat, examples_of, write_chats
from tests.data.test_forms import BODY, EOS, NO_THOUGHTS, SHAPES, TEMPLATE, answering
from torchtitan_like.checkpoint.stored_run import StoredRun
from torchtitan_like.config.data import Task
from torchtitan_like.data import build_tokenizer, load_tokenizer
from torchtitan_like.data.corpus import Corpus
from torchtitan_like.data.encoding.chat import ChatEncoder
from torchtitan_like.data.reading import readers
from torchtitan_like.data.reading.questions import read_questions
from torchtitan_like.data.reading.unpacking import RecordFaults
from torchtitan_like.errors import ConfigError


def advice(action):
    """Each setting that the refusal spells out, as a table."""
    with pytest.raises(ConfigError) as refusal:
        action()
    settings = re.findall(r"""[\w.]+ = (?:\{.*?\}|\[.*?\]|"[^"]*"|true|false|\d+(?:\.\d+)?)""", str(refusal.value))
    found = [{setting.partition(" ")[0]: tomli.loads("x" + setting[setting.index(" ") :])["x"]} for setting in settings]
    return [each for each in found if "data.on_error" not in each]


def corpus_of(folder, source, settings=None, **record):
    config = config_for(folder, [source], {"training.seq_len": 1, **(settings or {})})
    config.attach(stored_run=StoredRun().with_record(**record))
    return Corpus(config, build_tokenizer(config))


@pytest.mark.parametrize(
    ("record", "turn"),
    [
        ({"question": "Why?", "context": "C", "response": "A"}, "Why?\nC"),
        ({"instruction": "Q", "passage": "Tom", "output": "A"}, "Q\nTom"),
        ({"instruction": "Q", "Evidence": "Tom has a cat.", "output": "A"}, "Q\nTom has a cat."),
    ],
)
def test_an_unread_part_of_a_question_is_refused_and_either_advice_works(tmp_path, record, turn):
    path = write_chats(tmp_path / "a.jsonl", [record | {"id": "a-1", "category": "open qa"}])
    read, dropped = (
        bytes(examples_of(tmp_path, path, **fix)[0][0][:-1]) for fix in advice(lambda: examples_of(tmp_path, path))
    )
    assert read.decode() == f"User:\n{turn}\n\nAssistant:\nA" and len(dropped) < len(read)


@pytest.mark.parametrize(
    ("record", "body", "name"),
    [
        (answering("<think>R</think>A"), NO_THOUGHTS, "reasoning"),
        (chat("Q", "A", system="S"), "{{ m.content if m.role != 'system' }}" + EOS, "system"),
        (answering() | {"chat_template_kwargs": {"x": 1}}, BODY, "x"),
        (answering(passage="Tom"), BODY, "passage"),
        (answering() | {"prompt": "other"}, BODY, "prompt"),
        (answering() | {"output": "B"}, BODY, "output"),
        ({"prompt": "Q", "completion": "A", "choices": ["x", "y"]}, BODY, "choices"),
    ],
)
def test_what_would_not_reach_the_model_is_refused_until_it_may_be_dropped(tmp_path, record, body, name):
    template = write(tmp_path / "a.jinja", TEMPLATE.replace("BODY", body).encode())
    path, settings = write_chats(tmp_path / "a.jsonl", [record]), {"data.chat_template": str(template)}
    assert advice(lambda: examples_of(tmp_path, path, settings)) == [{"may_drop": [name]}]
    assert len(examples_of(tmp_path, path, settings, may_drop=[name])) == 1


def test_a_run_that_would_lose_many_examples_stops_and_names_a_length(tmp_path):
    path = write_chats(tmp_path / "a.jsonl", [chat("Q", "A" * 200 * (n < 2) + "A") for n in range(10)])
    longer, lenient = advice(lambda: examples_of(tmp_path, path))
    assert len(examples_of(tmp_path, path, longer)) == 10 and len(examples_of(tmp_path, path, lenient)) == 8
    calls = write_chats(tmp_path / "b.jsonl", [answering(), SHAPES["openai"][0]])
    assert advice(lambda: examples_of(tmp_path, calls)) == [{"data.max_left_out": 0.5}]


HEADED = (
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.tool_calls %}{{ '<|think|>' ~ m.thinking if m.thinking and not messages[-1].role == 'assistant' }}"
    " to={{ m.tool_calls[0].function.name }}<|call|>"
    "{% else %}{{ '<|final|>' if m.role == 'assistant' }}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
CALL = {"role": "assistant", "thinking": "Hm", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
TURNS = "{% for m in messages %}<|start|>{{ m.role }}{{ m.content }}<|end|>{% endfor %}"
OPENERS = "{% for m in messages %}{{ '<|start|>' if m.role == 'user' else '<|final|>' }}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "middle", "trained"),
    [
        (HEADED, [CALL, {"role": "tool", "content": "4"}], [" to=f<|call|>", "<|final|>A<|end|>"]),  # As gpt-oss's
        (TURNS + "<|start|>assistant", [], ["A<|end|>"]),  # It always writes the next header.
        (
            OPENERS + "{{ '<|final|>' if add_generation_prompt }}",
            chat("q", "a", "Q")["messages"][1:],
            ["a<|start|>", "A<|start|>"],
        ),
    ],
)
def test_an_answer_is_trained_from_its_header_to_its_stop_token(template, middle, trained):
    tokenizer = load_tokenizer("bytes").converted()
    tokenizer.backend.add_special_tokens(["<|start|>", "<|think|>", "<|call|>", "<|final|>", "<|end|>"])
    tokenizer.settings["chat_template"] = template
    first, last = answering()["messages"]
    (example,) = ChatEncoder(tokenizer).examples([(1, {"messages": [first, *middle, last]})], RecordFaults("a"))
    assert [example.text[start:end] for start, end in example.answers] == trained


def test_a_template_prints_the_day_on_which_the_run_began(tmp_path):
    template = write(tmp_path / "a.jinja", ("{{ strftime_now('%Y') }}" + TEMPLATE.replace("BODY", BODY)).encode())
    source = {"path": write_chats(tmp_path / "a.jsonl", [answering()])}
    settings = {"data.chat_template": str(template), "training.seq_len": 32}
    for year in (2001, 2002):  # With one cache.
        corpus = corpus_of(tmp_path, source, settings, date=datetime.date(year, 1, 1))
        assert bytes(corpus.sample(0).tokens[:4].tolist()) == str(year).encode()


def answers_in(path, **task):
    return [
        (each.context, each.choices[each.right], len(each.choices))
        for each in read_questions(Task(path=str(path), **task))
    ]


@pytest.mark.parametrize(
    ("name", "text", "readings"),
    [
        ("a.jsonl", '{"question": "Q", "choices": [1, 2, 3, 4], "answer": 2}', [("Q", "2", 4), ("Q", "3", 4)]),
        ("a.csv", "question,A,B,C,D,answer\nQ,A,O,AB,B,B", [("Q", "B", 4), ("Q", "O", 4)]),
        ("a.csv", "question,choice1,choice2,answer\nQ,Rome,Paris,Paris", [("Q", "Paris", 2), ("Q", "Paris", 1)]),
        ("a.csv", "question,option_a,option_b,answer\nQ,x,y,y", [("Q", "y", 2), ("Q", "y", 1)]),
        ("a.jsonl", '{"question": "Q", "candidates": ["x", "y"], "answer": "y"}', [("Q", "y", 2), ("Q", "y", 1)]),
        ("a.jsonl", '{"article": "Tom", "question": "Q", "answer": "x"}', [("Tom\nQ", "x", 1), ("Q", "x", 1)]),
        ("a.jsonl", '{"fact": "Tom is 3.", "prompt": "Q", "answer": "x"}', [("Tom is 3.\nQ", "x", 1), ("Q", "x", 1)]),
        ("a.jsonl", '{"context": "C", "question": "Q", "answer": "x"}', [("C\nQ", "x", 1)]),
        ("a.jsonl", '{"question": "Q", "choices": ["x", "y"], "answer": 2}', [("Q", "y", 2)]),
    ],
)
def test_an_ambiguous_question_is_refused_and_each_advice_gives_one_of_its_meanings(tmp_path, name, text, readings):
    path = write(tmp_path / name, text.encode())
    assert [answers_in(path, **fix)[0] for fix in advice(lambda: answers_in(path))] == readings


def test_other_answers_of_the_file_settle_what_a_number_means(tmp_path):
    records = [{"question": "Q", "choices": choices, "answer": 1} for choices in (["1", "2"], ["x", "y"])]
    assert answers_in(write_chats(tmp_path / "a.jsonl", records), limit=1) == [("Q", "2", 2)]


DIALOGUE = b'id\ttext\n1\t"Come\n2\tin\n3\tnow."\n4\t"Hi," she said\n'
PAGES = ["One page.\n\nWARC/1.0 is in it.", "Zw\u00f6lf"]
WIKI = [
    "",
    " = One = \n",
    "",
    " Text . \n",
    "",
    " = = Part = = \n",
    "",
    " More . \n",
    "",
    "",
    " = Two = \n",
    "",
    " End . \n",
]
ARTICLES = [" = One = \n\n Text . \n\n = = Part = = \n\n More . \n", " = Two = \n\n End . \n"]


def wet(kind="conversion"):
    records = [("warcinfo", b"isPartOf: a crawl"), *((kind, page.encode()) for page in PAGES)]
    head = "WARC/1.0\r\nWARC-Type: {}\r\nContent-Length: {}\r\n\r\n"
    return b"".join(gzip.compress(head.format(kind, len(body)).encode() + body + b"\r\n\r\n") for kind, body in records)


def parquet(texts):
    pq.write_table(pa.table({"text": texts}), file := io.BytesIO())
    return file.getvalue()


def tar(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "texts"),
    [
        ("a.tsv", DIALOGUE, ['"Come', "in", 'now."', '"Hi," she said']),
        ("a.tsv", b'id\ttext\n1\t"Two\nlines, ""quoted"""\n', ['Two\nlines, "quoted"']),
        ("a.csv", b'id, text\n1, "Hi, you"\n2, Bye\n', ["Hi, you", "Bye"]),
        ("a.csv", b'id,text\n1, "Hi, you"\n', ["Hi, you"]),
        ("a.csv", b"id,text\n1, as it is\n", [" as it is"]),
        ("a.warc.wet.gz", wet(), PAGES),
        ("a.parquet", parquet(WIKI), ARTICLES),
        (
            "a.tar",
            tar({"0.cls": "?", "0.txt": "one", "._0.txt": "?", "0.json": '{"text": 1}', "a/0.txt": "two"}),
            ["one", "two"],
        ),
        ("a.tgz", gzip.compress(tar({"0.json": '{"text": "one"}', "1.json": '{"text": "two"}'})), ["one", "two"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_layout_gives_its_documents(tmp_path, name, data, texts):
    assert tokens_of(tmp_path, write(tmp_path / name, data)) == byte_tokens(texts)


def test_wikitext_behind_a_url_is_refused_with_its_format(tmp_path):
    path = f"tar://a.parquet::{tmp_path}/a.tar"
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(write(tmp_path / "a.parquet", parquet(WIKI)), "a.parquet")
    (fix,) = advice(lambda: tokens_of(tmp_path, path, max_tokens=999))
    assert tokens_of(tmp_path, path, max_tokens=999, **fix) == byte_tokens(ARTICLES)


@pytest.mark.parametrize(
    ("name", "data", "called"),
    [
        ("a.tar", tar({"a.jsonl": "{}"}), "a tar file"),
        ("index.json", json.dumps({"shards": [{"column_encodings": ["str"], "format": "mds"}]}).encode(), "MDS"),
        ("shard.00000.mds", b"\1\0\0\0", "MDS"),
        ("a.warc.gz", wet("response"), "WARC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("format", ["auto", "lines"])
def test_a_container_is_refused_by_its_name_and_never_skipped(tmp_path, name, data, called, format):
    with pytest.raises(ConfigError, match=f" is .*{called}"):
        tokens_of(tmp_path, write(tmp_path / name, data), {"data.on_error": "skip"}, format=format)


@pytest.mark.parametrize("size", [514, 1024, 1100])
def test_a_tar_file_that_is_cut_short_is_refused(tmp_path, size):
    with pytest.raises(ConfigError, match="truncated or damaged"):
        tokens_of(tmp_path, write(tmp_path / "a.tar", tar({"0.txt": "one", "1.txt": "two"})[:size]))


def test_the_path_that_is_advised_for_a_tar_file_reads_its_texts(tmp_path):
    with pytest.raises(ConfigError) as refusal:
        tokens_of(tmp_path, write(tmp_path / "a.tar", tar({"0.md": "one\n", "1.md": "two\n"})))
    path = re.search(r"tar://\S+\.tar", str(refusal.value))[0]
    assert tokens_of(tmp_path, path, max_tokens=99) == byte_tokens(["one\n", "two\n"])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", f"text\n{'x ' * 99}\nok\n"),
        ("a.csv", f'text\n"{"x " * 99}"\nok\n'),
        ("a.json", f'["{"x " * 99}", "ok"]'),
    ],
    ids=["a line", "a quoted cell", "an array"],
)
def test_a_record_past_the_limit_is_never_cut(tmp_path, monkeypatch, name, data):
    monkeypatch.setattr(readers, "MAX_RECORD_CHARACTERS", 50)
    with pytest.raises(ConfigError, match="longer than 50 characters"):
        tokens_of(tmp_path, path := write(tmp_path / name, data.encode()))
    assert tokens_of(tmp_path, path, {"data.on_error": "skip"}) == byte_tokens(["ok"])


@pytest.mark.parametrize(
    ("name", "data", "start"),
    [
        ("a.tsv", DIALOGUE.rpartition(b"4")[0], "Come\n2\tin"),
        ("a.parquet", parquet(WIKI), " = One = \n\0 Text"),
        ("a.jsonl", b'{"question": "Why?", "context": "C", "response": "A"}', "User:\nC\n"),
    ],
    ids=["tsv", "wikitext", "chat"],
)
def test_a_stored_run_reads_its_files_as_it_began(tmp_path, name, data, start):
    settings = {"data.chat_template": "plain", "training.seq_len": 24 if "json" in name else 1}
    stream = corpus_of(tmp_path, {"path": write(tmp_path / name, data)}, settings, rules=2).opened[0].stream
    assert bytes((stream.read(0, len(start)) % 256).tolist()).decode() == start
