import itertools
import math

import pytest
import torch

from tests.families import DIFFUSION, random_model
from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer
from torchtitan_like.experiments.diffusion.model import MASK
from torchtitan_like.experiments.diffusion.objective import denoising_loss, mask_tokens


def noised(inputs, labels, seed):
    return mask_tokens({"input": torch.tensor(inputs)}, torch.tensor(labels), torch.Generator().manual_seed(seed))


def test_a_position_sees_the_tokens_after_it(tmp_path):
    model = random_model(tmp_path, DIFFUSION)
    logits = model(torch.tensor([[MASK, 1, 2], [MASK, 1, 3]]))
    assert not torch.allclose(logits[0, 0], logits[1, 0], atol=1e-3)


def test_prompts_and_padding_are_never_masked():
    batches = [noised([5, 6, 7, 8, 0, 0], [-100, 7, 8, 9, -100, -100], seed) for seed in range(40)]
    assert {tuple((labels != -100).nonzero()[:, 0].tolist()) for _, labels in batches} == {
        places for count in (1, 2, 3) for places in itertools.combinations((2, 3, 4), count)
    }
    for inputs, labels in batches:
        assert inputs["input"].where(inputs["input"] != MASK, labels).tolist() == [5, 6, 7, 8, 9, 0]
        assert inputs["loss_denominator"] == 3 == pytest.approx(float(inputs["loss_weights"].sum()))


@torch.no_grad()
def test_the_mean_loss_is_that_of_predicting_in_every_order(tmp_path):
    model, tokens = random_model(tmp_path, DIFFUSION), [5, 6, 7]
    total = 0.0
    for order in itertools.permutations(range(3)):
        for known, place in enumerate(order):
            seen = [token if index in order[:known] else MASK for index, token in enumerate(tokens)]
            total -= float(model(torch.tensor([seen]))[0, place].log_softmax(-1)[tokens[place]]) / 6
    inputs, labels = zip(*(noised(tokens, [6, 7, 8], seed) for seed in range(1500)), strict=True)
    noisy, weights = (torch.stack([sample[key] for sample in inputs]) for key in ("input", "loss_weights"))
    assert float(denoising_loss(model(noisy), torch.stack(labels), weights)) / 1500 == pytest.approx(total, rel=0.02)


def test_the_sampler_keeps_the_prompt_and_fills_each_block_in_its_passes(tmp_path):
    shape = {"model.args.sample_block": 6, "model.args.sample_passes": 3, "model.args.sample_context": 4}
    model, drawn = random_model(tmp_path, DIFFUSION | shape), []

    def pick(logits):
        drawn.append(len(logits))
        return logits.argmax(-1)

    tokens = model.generate(torch.tensor([[1, 2, 3]]), 8, pick)
    assert tokens.shape == (1, 11) and tokens[0, :3].tolist() == [1, 2, 3] and tokens.min() >= 0
    assert drawn == [2] * 6


def test_it_trains_validates_and_generates_through_the_stock_commands(tmp_path, cli):
    (tmp_path / "held.txt").write_text("the loss falls on every rank and step " * 4)
    settings = {"training.steps": 30, "optimizer.lr": 1e-2, "validation.enable": True, "validation.freq": 10}
    config = tiny_config(tmp_path, DIFFUSION | settings | {"validation.dataset_path": str(tmp_path / "held.txt")})
    Trainer(config).train()
    assert logged(config)[0] == pytest.approx(math.log(258), rel=0.02)
    assert 2 < logged(config, "val_loss")[-1] < 3.3
    status, out, _ = cli("generate", tmp_path / "run", "--prompt", "the loss")
    assert status == 0 and out.startswith("the loss")
