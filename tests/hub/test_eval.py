import json
import math

import pytest
import torch

from tests.hub.models import train
from tests.tiny import logged, tiny_config
from torchtitan_like.config import outside

TASK = """
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: {folder}/questions.jsonl}}, cache_dir: {folder}/cache}}
test_split: test
output_type: {kind}
doc_to_text: "{text}"
doc_to_target: "{{{{answer}}}}"
metric_list: [{{metric: {metric}}}]
"""


def log_probabilities(model, ids):
    ids = torch.tensor(ids)
    return model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0].detach()


def figures(cli, *arguments):
    status, out, error = cli("eval", *arguments, "--json")
    assert status == 0, error
    return json.loads(out)


def test_loss_perplexity_and_bits_per_byte_are_those_of_transformers(imported, cli, tmp_path):
    text = "the loss falls é\n" * 3
    (tmp_path / "held.txt").write_text(text)
    total = -log_probabilities(imported[1], [*text.encode(), 256]).sum().item()
    size = len(text.encode()) - 1  # Nothing predicts the first byte. EOS is a token with no bytes.
    expected = {"step": 1, "loss": total / (size + 1), "bits_per_byte": total / math.log(2) / size}
    expected["perplexity"] = math.exp(expected["loss"])
    found = figures(cli, imported[2], "--data", tmp_path / "held.txt", "--training.seq_len", size + 1)
    assert found == pytest.approx(expected, rel=1e-5)


def test_without_data_it_repeats_the_last_validation_of_the_run(cli, tmp_path):
    config = tiny_config(tmp_path, {"validation.enable": True, "validation.fraction": 0.3, "validation.steps": 2})
    run, _ = train(config)
    before = logged(config, "val_loss")
    assert figures(cli, run)["loss"] == pytest.approx(before[-1], rel=1e-6)
    assert logged(config, "val_loss") == before


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--data", "absent.txt"], "absent.txt"),
        (["--optimizer.lr", 1], "no bearing"),
        (["--data.shuffle", "false"], "no bearing"),
        (["--limit", 1], "needs --tasks"),
        (["--tasks", "piqa,my/quiz.JSONL"], "--validation.tasks.0.path my/quiz.JSONL"),
    ],
)
def test_a_mistake_is_named(imported, cli, arguments, named):
    status, _, error = cli("eval", imported[2], *arguments)
    assert status == 2 and named in error


def test_chats_are_measured_in_the_template_that_eval_is_given(imported, cli, tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    options = ["--data", tmp_path / "chat.jsonl", "--data.chat_template", "plain", "--training.seq_len", 32]
    answer = log_probabilities(imported[1], [*b"User:\nHi\n\nAssistant:\nYes", 256])[-4:]
    assert figures(cli, imported[2], *options)["loss"] == pytest.approx(-answer.mean().item(), rel=1e-5)


def test_it_does_not_import_the_config_module_that_a_run_names(cli, tmp_path):
    module = tmp_path / "eval_sections.py"
    module.write_text("import dataclasses\n@dataclasses.dataclass\nclass JobConfig: ...\n")
    run, _ = train(tiny_config(tmp_path, {"job.custom_config_module": str(module), "training.steps": 1}))
    outside.schema_of.cache_clear()
    module.unlink()
    assert figures(cli, run, "--data", tmp_path / "corpus.jsonl", "--validation.steps", 1)["loss"] > 0


def test_harness_tasks_score_as_transformers_does(imported, cli, tmp_path):
    _, theirs, run = imported
    pairs = [("the loss", "falls"), ("on every", "rank é")]
    (tmp_path / "questions.jsonl").write_text("".join(json.dumps({"q": q, "answer": a}) + "\n" for q, a in pairs))
    tasks = {
        "ending": ("loglikelihood", "{{q}} ", "perplexity"),
        "whole": ("loglikelihood_rolling", "", "bits_per_byte"),
        "written": ("generate_until", "{{q}}", "exact_match"),
    }
    for name, (kind, text, metric) in tasks.items():
        task = TASK.format(name=name, folder=tmp_path, kind=kind, text=text, metric=metric)
        more = "generation_kwargs: {until: [x], max_gen_toks: 3}" * (name == "written")
        (tmp_path / f"{name}.yaml").write_text(task + more)

    found = figures(cli, run, "--tasks", ",".join(tasks), "--include-path", tmp_path)
    endings = [log_probabilities(theirs, list(f"{q} {a}".encode()))[len(q) - 1 :].sum().item() for q, a in pairs]
    wholes = torch.cat([log_probabilities(theirs, [256, *answer.encode()]) for _, answer in pairs])
    assert math.log(found["ending/perplexity"]) == pytest.approx(-sum(endings) / 2, rel=1e-5)
    assert found["whole/bits_per_byte"] == pytest.approx(-wholes.mean().item() / math.log(2), rel=1e-5)
    assert found["written/exact_match"] == 0


def test_a_hugging_face_folder_is_measured_and_continued_like_a_run(imported, cli, tmp_path):
    folder, _, run = imported
    (tmp_path / "held.txt").write_text("the loss falls é\n" * 3)
    options = ["--data", tmp_path / "held.txt", "--training.seq_len", 16]
    assert figures(cli, folder, *options) == pytest.approx(figures(cli, run, *options) | {"step": 0}, rel=1e-5)
    texts = [
        cli("generate", place, "--prompt", "the", "--max-new-tokens", 6, "--temperature", 0) for place in (folder, run)
    ]
    assert texts[0][:2] == texts[1][:2] and "as llama3" in texts[0][2]
    status, _, error = cli("eval", folder)
    assert status == 2 and "give --data or --tasks" in error


def test_a_validation_file_that_is_one_document_is_not_sent_to_the_training_sources(imported, cli, tmp_path):
    (tmp_path / "held.txt").write_text("the loss falls\n" * 9)
    error = cli("eval", imported[2], "--data", tmp_path / "held.txt", "--training.seq_len", 16)[2]
    assert "[[validation.sources]]" in error and "[[data.sources]]" not in error
