import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.plugins.runs import LORA, SAVING, TOKENS, History, StopAfter, build, train
from tests.tiny import logged
from torchtitan_like import Callback, PluginConfigError
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.hub.inference.sampling import Sampling, generate
from torchtitan_like.plugins import final_weights

FLOAT8 = {"plugins.float8.emulate": True}


def test_freeze_leaves_the_matched_parameters_as_they_were(tmp_path):
    history = History()
    settings = {"plugins.freeze.patterns": "tok_embeddings,layers.0", "plugins.freeze.exclude": ["*norm"]}
    train(tmp_path, settings, callbacks=[history])
    first, last = history.weights[0], history.weights[-1]
    still = {name for name in first if torch.equal(first[name], last[name])}
    assert still == {"tok_embeddings.weight"} | {name for name in first if "layers.0" in name and "norm" not in name}
    assert history.gradients[0].keys() == first.keys() - still


def validating(tmp_path):
    settings = {"validation.enable": True, "validation.freq": 1, "validation.steps": 1, "optimizer.lr": 0.02}
    return settings | {"validation.dataset_path": str(tmp_path / "corpus.jsonl")}


class SetBeforeValidation(Callback):
    def __init__(self, weights):
        self.weights = weights

    def before_validation(self, trainer):
        trainer.model_parts[0].load_state_dict(self.weights)


def test_ema_is_what_validation_and_export_see_and_training_does_not(tmp_path):
    history, settings = History(), validating(tmp_path) | SAVING | {"plugins.ema.decay": 0.5}
    plain = train(tmp_path, validating(tmp_path), "plain", [history])
    one, two, three = history.weights[1:]
    expected = {name: (one[name] + 2 * two[name] + 4 * three[name]) / 7 for name in one}
    by_hand = train(tmp_path, validating(tmp_path) | {"validation.freq": 3}, "hand", [SetBeforeValidation(expected)])

    train(tmp_path, settings, callbacks=[StopAfter(2)])
    averaged = train(tmp_path, settings)
    assert logged(averaged.config) == logged(plain.config)
    assert logged(averaged.config, "val_loss")[-1] == pytest.approx(logged(by_hand.config, "val_loss")[-1], rel=1e-6)
    assert logged(averaged.config, "val_loss")[-1] != pytest.approx(logged(plain.config, "val_loss")[-1], rel=1e-3)

    train(tmp_path, settings | {"checkpoint.last_save_model_only": True}, "weights only")
    for run in ("run", "weights only"):
        final = final_weights(open_checkpoint(tmp_path / run))
        torch.testing.assert_close({name: final.read(name) for name in final.names}, expected)


def norm(tensors, prefix):
    return float(torch.cat([tensor.flatten() for name, tensor in tensors.items() if name.startswith(prefix)]).norm())


def test_watch_logs_each_layers_norms_before_clipping(tmp_path):
    history = History()
    settings = {"plugins.watch": True, "plugins.freeze.patterns": "norm", "training.max_norm": 0.01}
    config = train(tmp_path, settings, callbacks=[history]).config
    for layer in ("tok_embeddings", "layers.0", "layers.1", "output"):
        assert logged(config, f"weight_norm/{layer}") == pytest.approx(
            [norm(w, layer) for w in history.weights[:-1]], 1e-5
        )
        assert logged(config, f"grad_norm/{layer}") == pytest.approx([norm(g, layer) for g in history.gradients], 1e-5)
    assert logged(config, "weight_norm/norm") and not logged(config, "grad_norm/norm")


def test_sample_shows_the_models_text_and_leaves_the_run_alone(tmp_path, capfd):
    plain = train(tmp_path, LORA, "plain")
    sample = {"prompts": "the, loss", "freq": 2, "max_new_tokens": 6, "temperature": 0}
    trainer = train(tmp_path, LORA | {"plugins.sample": sample, "metrics.enable_tensorboard": True})
    assert logged(trainer.config) == logged(plain.config)
    text = "the, loss" + generate(trainer.model_parts[0], trainer.tokenizer, "the, loss", 6, Sampling(0), 16)
    assert len(text) > len("the, loss") and text in capfd.readouterr().err
    events = EventAccumulator(str(next((tmp_path / "run" / "tb").rglob("events.*")))).Reload()
    (tag,) = [tag for tag in events.Tags()["tensors"] if "sample" in tag]
    assert [event.step for event in events.Tensors(tag)] == [2, 3]
    assert text in events.Tensors(tag)[-1].tensor_proto.string_val[0].decode()


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_float8_rounds_the_products_and_nothing_else(tmp_path, recipe):
    exact, rounded = History(), History()
    train(tmp_path, {"training.steps": 1}, "exact", [exact])
    settings = FLOAT8 | {
        "plugins.float8.recipe_name": recipe,
        "plugins.float8.filter_fqns": ["wv"],
        "plugins.float8.convert_output": True,
        "training.steps": 1,
    }
    (model,) = train(tmp_path, settings, callbacks=[rounded]).model_parts
    assert [type(linear).__name__ for linear in model.layers[0].attention.children()][1:3] == ["Float8Linear", "Linear"]
    torch.testing.assert_close(rounded.weights[0], exact.weights[0], rtol=0, atol=0)
    for name, gradient in exact.gradients[0].items():
        assert 1e-4 < (rounded.gradients[0][name] - gradient).norm() / gradient.norm() < 0.2, name


def test_all_built_in_plugins_work_together_in_bfloat16(tmp_path):
    others = {"plugins.freeze.patterns": "layers.0", "plugins.sample.max_new_tokens": 2, "plugins.ema.decay": 0.0}
    others |= {"plugins.watch.per": "parameter", "training.mixed_precision_param": "bfloat16"}
    trainer = train(tmp_path, LORA | FLOAT8 | SAVING | others)
    assert logged(trainer.config)[-1] < logged(trainer.config)[0]
    assert logged(trainer.config, "grad_norm/layers.1.attention.wq.lora_A")[-1] > 0
    final, plain = final_weights(open_checkpoint(tmp_path / "run")), trainer.spec.model_cls(trainer.model_args)
    plain.load_state_dict({name: final.read(name) for name in final.names})
    assert 1e-5 < (plain(TOKENS) - trainer.model_parts[0](TOKENS)).norm() / plain(TOKENS).norm() < 0.1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"plugins.freeze.patterns": "atention"}, "matches no parameter.*did you mean attention"),
        (LORA | {"plugins.freeze": {"patterns": "layers.0", "exclude": "*norm"}}, "which changes nothing"),
        ({"plugins.freeze": True}, "plugins.freeze.patterns is missing"),
        ({"plugins.ema.decay": 1}, "plugins.ema.decay = 1: it must be less than 1"),
        ({"plugins.ema": 0.9}, "expected a table with decay"),
        ({"plugins.sample.prompts": [3]}, "plugins.sample.prompts"),
        ({"plugins.watch.per": "layers"}, "did you mean layer"),
        ({"plugins.float8": True}, "plugins.float8.emulate must be true"),
        ({"plugins.float8.precompute_float8_dynamic_scale_for_fsdp": True}, "needs enable_fsdp_float8_all_gather"),
        ({"plugins.float8": {"enable_fsdp_float8_all_gather": True, "recipe_name": "rowwise"}}, "needs recipe_name"),
        (FLOAT8 | {"model.args.dim": 24}, "converts nothing"),
        (FLOAT8 | {"parallelism.tensor_parallel_degree": 2}, "must name wk"),
    ],
)
def test_bad_settings_are_refused_by_key(tmp_path, settings, message):
    with pytest.raises(PluginConfigError, match=message):
        build(tmp_path, settings)
