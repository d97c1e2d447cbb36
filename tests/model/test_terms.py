"""Named terms against plain PyTorch, and the examples in every layout."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.distributed.layouts import SGD, assert_same, check_layouts
from tests.families import QWEN3_MOE
from tests.model.test_probes import LONG, assert_equals_plain
from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import Trainer, resolve
from torchtitan_like.nn import KVCache
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.tools.verify.laptop import laptop_config

EXAMPLES = sorted(path for path in Path(__file__).parents[2].glob("examples/*.py") if "TrainSpec" in path.read_text())
IMPORTS = {"job.imports": ["tests.specs", "tests.model.faulty", *map(str, EXAMPLES)]}


def test_a_second_head_and_the_z_loss_are_means_over_their_own_counts(tmp_path):
    def objective(model, inputs, labels):
        seen = []
        model.layers[-1].register_forward_hook(lambda _, __, hidden: seen.append(hidden))
        logits = model(inputs["input"])
        terms = {
            "loss": F.cross_entropy(logits.mT, labels),
            "ahead": F.cross_entropy(model.ahead(seen[0])[:, :-1].mT, labels[:, 1:]),
            "z": logits.logsumexp(-1).square().mean(),
        }
        return terms["loss"] + 0.3 * terms["ahead"] + 0.1 * terms["z"], terms

    config = tiny_config(tmp_path, IMPORTS | LONG | {"model.name": "two_ahead", "training.z_loss": 0.1})
    assert_equals_plain(config, objective)
    assert [len(logged(config, key)) for key in ("loss", "loss/ahead", "loss/z")] == [1, 1, 1]


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_a_loss_inside_the_blocks_counts_once(tmp_path, recompute):
    def objective(model, inputs, labels):
        sizes = []
        for block in model.layers:
            block.register_forward_hook(lambda _, __, hidden: sizes.append(hidden.square().sum(-1).mean()))
        loss = F.cross_entropy(model(inputs["input"]).mT, labels)
        return loss + 0.5 * sum(sizes), {"loss": loss, "size": sum(sizes) / len(sizes)}

    settings = {"model.name": "penalised", "training.steps": 1, "activation_checkpoint.mode": recompute}
    assert_equals_plain(tiny_config(tmp_path, IMPORTS | settings | {"training.local_batch_size": 3}), objective)


def test_the_balancing_loss_is_logged_and_starts_from_an_even_load(tmp_path):
    Trainer(config := tiny_config(tmp_path, QWEN3_MOE)).train()
    first, *later = logged(config, "loss/balance")
    assert first == pytest.approx(2) and all(value > 2.0001 for value in later)


@pytest.mark.parametrize("layouts", [["dp_shard=2", "tp=2", "cp=2", "pp=2"], ["tp=2,cp=2"]], ids=["alone", "together"])
def test_the_examples_give_the_run_of_one_process(tmp_path, layouts):
    shared = IMPORTS | SGD | {"data.document_masking": True, "training.steps": 1, "training.global_batch_size": 5}
    shared |= {"model.args.init_std": 0.1, "training.local_batch_size": 2}
    models = {name: {"model.name": name} for name in [*(path.stem for path in EXAMPLES), "penalised"]}
    models["windows"] |= {"model.args.window": 5}
    cases = {f"{name} {axes}": (axes, shared | settings) for name, settings in models.items() for axes in layouts}
    if "pp=2" in layouts:
        zero_bubble = {"parallelism.pipeline_parallel_schedule": "InterleavedZeroBubble"}
        cases["zero bubble"] = "pp=2", shared | models["penalised"] | zero_bubble
        whole = {"model.name": "whole", "model.flavor": "recurrent", "data.document_masking": False}
        cases["whole sequence"] = "tp=2", shared | whole
        recurrent = shared | {"model.name": "gru", "data.document_masking": False}
        cases |= {f"recurrent {axes}": (axes, recurrent) for axes in ("dp_shard=2", "pp=2")}
    assert_same(check_layouts(tmp_path, cases))


def test_the_examples_are_short_and_plan_can_follow_them(cli, tmp_path):
    for path in EXAMPLES:
        assert len(path.read_text().splitlines()) < 80
        assert cli("plan", tiny_file(tmp_path, IMPORTS | {"model.name": path.stem}), "--gpus", 2)[0] == 0


@pytest.mark.parametrize("name", ["windows", "convolution"])
@torch.no_grad()
def test_generating_from_the_cache_follows_one_whole_pass(tmp_path, name):
    run = resolve(
        tiny_config(tmp_path, IMPORTS | {"model.name": name} | ({"model.args.window": 3} if name == "windows" else {}))
    )
    model, cache, tokens = run.spec.model_cls(run.model_args), KVCache(), torch.randint(50, (2, 9))
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    stepwise = torch.cat([model(piece, cache=cache) for piece in tokens.split([4, 1, 3, 1], dim=1)], dim=1)
    torch.testing.assert_close(stepwise, model(tokens), atol=1e-5, rtol=0)


def test_verify_shrinks_a_window_with_the_sequence_or_else_keeps_the_sequence_longer(tmp_path, monkeypatch):
    settings = IMPORTS | {"model.name": "windows", "model.args.window": 512, "training.seq_len": 4096}
    shrunk = laptop_config(tiny_config(tmp_path, settings), [Layout(cp=2)], tmp_path)
    assert (shrunk.training.seq_len, shrunk.model.args["window"]) == (128, 16)
    monkeypatch.setattr("torchtitan_like.tools.verify.laptop.shrunk_windows", lambda *_: {})
    assert 512 < laptop_config(tiny_config(tmp_path, settings), [Layout(cp=2)], tmp_path).training.seq_len < 1024
