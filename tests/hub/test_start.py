"""Starting from other weights: whose tokenizer it is, what starts anew, and what the export then says."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import fsspec
import pytest
import tokenizers
import torch
import transformers

from tests.data.test_chat import chat, write_chats
from tests.data.test_meaning import advice
from tests.hub.models import SCALING, edit_json, importing, save_random_llama, tensors_in, train
from tests.hub.test_import import imported_model, rewrite_tensors
from tests.tiny import tiny_config, write_corpus
from torchtitan_like import Trainer, get_train_spec
from torchtitan_like.config import to_toml
from torchtitan_like.data import load_tokenizer
from torchtitan_like.data.encoding.bpe import train_bpe
from torchtitan_like.data.encoding.tokenizer import HuggingFaceTokenizer
from torchtitan_like.engine import resolve
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.inference.likelihood import encode_pair

EOS = "<|endoftext|>"
TEXT = "the loss falls on every rank and step"
TURNS = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)

SHAPE = {"dim": 32, "ffn_dim": 40, "n_heads": 4, "n_kv_heads": 2, "n_layers": 2, "head_dim": 12, "vocab_size": 261}
SHAPE |= {"norm_eps": 1e-6, "rope_theta": 100.0, "rope_scaling": SCALING}


def as_flavor(**args):
    return {"model.flavor": "debugmodel", "model.args": copy.deepcopy(SHAPE) | args}


def trained_tokenizer(folder, text=TEXT, size=270):
    HuggingFaceTokenizer(train_bpe([text], size, [EOS]), {"eos_token": EOS, "model_max_length": 8}).save(folder)
    return folder


def read(file):
    return json.loads(file.read_text())


@pytest.fixture
def base(tmp_path):
    save_random_llama(tmp_path / "base", torch.bfloat16, vocab_size=270, max_position_embeddings=24, pad_token_id=269)
    for name in ("config.json", "generation_config.json"):
        edit_json(tmp_path / "base" / name, eos_token_id=269, bos_token_id=269)
    return trained_tokenizer(tmp_path / "base")


@pytest.mark.parametrize(("text", "size"), [(TEXT[::-1], 270), (TEXT[::-1], 265), (TEXT, 265), (TEXT, 275)])
def test_another_tokenizer_is_refused_at_any_size_until_its_embeddings_start_anew(base, tmp_path, cli, text, size):
    settings = {"model.tokenizer": str(trained_tokenizer(tmp_path / "other", text, size))}
    _, fix = advice(lambda: resolve(importing(tmp_path, base, settings)))
    run, _ = train(importing(tmp_path, base, settings | fix))
    assert cli("export", run, tmp_path / "out")[0] == 0
    before, after = tensors_in(base), tensors_in(tmp_path / "out")
    changed = {name for name in before if not torch.equal(before[name][:260].float(), after[name][:260].float())}
    assert changed == {"model.embed_tokens.weight", "lm_head.weight"}
    assert {read(tmp_path / "out" / name)["eos_token_id"] for name in ("config.json", "generation_config.json")} == {
        size - 1
    }
    assert cli("generate", base, "--max-new-tokens", 1)[0] == 0


def test_a_model_without_its_tokenizer_is_not_given_bytes(tmp_path):
    save_random_llama(tmp_path / "base", vocab_size=300)
    for file in (tmp_path / "base").glob("tokenizer*"):
        file.unlink()
    (fix,) = advice(lambda: resolve(importing(tmp_path, tmp_path / "base")))
    resolve(importing(tmp_path, tmp_path / "base", fix))


@pytest.mark.parametrize(
    "nothing", [{"training.steps": 0}, {"optimizer.lr": 0.0}, {"training.steps": 0, "plugins.lora.rank": 2}]
)
def test_a_run_that_changes_nothing_gives_back_every_file_as_does_exporting_the_folder(base, tmp_path, cli, nothing):
    rewrite_tensors(base, {"vision.weight": torch.ones(3, dtype=torch.float16), "model.norm.weight": torch.rand(32)})
    (base / "preprocessor_config.json").write_text("{}")
    run, _ = train(importing(tmp_path, base, {"training.seq_len": 8, **nothing}))
    original = shutil.move(base, tmp_path / "moved")
    for number, source in enumerate((run, original)):
        out = tmp_path / f"out-{number}"
        assert cli("export", source, out)[0] == 0
        torch.testing.assert_close(tensors_in(out), tensors_in(original), atol=0, rtol=0)
        for file in original.glob("*.json"):
            assert read(out / file.name).items() >= read(file).items()
        assert read(out / "config.json")["rope_theta"] == 100  # For transformers 4.


def test_the_command_of_a_finished_fine_tune_can_be_given_again(base, tmp_path, capsys):
    for _ in range(2):
        Trainer(importing(tmp_path, base, {"training.seq_len": 8})).train()
    assert "Changed" not in capsys.readouterr().err


def test_peek_does_not_open_the_weights_of_a_tied_model(base, tmp_path, cli):
    edit_json(base / "config.json", tie_word_embeddings=True)
    (base / "model.safetensors").write_text("On the hub, opening this would download it.")
    (tmp_path / "run.toml").write_text(to_toml(importing(tmp_path, base, {"training.seq_len": 8})))
    assert cli("peek", tmp_path / "run.toml")[0] == 0


@pytest.mark.parametrize("source", ["model", "run"])
def test_an_added_token_and_a_longer_context_reach_every_setting(base, tmp_path, cli, source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|end|>"], "pad_token": "<|pad|>"})
    tokenizer.chat_template = TURNS
    tokenizer.save_pretrained(tmp_path / "more")
    settings = {"model.tokenizer": str(tmp_path / "more"), "training.seq_len": 32}
    settings["training.dataset_path"] = str(write_chats(tmp_path / "chats.jsonl", [chat("Hi", "Yes")]))
    if source == "run":
        settings |= {"checkpoint.initial_load_path": train(importing(tmp_path, base, run="first"))[0]}
        settings |= {"checkpoint.initial_load_in_hf": False}
    run, out = train(importing(tmp_path, base, settings))[0], tmp_path / "out"
    assert cli("export", run, out)[0] == 0
    config, generation, end = (
        read(out / "config.json"),
        read(out / "generation_config.json"),
        tokenizer.vocab["<|end|>"],
    )
    assert (config["vocab_size"], config["max_position_embeddings"], generation["eos_token_id"]) == (
        272,
        32,
        [269, end],
    )
    assert config["pad_token_id"] == generation["pad_token_id"] == tokenizer.pad_token_id
    assert read(out / "tokenizer_config.json")["model_max_length"] == 32
    torch.testing.assert_close(
        tensors_in(out)["lm_head.weight"][:270].float(), tensors_in(base)["lm_head.weight"].float()
    )


@pytest.mark.parametrize("own_tokenizer", [True, False])
def test_a_run_takes_the_shape_tokenizer_template_and_context_of_the_one_that_it_starts_from(
    tmp_path, cli, own_tokenizer
):
    first = {"training.seq_len": 64, "data.chat_template": "plain", "training.steps": 1}
    first["model.tokenizer"] = str(trained_tokenizer(tmp_path / "own")) if own_tokenizer else None
    parent, before = train(tiny_config(tmp_path, first, "parent"))
    shutil.rmtree(tmp_path / "own", ignore_errors=True)
    settings = {
        "checkpoint.initial_load_in_hf": False,
        "checkpoint.initial_fresh": ["layers.1"],
        "training.seq_len": 32,
    }
    settings["training.dataset_path"] = str(write_chats(tmp_path / "chats.jsonl", [chat("Hi", "Yes")]))
    train(importing(tmp_path, parent, settings))
    shutil.rmtree(parent)
    run, after = train(importing(tmp_path, parent, settings | {"training.steps": 2}))
    for (name, one), other in zip(before.named_parameters(), after.parameters(), strict=True):
        assert torch.equal(one, other) != name.startswith("layers.1")
    assert cli("export", run, tmp_path / "out")[0] == 0
    assert read(tmp_path / "out/config.json")["max_position_embeddings"] == 64


def test_new_layers_are_refused_with_the_setting_that_starts_them_anew(imported, tmp_path):
    deeper = {"model.args": {"n_layers": 3}}
    (fix,) = advice(lambda: resolve(importing(tmp_path, imported[0], deeper)))
    model = imported_model(importing(tmp_path, imported[0], deeper | fix))
    assert torch.equal(model.layers[1].attention.wv.weight, imported[1].model.layers[1].self_attn.v_proj.weight)
    with pytest.raises(ConfigError, match="extra: model.layers.1"):
        resolve(importing(tmp_path, imported[0], {"model.args": {"n_layers": 1}}))
    with pytest.raises(ConfigError, match="initial_fresh has 'atention', .*did you mean attention"):
        resolve(importing(tmp_path, imported[0], {"checkpoint.initial_fresh": ["atention"]}))


@pytest.mark.parametrize("is_run", [False, True])
def test_a_model_with_an_encoder_of_its_own_starts_from_a_language_model(imported, tmp_path, is_run):
    llama = get_train_spec("llama3")

    class WithEncoder(llama.model_cls):
        def __init__(self, args):
            super().__init__(args)
            self.encoder = torch.nn.Linear(2, 2, bias=False)

        def init_weights(self, buffer_device=None):
            super().init_weights()
            torch.nn.init.ones_(self.encoder.weight)

    settings = {"checkpoint.initial_fresh": ["encoder"], "checkpoint.initial_load_in_hf": not is_run}
    model = imported_model(importing(tmp_path, imported[2 * is_run], settings), replace(llama, model_cls=WithEncoder))
    assert model.encoder.weight.eq(1).all() and torch.equal(model.output.weight, imported[1].lm_head.weight)


def test_a_head_that_differs_from_the_embedding_is_not_tied_as_in_transformers(imported, tmp_path):
    edit_json((source := shutil.copytree(imported[0], tmp_path / "source")) / "config.json", tie_word_embeddings=True)
    tokens, theirs = torch.arange(9)[None], transformers.AutoModelForCausalLM.from_pretrained(source)
    torch.testing.assert_close(
        imported_model(importing(tmp_path, source))(tokens), theirs(tokens).logits, atol=1e-4, rtol=0
    )


def test_a_setting_that_our_family_lacks_names_the_spec_that_has_it(imported, tmp_path):
    edit_json((source := shutil.copytree(imported[0], tmp_path / "source")) / "config.json", hidden_act="gelu")
    resolve(importing(tmp_path, source, advice(lambda: resolve(importing(tmp_path, source)))[-1]))


def test_an_adapter_that_could_not_export_stops_the_run_at_its_start(tmp_path):
    llama = get_train_spec("llama3")

    class Own(llama.model_cls):
        pass

    class Forgetful(llama.state_dict_adapter):
        model_cls = Own
        names: ClassVar = {key: x for key, x in llama.state_dict_adapter.names.items() if key != "norm.weight"}

    with pytest.raises(ConfigError, match="could not be exported .*no Hugging Face name for norm.weight"):
        Trainer(tiny_config(tmp_path), spec=replace(llama, model_cls=Own, state_dict_adapter=Forgetful))
    assert not (tmp_path / "run").exists()


def test_rope_scaling_stretches_the_length_that_the_weights_have(tmp_path):
    scaled = {"model.args.rope_scaling": {"factor": 4.0}, "training.steps": 1}
    (fix,) = advice(lambda: resolve(tiny_config(tmp_path, scaled)))
    assert (
        resolve(
            tiny_config(tmp_path, copy.deepcopy(scaled) | fix)
        ).model_args.rope_scaling.original_max_position_embeddings
        == 16
    )
    parent, _ = train(tiny_config(tmp_path, {"training.seq_len": 8, "training.steps": 1}, "parent"))
    branch = {"checkpoint.initial_load_path": parent, "checkpoint.initial_load_model_only": False}
    for steps in (2, 3):  # The second launch resumes.
        _, model = train(tiny_config(tmp_path, scaled | branch | {"training.steps": steps}))
        assert model.rotary.scaling.original_max_position_embeddings == 8


def sentencepiece_style(folder, tokenizer_class):
    """In Llama 2's form, from which its class departs after special tokens."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    steps = [
        tokenizers.normalizers.NFKC(),
        tokenizers.normalizers.Prepend("▁"),
        tokenizers.normalizers.Replace(" ", "▁"),
    ]
    backend.normalizer = tokenizers.normalizers.Sequence(steps)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(pieces[:3])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": tokenizer_class, "legacy": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def older_form(folder):
    load_tokenizer(trained_tokenizer(folder)).backend.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", add_bos_token=True)


def unused_bos(folder):
    edit_json(trained_tokenizer(folder) / "tokenizer_config.json", bos_token="<s>")


FORMS = {
    "a BOS that is never added": unused_bos,
    "vocab.json, with EOS as BOS": older_form,
    "Llama's class": lambda folder: sentencepiece_style(folder, "LlamaTokenizer"),
    "a plain class": lambda folder: sentencepiece_style(folder, "PreTrainedTokenizerFast"),
}


@pytest.mark.parametrize("form", FORMS)
def test_prompts_pairs_and_bytes_are_those_of_transformers(tmp_path, cli, form):
    save_random_llama(base := tmp_path / "base", vocab_size=272)
    FORMS[form](base)
    ours, theirs = load_tokenizer(base), transformers.AutoTokenizer.from_pretrained(base)
    asked, whole = (theirs.encode(text) for text in (f"a{theirs.eos_token}a", f"a{theirs.eos_token}a a"))
    assert encode_pair(ours, f"a{theirs.eos_token}a", " a") == (asked, whole[len(asked) :])
    assert encode_pair(ours, "", "a")[0] == [theirs.bos_token_id]

    pairs = write_chats(tmp_path / "pairs.jsonl", [{"prompt": "a", "completion": " a"}])
    trainer = Trainer(importing(tmp_path, base, {"training.dataset_path": str(pairs)}))
    trainer.train()
    assert trainer.dataloader.corpus.sample(0).tokens.tolist() == theirs.encode("a a" + theirs.eos_token)
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(f"a{theirs.eos_token}a") == asked

    texts = ["a a", " a ﬁ", "é"]  # NFKC shortens the ligature.
    figures = json.loads(
        cli("eval", base, "--data", write_chats(tmp_path / "a.jsonl", [{"text": t} for t in texts]), "--json")[1]
    )
    scored = sum(len(theirs.encode(text)) + 1 for text in texts) - 1
    size = len("".join(texts).encode()) - (not ours.start_ids)  # Nothing predicts the very first token.
    assert figures["loss"] * scored / figures["bits_per_byte"] / torch.tensor(2).log() == pytest.approx(size)


def test_a_tokenizer_is_read_from_a_url(tmp_path):
    fsspec.filesystem("memory").put(str(trained_tokenizer(tmp_path / "own")), f"/{tmp_path.name}", recursive=True)
    for place in (f"memory://{tmp_path.name}", f"memory://{tmp_path.name}/tokenizer.json"):
        assert load_tokenizer(place).fingerprint == load_tokenizer(tmp_path / "own").fingerprint


def test_training_a_tokenizer_onto_a_full_disk_leaves_one_line_and_no_file(tmp_path, cli, monkeypatch):
    corpus, write = write_corpus(tmp_path / "a.jsonl"), Path.write_text

    def full(path, text, **options):
        write(path, text[:9])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    status, _, error = cli("tokenizer", "train", corpus, "--vocab-size", 260, "--out", tmp_path / "out")
    assert status == 2 and "No space left on device; make room" in error and not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("pad", "tied", "names_flavor"), [(32, True, False), (0, False, True), (-229, False, False), (None, False, False)]
)
def test_an_import_gets_the_gradients_of_transformers_also_in_the_row_of_its_padding(tmp_path, pad, tied, names_flavor):
    theirs = save_random_llama(tmp_path / "base", pad_token_id=pad, tie_word_embeddings=tied)
    _, ours = train(importing(tmp_path, tmp_path / "base", as_flavor(tie_embeddings=tied) if names_flavor else {}))
    ours.zero_grad()
    tokens = torch.tensor([[0, 32, 7, 32, 9]])
    ours(tokens).square().mean().backward()
    theirs(tokens).logits.square().mean().backward()
    torch.testing.assert_close(ours.tok_embeddings.weight.grad, theirs.model.embed_tokens.weight.grad)


def test_a_run_with_a_flavor_keeps_what_it_took_from_its_start_as_it_resumes_and_in_its_children(tmp_path):
    save_random_llama(tmp_path / "base", pad_token_id=32)
    runs = [train(importing(tmp_path, tmp_path / "base", as_flavor() | {"training.steps": steps})) for steps in (1, 2)]
    runs += [train(importing(tmp_path, runs[0][0], as_flavor() | {"checkpoint.initial_load_in_hf": False}, "child"))]
    for _, model in runs:
        assert (model.tok_embeddings.padding_idx, model.args.rope_scaling.original_max_position_embeddings) == (32, 16)
