"""Samples with any number of images, of which a rank, a microbatch and a whole step have none."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.metrics.test_flops import counted_by_torch
from tests.tiny import logged, tiny_config
from torchtitan_like import TrainSpec
from torchtitan_like.errors import ConfigError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.model.flops import needed_flops
from torchtitan_like.model.image_cost import image_cost
from torchtitan_like.model.names import first_names, named_parameters, whole
from torchtitan_like.models.llama3.model import Llama, LlamaArgs
from torchtitan_like.nn.images import Images
from torchtitan_like.nn.norm import RMSNorm
from torchtitan_like.runtime.layouts import parse_layout
from torchtitan_like.trainer import Trainer

# By step and sample. Only a sample with three images reaches the encoder's `rare` layer.
COUNTS = [[2, 1, 0, 0], [0, 0, 0, 0], [0, 1, 0, 3], [1, 0, 0, 0]]
SETTINGS = {"training.steps": 4, "training.local_batch_size": 1, "training.max_norm": 0, "checkpoint.enable": False}
SETTINGS |= {"optimizer.eps": 1e-3, "optimizer.lr": 0.01, "optimizer.weight_decay": 0.5}


class Encoder(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.patches, self.rare, self.unused = nn.Linear(6, dim), nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(dim, dim), nn.Tanh()) for _ in range(3))

    def forward(self, pixels):
        x = self.patches(pixels)
        for layer in self.layers:
            x = x + layer(x)
        return self.rare(x) if len(x) == 3 else x


class Seeing(Llama):
    """A sample's images are added to its first tokens."""

    sharding = replace(Llama.sharding, before=("encoder",), towers=("encoder.layers",))
    image_encoder = ("encoder",)

    def __init__(self, args):
        super().__init__(args)
        self.encoder = Encoder(args.dim)

    def image_example(self):
        return [0, 0], {}, {"pixels": torch.ones(2, 6)}

    def embed(self, tokens, positions=None, images=None):
        rows = list(self.tok_embeddings(tokens))
        for row, sample in enumerate(images.samples if images else ()):
            if sample:
                features = F.pad(self.encoder(sample["pixels"]), (0, 0, 0, 16))
                rows[row] = rows[row] + features[positions.expand_as(tokens)[row]]
        return torch.stack(rows)


def batch(step):
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(256, (4, 17), generator=generator)
    images = Images({"pixels": torch.randn(n, 6, generator=generator)} if n else {} for n in COUNTS[step])
    return {"input": ids[:, :-1], "images": images}, ids[:, 1:]


class Loader:
    """It gives one sample at a time, which the step joins."""

    def __init__(self, dp_world_size, dp_rank, **_):
        self.rows = range(4)[dp_rank * 4 // dp_world_size :][: 4 // dp_world_size]

    def __iter__(self):
        for inputs, labels in map(batch, range(4)):
            for row in (slice(row, row + 1) for row in self.rows):
                yield {name: x[row] for name, x in inputs.items()}, labels[row]

    def state_dict(self):
        return {"layout_independent": True}


def trainer_of(folder, run, settings=None, model=Seeing):
    spec = TrainSpec(model, {"debugmodel": LlamaArgs()}, build_dataloader_fn=Loader)
    return Trainer(tiny_config(folder, SETTINGS | (settings or {}), run), spec=spec)


def weights_of(trainer):
    same = first_names(trainer.blueprint)
    return {same[name]: whole(p.detach()).clone() for name, p in named_parameters(trainer.model_parts).items()}


def trained(folder, run, settings=None):
    trainer = trainer_of(folder, run, settings)
    trainer.train()
    return weights_of(trainer)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The weights after a plain loop over whole batches, in which AdamW passes over a weight without a gradient."""
    trainer = trainer_of(tmp_path_factory.mktemp("plain"), "plain")
    trainer.close()
    model, (ours,) = trainer.model_parts[0], trainer.optimizers
    groups = [{key: group[key] for key in ("params", "weight_decay", "eps")} for group in ours.param_groups]
    optimizer = torch.optim.AdamW(groups, betas=(ours.param_groups[0]["beta1"], ours.param_groups[0]["beta2"]))
    for inputs, labels in map(batch, range(4)):
        F.cross_entropy(model(inputs["input"], images=inputs["images"]).flatten(0, 1), labels.flatten()).backward()
        for group in optimizer.param_groups:
            group["lr"] = ours.param_groups[0]["lr"]
        optimizer.step()
        optimizer.zero_grad()
        trainer.lr_schedulers.step()
    return weights_of(trainer)


def test_one_process_trains_as_a_plain_loop_and_counts_the_encoder(plain, tmp_path):
    trainer = trainer_of(tmp_path, "run")
    trainer.train()
    torch.testing.assert_close(weights_of(trainer), plain, rtol=0, atol=1e-6)

    with FlopCounterMode(display=False) as counter:
        features = trainer.model_parts[0].encoder(torch.ones(2, 6))
        assert image_cost(trainer.blueprint).flops == 3 * counter.get_total_flops()
        features.sum().backward()
    first, second, *_ = logged(trainer.config, "flops")
    assert first - (second - first) == counter.get_total_flops() * sum(COUNTS[0]) / 2


@pytest.mark.parametrize("trained", ["encoder.layers.1", "output"])
def test_the_flops_of_a_partly_frozen_encoder_and_of_the_text_above_it_equal_torchs_count(trained, monkeypatch):
    monkeypatch.delattr(RMSNorm, "forward")  # Its backward pass sums by a matrix product, which torch would count.
    model = Seeing(LlamaArgs(dim=16, n_layers=2, n_heads=4, vocab_size=50)).requires_grad_(False)
    model.get_submodule(trained).requires_grad_(True)
    images = Images([{"pixels": torch.ones(2, 6)}])
    counted = needed_flops(model, None, 12) + image_cost(model).flops_of(images.n_values) / 12
    assert counted == pytest.approx(counted_by_torch(partial(model, images=images), 12), abs=0.5)


def on_a_rank(folder, plain, exact):
    recomputed = {"activation_checkpoint.mode": "full"}
    for layout in ("dp_shard=2", "dp_replicate=2", "pp=2", "tp=2", "cp=2"):
        weights = trained(folder, layout, parse_layout(layout).overrides() | recomputed)
        torch.testing.assert_close(weights, {name: plain[name] for name in weights}, rtol=0, atol=1e-6, msg=layout)
    for layout in ("dp_shard=2", "dp_replicate=2"):
        weights = trained(folder, f"exact-{layout}", parse_layout(layout).overrides() | {"training.exact": True})
        torch.testing.assert_close(weights, exact, rtol=0, atol=0)


def test_each_axis_trains_as_a_plain_loop_and_exact_gives_the_same_bits(plain, tmp_path):
    exact = trained(tmp_path, "exact", {"training.exact": True})
    torch.testing.assert_close(exact, plain, rtol=0, atol=1e-6)
    run_ranks(2, on_a_rank, tmp_path, plain, exact, timeout=200)


def test_a_model_without_an_encoder_is_refused_at_the_first_batch(tmp_path):
    with pytest.raises(ConfigError, match="the data has images, and Llama has no image_encoder"):
        trainer_of(tmp_path, "run", model=Llama).train()


def test_joined_images_are_filled_with_zeros_up_to_the_largest():
    joined = Images([{"x": torch.ones(1, 2, 1)}, {}, {"x": torch.ones(2, 1, 2)}]).joined()["x"]
    assert joined.tolist() == [[[1, 0], [1, 0]], [[1, 1], [0, 0]], [[1, 1], [0, 0]]]
