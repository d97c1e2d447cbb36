"""DeepSeek-V3's multi-token prediction, against the modules that `transformers` drafts with."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.families import MTP, random_model
from tests.models.test_families import adapter_of, imported
from tests.tiny import logged, tiny_config
from torchtitan_like import ConfigError, Trainer, TrainSpec, get_train_spec, resolve
from torchtitan_like.model.names import named_weights


@pytest.fixture
def published(tmp_path):
    """As DeepSeek lays it out, with copies of the embedding and the head in each prediction block."""
    model = random_model(tmp_path, MTP | {"model.args.vocab_size": 260})
    adapter, folder = adapter_of(model, MTP), tmp_path / "published"
    tensors = adapter.to_hf(named_weights([model]))
    for layer in (2, 3):
        tensors[f"model.layers.{layer}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        tensors[f"model.layers.{layer}.shared_head.head.weight"] = tensors["lm_head.weight"]
    folder.mkdir()
    save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(adapter.hf_config()))
    return folder


def in_transformers(folder):
    main = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    main._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*", r"model\.layers\.3.*"]  # It knows only 61.
    return main, MtpModel.from_pretrained(main, device_map={"": "cpu"})


def their_losses(main, drafter, inputs, labels):
    """One document at a time."""
    sums, counts = torch.zeros(3), torch.zeros(3)
    lengths = [n for row in inputs["document_ids"] for n in row.bincount().tolist()]
    for tokens, targets in zip(inputs["input"].flatten().split(lengths), labels.flatten().split(lengths), strict=True):
        hidden = main.model(tokens[None]).last_hidden_state
        for depth in range(min(3, len(tokens))):
            if depth:
                positions = torch.arange(depth, len(tokens))[None]
                hidden = drafter.forward_layer(depth - 1, hidden[:, :-1], positions, None, tokens[None, depth:])
            sums[depth] += F.cross_entropy(main.lm_head(hidden[0]), targets[depth:], reduction="sum")
            counts[depth] += (targets[depth:] != -100).sum()
    return sums / counts


@pytest.mark.skipif(not hasattr(MtpModel, "forward_layer"), reason="this `transformers` only samples from the blocks")
def test_losses_and_gradients_equal_those_of_transformers_and_the_blocks_export(tmp_path, cli, published):
    settings = {"data.document_masking": True, "training.steps": 1, "training.max_norm": 0, "training.seq_len": 40}
    settings |= {"optimizer.name": "SGD", "optimizer.lr": 1.0, "optimizer.weight_decay": 0.0}
    config = imported(tmp_path, "deepseek_v3", published, settings | {"model.args.mtp_weight": 0.8})
    trainer, (main, drafter) = Trainer(config), in_transformers(published)
    state = trainer.dataloader.state_dict()
    losses = their_losses(main, drafter, *next(iter(trainer.dataloader)))
    trainer.dataloader.load_state_dict(state)
    (losses[0] + 0.8 * losses[1:].mean()).backward()
    trainer.train()
    assert [logged(config, key)[0] for key in ("loss", "loss/mtp_1", "loss/mtp_2")] == pytest.approx(
        losses.tolist(), rel=1e-5
    )

    assert cli("export", tmp_path / "run", tmp_path / "out", "--dtype", "float32")[0] == 0
    for before, after in zip((main, drafter), in_transformers(tmp_path / "out"), strict=True):
        for name, weight in before.named_parameters():
            assert (weight - after.get_parameter(name) - weight.grad).norm() < 1e-3 * weight.grad.norm(), name


def test_the_stored_tensors_say_how_many_blocks_there_are_and_a_run_may_take_fewer(tmp_path, published):
    def depth(overrides=None):
        return resolve(imported(tmp_path, "deepseek_v3", published, overrides)).model_args.mtp_layers

    assert [depth(), depth({"model.args.mtp_layers": 1}), depth({"model.args.mtp_layers": 0})] == [2, 1, 0]
    with pytest.raises(ConfigError, match=r"missing: model\.layers\.4\."):
        depth({"model.args.mtp_layers": 3})
    with pytest.raises(ConfigError, match=r"extra: model\.layers\.1\."):
        depth({"model.args": {"n_layers": 1, "mtp_layers": 0}})

    tensors = load_file(published / "model.safetensors")
    kept = {name: x.clone() for name, x in tensors.items() if not name.startswith(("model.layers.2", "model.layers.3"))}
    save_file(kept, published / "model.safetensors")  # As `save_pretrained` leaves it, with the count in config.json.
    assert depth() == 0


def test_a_spec_that_would_leave_the_blocks_untrained_is_refused(tmp_path):
    ours = get_train_spec("deepseek_v3")
    with pytest.raises(ConfigError, match=r"has mtp\.0, which only a term"):
        resolve(tiny_config(tmp_path, MTP), spec=TrainSpec(ours.model_cls, ours.model_args))
