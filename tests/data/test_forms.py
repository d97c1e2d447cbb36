"""The shapes in which other tools store examples all give what the plain one gives."""

import csv
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tomli

from tests.data.corpora import batches_of, byte_tokens, config_for, loader_for, tokens_of, write
from tests.data.test_chat import answers_of, chat, examples_of, write_chats
from torchtitan_like.data import load_tokenizer
from torchtitan_like.data.encoding.chat import ChatEncoder
from torchtitan_like.data.reading.unpacking import RecordFaults
from torchtitan_like.errors import ConfigError

EOS = "<|endoftext|>"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
BODY = "{{ m.reasoning_content ~ '~' if m.reasoning_content }}{{ m.content }}" + CALLS + "{{ eos_token }}"
HEAD = "{{ mode }}{{ documents | tojson if documents }}{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}"
TEMPLATE = HEAD + "{% for m in messages %}{{ m.role }}:BODY{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
MARKED = "{% if m.role == 'assistant' %}{% generation %}BODY{% endgeneration %}{% else %}BODY{% endif %}"
NO_THOUGHTS = "{{ m.content.split('</think>')[-1] }}" + EOS
TOOL = {"name": "f", "parameters": {"type": "object"}}


def rendered(record, body=BODY, **names):
    """The example with its trained spans in [[ ]] and EOS as $, and the kinds of its findings."""
    tokenizer, faults = load_tokenizer("bytes"), RecordFaults("a.jsonl")
    tokenizer.settings["chat_template"] = TEMPLATE.replace("BODY", body)
    text, spans, *_ = next(ChatEncoder(tokenizer, names).examples([(1, record)], faults), ("", [], 1))
    for start, end in reversed(spans):
        text = f"{text[:start]}[[{text[start:end]}]]{text[end:]}"
    return text.replace(EOS, "$"), *faults.findings


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=False)) | (pair[2] if len(pair) > 2 else {}) for pair in pairs]


def sharegpt(*pairs):
    return turns(*pairs, keys=("from", "value"))


def answering(content="A", **fields):
    return {"messages": turns(("user", "Q"), ("assistant", content, fields))}


TWO_TURNS = "system:S$user:q$assistant:[[a$]]user:Q\nI$assistant:[[A$]]"
LAST_ONLY = "user:q$assistant:a$user:Q$assistant:[[A$]]"
WITH_CALL = f'{json.dumps(TOOL)}user:Q$assistant:[[f{{"x": 1}}$]]tool:T$assistant:[[A$]]'
EARLIER = [("user", "q"), ("assistant", "a"), ("user", "Q")]
CALL = {"name": "f", "arguments": '{"x": 1}'}
SHAPES = {
    "alpaca": ({"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["q", "a"]]}, TWO_TURNS),
    "dolly": ({"instruction": "Q", "context": "", "response": "A", "category": "c"}, "user:Q$assistant:[[A$]]"),
    "sharegpt": (
        {"system": "S", "conversations": sharegpt(("human", "q"), ("gpt", "a"), ("human", "Q\nI"), ("gpt", "A"))},
        TWO_TURNS,
    ),
    "json text": ({"messages": json.dumps(chat("q", "a", "Q\nI", "A", system="S")["messages"])}, TWO_TURNS),
    "a pair with a system": ({"system": "S", "prompt": "Q", "completion": "A"}, "system:S$user:Q$assistant:[[A$]]"),
    "turns and a text": ({"prompt": turns(*EARLIER), "completion": "A"}, LAST_ONLY),
    **{
        f"{key} = {off}": (chat("q", "a", "Q", "A"), LAST_ONLY, {key: off})
        for key, off in [
            ("weight", 0),
            ("train", False),
            ("training", False),
            ("content", [{"text": "a", "weight": 0}]),
        ]
    },
    "openai": (
        {
            "tools": [{"type": "function", "function": TOOL}],
            "messages": turns(
                ("user", "Q"),
                ("assistant", None, {"tool_calls": [{"function": CALL}]}),
                ("tool", "T"),
                ("assistant", "A"),
            ),
        },
        WITH_CALL,
    ),
    "openai's functions": (
        {
            "functions": [TOOL],
            "messages": turns(
                ("user", "Q"), ("assistant", None, {"function_call": CALL}), ("function", "T"), ("assistant", "A")
            ),
        },
        WITH_CALL,
    ),
    "llama-factory's tools": (
        {
            "tools": json.dumps([TOOL]),
            "conversations": sharegpt(
                ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "T"), ("gpt", "A")
            ),
        },
        WITH_CALL,
    ),
    "nanochat": (
        answering(
            [{"type": kind, "text": text} for kind, text in [("python", "1"), ("python_output", "T"), ("text", "A")]]
        ),
        'user:Q$assistant:[[python{"code": "1"}$]]tool:T$assistant:[[A$]]',
    ),
    "a repeated question": (answering() | {"prompt": "Q"}, "user:Q$assistant:[[A$]]"),
    "a repeated turn": (answering() | {"prompt": turns(("user", "Q"))}, "user:Q$assistant:[[A$]]"),
    "reasoning": (answering(reasoning="R"), "user:Q$assistant:[[R~A$]]"),
    "a thinking part": (answering([{"type": "thinking", "thinking": "R"}, {"text": "A"}]), "user:Q$assistant:[[R~A$]]"),
    "variables": (
        answering() | {"chat_template_kwargs": '{"mode": "M"}', "documents": ["D"], "tools": []},
        'M["D"]user:Q$assistant:[[A$]]',
    ),
}


@pytest.mark.parametrize("body", [BODY, MARKED.replace("BODY", BODY)], ids=["plain", "marked"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_its_text_and_trains_its_answers(shape, body):
    record, expected, *second_turn = SHAPES[shape]
    for fields in second_turn:
        record["messages"][1] |= fields
    assert rendered(record, body) == (expected,)


@pytest.mark.parametrize(
    "calls",
    [
        "{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}",
        "{{ m.content }}" + CALLS.replace(".arguments | tojson", ".arguments + ''"),
        "{{ m.content }}" + CALLS.replace(" | tojson", ""),
    ],
    ids=["wants null", "wants text", "prints what it gets"],
)
def test_a_call_is_spelled_as_the_template_wants_it(calls):
    assert rendered(SHAPES["openai"][0], calls + "{{ eos_token }}") == (WITH_CALL,)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (answering() | {"images": ["a.png"]}, "only text"),
        (answering([{"type": "image_url", "image_url": "a.png"}]), "the type .image_url"),
        (answering() | {"label": False}, "an answer to avoid"),
        (answering() | {"tools": "none"}, "'tools' must be a list of objects"),
        (answering() | {"chat_template_kwargs": "x"}, "must be an object"),
        (answering(train_detail=[{"begin_offset": 0}]), "trained in part"),
        (answering([{"text": "a", "train": False}, {"text": "b"}]), "trained in part"),
        ({"messages": turns(("user", "Q", {"train": True}), ("assistant", "A"))}, "only the assistant's"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "compares answers"),
        ({"messages": str(answering()["messages"])}, "Python's spelling"),
        ({"prompt": str(turns(("user", "Q"))), "completion": "A"}, "Python's spelling"),
        ({"instruction": "Q", "output": str(turns(("assistant", "A")))}, "Python's spelling"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(record, message):
    with pytest.raises(ConfigError, match=f"a.jsonl, line 1: .*{message}"):
        rendered(record)


@pytest.mark.parametrize(
    ("record", "body", "expected"),
    [
        (SHAPES["openai"][0], "{{ m.content }}{{ eos_token }}", ("", "lost answer:a tool call")),
        (chat("q", "<think>R</think>a", "Q", "A"), NO_THOUGHTS, (None, "dropped:reasoning")),
        (answering(name="Ann"), BODY, (None, "dropped:a speaker's name")),
        (chat("q", " ", "Q", "A"), BODY, ("user:q$assistant: $user:Q$assistant:[[A$]]", "empty")),
        (answering(), "{{ m.content }};", (None, "no stop")),
        (answering(), MARKED.replace("BODY", "{{ m.content }}") + EOS, (None, "no stop")),
        ({"segments": [{"label": False, "text": "Q"}, {"label": True, "text": "A"}]}, BODY, ("Q[[A]]", "no stop")),
        (answering(EOS), BODY, (None, "spelling")),
    ],
)
def test_what_the_model_will_not_see_is_noted(record, body, expected):
    text, kind = rendered(record, body)
    assert expected[0] in (None, text) and kind.startswith(expected[1])


def test_findings_are_counted_over_files_and_reported_at_every_start(tmp_path, capsys):
    for name in ("a", "b"):
        write_chats(tmp_path / "data" / f"{name}.jsonl", [answering(), answering(), SHAPES["openai"][0]])
    settings = {"data.chat_template": "plain", "training.seq_len": 32, "data.max_left_out": 0.5}
    for _ in ("from the files", "from the cache"):
        loader = loader_for(config_for(tmp_path, tmp_path / "data", settings))
        said = f"2 documents because the chat template drops a tool call, the first at {tmp_path}/data/a.jsonl, line 3"
        assert said in capsys.readouterr().err and len(loader.corpus.opened[0].training) == 4


def test_examples_come_alike_from_every_kind_of_file(tmp_path):
    records = [chat("Q, 1", "A"), chat("q", "a", "Q", "B")]
    expected = examples_of(tmp_path, write_chats(tmp_path / "a.jsonl", records))
    lists = [[{"content": each["content"], "role": each["role"]} for each in record["messages"]] for record in records]
    with open(tmp_path / "a.csv", "w") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(each)] for each in lists)])
    as_json = pa.array([[json.dumps(turn) for turn in each] for each in lists]).cast(pa.list_(pa.json_()))
    pq.write_table(pa.table({"messages": as_json}), tmp_path / "a.parquet")
    write(tmp_path / "a.json", json.dumps(records, indent=2).encode())
    write_chats(tmp_path / "nanochat.jsonl", lists)
    for name in ("a.csv", "a.parquet", "a.json", "nanochat.jsonl"):
        assert examples_of(tmp_path, tmp_path / name) == expected, name
    other = write_chats(tmp_path / "b.jsonl", [{"talk": {"turns": each}} for each in lists])
    assert examples_of(tmp_path, other, text_field="talk.turns") == expected


def test_a_tables_json_columns_reach_the_template_as_objects(tmp_path):
    tool = pa.StructArray.from_arrays([pa.array(['{"name": "f"}'], pa.json_())], ["function"])
    table = pa.table({"messages": [answering()["messages"]], "tools": pa.ListArray.from_arrays([0, 1], tool)})
    pq.write_table(table, tmp_path / "a.parquet")
    template = write(tmp_path / "a.jinja", TEMPLATE.replace("BODY", BODY).encode())
    ((ids, _),) = examples_of(tmp_path, tmp_path / "a.parquet", {"data.chat_template": str(template)})
    assert bytes(ids[:18]) == b'{"name": "f"}user:'


@pytest.mark.parametrize(
    "record",
    [
        {"QUESTION": "Q", "ANSWER": "A"},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": chat("Q", "A")["messages"], "rejected": chat("Q", "B")["messages"]},
        {"conversations": sharegpt(("human", "Q")), "chosen": sharegpt(("gpt", "A"))[0], "rejected": {"from": "gpt"}},
    ],
)
def test_the_advice_in_a_refusal_works(tmp_path, record):
    path = write_chats(tmp_path / "a.jsonl", [record])
    with pytest.raises(ConfigError) as refusal:
        examples_of(tmp_path, path)
    advice = tomli.loads(re.search(r"fields = \{.*?\}", str(refusal.value))[0])
    assert answers_of(tmp_path, path, **advice) == [f"A{EOS}"]


@pytest.mark.parametrize(
    "whole",
    [
        {"text": ["one", "two"]},
        {"text": {"0": "one", "1": "two"}},
        {"text": [{"id": 1, "text": "one"}, {"id": 2, "text": "two"}]},
        {"0": {"text": "one"}, "1": {"text": "two"}},
        {"version": 1, "data": [{"text": "one"}, {"text": "two"}]},
    ],
)
def test_the_advice_for_a_list_of_documents_reads_all_of_them(tmp_path, whole):
    path = write(tmp_path / "a.json", json.dumps(whole).encode())
    with pytest.raises(ConfigError) as refusal:
        tokens_of(tmp_path, path)
    advice = tomli.loads(re.search('text_field = ".*?"', str(refusal.value))[0])
    assert tokens_of(tmp_path, path, **advice) == byte_tokens(["one", "two"])


def test_a_star_finds_chats_with_their_own_fields_and_lists_within_lists(tmp_path):
    records = [chat("Q", "A") | {"system": "S"}, chat("q", "a")]
    path = write_chats(tmp_path / "a.json", [{"parts": [{"chats": records[:1]}, {"chats": records[1:]}]}])
    expected = examples_of(tmp_path, write_chats(tmp_path / "b.jsonl", records))
    assert examples_of(tmp_path, path, text_field="parts.*.chats.*.messages") == expected


def test_a_column_of_ids_is_a_stream_of_documents_as_they_stand(tmp_path):
    pq.write_table(
        pa.table({"input_ids": [[1, 2, 3], [4, 5]], "attention_mask": [[1, 1, 0], [1, 1]]}), tmp_path / "a.pq"
    )
    assert tokens_of(tmp_path, tmp_path / "a.pq") == [1, 2, 4, 5]
    path = write_chats(tmp_path / "a.jsonl", [{"ids": [1, 2, 3], "labels": [1, 2, 3]}])
    assert tokens_of(tmp_path, path, text_field="ids") == [1, 2, 3]


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": [-100, -100, 3, 256, -100, 256], "seq_lengths": [4, 2]},
        {"completion_mask": [0, 0, 1, 1, 1, 1], "position_ids": [0, 1, 2, 3, 0, 1]},
        {"assistant_masks": [0, 0, 1, 1, 0, 1], "attention_mask": [1, 1, 1, 1, 2, 2]},
    ],
)
def test_ids_with_a_mask_are_whole_examples(tmp_path, fields):
    path = write_chats(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3, 256, 5, 256], **fields}])
    (batch,) = batches_of(config_for(tmp_path, path, {"training.seq_len": 6, "data.document_masking": True}), 1)
    assert batch["labels"][0] == [-100, 3, 256, -100, 256, -100] and batch["positions"][0][:5] == [0, 1, 2, 3, 0]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 2], "labels": [2, -100]}, "line 1: each of 'labels' must be the id at its place"),
        ({"input_ids": [1, 2], "labels": [1]}, "line 1: 'labels' has 1 entries"),
        ({"input_ids": [1, 2.5]}, "not a list of whole numbers"),
        ({"input_ids": [1, 65536]}, "line 1: .*outside the vocabulary"),
        ({"input_ids": [1, 257]}, "holds the token id 257, past the vocabulary"),
    ],
)
def test_unusable_ids_are_refused(tmp_path, record, message):
    with pytest.raises(ConfigError, match=message):
        tokens_of(tmp_path, write_chats(tmp_path / "a.jsonl", [record]))
