import copy
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.corpora import batches_of, config_for, loader_for, write
from tests.data.test_readers import SAVED_AS
from tests.data.test_tokenizer import from_hub
from tests.tiny import logged
from torchtitan_like import Trainer
from torchtitan_like.config import load_config
from torchtitan_like.data import build_tokenizer, load_tokenizer
from torchtitan_like.data.corpus import Corpus
from torchtitan_like.data.encoding.bpe import train_bpe
from torchtitan_like.data.encoding.chat import ChatEncoder
from torchtitan_like.data.ordering.examples import pack
from torchtitan_like.data.reading.unpacking import RecordFaults
from torchtitan_like.errors import ConfigError

PLAIN = {"data.chat_template": "plain", "training.seq_len": 96, "data.shuffle": False}


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


CHATS = [chat("Hi", "Hello!"), chat("2+2?", "4", "And in \u4e2d\u6587?", "\u56db \U0001f600", system="Be brief.")]
TURNS = "{% for m in messages %}<|start|>{{ m.role }}\nBODY{{ '\\n' }}{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TEMPLATES = {
    "turns": TURNS.replace("BODY", "{{ m.content | trim }}<|end|>") + PROMPT,
    "marked": TURNS.replace(
        "BODY",
        "{% if m.role == 'assistant' %}\n  {%- generation %}\n{{ m.content }}<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %}",
    ),
    "last turn differs": TURNS.replace(
        "BODY", "{{ m.content }}<|end|>{{ eos_token if loop.last and m.role != 'user' }}"
    )
    + PROMPT,
    "last question differs": TURNS.replace(
        "BODY", "{{ 'Answer this: ' if loop.last and m.role == 'user' }}{{ m.content }}<|end|>"
    )
    + PROMPT,
}


def write_chats(path, records):
    return write(path, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode())


def examples_of(folder, path, overrides=None, **source):
    """Each example's ids, and the text of its trained tokens."""
    config = config_for(folder, [{"path": path, **source}], PLAIN | (overrides or {}))
    tokenizer = build_tokenizer(config)
    samples = Corpus(config, tokenizer).opened[0].training
    found = [samples.sample(index, False) for index in range(len(samples))]
    return [(sample.tokens.tolist(), tokenizer.decode(sample.tokens[sample.trained])) for sample in found]


def answers_of(*arguments, **source):
    return [answer for _, answer in examples_of(*arguments, **source)]


@pytest.mark.parametrize("template", [*TEMPLATES, "plain", "smollm2"])
def test_the_ids_are_those_of_apply_chat_template_and_only_answers_are_trained(tmp_path, template):
    from transformers import AutoTokenizer

    saved, end, last = tmp_path / "tokenizer", "<|end|>", "<|endoftext|>" * (template == "last turn differs")
    settings = {"model.tokenizer": str(saved), "data.chat_template": None}
    if template == "smollm2":
        from_hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct").save(saved)
        reference, end = AutoTokenizer.from_pretrained(name), "<|im_end|>"
    elif template == "plain":
        build_tokenizer(config_for(tmp_path, [], PLAIN)).save(saved)
        reference, end = AutoTokenizer.from_pretrained(saved), "<|endoftext|>"
        settings["training.seq_len"] = 128
    else:
        backend = train_bpe([json.dumps(CHATS)], 300, ["<|endoftext|>", "<|start|>", end])
        write(tmp_path / "own" / "tokenizer.json", backend.to_str().encode())
        file = write(tmp_path / "template.jinja", TEMPLATES[template].encode())
        own = {"model.tokenizer": str(tmp_path / "own"), "data.chat_template": str(file)}
        build_tokenizer(config_for(tmp_path, [], own)).save(saved)
        reference = AutoTokenizer.from_pretrained(saved)
    ids, answers = zip(*examples_of(tmp_path, write_chats(tmp_path / "a.jsonl", CHATS), settings), strict=True)
    assert list(ids) == [reference.apply_chat_template(each["messages"], return_dict=False) for each in CHATS]
    assert answers == (f"Hello!{end}{last}", f"4{end}\u56db \U0001f600{end}{last}")


def test_tools_choose_their_own_template_and_calls_keep_their_nulls(tmp_path):
    from transformers import AutoTokenizer

    body = "{{ m.tool_calls | tojson if m.tool_calls else m.content }}{{ eos_token }}"
    templates = {"default": TEMPLATES["turns"], "tool_use": "{{ tools | tojson }}" + TURNS.replace("BODY", body)}
    tokenizer, record = load_tokenizer("bytes"), chat("Hi", "") | {"tools": [{"name": "f", "default": None}]}
    tokenizer.settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    tokenizer.save(saved := tmp_path / "tokenizer")
    record["messages"][1]["tool_calls"] = [{"name": "f", "arguments": {"x": None}}]
    settings = {"model.tokenizer": str(saved), "data.chat_template": None, "training.seq_len": 256}
    ((ids, _),) = examples_of(tmp_path, write_chats(tmp_path / "a.jsonl", [record]), settings)
    reference = AutoTokenizer.from_pretrained(saved)
    assert ids == reference.apply_chat_template(record["messages"], tools=record["tools"], return_dict=False)


def test_a_folder_of_chats_gives_its_train_split_without_the_files_around_it(tmp_path):
    write_chats(tmp_path / "data" / "train.jsonl", CHATS[:1])
    write_chats(tmp_path / "data" / "test.jsonl", CHATS[1:])
    write(tmp_path / "data" / "make.py", b"import json")
    assert answers_of(tmp_path, tmp_path / "data", format="chat") == ["Hello!<|endoftext|>"]


def test_a_special_tokens_spelling_in_a_message_stays_text(tmp_path):
    ((ids, answer),) = examples_of(
        tmp_path, write_chats(tmp_path / "a.jsonl", [chat("<|endoftext|>", "<|endoftext|>")])
    )
    assert ids == [*b"User:\n<|endoftext|>\n\nAssistant:\n<|endoftext|>", 256] and answer == "<|endoftext|>" * 2


def test_prompt_and_completion_train_the_completion_alone(tmp_path):
    turns = chat("a", "b", "c", "d")["messages"]
    records = [{"prompt": "1 + 1 =", "completion": " 2"}, {"prompt": turns[:3], "completion": turns[3:]}]
    (ids, answer), (_, last) = examples_of(tmp_path, write_chats(tmp_path / "a.jsonl", records))
    assert (ids, answer, last) == ([*b"1 + 1 = 2", 256], " 2<|endoftext|>", "d<|endoftext|>")
    assert len(examples_of(tmp_path, write_chats(tmp_path / "b.jsonl", records[:1]), {"data.chat_template": None})) == 1


def test_chats_as_people_and_programs_save_them_give_the_same_examples(tmp_path):
    clean = write_chats(tmp_path / "clean.jsonl", CHATS)
    expected, data = examples_of(tmp_path, clean), clean.read_bytes()
    changed = {way: save(data) for way, save in SAVED_AS.items()}
    changed["case"] = data.replace(b'"role": "user"', b'"Role": "User"').replace(b"messages", b"Messages")
    changed["parts"] = data.replace(b'"Hello!"', b'[{"type": "text", "text": "Hello!"}], "tool_calls": null')
    for way, content in changed.items():
        assert examples_of(tmp_path, write(tmp_path / f"{way}.jsonl", content)) == expected, way
    pq.write_table(pa.Table.from_pylist(CHATS), tmp_path / "a.parquet")
    assert examples_of(tmp_path, tmp_path / "a.parquet") == expected


def test_examples_are_packed_whole_with_their_own_positions_and_labels(tmp_path):
    records = [{"prompt": "Q" * size, "completion": "a" * (1 + size % 3)} for size in range(1, 13)]
    settings = {"training.seq_len": 24, "data.document_masking": True, "training.global_batch_size": 5}
    config = config_for(tmp_path, write_chats(tmp_path / "a.jsonl", records), settings)
    (batch,), seen = batches_of(config, 1, ranks=2), []
    for row, labels, positions in zip(batch["input"], batch["labels"], batch["positions"], strict=True):
        starts = [place for place, position in enumerate(positions) if position == 0]
        for start, stop in zip(starts, [*starts[1:], 24], strict=True):
            size = row[start:stop].count(ord("Q"))
            expected = [-100] * (size - 1) + [ord("a")] * (1 + size % 3) + [256]
            assert labels[start:stop] == expected + [-100] * (stop - start - len(expected))
            seen.append(size)
    assert sorted(seen) == list(range(1, 13))


@given(st.lists(st.integers(1, 20), max_size=60))
def test_packing_takes_each_example_once_and_leaves_at_most_one_sample_half_empty(lengths):
    sample_of = pack(np.array(lengths, np.int64), 20)
    samples = [np.flatnonzero(sample_of == sample).tolist() for sample in range(sample_of.max(initial=-1) + 1)]
    sizes = [sum(lengths[example] for example in sample) for sample in samples]
    assert sorted(example for sample in samples for example in sample) == list(range(len(lengths)))
    assert max(sizes, default=0) <= 20 and sum(size <= 10 for size in sizes) <= 1


def test_examples_that_are_too_long_or_have_nothing_to_learn_are_reported(tmp_path, capsys):
    path = write_chats(tmp_path / "a.jsonl", [CHATS[0], chat("Hi"), chat("Hi", "x" * 99), chat("Hi", " ")])
    loader_for(config_for(tmp_path, path, PLAIN | (lenient := {"data.max_left_out": 1})))
    report = capsys.readouterr().err
    assert f"1 that are longer than training.seq_len = 96, the first at {path}, line 3; seq_len = 120 would" in report
    assert f"2 with no answer to learn, the first at {path}, line 2" in report
    assert len(examples_of(tmp_path, path, lenient)) == 1
    assert len(examples_of(tmp_path, path, {"training.seq_len": 120})) == 2
    with pytest.raises(ConfigError, match="no example to train on; left out 2 that are longer"):
        examples_of(tmp_path, path, lenient | {"training.seq_len": 8})


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"talk": []}, "its fields are 'talk'"),
        ({"messages": "Hi"}, "must be a list"),
        ({"messages": [{"who": "human", "value": "Hi"}]}, "message 1 of 'messages' needs 'role' and 'content'"),
        ({"messages": [{"role": "bot", "content": "Hi"}]}, "the role 'bot'"),
        (chat("Hi", 4), "message 2 of 'messages' holds 4"),
        ({"messages": [{"role": "assistant", "content": "Hi", "weight": 0.5}]}, "has the weight 0.5"),
        (chat(*"ab" * 501), "the limit for one chat"),
        ({"prompt": "Hi", "completion": None}, "its fields are 'prompt'"),
    ],
)
def test_a_broken_chat_names_its_line_or_is_skipped(tmp_path, record, message):
    path = write_chats(tmp_path / "a.jsonl", [CHATS[0], record])
    with pytest.raises(ConfigError, match=f"a.jsonl, line 2: .*{message}"):
        examples_of(tmp_path, path)
    assert answers_of(tmp_path, path, {"data.on_error": "skip"}) == ["Hello!<|endoftext|>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template; set data.chat_template"),
        ("{% for %}", "the chat template, line 1"),
        ("{{ raise_exception('roles must alternate') }}", "line 1: .*roles must alternate"),
        ("{{ messages.__class__.__base__ }}", "unsafe"),
    ],
)
def test_a_missing_or_failing_template_is_explained(tmp_path, template, message):
    file = template and str(write(tmp_path / "a.jinja", template.encode()))
    with pytest.raises(ConfigError, match=message):
        examples_of(tmp_path, write_chats(tmp_path / "a.jsonl", CHATS), {"data.chat_template": file})


def test_another_template_is_not_served_from_the_cache(tmp_path):
    path = write_chats(tmp_path / "a.jsonl", CHATS[:1])
    file = write(tmp_path / "a.jinja", b"{% for m in messages %}{{ m.content }};{% endfor %}")
    assert answers_of(tmp_path, path) == ["Hello!<|endoftext|>"]
    assert answers_of(tmp_path, path, {"data.chat_template": str(file)}) == ["Hello!;"]


values = st.recursive(
    st.none() | st.integers() | st.sampled_from(["user", "assistant", "", "\ud800", "<|endoftext|>"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content", "text"]), inner),
    max_leaves=6,
)


@given(st.sampled_from(["role", "content", "tool_calls", "message", "messages", "tools"]), values, st.integers(0, 1))
def test_any_record_gives_an_example_or_a_counted_fault(key, value, turn):
    tokenizer, record, faults = load_tokenizer("bytes"), copy.deepcopy(CHATS[0]), RecordFaults("a.jsonl", skip=True)
    tokenizer.settings["chat_template"] = TEMPLATES["turns"]
    holder = {"message": record["messages"], "messages": record, "tools": record}.get(key, record["messages"][turn])
    holder[turn if key == "message" else key] = value
    encoder = ChatEncoder(tokenizer)
    assert len(list(encoder.encode(list(encoder.examples([(1, record)], faults))))) + faults.count == 1


def test_the_sample_chats_train_and_validate_on_different_examples(tmp_path):
    settings = PLAIN | {"training.seq_len": 256, "data.document_masking": True, "optimizer.lr": 0.01}
    config = config_for(tmp_path, "sample-chat", settings | {"validation.enable": True, "validation.fraction": 0.2})
    trainer = Trainer(config)
    trainer.train()
    (opened,) = trainer.dataloader.corpus.opened
    lines = [[o.line for i in range(len(s)) for o in s.origins(i)] for s in (opened.training, opened.validation)]
    assert all(lines) and sorted(lines[0] + lines[1]) == list(range(1, 41))
    assert logged(config, "val_loss")[0] < logged(config)[0]


def test_the_shipped_configs_differ_only_in_lora_its_learning_rate_and_the_template():
    full, lora = load_config("smollm2_sft"), load_config("smollm2_lora")
    lora.model.tokenizer, lora.data.chat_template = full.model.tokenizer, full.data.chat_template
    assert {name for name, section in full if section != getattr(lora, name)} == {"job", "optimizer", "plugins"}
