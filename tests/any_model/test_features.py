"""The rest of the trainer with `model.name = "transformers"`, and what that spec refuses."""

import copy
import json
from functools import partial

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.any_model.cases import BASE, Case
from tests.any_model.shrink import tiny_folder
from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import Trainer, engine
from torchtitan_like.callback import Callback
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.inference.sampling import Sampling, generate
from torchtitan_like.model.init import initialise
from torchtitan_like.models.transformers.model import _constructed
from torchtitan_like.tools.generate import load_model

TOKENS = torch.arange(40, 72)[None]
SHORT = ("--training.seq_len", 32, "--training.mixed_precision_param", "float32")


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("gpt2"), "gpt2").save()


def scratch(folder, kind, settings=None, **fields):
    return BASE | {"model.flavor": str(tiny_folder(folder / kind, kind, **fields))} | (settings or {})


def test_a_muon_run_resumes_generates_and_evaluates_without_its_config_file(cli, tmp_path):
    settings = {"optimizer.name": "Muon", "optimizer.lr": 0.01, "checkpoint.enable": True, "training.steps": 3}
    settings |= {"model.args.intermediate_size": 40, "activation_checkpoint.mode": "full", "checkpoint.interval": 2}
    settings = scratch(tmp_path, "mistral", settings)
    Trainer(unbroken := tiny_config(tmp_path, settings, "unbroken")).train()
    (trainer := Trainer(config := tiny_config(tmp_path, settings))).callbacks.insert(0, StopAt(2))
    trainer.train()
    Trainer(config).train()
    assert logged(config) == logged(unbroken) and logged(config)[-1] < logged(config)[0]

    (tmp_path / "mistral" / "config.json").unlink()
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    theirs, (ours, tokenizer) = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), load_model(tmp_path / "run")
    assert type(theirs).__name__ == "MistralForCausalLM" and theirs.config.intermediate_size == 40
    torch.testing.assert_close(ours(TOKENS), theirs(TOKENS).logits)
    expected = theirs.generate(TOKENS, max_new_tokens=12, do_sample=False)[0, 32:].tolist()
    assert generate(ours, tokenizer, TOKENS[0].tolist(), 12, Sampling(0)) == tokenizer.decode(expected)
    (text := tmp_path / "text.txt").write_text("the loss falls on every rank " * 9)
    losses = [json.loads(cli("eval", tmp_path / name, "--data", text, "--json", *SHORT)[1]) for name in ("run", "out")]
    assert losses[0]["loss"] == pytest.approx(losses[1]["loss"], rel=1e-5)


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def after_step(self, trainer, result):
        trainer.stop_reason = "a test" if trainer.step == self.step else None


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_takes_the_models_own_names_and_peft_loads_the_adapter(cli, gpt2):
    settings = {"plugins.lora.targets": ["c_attn"], "checkpoint.enable": True, "optimizer.lr": 9.0}
    Trainer(gpt2.config("lora", settings)).train()
    run, base = gpt2.folder / "lora", AutoModelForCausalLM.from_pretrained(gpt2.folder / "model")
    assert cli("export", run, gpt2.folder / "adapter", "--adapter")[0] == 0
    assert cli("export", run, gpt2.folder / "merged")[0] == 0
    before, merged = base(TOKENS).logits, AutoModelForCausalLM.from_pretrained(gpt2.folder / "merged")(TOKENS).logits
    assert (before - merged).abs().max() > 1e-2
    torch.testing.assert_close(PeftModel.from_pretrained(base, gpt2.folder / "adapter")(TOKENS).logits, merged)


def test_a_later_stage_draws_the_weights_of_one_process(tmp_path):
    """None of the library's rules sets LoRA's factors, so its constructor runs amid the draws."""
    config, cpu = tiny_config(tmp_path, scratch(tmp_path, "gemma2", {"plugins.lora.rank": 2})), torch.device("cpu")
    blueprint = engine.build_unsplit(config, engine.find_spec(config)).blueprint
    names, drawn = list(dict(blueprint.named_parameters())), []
    for skipped in (0, len(names) // 2):
        _constructed.cache_clear()  # As in a new process.
        initialise([part := copy.deepcopy(blueprint).to_empty(device=cpu)], blueprint, 0, cpu, names[:skipped])
        drawn.append({name: part.get_parameter(name) for name in names[len(names) // 2 :]})
    torch.testing.assert_close(*drawn, rtol=0, atol=0)


def test_generation_goes_on_past_the_last_position(cli, gpt2):
    status, out, _ = cli("generate", gpt2.folder / "model", "--prompt", "a" * 126, "--max-new-tokens", 6)
    assert status == 0 and len(out.strip()) > 126


def test_blocks_compile_whole_and_are_recomputed(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    settings = scratch(tmp_path, "mistral", {"training.steps": 2})
    changes = {"compile.enable": True, "compile.components": ["model"], "activation_checkpoint.mode": "full"}
    for config in (configs := [tiny_config(tmp_path, settings), tiny_config(tmp_path, settings | changes, "compiled")]):
        Trainer(config).train()
    assert logged(configs[1]) == pytest.approx(logged(configs[0]), rel=1e-5)


def test_plan_needs_only_the_config_of_a_large_model(cli, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mistral", "num_hidden_layers": 4}')
    status, out, err = cli("plan", tiny_file(tmp_path, BASE | {"model.flavor": str(tmp_path)}), "--gpus", 1)
    assert status == 0, err
    assert "1,134,596,096 parameters" in out + err


def test_code_in_the_folder_is_never_run(tmp_path):
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    settings = scratch(tmp_path, "gpt2", auto_map=names)
    (tmp_path / "gpt2" / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert type(engine.resolve(tiny_config(tmp_path, settings)).blueprint.inner).__name__ == "GPT2LMHeadModel"
    (tmp_path / "gpt2" / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": names}))
    with pytest.raises(ConfigError, match="never run"):
        engine.resolve(tiny_config(tmp_path, settings))
    assert not (tmp_path / "ran").exists()


DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
CONTEXT = {"parallelism.context_parallel_degree": 2, "training.seq_len": 256}


@pytest.mark.parametrize(
    ("kind", "fields", "settings", "message"),
    [
        ("gpt2", {}, {"model.flavor": None}, "needs model.flavor"),
        ("gpt2", {}, {"model.args.n_layerz": 1}, "n_layerz is not a field.*n_layer"),
        ("gpt2", {}, {"training.seq_len": 256}, "more than the 128 positions"),
        ("gpt2", {"model_type": "vit"}, {}, "no causal language model"),
        ("bert", {"is_decoder": False}, {}, "see later ones.*is_decoder = true"),
        ("llama", {"rope_parameters": DYNAMIC}, CONTEXT, "rotary table"),
        ("llama4_text", {"floor_scale": 128}, CONTEXT, "counts positions itself"),
    ],
)
def test_what_would_go_wrong_is_refused(tmp_path, kind, fields, settings, message):
    with pytest.raises(ConfigError, match=message):
        engine.resolve(tiny_config(tmp_path, scratch(tmp_path, kind, settings, **fields)))


def test_the_error_for_another_family_names_this_spec(gpt2):
    for name in ("llama3", "falcon"):
        with pytest.raises(ConfigError, match='"transformers"'):
            engine.resolve(gpt2.config("other", {"model.name": name}))


def test_a_model_that_is_only_used_gets_no_advice_on_training(cli, gpt2):
    status, _, err = cli("generate", gpt2.folder / "model", "--prompt", "a", "--max-new-tokens", 1)
    assert status == 0 and "Dropout" not in err
