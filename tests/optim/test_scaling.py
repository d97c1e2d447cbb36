import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import Trainer, engine, load_config
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.branches import branch_ends
from torchtitan_like.model.probes import Probes

BASE = {"dim": 16, "n_heads": 2, "n_kv_heads": 1, "ffn_dim": 24, "n_layers": 1}
"""Half the tiny model's width, and a third of this depth."""
SCALED = {"model.base_args": BASE, "model.args.n_layers": 3, "checkpoint.enable": False}


@pytest.mark.parametrize("tied", [False, True])
def test_the_run_is_that_of_completep_with_multipliers_in_forward(tmp_path, tied):
    """The papers' form, in plain PyTorch. A large eps and decay make a wrong rule for either show."""
    lr, decay, eps, width, depth = 0.02, 2.0, 1e-3, 2, 3
    settings = {"optimizer": {"lr": lr, "weight_decay": decay, "eps": eps}, "lr_scheduler.decay_ratio": 0.0}
    settings |= {"training.steps": 4, "training.max_norm": 0, "model.args.tie_embeddings": tied}
    trainer = Trainer(config := tiny_config(tmp_path, SCALED | settings))
    batches = [trainer.dataloader.dataset[step] for step in range(1, 5)]
    model = trainer.spec.model_cls(trainer.model_args)
    model.load_state_dict(trainer.model_parts[0].state_dict())
    trainer.train()

    ends = [linear for block in model.layers for linear in (block.attention.wo, block.feed_forward.w2)]
    for module, factor in [(model.norm if tied else model.output, 1 / width), *((each, 1 / depth) for each in ends)]:
        module.weight.data /= factor
        module.register_forward_hook(lambda _, args, output, factor=factor: output * factor)
    groups = []
    for name, parameter in model.named_parameters():
        in_block, is_matrix = name.startswith("layers"), parameter.ndim == 2
        hidden = width if in_block and is_matrix else 1
        own = {"lr": lr / hidden, "weight_decay": decay * hidden * is_matrix, "eps": eps / width / depth**in_block}
        groups.append({"params": [parameter], **own})
        of_base = 0.02 / 2**0.5 if name.endswith(("wo.weight", "w2.weight")) else 0.02
        size = parameter.square().mean().sqrt().item()
        assert size == pytest.approx(of_base / hidden**0.5 if is_matrix else 1, rel=0.2), name
    optimizer, losses = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    for inputs, labels in batches:
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(inputs["input"]).flatten(0, 1), labels.flatten()))
        losses[-1].backward()
        optimizer.step()
    assert logged(config) == pytest.approx([loss.item() for loss in losses], rel=2e-6)
    assert set(logged(config, "lr")) == {lr}


def test_at_the_base_shape_nothing_changes(tmp_path):
    configs = tiny_config(tmp_path), tiny_config(tmp_path, {"model.base_args": {"dim": 32, "n_layers": 2}}, "based")
    for config in configs:
        Trainer(config).train()
    assert logged(configs[0]) == logged(configs[1])


@pytest.mark.parametrize(("optimizer", "flags", "status"), [("Muon", [], 0), ("AdamW", ["--unscaled"], 1)])
def test_the_coordinate_check_passes_only_with_the_scaling(tmp_path, cli, optimizer, flags, status):
    file = tiny_file(tmp_path, {"model.base_args": BASE, "optimizer.name": optimizer, "optimizer.lr": 3e-3})
    found, out, _ = cli("coordinates", file, "--doublings", 2, "--steps", 2, *flags)
    assert found == status and "width (dim, n_heads, n_kv_heads, ffn_dim)" in out and "depth (n_layers)" in out
    assert ("blocks with the width" in out) == ("blocks with the depth" in out) == bool(status)


def ends_of(model):
    probes, found = Probes(model, 16), set()
    return probes.verdict(lambda probed: found.update(branch_ends(probed))).detail or found


def test_the_branches_of_a_mixture_end_in_its_experts_and_its_shared_layer(tmp_path):
    scaling = engine.build_unsplit(load_config("deepseek_v3_debug", {"model.base_args.n_layers": 2})).scaling
    folded = {name.split(".", 2)[2] for name, factors in scaling.factors.items() if factors.adamw_rate != 1}
    layers = (
        "attention.wo.weight",
        "feed_forward.w2.weight",
        "feed_forward.shared.w2.weight",
        "feed_forward.experts.w2",
    )
    assert folded == set(layers)


class Odd(nn.Module):
    """Its modules are not registered in the order of their use."""

    def __init__(self, add):
        super().__init__()
        self.after, self.down, self.up, self.before = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.add = add

    def forward(self, x):
        return self.add(self, x, self.down(self.up(self.before(x)).tanh()))


@pytest.mark.parametrize(
    ("add", "expected"),
    [
        (lambda block, x, y: x + y, {"down.weight", "down.bias"}),
        (lambda block, x, y: x + block.after(y), {"after.weight", "after.bias"}),
        (lambda block, x, y: x + F.normalize(y, dim=-1), "is not proportional to down.bias, down.weight"),
        (lambda block, x, y: block.after(x + y), "does not only add"),
    ],
)
def test_the_ends_of_any_block_are_found_or_it_is_refused(add, expected):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.layers = nn.Embedding(9, 8), nn.ModuleList([Odd(add)])

        def forward(self, tokens):
            return self.layers[0](self.embedding(tokens))

    found = ends_of(Model())
    assert found == expected if isinstance(expected, set) else expected in found


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.base_args.dimm": 16}, "model.base_args: dimm is not a field"),
        ({"model.base_args.n_heads": 3}, "model.base_args: n_heads = 3"),
        ({"model.base_args.dim": 16, "optimizer.name": "SGD"}, "AdamW and Muon, not SGD"),
    ],
)
def test_a_base_that_cannot_be_honoured_is_refused(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        engine.resolve(tiny_config(tmp_path, settings))
