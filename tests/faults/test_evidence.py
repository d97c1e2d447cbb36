"""What is recorded of bad steps, of sources and of activations: against plain PyTorch, and in every layout."""

import json
import math
import os
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.checkpoint.runs import At
from tests.plugins.runs import History
from tests.specs import smoothed_loss
from tests.tiny import logged, tiny_config, write_corpus
from torchtitan_like import Callback, Trainer, get_train_spec
from torchtitan_like.errors import RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.metrics import read_records
from torchtitan_like.model.info import blocks_of
from torchtitan_like.model.names import local, named_parameters
from torchtitan_like.nn import Attention, rotate
from torchtitan_like.runtime.layouts import parse_layout
from torchtitan_like.tools.peek import peek

WATCHED = ("train_loss/", "activation_", "attention_logit_max/", "update_ratio/")


def two_sources(folder, overrides=None, run="run"):
    sources = [{"path": str(write_corpus(folder / f"{name}.jsonl", seed=seed))} for seed, name in enumerate("ab")]
    settings = {"training.dataset_path": None, "data.sources": sources, "training.global_batch_size": 5}
    settings |= {"plugins.watch": True, "optimizer.name": "SGD", "optimizer.lr": 0.1}
    return tiny_config(folder, settings | {"training.local_batch_size": 2, **(overrides or {})}, run)


class Spoil(Callback):
    """In step 2, the second block's output is NaN. In step 3, only a gradient in the first block is."""

    def on_train_start(self, trainer):
        def forward(module, inputs, output):
            return output * math.nan if trainer.step == 2 else output

        def backward(module, inputs, output):
            if trainer.step == 3 and output.requires_grad:
                output.register_hook(lambda gradient: gradient * math.nan)

        blocks = {name: block for part in trainer.model_parts for name, block in blocks_of(part).items()}
        if "layers.1" in blocks:
            blocks["layers.1"].ffn_norm.register_forward_hook(forward)
        if "layers.0" in blocks:
            blocks["layers.0"].ffn_norm.register_forward_hook(backward)


def spoilt_runs(configs):
    for config in configs:
        Trainer(config, [Spoil()]).train()


def bad_steps(config):
    with open(os.path.join(config.job.dump_folder, "bad_steps.jsonl")) as file:
        return list(map(json.loads, file))


def figures(config):
    return {key: value for key, value in read_records(config.job.dump_folder)[0].items() if key.startswith(WATCHED)}


def sample_losses(model, config, step, **options):
    batch = peek(config, step)
    logits, labels = model(torch.tensor(batch["inputs"])), torch.tensor(batch["labels"])
    return F.cross_entropy(logits.mT, labels, reduction="none", **options).mean(1).tolist(), batch["samples"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    config = two_sources(tmp_path_factory.mktemp("alone"), {"training.steps": 4})
    spoilt_runs([config])
    return config


def test_a_bad_step_names_the_first_layer_that_was_not_finite(alone):
    forward, backward = bad_steps(alone)
    assert (forward["step"], forward["first_non_finite"]) == (2, "layers.1")
    assert (backward["step"], backward["first_non_finite"]) == (3, "the gradient of layers.0.ffn_norm.weight")
    assert next(iter(backward["gradients"])) == "layers.0.ffn_norm.weight"


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("log_freq", [1, 100])
def test_a_spike_names_the_largest_gradients_and_the_worst_samples_with_their_files(tmp_path, smoothing, log_freq):
    class Spike(History):
        def on_train_start(self, trainer):
            weight = trainer.model_parts[0].layers[1].attention.wo.weight
            weight.register_hook(lambda gradient: gradient * (1e3 if trainer.step == 3 else 1))
            trainer.runner.objective.chunk_tokens = 23

    settings = {"faults.spike_factor": 5.0, "faults.spike_window": 2, "metrics.log_freq": log_freq}
    config, history = two_sources(tmp_path, settings | {"checkpoint.enable": False}), Spike()
    spec = replace(get_train_spec("llama3"), build_loss_fn=smoothed_loss) if smoothing else None
    trainer = Trainer(config, [history], spec)
    trainer.train()
    (record,) = bad_steps(config)
    norms = {name: float(gradient.norm()) for name, gradient in history.gradients[2].items()}
    assert record["gradients"] == pytest.approx(dict(sorted(norms.items(), key=lambda item: -item[1])[:5]))

    losses, samples = sample_losses(trainer.model_parts[0], config, 3, label_smoothing=smoothing)
    assert [each["loss"] for each in record["samples"]] == pytest.approx(sorted(losses, reverse=True))
    for each in record["samples"]:
        sample = samples[each["sample"] - 1]
        assert each["loss"] == pytest.approx(losses[each["sample"] - 1]) and each["source"] == sample["source"]
        assert each["documents"] == [f"{document['path']}:{document['line']}" for document in sample["documents"]]
    for source in "ab":
        own = [loss for loss, sample in zip(losses, samples, strict=True) if sample["source"] == source]
        assert logged(config, f"train_loss/{source}")[-1] == pytest.approx(sum(own) / len(own))


def test_watch_logs_activations_logits_and_updates_and_leaves_the_run_alone(tmp_path):
    config, history = two_sources(tmp_path, {"training.steps": 2}), History()
    trainer = Trainer(config, [history])
    trainer.train()
    plain = two_sources(tmp_path, {"training.steps": 2, "plugins.watch": None}, "plain")
    Trainer(plain).train()
    assert logged(config) == logged(plain)

    (model,), (before, after), seen = trainer.model_parts, history.weights[:2], {}
    model.load_state_dict(before)
    model.layers[1].register_forward_hook(lambda block, inputs, output: seen.update(output=output.detach()))
    model.layers[1].attention.register_forward_pre_hook(lambda module, inputs: seen.update(inputs=inputs))
    model(torch.tensor(peek(config, 1)["inputs"]))
    attention, (x, context) = model.layers[1].attention, seen["inputs"]
    assert isinstance(attention, Attention)
    q, k = (rotate(w(x).unflatten(-1, (-1, 8)), context.cos, context.sin) for w in (attention.wq, attention.wk))
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, 2)).detach().tril() / 8**0.5
    expected = {
        "activation_rms/layers.1": seen["output"].square().mean().sqrt(),
        "activation_max/layers.1": seen["output"].abs().max(),
        "attention_logit_max/layers.1": logits.max(),
        "update_ratio/output": (after["output.weight"] - before["output.weight"]).norm()
        / before["output.weight"].norm(),
    }
    assert {key: figures(config)[key] for key in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, 1e-4
    )


def drifting(config, rank, name, amount):
    def nudge(trainer):
        if dist.get_rank() == rank:
            local(named_parameters(trainer.model_parts)[name].detach()).view(-1)[3] += amount

    try:
        Trainer(config, [At(2, nudge)]).train()
    except RunError as error:
        return str(error)


def on_four_ranks(configs, drifts):
    spoilt_runs(configs)
    return [drifting(*drift) for drift in drifts]


def test_every_layout_records_the_same_and_notices_copies_that_drift(tmp_path, alone):
    def split(layout, run, **more):
        return two_sources(tmp_path, {"training.steps": 4, **parse_layout(layout).overrides(), **more}, run)

    configs = [split(layout, layout) for layout in ("dp_shard=2,pp=2", "cp=2,tp=2", "dp_replicate=2,dp_shard=2")]
    tied = {"model.args.tie_embeddings": True, "checkpoint.interval": 1}
    drifts = [
        (split("dp_replicate=2,dp_shard=2", "replicas", **tied), 3, "layers.0.attention.wq.weight", 0.01),
        (split("dp_shard=2,tp=2", "tensor", **tied), 1, "norm.weight", 0.01),
        (split("pp=2,tp=2", "stages", **tied), 2, "tok_embeddings.weight", 0.01),
        (split("dp_replicate=4", "rounding", **tied), 2, "norm.weight", 1e-6),
    ]
    *errors, of_rounding = run_ranks(4, on_four_ranks, configs, drifts)[0]
    for error, (config, _, name, _) in zip(errors, drifts, strict=False):
        assert f"copies of {name} have drifted apart" in error and "load_step 1" in error
        assert not os.path.exists(f"{config.job.dump_folder}/checkpoint/step-2")
    assert of_rounding is None

    for config in configs:
        assert figures(config) == pytest.approx(figures(alone), rel=1e-4)
        for ours, theirs in zip(bad_steps(config), bad_steps(alone), strict=True):
            assert ours["first_non_finite"] == theirs["first_non_finite"]
        losses = [{each["sample"]: each["loss"] for each in bad_steps(run)[1]["samples"]} for run in (config, alone)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-5)
