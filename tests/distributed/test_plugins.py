"""Plugins keep the promise that the layout never changes the run."""

import pytest
import torch

from tests.distributed.layouts import SGD, assert_same, check_layouts
from tests.distributed.test_layouts import AWKWARD, AXES, FULL, SELECTIVE, ZERO_BUBBLE, runs_in
from tests.plugins.runs import SAVING, History, StopAfter
from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import Trainer
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.plugins import final_weights
from torchtitan_like.runtime.layouts import parse_layout

# B starts at zero, so A has a gradient only from the second step. With no floor, it is compared at its own size.
ADAPTER = SGD | {"plugins.lora.rank": 3, "plugins.lora.alpha": 12, "training.steps": 2}
LORA = AWKWARD | ADAPTER
OUTSIDE_PLUGINS = {"job.imports": ["tests.specs", "tests.plugins.outside"]}


def test_lora_on_each_axis_gives_the_run_of_one_process(tmp_path):
    cases = {axis: (axis, LORA) for axis in AXES}
    cases |= {"recomputed shards": ("dp_shard=2", LORA | FULL), "recomputed tp": ("tp=2", LORA | SELECTIVE)}
    cases["zero bubble"] = ("pp=2", LORA | ZERO_BUBBLE)
    for layer in (0, 2):  # One stage is all frozen.
        one_layer = LORA | {"plugins.lora.targets": f"layers.{layer}"}
        cases |= {f"{layer}": ("pp=2", one_layer), f"{layer} zero bubble": ("pp=2", one_layer | ZERO_BUBBLE)}
    cases["head"] = ("tp=2", ADAPTER | {"plugins.lora.targets": "output,wo"})
    cases["biases"] = ("tp=2", ADAPTER | {"model.name": "described"})
    cases["no blocks"] = ("dp_shard=2", ADAPTER | {"model.name": "bigram"})
    cases["experts"] = ("dp_shard=2,ep=2", ADAPTER | {"model.name": "qwen3", "model.flavor": "tiny_moe"})
    latent = {"model.name": "deepseek_v3", "model.flavor": "tiny", "model.args.n_kv_heads": None}
    cases["latent attention"] = ("tp=2", ADAPTER | latent)
    assert_same(check_layouts(tmp_path, cases, floor=0))


def test_lora_on_two_axes_gives_the_run_of_one_process(tmp_path):
    cases = {"tp": ("dp_shard=2,tp=2", LORA), "pp": ("dp_shard=2,pp=2", LORA | FULL)}
    cases["frozen stage"] = ("dp_shard=2,pp=2", LORA | {"plugins.lora.targets": "layers.2"})
    assert_same(check_layouts(tmp_path, cases, floor=0))


def test_verify_passes_with_lora_and_other_plugins_under_a_specs_own_tensor_parallel(tmp_path, cli):
    others = {"plugins.ema": True, "plugins.float8.emulate": True, "plugins.sample.max_new_tokens": 2}
    file = tiny_file(tmp_path, ADAPTER | others | {"job.imports": ["tests.specs"], "model.name": "stock_torch"})
    status, out, err = cli("verify", file, "--layout", "tp=2", "--checks=none")
    assert status == 0, out + err


def test_values_from_plugins_are_the_initial_weights_in_every_layout(tmp_path):
    settings = AWKWARD | SGD | OUTSIDE_PLUGINS | {"plugins.pretrained": True, "plugins.new_norm": True}
    settings["training.steps"] = 1
    assert_same(check_layouts(tmp_path, {axis: (axis, settings) for axis in ("dp_shard=2", "tp=2", "pp=2")}))


def test_full_and_lora_fine_tuning_on_one_or_two_processes_share_the_trainer(tmp_path):
    chat = {"training.dataset_path": None, "training.dataset": "sample-chat", "data.chat_template": "plain"}
    chat |= {"data.document_masking": True, "training.seq_len": 256, "optimizer.lr": 0.01}
    losses = {}
    for kind, plugins in {"full": {}, "lora": {"plugins.lora.rank": 4}}.items():
        alone, (split,) = runs_in(tmp_path / kind, ["dp_shard=2"], chat | plugins)
        losses[kind] = logged(alone)
        assert logged(split) == pytest.approx(losses[kind], rel=1e-5) and losses[kind][-1] < losses[kind][0]
    assert losses["lora"][0] == pytest.approx(losses["full"][0], rel=1e-6)
    assert losses["lora"][-1] != pytest.approx(losses["full"][-1], rel=1e-3)


def samples_of(configs, stop=None):
    """Train each config, and give the texts that this rank showed."""
    texts = []
    for config in configs:
        trainer, shown = Trainer(config, [StopAfter(stop)]), []
        trainer.metrics.log_text = lambda step, name, text, shown=shown: shown.append(text)
        trainer.train()
        texts.append(shown)
    return texts


def test_ema_watch_and_sample_agree_between_layouts_and_resume_in_another(tmp_path):
    settings = SGD | SAVING | {"plugins.ema.decay": 0.5, "plugins.watch": True, "model.args.tie_embeddings": True}
    settings |= {"plugins.sample": {"freq": 1, "max_new_tokens": 8, "temperature": 0.05, "prompts": ["the"]}}
    settings |= {"validation.enable": True, "validation.freq": 1, "validation.steps": 1}
    settings["validation.dataset_path"] = str(tmp_path / "corpus.jsonl")
    alone, layouts = tiny_config(tmp_path, settings), ["dp_shard=2,pp=2", "dp_replicate=2,tp=2"]
    (expected,) = samples_of([alone])
    split = [tiny_config(tmp_path, settings | parse_layout(layout).overrides(), layout) for layout in layouts]
    assert len(expected) == 3 and run_ranks(4, samples_of, split, 2)[0] == [expected[:2]] * 2

    samples_of([tiny_config(tmp_path, settings, layout) for layout in layouts])
    wanted = final_weights(open_checkpoint(alone.job.dump_folder))
    for config in split:
        for key in ("loss", "val_loss", "weight_norm/tok_embeddings", "grad_norm/tok_embeddings", "grad_norm/layers.1"):
            assert logged(config, key) == pytest.approx(logged(alone, key), rel=1e-5)
        final = final_weights(open_checkpoint(config.job.dump_folder))
        for name in wanted.names:
            torch.testing.assert_close(final.read(name), wanted.read(name))


def first_gradients(configs):
    histories = [History() for _ in configs]
    for config, history in zip(configs, histories, strict=True):
        Trainer(config, [history]).train()
    return [{name: gradient.tolist() for name, gradient in history.gradients[0].items()} for history in histories]


def test_float8_is_as_close_to_float32_when_split_as_in_one_process(tmp_path):
    exact = {"model.args.n_kv_heads": 4, "model.args.ffn_dim": 64, "training.steps": 1, "checkpoint.enable": False}
    rounded, layouts = exact | {"plugins.float8.emulate": True}, ("tp=2", "dp_shard=2")
    wanted, alone = first_gradients([tiny_config(tmp_path, exact), tiny_config(tmp_path, rounded, "alone")])
    configs = [tiny_config(tmp_path, rounded | parse_layout(layout).overrides(), layout) for layout in layouts]
    for split in run_ranks(2, first_gradients, configs)[0]:
        for name, gradient in wanted.items():
            errors = [(torch.tensor(found[name]) - torch.tensor(gradient)).norm() for found in (split, alone)]
            assert 0.5 < errors[0] / errors[1] < 2, name
