import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.plugins.runs import LORA, SAVING, TOKENS, History, StopAfter, build, train, weights_of
from tests.tiny import logged, tiny_config
from torchtitan_like import PluginConfigError, Trainer, TrainSpec
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.engine import build_unsplit
from torchtitan_like.plugins import AdapterBase, export_adapter, final_weights


def adapted(model):
    return [name.removesuffix(".lora_A") for name, _ in model.named_parameters() if name.endswith("lora_A")]


def test_lora_starts_from_the_plain_model_and_trains_only_its_factors(tmp_path):
    plain, history = History(), History()
    full = train(tmp_path, {"training.steps": 1}, "full", [plain])
    trainer = train(tmp_path, LORA, callbacks=[history])
    assert logged(trainer.config)[0] == pytest.approx(logged(full.config)[0], rel=1e-6)
    for name, initial in plain.weights[0].items():
        assert torch.equal(history.weights[0][name], initial) and torch.equal(history.weights[-1][name], initial)
    factors = history.weights[0].keys() - plain.weights[0].keys()
    assert len(factors) == 2 * 7 * 2 and history.gradients[-1].keys() == factors
    assert all(gradient.any() for gradient in history.gradients[-1].values())
    assert sum(len(optimizer.state) for optimizer in trainer.optimizers) == len(factors)


def test_merged_weights_give_the_plain_model_the_same_logits(tmp_path):
    trainer = train(tmp_path, LORA | SAVING)
    merged = final_weights(open_checkpoint(tmp_path / "run"))
    (plain,) = train(tmp_path, {"training.steps": 1}, "plain").model_parts
    plain.load_state_dict({name: merged.read(name) for name in merged.names})
    torch.testing.assert_close(plain(TOKENS), trainer.model_parts[0](TOKENS), rtol=0, atol=1e-6)
    weight, a, b = (weights_of(trainer)[f"layers.0.attention.wq.{name}"] for name in ("weight", "lora_A", "lora_B"))
    assert (b @ a).abs().max() > 1e-3
    torch.testing.assert_close(merged.read("layers.0.attention.wq.weight"), weight + 12 / 3 * b @ a)


def test_frozen_weights_are_written_once_and_outlive_retention(tmp_path):
    settings = LORA | SAVING | {"training.steps": 5, "checkpoint.keep_latest_k": 2}
    unbroken = train(tmp_path, settings, "unbroken")
    train(tmp_path, settings, callbacks=[StopAfter(3)])
    resumed = train(tmp_path, settings)
    assert logged(resumed.config) == logged(unbroken.config)
    root = tmp_path / "run" / "checkpoint"
    assert sorted(path.name for path in root.glob("step-*")) == ["step-4", "step-5"]
    assert len(list(root.glob("frozen-*"))) == 1
    saved = open_checkpoint(root)
    assert all("lora_" in key for key in saved.manifest.tensors)
    assert torch.equal(saved.read_weight("output.weight"), weights_of(unbroken)["output.weight"])


def test_lora_starts_from_a_full_run_and_no_longer_needs_it(tmp_path):
    base = train(tmp_path, SAVING, "base")
    train(tmp_path, LORA | SAVING | {"checkpoint.initial_load_path": str(tmp_path / "base")})
    shutil.rmtree(tmp_path / "base")
    saved = open_checkpoint(tmp_path / "run")
    assert all(torch.equal(saved.read_weight(name), weight) for name, weight in weights_of(base).items())


@pytest.mark.parametrize("run", ["first", "second"], ids=["resume", "new run"])
def test_trained_updates_are_not_loaded_at_another_scale(tmp_path, run):
    first = train(tmp_path, LORA | SAVING, "first")
    start = {"checkpoint.initial_load_path": str(tmp_path / "first")} if run == "second" else {}
    later = LORA | SAVING | start | {"training.steps": 10}
    with pytest.raises(PluginConfigError, match=r"plugins.lora.alpha = 16, but .* trained with 12"):
        build(tmp_path, later | {"plugins.lora.alpha": None}, run)
    trainer = build(tmp_path, later, run)
    torch.testing.assert_close(trainer.model_parts[0](TOKENS), first.model_parts[0](TOKENS))
    trainer.close()


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("wq, wv", [f"layers.{layer}.attention.{name}" for layer in (0, 1) for name in ("wq", "wv")]),
        ("model.layers.0.self_attn.q_proj,lm_head", ["layers.0.attention.wq", "output"]),
        (["up_proj"], [f"layers.{layer}.feed_forward.w3" for layer in (0, 1)]),
        (["layers.1.*.w[12]", "output"], ["layers.1.feed_forward.w1", "layers.1.feed_forward.w2", "output"]),
    ],
)
def test_targets_are_patterns_over_whole_levels_of_a_name(tmp_path, targets, expected):
    assert adapted(build_unsplit(tiny_config(tmp_path, {"plugins.lora.targets": targets})).blueprint) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": ["embed_tokens"]}, "tok_embeddings is an embedding; move it to lora.modules_to_save"),
        ({"modules_to_save": "wte"}, "lora.modules_to_save has 'wte', which matches no parameter"),
        ({"targets": ["c_attn"]}, r"lora.targets has 'c_attn', which matches no nn.Linear.*layers.\*.attention.wq"),
        ({"targets": ["output"]}, "output has a tied weight"),
        ({"targets": []}, "selects no nn.Linear"),
        ({"rank": 0}, "plugin lora: plugins.lora.rank = 0: it must be greater than 0"),
        ({"rank": 10**9}, "use at most plugins.lora.rank = 32"),
        ({"alpha": "big"}, "plugins.lora.alpha = 'big': expected float"),
        ({"rnak": 4}, "plugins.lora.rnak is not a setting; did you mean rank?"),
    ],
)
def test_bad_settings_are_refused_by_key(tmp_path, settings, message):
    with pytest.raises(PluginConfigError, match=message):
        build(tmp_path, {"plugins.lora": settings, "model.args.tie_embeddings": True})


class Bypassing(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.words, self.mix, self.logits = nn.Embedding(300, 8), nn.Linear(8, 8), nn.Linear(8, 300)
        self.experts = nn.Parameter(torch.empty(2, 8, 8))

    def init_weights(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, tokens):
        return self.logits(F.linear(self.words(tokens), self.mix.weight))


@pytest.mark.parametrize(
    ("targets", "message"), [(None, "selects mix, which the model never calls"), ("experts", "stack of matrices")]
)
def test_a_target_that_could_not_learn_is_refused(tmp_path, targets, message):
    config = tiny_config(tmp_path, {"model.args": None, "plugins.lora.targets": targets, "checkpoint.enable": False})
    with pytest.raises(PluginConfigError, match=message):
        Trainer(config, spec=TrainSpec(Bypassing, {"only": {}})).train()


@pytest.mark.parametrize("whole", [None, "lm_head,norm"])
def test_peft_loads_the_averaged_adapter_with_the_logits_of_the_merged_model(tmp_path, whole):
    import peft
    import transformers

    settings = {"plugins.ema.decay": 0.5, "plugins.lora.targets": "wq,wk,wo,layers.1.*.w2,output"}
    if whole:
        settings |= {
            "plugins.lora.targets": "wq",
            "plugins.lora.modules_to_save": whole,
            "model.args.tie_embeddings": True,
        }
    trainer = train(tmp_path, LORA | SAVING | settings)
    saved, adapter = open_checkpoint(tmp_path / "run"), trainer.spec.state_dict_adapter(trainer.model_args, None)
    merged = final_weights(saved)
    base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**adapter.hf_config()))
    base.load_state_dict(adapter.to_hf({name: saved.read_weight(name) for name in merged.names}), strict=not whole)
    tied = ["tok_embeddings.weight", "output.weight"]
    assert trainer.blueprint.output.weight.requires_grad == bool(whole)
    with torch.no_grad():
        for module in (base.model.embed_tokens, base.model.norm) if whole else ():
            module.weight.mul_(0.5)  # Only the adapter is to have the trained values.
    without = base(TOKENS).logits

    named = AdapterBase("base", lambda name: next(iter(adapter.to_hf({name: TOKENS}))), ties=[tied] * bool(whole))
    for name, content in export_adapter(saved, named).items():
        (tmp_path / name).write_bytes(content)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path)(TOKENS).logits
    ours = trainer.spec.model_cls(trainer.model_args)
    ours.load_state_dict({name: merged.read(name) for name in merged.names}, strict=not whole)
    torch.testing.assert_close(theirs, ours(TOKENS), rtol=0, atol=1e-6)
    assert (theirs - without).abs().max() > 1e-2


def test_an_update_is_not_rounded_to_the_precision_of_a_bfloat16_checkpoint(tmp_path):
    last = {"checkpoint.last_save_model_only": True, "checkpoint.export_dtype": "bfloat16", "optimizer.lr": 1e-5}
    train(tmp_path, LORA | SAVING | last | {"training.steps": 1})
    saved, linear = open_checkpoint(tmp_path / "run"), "layers.0.attention.wv"
    weight, a, b = (saved.read_weight(f"{linear}.{name}").float() for name in ("weight", "lora_A", "lora_B"))
    update = final_weights(saved).read(f"{linear}.weight") - weight
    assert (update - 12 / 3 * b @ a).norm() < 0.01 * update.norm()
