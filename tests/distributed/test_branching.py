"""Models that use other weights on other ranks train as in one process, or end the run before an update."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from tests.distributed.layouts import assert_same, check_layouts
from tests.tiny import tiny_config
from torchtitan_like import ConfigError, RunError, Sharding, Trainer, TrainSpec, register_train_spec, resolve
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime import world
from torchtitan_like.tools.verify.files import path_of, read_batch

LETTERS = b"kpvy"  # Each is rare in the corpus.


@dataclass
class Args:
    vocab_size: int = 0
    dim: int = 16
    by_rank: str = ""
    skips: str = ""


class Block(nn.Module):
    """It has an expert for each letter, and calls only those that have a token. The last one never has."""

    def __init__(self, args):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(args.dim, args.dim), nn.Tanh(), nn.Linear(args.dim, args.dim))
        self.experts = nn.ModuleList(nn.Linear(args.dim, args.dim) for _ in range(len(LETTERS) + 1))

    def forward(self, x):
        out = x + self.mlp(x)
        for letter, expert in zip([*LETTERS, 999], self.experts, strict=True):
            if (chosen := (x[..., 0] - letter).abs() < 0.5).any():
                out = out + chosen[..., None] * expert(x.tanh())
        return torch.cat([x[..., :1], out[..., 1:]], -1)


class Branching(nn.Module):
    """The first feature of the hidden state is the token."""

    sharding = Sharding(column=("mlp.0",), row=("mlp.2",), after=())

    def __init__(self, args):
        super().__init__()
        self.by_rank, self.skips = args.by_rank, args.skips
        self.tok_embeddings, self.output = nn.Embedding(args.vocab_size, args.dim), nn.Linear(args.dim, args.vocab_size)
        self.layers = nn.ModuleList(Block(args) for _ in range(3))

    def init_weights(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.05)

    def embed(self, tokens):
        features = self.tok_embeddings(tokens)[..., 1:]
        marks = torch.full_like(tokens, LETTERS[world.rank()]) if self.by_rank == "expert" else tokens
        return torch.cat([marks[..., None].to(features.dtype), features], -1)

    def head(self, hidden):
        return self.output(hidden.tanh())

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for number in (world.rank(), 1 - world.rank(), 2) if self.by_rank == "block" else range(3):
            by_chance = self.skips == "by chance" and self.training and torch.rand(()) < 0.3
            if not (by_chance or (self.skips == "by data" and tokens[0, 0] % 2)):
                hidden = self.layers[number](hidden)
        return self.head(hidden)


register_train_spec("branching", TrainSpec(Branching, {"small": Args()}))
SETTINGS = dict.fromkeys(f"model.args.{key}" for key in ("n_layers", "n_heads", "n_kv_heads", "ffn_dim"))
SETTINGS |= {"job.imports": [__name__], "model.name": "branching", "model.args.dim": 16, "training.steps": 4}
SETTINGS |= {"training.seq_len": 8, "training.local_batch_size": 1, "optimizer.eps": 1e-4}
SETTINGS |= {
    "optimizer.lr": 0.01,
    "optimizer.weight_decay": 0.5,
    "lr_scheduler.min_lr_factor": 1,
    "training.max_norm": 0,
}


def assert_is_plain_loop(record, frozen=()):
    """Torch's AdamW on whole batches gives the weights of the record, to which the ranks are held at every step."""
    weights = load_file(path_of(record, "weights", 0))
    model = Branching(Args(vocab_size=len(weights["output.bias"])))
    model.load_state_dict(weights)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not any(part in name for part in frozen))
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == is_matrix] for is_matrix in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-4)
    for step in range(1, 5):
        inputs, labels = read_batch(record, step)
        F.cross_entropy(model(inputs["input"]).mT, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(load_file(path_of(record, "weights", step)), model.state_dict(), rtol=0, atol=1e-6)


def test_weights_that_only_some_ranks_or_none_use_get_the_updates_of_a_plain_loop(tmp_path):
    cases = {layout: (layout, SETTINGS) for layout in ("dp_shard=2", "dp_replicate=2", "tp=2")}
    cases["only experts are trained"] = "dp_shard=2", SETTINGS | {"plugins.freeze.patterns": "tok_embeddings,mlp"}
    assert_same(check_layouts(tmp_path, cases, floor=0))
    assert_is_plain_loop(tmp_path / "reference-0")
    assert_is_plain_loop(tmp_path / "reference-3", frozen=("tok_embeddings", "mlp"))


@pytest.mark.parametrize("skips", ["by chance", "by data"])
def test_a_model_that_skips_blocks_is_refused_only_on_several_data_ranks(tmp_path, skips):
    config = tiny_config(tmp_path, SETTINGS | {"model.args.skips": skips, "training.local_batch_size": 4})
    resolve(config, 1)
    with pytest.raises(ConfigError, match=r"calls layers.\d only in some passes"):
        resolve(config, 2)


def train(config):
    Trainer(config).train()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.args.by_rank": "block"}, "called different blocks"),
        ({"model.args.by_rank": "expert", "training.exact": True}, "use the same weights in each pass"),
    ],
)
def test_ranks_that_would_mix_up_their_weights_end_the_run(tmp_path, settings, message):
    with pytest.raises(RunError, match=message):
        run_ranks(2, train, tiny_config(tmp_path, SETTINGS | settings), timeout=60)
