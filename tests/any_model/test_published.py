"""What published checkpoints have and tiny configs lack: depth, image encoders, float32 routers and odd settings."""

import json
import re
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.any_model.cases import Case
from tests.any_model.published import TOKENS, Published, tensors_in
from tests.data.test_meaning import advice
from tests.gpu_rules.stand_in import as_on_a_gpu
from tests.hub.models import edit_json, train
from tests.tiny import logged
from torchtitan_like import Trainer, engine
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.models.transformers.survey import survey_of
from torchtitan_like.runtime.layouts import parse_layout


def published(folder, kind, **changes):
    case = Case(folder, kind, **changes)
    (model := Published(folder, case.flavor, case.settings)).save()
    return model


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # Those for the other of its two classes.
@pytest.mark.parametrize("kind", ["qwen3_5", "mamba"])  # An encoder that the causal class lacks; linears that are read.
def test_a_published_model_comes_back_and_peft_loads_its_adapter(tmp_path, kind):
    model = published(tmp_path, kind)
    assert (model.comes_back(), model.adapts()) == (None, None)


def test_old_buffers_labels_and_names_without_a_prefix_come_back(tmp_path):
    model = published(tmp_path, "gpt2")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors_in(model.base).items()}
    for file in model.base.glob("model*"):
        file.unlink()
    save_file(tensors | {"h.0.attn.masked_bias": torch.tensor(-1e4)}, model.base / "model.safetensors")
    edit_json(model.base / "config.json", id2label={"0": "LABEL_0"}, label2id={"LABEL_0": 0})
    assert model.comes_back() is None


def test_an_image_encoder_is_neither_decayed_nor_adapted(tmp_path, cli):
    model = published(tmp_path, "gemma3")
    for run, more in {"whole": {}, "lora": {"plugins.lora.targets": ["q_proj"]}}.items():
        model.train(run, {"optimizer.name": "AdamW", "optimizer.lr": 0.1, **more})
        assert cli("export", tmp_path / run, tmp_path / f"{run}-out")[0] == 0
        before, after = tensors_in(model.base), tensors_in(tmp_path / f"{run}-out")
        changed = [
            name for name in before if before[name].dtype != after[name].dtype or (before[name] != after[name]).any()
        ]
        assert changed and all("language_model" in name for name in changed)


def test_a_deep_model_is_surveyed_on_a_few_blocks_and_trains_as_in_the_library(tmp_path):
    case = Case(tmp_path, "qwen3_next", num_hidden_layers=12)
    assert case.run(["documents"])[0]["one process"] == "ok" and case.settings["model.args.output_router_logits"]
    survey = survey_of(engine.resolve(case.config("run")).model_args.text())
    assert len(survey.repeated) == 7 and len(survey.experts) == len(survey.balance.routers) == 12 and not survey.unused


@pytest.mark.parametrize("compiled", [False, True])
def test_a_router_that_the_library_keeps_in_float32_is_not_rounded(tmp_path, compiled):
    case = Case(tmp_path, "deepseek_v3").save()
    trainer = Trainer(case.config("run"))
    trainer.close()
    router, x = trainer.model_parts[0].model.layers[1].mlp.gate, torch.randn(2, 5, 64)
    wanted = router(x)

    def recomputed(x):
        return torch.utils.checkpoint.checkpoint(router, x, use_reentrant=False)

    with torch.autocast("cpu", torch.bfloat16):
        got = (torch.compile(recomputed, backend="aot_eager", fullgraph=True) if compiled else router)(x)
    torch.testing.assert_close(got, wanted)


@pytest.mark.skipif("bailing_hybrid" not in transformers.CONFIG_MAPPING, reason="this `transformers` lacks the type")
def test_a_gpu_leaves_in_float32_what_the_library_does(tmp_path):
    assert published(tmp_path, "bailing_hybrid").casts() is None  # A router, and a recurrence's own weights.


def routers_as_on_gpus(configs):
    """For each run, the dtypes in which a router's weight and the weights beside it were used."""
    found = []
    for config in configs:
        with as_on_a_gpu(compiles=False):
            trainer, used = Trainer(config), set()
            for module in trainer.model_parts[0].modules():
                kind = "router" if "Router" in type(module).__name__ else "linear"
                if kind == "router" or isinstance(module, torch.nn.Linear):
                    module.register_forward_pre_hook(partial(note_dtype, used, kind))
            trainer.train()
        found.append(used)
    return found


def note_dtype(used, kind, module, args):
    used.add((kind, module._parameters["weight"].dtype))


def test_no_layout_rounds_a_float32_router(tmp_path):
    if list(transformers.DeepseekV3ForCausalLM._keep_in_fp32_modules_strict) == ["e_score_correction_bias"]:
        pytest.skip("this `transformers` rounds the router's weight itself")
    case = Case(tmp_path, "deepseek_v3", {"training.mixed_precision_param": "bfloat16", "training.steps": 2}).save()
    transformers.AutoConfig.from_pretrained(tmp_path / "model").save_pretrained(tmp_path / "model")  # With every key.
    one_row = {"training.local_batch_size": 1}
    splits = [
        parse_layout("dp_shard=2").overrides() | {"model.name": "deepseek_v3"},
        parse_layout("dp_replicate=2").overrides() | one_row,
        parse_layout("tp=2").overrides(),
        parse_layout("dp_shard=2").overrides() | {"training.exact": True},
    ]
    configs = [case.config(f"run-{number}", split) for number, split in enumerate([one_row, *splits])]
    used = routers_as_on_gpus(configs[:1]) + run_ranks(2, routers_as_on_gpus, configs[1:])[0]
    assert used == [{("router", torch.float32), ("linear", torch.bfloat16)}] * 5
    Trainer(wide := case.config("wide", {"training.mixed_precision_param": "float32"})).train()
    for config in configs:
        assert logged(config) == pytest.approx(logged(wide), rel=5e-3)


@pytest.mark.parametrize("kind", ["dbrx", "xmod"])
def test_a_model_that_writes_results_into_float32_tensors_trains_under_autocast(tmp_path, kind):
    case = Case(tmp_path, kind).save()
    configs = [case.config(dtype, {"training.mixed_precision_param": dtype}) for dtype in ("float32", "bfloat16")]
    for config in configs:
        Trainer(config).train()
    assert logged(configs[1]) == pytest.approx(logged(configs[0]), rel=2e-3)


def test_from_scratch_the_token_ids_are_the_tokenizers_and_no_real_token_is_padding(tmp_path, cli):
    case = Case(tmp_path, "llama", pad_token_id=32, rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    scratch = {"model.flavor": str(case.flavor), "checkpoint.initial_load_path": None, "checkpoint.enable": True}
    run, model = train(case.config("run", scratch | {"checkpoint.initial_load_in_hf": None, "training.seq_len": 160}))
    assert model.model.embed_tokens.weight[32].any() and cli("export", run, tmp_path / "out")[0] == 0
    config = json.loads((tmp_path / "out/config.json").read_text())
    wanted = {"pad_token_id": None, "eos_token_id": 256, "max_position_embeddings": 160, "rope_theta": 77.0}
    assert {key: config[key] for key in wanted} == wanted


def test_a_changed_rotary_setting_reaches_the_model_and_both_spellings_of_the_export(tmp_path, cli):
    model = published(tmp_path, "qwen2")
    config = json.loads((model.base / "config.json").read_text())
    del config["rope_parameters"]
    yarn = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16}
    (model.base / "config.json").write_text(json.dumps(config | {"rope_theta": 100.0, "rope_scaling": yarn}))
    trainer, _ = model.train("run", {"model.args.rope_parameters.factor": 16.0})
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["factor"], config["max_position_embeddings"]) == (100, 16, 256)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(theirs(TOKENS).logits, trainer.model_parts[0](TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "fields", "settings"),
    [
        ("bert", {"is_decoder": False}, {}),
        ("deepseek_v3", {"output_router_logits": True}, {}),
        ("llama", {}, {"model.args.vocab_size": 200}),
        ("llama", {}, {"plugins.lora.rank": 99}),
        ("llama", {}, {"model.args.rope_theta": 5.0}),
        ("gpt2", {}, {"training.seq_len": 200}),
        ("opt", {}, {"model.args.layerdrop": 0.1}),
    ],
)
def test_a_refusal_names_a_setting_with_which_the_run_starts(tmp_path, kind, fields, settings):
    case = Case(tmp_path, kind, **fields).save()
    fix = advice(lambda: engine.resolve(case.config("run", settings)))[-1]
    if "model.args.rope_parameters.rope_theta" in fix:
        settings = {}
    engine.resolve(case.config("run", settings | fix))


def test_the_flags_that_notices_advise_work_in_a_composite_model(tmp_path, capsys):
    case = Case(tmp_path, "qwen3_5_moe")
    config = json.loads((case.flavor / "config.json").read_text())
    edit_json(case.flavor / "config.json", text_config=config["text_config"] | {"attention_dropout": 0.1})
    engine.resolve(case.save().config("run"))
    flags = dict(re.findall(r"--(model\S+) (true|RATE)", capsys.readouterr().err))
    assert len(flags) == 2
    run = engine.resolve(case.config("run", {key: x == "true" or 0.2 for key, x in flags.items()}))
    assert run.blueprint.wrapping.balance and run.model_args.active_rates == ["attention_dropout"]
