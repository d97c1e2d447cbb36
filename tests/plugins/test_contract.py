import dataclasses
import json
import pickle
import sys

import pytest
import torch

from tests.plugins.outside import pretrained_value
from tests.plugins.runs import LORA, SAVING, TOKENS, History, StopAfter, train
from tests.tiny import logged, tiny_config
from torchtitan_like import (
    Callback,
    ConfigError,
    JobConfig,
    Plugin,
    PluginConfigError,
    Trainer,
    get_train_spec,
    load_config,
)
from torchtitan_like import register_plugin as register
from torchtitan_like.engine import build_unsplit
from torchtitan_like.plugins import active_plugins, layout_dependent_keys, registry
from torchtitan_like.tools.generate import load_model


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))


def define(name, all_of=(), any_of=(), **attributes):
    register(type(name, (Plugin,), attributes), configuration_and_paths=all_of, configuration_or_paths=any_of)


def activate(tables):
    return active_plugins(JobConfig(plugins=tables))


@pytest.mark.parametrize(
    ("tables", "given"),
    [
        ({"a": {"x": {"k": 1}, "y": 2, "other": 3}}, {"a": {"x": {"k": 1}, "y": 2}}),
        ({"c": {}}, {"c": {}}),
        ({"a": {"x": 1, "z": 5}}, {"a": {"z": 5}}),
        ({"a": {"x": 1, "y": False, "z": 5}, "c": 6}, {"a": {"x": 1, "y": False, "z": 5}, "c": 6}),
    ],
)
def test_a_plugin_gets_the_union_of_its_matched_subtrees_and_nothing_of_a_partial_and_set(tables, given):
    define("Both", ["a.x", "a.y"], ["a.z", "c"])
    assert [plugin.configurations for plugin in activate(tables)] == [given]


def test_a_table_that_activates_nothing_says_what_is_missing(capsys):
    define("Both", ["a.x", "b.y"], ["a.z"])
    with pytest.raises(
        ConfigError, match=r"\[plugins.a\] activates no plugin: Both is missing plugins.b.y or plugins.a.z"
    ):
        activate({"a": {"x": 1}, "lora": {}})
    with pytest.raises(ConfigError, match=r"\[plugins.LoRA\] activates no plugin.*did you mean lora\?"):
        activate({"LoRA": {}})
    activate({"a": {"x": 1, "z": 1}})
    assert "plugins.a.x is not used: Both is missing plugins.b.y" in capsys.readouterr().err


def test_registering_needs_a_path():
    with pytest.raises(ConfigError, match="configuration_and_paths or configuration_or_paths"):
        define("Pathless")
    with pytest.raises(ConfigError, match="not a dotted path"):
        define("Dotty", ["a..b"])


def test_the_order_depends_on_neither_imports_nor_the_config():
    for name, order in {"Zeta": 0, "Late": 99, "Alpha": 0}.items():
        define(name, [name], order=order)
    names = [plugin.name for plugin in activate({"ema": {}, "Late": {}, "Zeta": {}, "lora": {}, "Alpha": {}})]
    assert names == ["Alpha", "Zeta", "lora", "ema", "Late"]


def test_flags_switch_a_plugin_on_and_off():
    config = load_config("debug", ["--plugins.ema", "--plugins.lora.rank", "4", "--plugins.lora", "false"])
    assert [plugin.name for plugin in active_plugins(config)] == ["ema"]
    assert layout_dependent_keys(JobConfig(plugins={"float8": {}, "ema": {}})) == ["plugins.float8"]


def refuse(*arguments):
    raise AssertionError("this came before the check")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"restricted_model_archs": {"qwen3"}}, "Picky works only with qwen3, and model.name = 'llama3'"),
        ({"require_packages": ["torch", "not-here"], "__init__": refuse}, "with: pip install not-here$"),
        ({"require_packages": property(lambda self: ["torch>=99"])}, "pip install 'torch>=99'"),
        ({"model_loader": refuse}, "Picky and Pretrained each load the model"),
    ],
)
def test_requirements_are_checked_before_any_model_is_built(tmp_path, attributes, message):
    define("Picky", ["picky"], **attributes)
    config = tiny_config(tmp_path, {"plugins.picky": True, "plugins.pretrained": "model_loader" in attributes})
    with pytest.raises(ConfigError, match=message):
        Trainer(config, spec=dataclasses.replace(get_train_spec("llama3"), model_cls=refuse))
    assert not (tmp_path / "run").exists()


def test_an_architecture_is_a_spec_or_a_model_class(tmp_path):
    define("BySpec", ["picky"], restricted_model_archs=["llama3"])
    define("ByClass", ["picky"], restricted_model_archs=["Llama"])
    assert len(build_unsplit(tiny_config(tmp_path, {"plugins.picky": True})).plugins) == 2


TABLES = {"p": {"mode": "fast", "flag": True, "one": {"gptq": {"bits": 4}}, "two": {"gptq": {}, "bnb": {}}, "none": {}}}


def test_helpers_give_checked_settings():
    plugin = Plugin(TABLES)
    assert plugin.required("p.mode") == plugin.equal("p.mode", "fast") == plugin.one_of("p.mode", ["fast", "slow"])
    assert plugin.optional("p.absent", 7) == plugin.one_of("p.absent", [7, 8], default=7) == 7
    assert plugin.only_choice("p.one", ["gptq", "bnb"]) == ("gptq", {"bits": 4})


@pytest.mark.parametrize(
    ("helper", "key", "arguments", "message"),
    [
        ("required", "p.mode.deeper", (), "is missing"),
        ("one_of", "p.absent", (["a"],), "is missing"),
        ("one_of", "p.mode", (["slow", "faster"],), "expected one of 'faster', 'slow'; did you mean faster"),
        ("equal", "p.flag", (1,), "it must be 1"),
        ("only_choice", "p.two", (["gptq", "bnb"],), "is ambiguous: it has gptq and bnb"),
        ("only_choice", "p.none", (["gptq"],), "is empty"),
        ("only_choice", "p.one", (["bnb"],), "expected one of 'bnb'"),
    ],
)
def test_helpers_name_the_plugin_and_the_key(helper, key, arguments, message):
    with pytest.raises(PluginConfigError, match=f"plugin Mine: plugins.{key} .*{message}") as caught:
        getattr(type("Mine", (Plugin,), {})(TABLES), helper)(key, *arguments)
    sent = pickle.loads(pickle.dumps(caught.value))  # As from a rank to its launcher.
    assert (sent.plugin, sent.key) == ("Mine", key)


def test_an_installed_plugin_is_found_listed_and_recorded_with_its_version(tmp_path, monkeypatch, cli, capfd):
    (tmp_path / "acme.py").write_text(
        "from torchtitan_like import Plugin, register_plugin\nclass Acme(Plugin): ...\nregister_plugin(Acme, ['acme'])"
    )
    (info := tmp_path / "acme_tools-1.2.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-tools\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text("[torchtitan_like.plugins]\nacme = acme\nbroken = acme_gone\n")
    monkeypatch.syspath_prepend(tmp_path)
    train(tmp_path, {"plugins.acme": {}, "training.steps": 1})
    del sys.modules["acme"]
    log = capfd.readouterr().err
    assert "Plugins: Acme (acme-tools 1.2)" in log and "acme_gone fail to load" in log
    record = json.loads((tmp_path / "run" / "plugins.json").read_text())
    assert record["plugins"] == [{"name": "Acme", "package": "acme-tools", "version": "1.2"}]
    listing = cli("list")[1]
    assert "(acme-tools 1.2)" in listing and "plugins.lora" in listing


def test_a_loaded_model_gives_the_initial_weights(tmp_path):
    history = History()
    trainer = train(tmp_path, {"plugins.pretrained": {}, "model.args.tie_embeddings": True}, callbacks=[history])
    for index, weight in enumerate(history.weights[0].values()):
        assert weight.dtype == torch.float32 and torch.equal(weight, pretrained_value(index, weight.shape))
    (model,) = trainer.model_parts
    assert model.marker == 4.5 and model.output.weight is model.tok_embeddings.weight
    assert all(parameter.is_meta for parameter in trainer.blueprint.parameters())


class KeepAveraged(Callback):
    def before_validation(self, trainer):
        with torch.no_grad():
            self.logits = trainer.model_parts[0](TOKENS)


@pytest.mark.parametrize(
    ("plugin", "exports"),
    [
        ({"scaled": "hook"}, False),
        ({"scaled": "setting"}, False),
        ({"pretrained": {}}, False),
        ({"scaled": "no"}, True),
    ],
)
def test_a_model_that_a_plugin_changed_is_used_as_it_trained_and_not_exported_as_the_specs(
    tmp_path, cli, plugin, exports
):
    settings = {"plugins": plugin | {"ema": {"decay": 0.5}}, "validation.enable": True, "validation.fraction": 0.1}
    train(tmp_path, settings | LORA | SAVING | {"training.steps": 2}, callbacks=[averaged := KeepAveraged()])
    torch.testing.assert_close(load_model(tmp_path / "run")[0](TOKENS), averaged.logits, atol=1e-5, rtol=0)
    for name, flags in {"merged": [], "adapter": ["--adapter"]}.items():
        status, _, error = cli("export", tmp_path / "run", tmp_path / name, *flags)
        assert (status, "plugins made its model differ" in error) == ((0, False) if exports else (2, True))


def test_changed_settings_apply_once_on_resume_and_from_the_stored_config(tmp_path):
    settings = SAVING | {"plugins.new_norm": {}, "optimizer.lr": 0.01}
    train(tmp_path, settings, callbacks=[StopAfter(1)])
    resumed = train(tmp_path, settings)
    again = load_config(tmp_path / "run" / "config.toml", {"job.dump_folder": str(tmp_path / "again")})
    Trainer(again).train()
    assert logged(again, "lr")[0] == 0.02 and logged(again) == logged(resumed.config)


@pytest.mark.parametrize(
    ("augmentation", "message"),
    [
        (
            lambda self, model, config: setattr(config.parallelism, "tensor_parallel_degree", 2),
            r"changes \[parallelism",
        ),
        (lambda self, model, config: (model, config), "must return an nn.Module, not a tuple"),
        (lambda self, model, config: model.requires_grad_(False), "leave nothing to train"),
    ],
)
def test_an_augmentation_that_cannot_be_honoured_is_refused(tmp_path, augmentation, message):
    define("Rash", ["rash"], augmentation=augmentation)
    with pytest.raises(ConfigError, match=message):
        build_unsplit(tiny_config(tmp_path, {"plugins.rash": {}}))


def test_callbacks_see_every_event_and_keep_their_state_through_a_resume(tmp_path):
    settings = SAVING | {"plugins.journal": {}, "training.steps": 2, "validation.enable": True, "validation.freq": 2}
    settings["validation.dataset_path"] = str(tmp_path / "corpus.jsonl")
    train(tmp_path, settings, callbacks=[StopAfter(1)])
    (plugin,) = train(tmp_path, settings).plugins
    first, second = "start, before 1, after 1, checkpoint", "start, before 2, after 2, validation, checkpoint, end"
    assert ", ".join(plugin.journal.events) == f"{first}, {second}"
