"""`[plugins.dpo]` against a plain loop that takes each side of a pair alone, and in every layout."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.distributed.layouts import assert_same, check_layouts
from tests.preferences.pairs import made_up_pairs, pairs_config, settings_for
from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import Callback, ConfigError, SequenceLoss, Trainer
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.plugins.dpo import DPO
from torchtitan_like.runtime.layouts import parse_layout

LORA = {"plugins.lora": {"rank": 2}}
IN_ORDER = {"data.shuffle": False, "training.max_norm": 0.0, "optimizer.weight_decay": 0.0}
IN_ORDER |= {"lr_scheduler.decay_ratio": 0.0}


def log_prob(model, tokenizer, prompt, answer):
    start = [*tokenizer.start_ids, *tokenizer.encode(prompt)]
    ids = torch.tensor([*start, *tokenizer.encode(answer), tokenizer.eos_id])
    return -F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none")[len(start) - 1 :].sum()


def plain_figures(model, reference, tokenizer, pairs):
    rewards = [
        [
            log_prob(model, tokenizer, pair["prompt"], pair[side])
            - log_prob(reference, tokenizer, pair["prompt"], pair[side]).detach()
            for side in ("chosen", "rejected")
        ]
        for pair in pairs
    ]
    chosen, rejected = 0.5 * torch.stack([torch.stack(each) for each in rewards]).T
    figures = {"margin": chosen - rejected, "chosen": chosen, "rejected": rejected}
    return {"loss": -F.logsigmoid(chosen - rejected).mean()} | {f"rewards/{k}": x.mean() for k, x in figures.items()}


def plain_run(trainer, reference=None):
    """The figures of each step, and the last model."""
    model, steps = copy.deepcopy(trainer.model_parts[0]), []
    reference = reference or copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(3):
        figures = plain_figures(model, reference, trainer.tokenizer, made_up_pairs()[4 * step : 4 * step + 4])
        figures["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append({name: float(value.detach()) for name, value in figures.items()})
    return steps, model, reference


def assert_follows(config, steps):
    for name in steps[0]:
        assert logged(config, name) == pytest.approx([figures[name] for figures in steps], abs=2e-5), name


class Stop(Callback):
    def after_step(self, trainer, result):
        trainer.stop_reason = "to be resumed"


@pytest.mark.parametrize("more", [{}, {"training.local_batch_size": 1}, LORA])
def test_a_run_with_a_resume_and_its_validation_are_those_of_a_plain_loop(tmp_path, more):
    held_out = {"validation.enable": True, "validation.dataset_path": str(tmp_path / "pairs.jsonl")}
    config = pairs_config(tmp_path, IN_ORDER | more | held_out | {"validation.steps": -1})
    first = Trainer(config, [Stop()])
    steps, model, reference = plain_run(first)
    first.train()
    (second := Trainer(config)).train()
    assert_follows(config, steps)
    assert abs(steps[-1]["rewards/margin"]) > 0.01
    torch.testing.assert_close(second.model_parts[0].state_dict(), model.state_dict(), rtol=1e-4, atol=1e-6)
    for name, value in plain_figures(model, reference, first.tokenizer, made_up_pairs()).items():
        assert logged(config, f"val_{name}")[-1] == pytest.approx(float(value.detach()), abs=2e-5)
    assert logged(config, "val_rewards/accuracy")[-1] > 0.9 and not logged(config, "val_bits_per_byte")
    assert (second.runner.teachers[""].model is second.runner.model) == (more == LORA)


def test_another_run_can_be_the_reference(tmp_path):
    other = Trainer(tiny_config(tmp_path, {"training.seed": 7, "training.seq_len": 64}, "other"))
    other.train()
    config = pairs_config(tmp_path, IN_ORDER | {"plugins.dpo.reference": str(tmp_path / "other")})
    trainer = Trainer(config)
    steps = plain_run(trainer, other.model_parts[0])[0]
    trainer.train()
    assert_follows(config, steps)


def test_bfloat16_loses_no_gradient_to_the_passes_that_take_none(tmp_path):
    configs = []
    for dtype in ("float32", "bfloat16"):
        more = {"training.mixed_precision_param": dtype, "plugins.lora": {"targets": ["output", "wq"]}}
        configs.append(pairs_config(tmp_path, more, dtype))
        Trainer(configs[-1]).train()
    assert logged(configs[1], "grad_norm") == pytest.approx(logged(configs[0], "grad_norm"), rel=0.05)


def test_every_axis_gives_the_gradients_of_one_process(tmp_path):
    own = settings_for(tmp_path) | {"training.global_batch_size": 5, "training.local_batch_size": 2}
    cases = {layout: (layout, own) for layout in ("dp_shard=2", "tp=2", "cp=2", "pp=2")}
    for layout in ("dp_shard=2", "dp_replicate=2", "tp=2", "pp=2"):
        cases[f"{layout} with LoRA"] = layout, own | LORA
    assert_same(check_layouts(tmp_path, cases))


def train_all(configs):
    for config in configs:
        Trainer(config).train()


def test_an_exact_run_has_the_same_bits_on_two_ranks(tmp_path):
    exact = {"training.exact": True, "training.local_batch_size": 1, "training.mixed_precision_param": "bfloat16"}
    layouts = ("dp_shard=1", "dp_shard=2", "pp=2")
    alone, *split = (pairs_config(tmp_path, exact | parse_layout(each).overrides(), each) for each in layouts)
    train_all([alone])
    run_ranks(2, train_all, split)
    assert [logged(config, "fingerprint") for config in split] == [logged(alone, "fingerprint")] * 2


def test_the_commands_take_a_run_on_pairs(tmp_path, cli):
    file = tiny_file(tmp_path, settings_for(tmp_path) | {"validation.enable": True})
    assert cli("verify", file, "--layout", "dp_shard=1", "--checks", "padding,packing,recomputation,eval")[0] == 0
    status, _, error = cli("plan", file, "--gpus", "1", "--gpu", "h100")
    assert status == 0, error
    Trainer(pairs_config(tmp_path, {"validation.enable": True})).train()
    status, out, _ = cli("peek", tmp_path / "run")
    assert status == 0 and "pairs.jsonl" in out
    assert cli("generate", tmp_path / "run", "--prompt", "p?")[0] == 0
    assert cli("eval", tmp_path / "run", "--data", tmp_path / "corpus.jsonl")[0] == 0
    assert "loss on pairs" in cli("eval", tmp_path / "run")[2]


def test_the_example_of_another_loss_divides_by_the_lengths(tmp_path):
    own = {"plugins.dpo": None, "plugins.simpo": {}, "job.imports": ["examples/simpo.py"]}
    trainer = Trainer(config := pairs_config(tmp_path, IN_ORDER | own))
    model, losses = trainer.model_parts[0], []
    for pair in made_up_pairs()[:4]:
        chosen, rejected = (
            log_prob(model, trainer.tokenizer, pair["prompt"], pair[side]) / (len(pair[side]) + 1)
            for side in ("chosen", "rejected")
        )
        losses.append(-F.logsigmoid(2 * (chosen - rejected) - 1).item())
    trainer.train()
    assert logged(config)[0] == pytest.approx(sum(losses) / 4, abs=1e-5)


def test_a_plugin_with_a_loss_may_not_change_the_model_too(tmp_path, monkeypatch):
    monkeypatch.setattr(DPO, "augmentation", lambda self, model, config: setattr(model.norm, "eps", 0.5))
    with pytest.raises(ConfigError, match="make it two plugins"):
        Trainer(pairs_config(tmp_path))


def test_a_function_that_mixes_samples_is_refused():
    with pytest.raises(ConfigError, match="from that sample alone"):
        _ = SequenceLoss(lambda x: {"loss": x.log_probs[:, 0] - x.log_probs.mean()}).figures


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"training.z_loss": 0.1}, "remove training.z_loss"),
        ({"plugins.dpo": None, "data.pairs": True}, r"add \[plugins.dpo\]"),
        ({"plugins.dpo": None}, r"takes \[plugins.dpo\]"),
        ({"plugins.dpo.beta": 0}, "plugins.dpo.beta"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(tmp_path, more, message):
    with pytest.raises(ConfigError, match=message):
        Trainer(pairs_config(tmp_path, more))
