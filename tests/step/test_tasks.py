import json
import math

import pytest

from tests.hub.test_tokens import save_tokenizer
from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer, engine
from torchtitan_like.config.data import Task
from torchtitan_like.data.reading.questions import read_questions
from torchtitan_like.errors import ConfigError

QUESTIONS = [
    {"question": "the loss", "choices": ["falls", "xq", "é and"], "answer": 0},
    {"question": "a context that is longer than the window, on every", "choices": ["zzz", "rank", "Q"], "answer": 1},
    {"question": "step", "choices": ["k", "the loss", "and"], "answer": 2},
    {"question": "rank and", "choices": ["W", "é"], "answer": 0},
    {"question": "falls on", "choices": ["every step", "VV"], "answer": 0},
]
CLOZE = [
    {"context": word[:-1], "answer": word[-1]} for word in ("on the", "the step", "and", "a rank", "every", "ranQ")
]
HARNESS = """
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: {folder}/{file}.jsonl}}, cache_dir: {folder}/cache}}
test_split: test
"""
KINDS = {
    "choice": "output_type: multiple_choice\ndoc_to_text: question\ndoc_to_choice: choices\ndoc_to_target: answer\n"
    "metric_list: [{metric: acc}, {metric: acc_norm}]",
    "cloze": "output_type: loglikelihood\ndoc_to_text: context\ndoc_to_target: answer\n"
    "metric_list: [{metric: acc}, {metric: perplexity}]",
}


def write_tasks(folder):
    for name, records in (("choice", QUESTIONS), ("cloze", CLOZE)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        (folder / f"{name}.yaml").write_text(HARNESS.format(name=f"h_{name}", folder=folder, file=name) + KINDS[name])
    return [{"path": str(folder / "choice.jsonl")}, {"path": str(folder / "cloze.jsonl"), "delimiter": ""}]


def harness_on_the_export(folder, cli, tasks):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    assert cli("export", folder / "run", folder / "export")[0] == 0
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    model = HFLM(str(folder / "export"), device="cpu", dtype="float32")
    return lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0)


def test_a_tokenizer_with_a_bos_scores_whole_texts_as_the_harness_does(tmp_path, cli):
    write_tasks(tmp_path)
    kind = "output_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: question\n"
    text = HARNESS.format(name="whole", folder=tmp_path, file="choice") + kind
    (tmp_path / "whole.yaml").write_text(text + "metric_list: [{metric: bits_per_byte}]")
    validation = {"enable": True, "steps": 1, "tasks": [{"name": "whole", "include_path": str(tmp_path)}]}
    config = tiny_config(tmp_path, {"validation": validation, "model.tokenizer": str(save_tokenizer(tmp_path / "bos"))})
    Trainer(config).train()
    expected = harness_on_the_export(tmp_path, cli, ["whole"])["results"]["whole"]["bits_per_byte,none"]
    assert logged(config, "val_bits_per_byte/whole") == pytest.approx([expected], rel=1e-5)


def test_the_scores_are_those_of_the_harness_on_the_exported_model(tmp_path, cli):
    tasks = write_tasks(tmp_path) + [{"name": f"h_{name}", "include_path": str(tmp_path)} for name in KINDS]
    validation = {"enable": True, "freq": 20, "steps": 1, "tasks": tasks}
    config = tiny_config(tmp_path, {"validation": validation, "training.steps": 40, "optimizer.lr": 0.01})
    Trainer(config).train()
    report = harness_on_the_export(tmp_path, cli, ["h_choice", "h_cloze"])

    for name, metric in (("choice", "acc"), ("choice", "acc_norm"), ("cloze", "acc")):
        expected = report["results"][f"h_{name}"][f"{metric},none"]
        assert logged(config, f"val_{metric}/{name}")[1] == logged(config, f"val_{metric}/h_{name}")[1] == expected
        assert 0 < expected < 1
    for name in KINDS:
        samples = [(each, each["doc"]["answer"] if name == "choice" else 0) for each in report["samples"][f"h_{name}"]]
        nats = -sum(each["filtered_resps"][right][0] for each, right in samples)
        expected = nats / math.log(2) / sum(len(each["arguments"][right][1].encode()) for each, right in samples)
        for task in (name, f"h_{name}"):
            assert logged(config, f"val_answer_bits_per_byte/{task}")[1] == pytest.approx(expected, rel=1e-5)
    again = json.loads(cli("eval", tmp_path / "run", "--json")[1])
    assert again["perplexity/h_cloze"] == pytest.approx(report["results"]["h_cloze"]["perplexity,none"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "text", "fields"),
    [
        ("a.jsonl", '\ufeff{"Prompt": "Why?", "options": ["no", "yes"], "label": "1"}\r\n\r\n', None),
        (
            "a.json",
            '[{"question": "Why?", "choices": {"text": ["no", "yes"], "label": ["1", "2"]}, "answerKey": "2"}]',
            None,
        ),
        ("a.CSV", 'context;choices;answer\nWhy?;"[""no"", ""yes""]";b\n', None),
        ("a.csv", "Question,A,B,C,Answer\nWhy?,no,yes,,B\n", None),
        ("a.csv", "question,sol1,sol2,label\nWhy?,no,yes,1\n", {"choices": ["sol1", "sol2"]}),
        (
            "a.jsonl",
            '{"q": "Why?", "choices": ["no", "yes"], "answer": "yes", "label": 0}',
            {"context": "q", "answer": "answer"},
        ),
    ],
)
def test_a_question_means_the_same_however_it_is_written(tmp_path, name, text, fields):
    (tmp_path / name).write_text(text, newline="")
    (question,) = read_questions(Task(path=str(tmp_path / name), fields=fields))
    assert question[1:] == ("Why?", ["no", "yes"], 1)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a", "choices": ["b", "c"], "answer": 2}, "line 2: the answer 2 is none of the 2 choices"),
        ({"q": "a", "choices": ["b", "c"], "answer": 0}, "no context among 'q'"),
        ({"question": "a", "choices": ["b" * 16, "c"], "answer": 0}, "line 2: an answer has 17 tokens"),
        ({"question": "a", "option1": "b", "option2": "c", "answer": 1}, "line 2: no choices among"),
        ({"text": "no choices"}, "only some of the questions have choices"),
    ],
)
def test_a_bad_question_is_refused_before_the_run(tmp_path, record, message):
    (tmp_path / "task.jsonl").write_text(f"{json.dumps(QUESTIONS[0])}\n{json.dumps(record)}\n")
    validation = {"enable": True, "tasks": [{"path": str(tmp_path / "task.jsonl")}]}
    with pytest.raises(ConfigError, match=message):
        engine.resolve(tiny_config(tmp_path, {"validation": validation}), runs_model=False)
