import base64
import json
import weakref

import fsspec
import pytest
import torch
import transformers

from tests.families import DEEPSEEK, DIFFUSION
from tests.hub.models import importing, save_random_llama, tensors_in, train
from tests.tiny import logged, tiny_config
from torchtitan_like import load_config
from torchtitan_like.data import load_tokenizer
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import RunError
from torchtitan_like.runtime.store import Location
from torchtitan_like.tools.export import plan_model
from torchtitan_like.tools.generate import load_model

TOKENS = torch.arange(80).view(2, 40) * 3
TEXT = " the loss  falls,\né 中"


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def test_transformers_loads_an_export_with_its_tokenizer_and_card(cli, tmp_path):
    settings = {"optimizer.lr": 0.1, "validation.enable": True, "validation.fraction": 0.2}
    config = tiny_config(tmp_path, settings | {"job.description": "```\n<b>https://me:hunter2@host/data"})
    run, ours = train(config)
    assert cli("export", run, tmp_path / "out")[:2] == (0, f"Exported step 3 to {tmp_path / 'out'}\n")

    theirs, tokenizer = load(tmp_path / "out"), transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(theirs(TOKENS).logits, ours(TOKENS), atol=1e-4, rtol=0)
    assert tokenizer(TEXT).input_ids == list(TEXT.encode()) and tokenizer.decode(list(TEXT.encode())) == TEXT
    assert theirs.generation_config.eos_token_id == tokenizer.eos_token_id == 256
    card = (tmp_path / "out/README.md").read_text()
    assert f"val_loss = {logged(config, 'val_loss')[-1]:.6g}  (step 3)" in card
    assert "````toml\n" in card and "lr = 0.1\n" in card and "hunter2" not in card


def test_a_tiktoken_tokenizer_is_exported_after_its_file_has_gone(cli, tmp_path):
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"ll"]
    file = tmp_path / "tokenizer.model"
    file.write_text("".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)))
    ours = load_tokenizer(file)
    run, _ = train(tiny_config(tmp_path, {"model.tokenizer": str(file), "training.steps": 1}))
    file.unlink()
    assert cli("export", run, tmp_path / "out")[0] == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXT).input_ids == [260, *ours.encode(TEXT)]


def test_an_imported_model_comes_back_with_identical_tensors_and_its_length_after_two_runs(cli, tmp_path):
    save_random_llama(tmp_path / "source", torch.bfloat16, tie_word_embeddings=True, max_position_embeddings=40)
    first, _ = train(importing(tmp_path, tmp_path / "source"))
    args = load_config(f"{first}/config.toml").model.args
    second = {"checkpoint.initial_load_in_hf": False, "model.args": args, "model.tokenizer": str(tmp_path / "source")}
    run, _ = train(importing(tmp_path, first, second, "second"))
    assert cli("export", run, tmp_path / "out", "--dtype", "bfloat16")[0] == 0
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "source"), atol=0, rtol=0)
    before, after = (transformers.AutoConfig.from_pretrained(tmp_path / name) for name in ("source", "out"))
    assert (after.max_position_embeddings, after.rope_parameters) == (40, before.rope_parameters)
    assert load(tmp_path / "out").dtype == torch.bfloat16


def test_shards_go_to_a_url_with_few_weights_in_memory(imported, tmp_path):
    _, theirs, run = imported
    trained, alive, counts = TrainedModel(run), weakref.WeakSet(), []
    read = trained.read

    def counting(name):
        counts.append(len(alive))
        alive.add(weight := read(name))
        return weight

    trained.read = counting
    plan_model(trained).write(Location.at(f"memory://{tmp_path.name}"), max_shard_bytes=20_000)
    fsspec.filesystem("memory").get(f"/{tmp_path.name}", str(tmp_path / "out"), recursive=True)
    assert len(counts) == 21 and max(counts) <= 1
    assert len(list((tmp_path / "out").glob("model-0000?-of-*.safetensors"))) > 3
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_a_failed_export_leaves_nothing(imported, tmp_path, monkeypatch):
    write = Location.write

    def fill_the_disk(self, data):
        if self.name == "config.json":
            assert len(self.parent.names()) > 4  # It comes last, so even a kill leaves nothing that loads.
            raise RunError("no space left")
        write(self, data)

    monkeypatch.setattr(Location, "write", fill_the_disk)
    with pytest.raises(RunError):
        plan_model(TrainedModel(imported[2])).write(Location.at(tmp_path / "out"), 10**9)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["."], "export overwrites nothing"),
        (["notes.txt"], "export overwrites nothing"),
        (["out", "--public"], "--public needs --push"),
        (["out", "--dtype", "int8"], "--dtype"),
        (["out", "--adapter"], "trained without [plugins.lora]"),
    ],
)
def test_a_refused_export_changes_nothing(imported, cli, tmp_path, monkeypatch, arguments, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    status, _, error = cli("export", imported[2], *arguments)
    assert status == 2 and named in error
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.txt": "mine"}


def test_lora_exports_merged_or_as_an_adapter_of_the_imported_model(imported, cli, tmp_path):
    import peft

    run, ours = train(importing(tmp_path, imported[0], {"plugins.lora.rank": 2, "optimizer.lr": 0.05}))
    assert cli("export", run, tmp_path / "merged")[0] == cli("export", run, tmp_path / "lora", "--adapter")[0] == 0
    assert json.loads((tmp_path / "lora/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        imported[0]
    )
    adapted = peft.PeftModel.from_pretrained(load(imported[0]), tmp_path / "lora")
    assert (ours(TOKENS) - imported[1](TOKENS).logits).abs().max() > 0.1
    for logits in (load(tmp_path / "merged")(TOKENS).logits, adapted(TOKENS).logits, load_model(run)[0](TOKENS)):
        torch.testing.assert_close(logits, ours(TOKENS), atol=1e-4, rtol=0)


def test_an_adapter_says_what_it_cannot_hold(imported, cli, tmp_path):
    run, _ = train(importing(tmp_path, imported[0], {"plugins.lora.rank": 2, "model.args": {"rope_theta": 7.0}}))
    assert "Unlike its base, the run had rope_theta = 7.0." in cli("export", run, tmp_path / "out", "--adapter")[2]


@pytest.mark.parametrize("family", [DEEPSEEK, DIFFUSION], ids=["experts", "masked"])
def test_the_card_of_an_adapter_loads_it_onto_a_base_that_has_its_own_code(cli, tmp_path, own_modules, family):
    base, _ = train(tiny_config(tmp_path, family | {"training.steps": 1}, "base"))
    assert cli("export", base, tmp_path / "source", "--with-code")[0] == 0
    lora = {"model.name": family["model.name"], "plugins.lora.rank": 2, "optimizer.lr": 0.05}
    run, ours = train(importing(tmp_path, tmp_path / "source", lora))
    assert cli("export", run, tmp_path / "out", "--adapter")[0] == 0
    usage = (tmp_path / "out/README.md").read_text().partition("```python")[2].partition("```")[0]
    exec(usage.replace("THIS_FOLDER_OR_REPOSITORY", str(tmp_path / "out")), names := {})
    torch.testing.assert_close(names["model"](TOKENS).logits, ours(TOKENS), atol=1e-4, rtol=0)


def test_the_card_of_a_continued_model_names_its_class_and_its_start(imported, cli, tmp_path):
    assert cli("export", imported[2], tmp_path / "out")[0] == 0
    head = (tmp_path / "out/README.md").read_text().partition("## Use")[0]
    assert "# llama3\n" in head and f"It started from `{imported[0]}`." in head
    run, _ = train(importing(tmp_path, imported[0], {"model.name": "transformers", "model.flavor": None}))
    assert cli("export", run, tmp_path / "any")[0] == 0
    assert "# llama\n" in (tmp_path / "any/README.md").read_text()
