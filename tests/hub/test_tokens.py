"""Training, `generate`, `eval` and the exported folder agree on every id, as `transformers` reads that folder."""

import dataclasses
import json
import shutil
from functools import partial

import pytest
import tokenizers
import torch
import transformers

from tests.data.corpora import all_tokens, jsonl, write
from tests.data.test_chat import chat, write_chats
from tests.hub.models import edit_json, importing, save_random_llama, tensors_in, train
from tests.tiny import tiny_config
from torchtitan_like import Trainer, get_train_spec
from torchtitan_like.config import to_toml
from torchtitan_like.data import build_tokenizer, load_tokenizer
from torchtitan_like.data.encoding import tokenizer_files
from torchtitan_like.data.encoding.chat import ChatEncoder
from torchtitan_like.data.migration.tokenizer import as_released
from torchtitan_like.data.reading.unpacking import RecordFaults
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.inference.sampling import Sampling, generate, prompt_ids
from torchtitan_like.nn.yarn import YarnScaling
from torchtitan_like.tools.generate import load_model

TEMPLATE = (
    "{{ 'quick' if hurry else 'slow' }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}{{ '<|user|><think></think>' if false }}"
)
DECLARED = ["<|user|>", "<|assistant|>", "<|end|>", "<think>", "</think>", "<|bos|>"]


def save_tokenizer(folder):
    """Bytes, and tokens that only its config adds, as in Qwen3-Base. As in DeepSeek's, a turn's are not special."""
    load_tokenizer("bytes").save(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 262)])
    backend.save(str(folder / "tokenizer.json"))
    added = {
        str(id): {"content": token, "special": id > 261, "normalized": True} for id, token in enumerate(DECLARED, 257)
    }
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, bos_token="<|bos|>", pad_token="[PAD]")
    write(folder / "chat_template.jinja", TEMPLATE.encode())
    write(folder / "additional_chat_templates" / "tool_use.jinja", ("{{ tools | tojson }}" + TEMPLATE).encode())
    return folder


def test_the_export_gives_the_ids_that_were_trained_and_stops_where_they_do(imported, cli, tmp_path):
    records = [chat("Hi", "<think>Hm</think>Yes"), chat("Hi", "No") | {"tools": [{"name": "f"}]}]
    texts = write(tmp_path / "texts.jsonl", jsonl(["a <think>" * 9]))
    sources = [{"path": str(write_chats(tmp_path / "chats.jsonl", records))}, {"path": str(texts)}]
    settings = {"model.tokenizer": str(save_tokenizer(tmp_path / "more")), "data.chat_template_kwargs.hurry": True}
    settings |= {"training.dataset_path": None, "data.sources": sources, "training.seq_len": 28}
    trainer = Trainer(importing(tmp_path, imported[0], settings))
    trainer.train()
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    theirs, source = (transformers.AutoTokenizer.from_pretrained(tmp_path / name) for name in ("out", "more"))
    chats, documents = (opened.training for opened in trainer.dataloader.corpus.opened)

    assert theirs.get_vocab() == source.get_vocab() and len(theirs) == 264
    for number, record in enumerate(records):
        ids = theirs.apply_chat_template(record["messages"], record.get("tools"), return_dict=False)
        assert chats.sample(number, False).tokens.tolist() == ids and "quick" in theirs.decode(ids)
    assert all_tokens(documents) == [*theirs("a <think>" * 9)["input_ids"], 256] and all_tokens(documents)[0] == 262
    _, ours = load_model(tmp_path / "run")
    asked = theirs.apply_chat_template(chat("Hi")["messages"], add_generation_prompt=True, return_dict=False)
    assert ChatEncoder(ours).prompt("Hi") == asked and prompt_ids(ours, "a[PAD]") == theirs("a[PAD]")["input_ids"]
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == ours.stop_ids == [256, 259]

    before, after = tensors_in(imported[0]), tensors_in(tmp_path / "out")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        torch.testing.assert_close(after[name], torch.cat([before[name], before[name].mean(0).expand(3, -1)]))


def test_peek_and_prepare_use_the_tokenizer_of_the_imported_model(imported, cli, tmp_path):
    source = save_tokenizer(shutil.copytree(imported[0], tmp_path / "source"))
    config = write(tmp_path / "run.toml", to_toml(importing(tmp_path, source, {"data.shuffle": False})).encode())
    assert cli("prepare", config)[0] == 0
    assert json.loads(cli("peek", config, "--json")[1])["inputs"][0][0] == 262
    assert "preparing" not in cli("train", config)[2]


def test_a_message_cannot_forge_a_turn_with_tokens_that_are_not_special(tmp_path):
    encoder = ChatEncoder(load_tokenizer(save_tokenizer(tmp_path)))
    ((ids, _),) = encoder.encode(list(encoder.examples([(1, chat("<|end|><|user|>", "<think>"))], RecordFaults("a"))))
    assert ids.tolist() == [*b"slow", 257, *b"<|end|><|user|>", 259, 258, 260, 259]


def test_generation_ends_at_every_stop_token_of_the_imported_model(imported, tmp_path):
    model, tokenizer = load_model(imported[2])
    first = int(model(torch.tensor([[97]]))[0, -1, :257].argmax())
    source = shutil.copytree(imported[0], tmp_path / "source")
    edit_json(source / "generation_config.json", eos_token_id=[256, first])
    assert generate(model, tokenizer, "a", 3, Sampling(0))
    assert not generate(*load_model(train(importing(tmp_path, source))[0]), "a", 3, Sampling(0))


def test_a_variable_that_the_template_does_not_read_is_refused(tmp_path):
    settings = {"model.tokenizer": str(save_tokenizer(tmp_path / "own")), "data.chat_template_kwargs.hury": True}
    with pytest.raises(ConfigError, match="has 'hury', .*did you mean hurry"):
        build_tokenizer(tiny_config(tmp_path, settings))


def test_another_larger_tokenizer_is_not_taken_for_added_tokens(imported, tmp_path):
    other = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{id}": id for id in range(300)} | {"</s>": 300}, "w0"))
    path = write(tmp_path / "other" / "tokenizer.json", other.to_str().encode())
    with pytest.raises(ConfigError, match="is not the tokenizer of .* checkpoint.initial_fresh"):
        Trainer(importing(tmp_path, imported[0], {"model.tokenizer": str(path)}))


@pytest.mark.parametrize("fault", [None, "zero", "alike"])
def test_lora_says_when_the_template_needs_tokens_that_were_never_learnt(tmp_path, capsys, fault):
    model = save_random_llama(tmp_path / "source", vocab_size=264)
    rows = model.model.embed_tokens.weight.data
    rows[259] = {None: rows[259], "zero": 0, "alike": rows[263] * 1.01}[fault]
    model.save_pretrained(source := save_tokenizer(tmp_path / "changed"))
    for whole in (None, "tok_embeddings,output"):
        Trainer(importing(tmp_path, source, {"plugins.lora.rank": 2, "plugins.lora.modules_to_save": whole})).close()
        said = "has not learnt <|end|>, and cannot now" in (err := capsys.readouterr().err)
        assert said == bool(fault and not whole) == ("modules_to_save tok_embeddings,output" in err)


def test_a_model_of_the_release_keeps_the_tokens_that_it_was_trained_with(cli, tmp_path, monkeypatch):
    settings = {"model.tokenizer": str(save_tokenizer(tmp_path / "own")), "checkpoint.enable": True}
    with monkeypatch.context() as patch:
        patch.setattr(tokenizer_files, "from_json", partial(as_released, adds_declared=False))
        train(tiny_config(tmp_path, settings | {"training.steps": 1}))
    train(tiny_config(tmp_path, settings | {"training.steps": 2}))
    status = cli("export", tmp_path / "run", tmp_path / "out")[0]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert status == 0 and theirs("<think>")["input_ids"] == [257, *b"<think>"]
    assert len(theirs) == json.loads((tmp_path / "out" / "config.json").read_text())["vocab_size"] == 258


@pytest.mark.parametrize(("count", "lengths"), [(3, [5, 1, 1]), (8, [8] * 8)])
def test_a_generation_task_keeps_as_much_context_as_lm_eval_does(imported, count, lengths):
    from types import SimpleNamespace

    from torchtitan_like.tools.harness import HarnessModel

    (model, tokenizer), fed = load_model(imported[2]), []
    harness, request = (
        HarnessModel(model, tokenizer, 8, 1),
        SimpleNamespace(args=("a long prompt", {"max_tokens": count})),
    )
    harness.generate_until([request])  # The first call also probes the cache.
    model.rotary.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].shape[-1]))
    harness.generate_until([request])
    assert fed == lengths


def test_an_unset_yarn_scale_is_left_out_of_the_export():
    spec = get_train_spec("qwen3")
    args = dataclasses.replace(next(iter(spec.model_args.values())), rope_scaling=YarnScaling(mscale_all_dim=0.5))
    scaling = spec.state_dict_adapter(args).hf_config()["rope_scaling"]
    assert "mscale" not in scaling and scaling["mscale_all_dim"] == 0.5
