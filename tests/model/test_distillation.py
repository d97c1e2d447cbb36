"""Distillation against plain PyTorch, with a run and with a Hugging Face model as the teacher."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.model.test_probes import assert_equals_plain
from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import ConfigError, Term, Trainer, get_train_spec, resolve
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.engine.teachers import NAMED
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.step.objective.teaching import Divergence

SAMPLE = NAMED["sample-teacher"]
TAUGHT = {"distillation.weight": 0.7, "distillation.temperature": 2.0, "training.steps": 1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Of another width and family than the student, with a plugin that changes its final weights."""
    settings = {"model.name": "qwen3", "model.flavor": "tiny", "model.args.dim": 24, "model.args.init_std": 0.5}
    Trainer(config := tiny_config(tmp_path_factory.mktemp("teacher"), settings | {"plugins.ema": {}})).train()
    return config.job.dump_folder


def plain(teacher):
    def objective(model, inputs, labels):
        logits, real = model(inputs["input"]), labels != -100
        with torch.no_grad():
            target = teacher(inputs["input"])
        divergence = 4 * F.kl_div(
            (logits[real] / 2).log_softmax(-1), (target[real] / 2).softmax(-1), reduction="batchmean"
        )
        loss = F.cross_entropy(logits.mT, labels)
        return 0.3 * loss + 0.7 * divergence, {"loss": loss, "distill": divergence}

    return objective


@pytest.mark.parametrize("student", ["llama3", "bigram"])
def test_the_loss_and_gradients_with_a_run_as_teacher(tmp_path, run, student):
    settings = {"job.imports": ["tests.specs"], "model.name": student, "distillation.teacher": run}
    teacher = TrainedModel(run).build(torch.device("cpu"))
    assert_equals_plain(tiny_config(tmp_path, TAUGHT | settings | {"training.local_batch_size": 3}), plain(teacher))


def test_a_hugging_face_teacher_gives_its_logits_a_chunk_at_a_time_and_is_not_saved(tmp_path, cli):
    theirs = AutoModelForCausalLM.from_pretrained(SAMPLE, dtype=torch.float32)
    config = tiny_config(tmp_path, TAUGHT | {"distillation.teacher": "sample-teacher"})
    assert_equals_plain(config, plain(lambda tokens: theirs(tokens).logits))

    trainer, sizes = Trainer(tiny_config(tmp_path, TAUGHT | {"distillation.teacher": SAMPLE}, "chunked")), []
    trainer.runner.objective.chunk_tokens = 24
    for runner in (trainer.runner, trainer.runner.teachers["distill"].model):
        runner.parts[0].output.register_forward_hook(lambda _, __, logits: sizes.append(logits.shape[:2].numel()))
    trainer.train()
    assert sizes == [24, 24, 24, 24, 16, 16]
    assert logged(trainer.config, "loss/distill") == pytest.approx(logged(config, "loss/distill"), rel=1e-5)

    own = dict(trainer.blueprint.named_parameters())
    shapes = {tuple(weight.shape) for weight in own.values()} | {()}
    saved = open_checkpoint(tmp_path / "chunked")
    assert set(saved.weight_names) == own.keys() and {tuple(saved.shape(key)) for key in saved.index} <= shapes
    assert cli("export", tmp_path / "chunked", tmp_path / "out")[0] == 0
    assert len(load_file(tmp_path / "out" / "model.safetensors")) == len(own)


def test_a_spec_names_a_teacher_through_a_term(tmp_path, run):
    def terms(*_):
        return {"copy": Term(Divergence(2.0), teacher=run)}

    config = tiny_config(tmp_path, {"training.steps": 1})
    Trainer(config, spec=replace(get_train_spec("llama3"), build_terms_fn=terms)).train()
    Trainer(other := tiny_config(tmp_path, TAUGHT | {"distillation.teacher": run}, "other")).train()
    assert logged(config, "loss/copy") == logged(other, "loss/distill") != []


def test_a_resume_needs_the_same_teacher_and_using_the_result_needs_none(tmp_path, cli, run):
    teacher = tmp_path / "teacher"
    shutil.copytree(run, teacher)
    settings = {"distillation.teacher": str(teacher), "validation.enable": True}
    Trainer(tiny_config(tmp_path, settings | {"training.steps": 1})).train()
    Trainer(longer := tiny_config(tmp_path, settings | {"training.steps": 2})).train()
    assert len(logged(longer, "loss/distill")) == 2
    assert cli("train", teacher / "config.toml", "--job.dump_folder", teacher, "--training.steps", 4)[0] == 0
    shutil.rmtree(next((tmp_path / "run/checkpoint").glob("teacher-*")))  # The student's own copy.
    shutil.rmtree(teacher / "checkpoint/step-3")
    with pytest.raises(ConfigError, match=r"had step 3, .* and now has step 4"):
        Trainer(tiny_config(tmp_path, settings))
    shutil.rmtree(teacher)
    assert cli("eval", tmp_path / "run")[0] == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.args.vocab_size": 300}, r"teacher = .*another vocabulary: 257 tokens, and the student has 300"),
        ({"distillation.teacher": "swapped"}, r"another vocabulary: token 97 is 'b' to the teacher and 'a'"),
        ({"distillation.teacher": "empty"}, r"teacher = 'empty': .*empty is not a folder, or is empty"),
        ({"distillation.teacher": "/no/such/run"}, r"teacher = '/no/such/run': .* neither a folder"),
        ({"distillation.teacher": None}, r"distillation\.temperature has no effect without distillation\.teacher"),
        ({"model.name": "diffusion"}, "only one of the teacher and the student is causal"),
        (
            {"model.args.n_heads": 8, "model.args.n_kv_heads": 8, "parallelism.tensor_parallel_degree": 8},
            r"in the teacher sample-teacher, .*does not divide the model's n_heads = 4",
        ),
    ],
)
def test_a_teacher_that_does_not_suit_is_refused(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    file = shutil.copytree(SAMPLE, tmp_path / "swapped") / "tokenizer.json"
    tokenizer = json.loads(file.read_bytes())
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match=message):
        resolve(tiny_config(tmp_path, TAUGHT | {"distillation.teacher": "sample-teacher"} | settings))


def test_a_teacher_with_too_few_positions_is_refused(tmp_path):
    settings = {"job.imports": ["tests.specs"], "model.name": "plain", "model.args": None, "training.steps": 1}
    Trainer(teacher := tiny_config(tmp_path, settings, "teacher")).train()
    with pytest.raises(ConfigError, match=r"teacher = .*it cannot take 260 tokens"):
        resolve(tiny_config(tmp_path, {"distillation.teacher": teacher.job.dump_folder, "training.seq_len": 260}))


def test_a_damaged_teacher_is_not_used(tmp_path, cli, run):
    (file,) = shutil.copytree(run, tmp_path / "teacher").glob("checkpoint/step-3/*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))
    status, _, err = cli("train", tiny_file(tmp_path, {"distillation.teacher": str(tmp_path / "teacher")}))
    assert status == 2 and "the teacher" in err and "step-3 is damaged" in err
