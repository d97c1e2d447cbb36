import copy

import pytest
import torch
from torch import nn

from torchtitan_like.config.optim import Optimizer
from torchtitan_like.errors import ConfigError
from torchtitan_like.models.llama3.model import Llama, LlamaArgs
from torchtitan_like.optim import build_optimizers
from torchtitan_like.optim.muon import orthogonalise
from torchtitan_like.runtime.dims import ParallelDims

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def build(model, dtype=torch.float32, **settings):
    dims = ParallelDims()
    dims.device, dims.compute_dtype = next(model.parameters()).device, dtype
    return build_optimizers([model], Optimizer.model_validate(settings), dims)


def settings_of(model, key, **settings):
    (optimizer,) = build(model, **settings)
    return {name: group[key] for group in optimizer.param_groups for name in group["param_names"]}


def llama(**args):
    return Llama(LlamaArgs(dim=8, n_layers=2, n_heads=2, vocab_size=24, **args))


def take_steps(model, optimizer, steps=3):
    """Returns how far each parameter moved. Matrices get transposed gradients, as some backward passes leave them."""
    before = [parameter.detach().clone() for parameter in model.parameters()]
    draw = torch.Generator().manual_seed(0)
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape[::-1], generator=draw).t().to(parameter.device)
        optimizer.step()
    return [parameter.detach() - old for parameter, old in zip(model.parameters(), before, strict=True)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("AdamW", {"beta1": 0.8, "beta2": 0.9, "eps": 0.01}, {"betas": (0.8, 0.9), "eps": 0.01}),
        ("Adam", {}, {"betas": (0.9, 0.95)}),
        ("SGD", {}, {}),
        ("SGD", {"momentum": 0.5}, {"momentum": 0.5}),
    ],
)
def test_updates_equal_torchs_with_no_decay_on_norms_and_biases(name, ours, theirs, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm((3, 7))).to(device)
    twin = copy.deepcopy(model)
    matrix, *rest = twin.parameters()
    groups = [{"params": [matrix], "weight_decay": 0.3}, {"params": rest, "weight_decay": 0}]
    expected = take_steps(twin, getattr(torch.optim, name)(groups, lr=0.1, **theirs))
    torch.testing.assert_close(take_steps(model, build(model, name=name, lr=0.1, weight_decay=0.3, **ours)), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_equals_torchs_up_to_its_bfloat16_rounding(dtype, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 48, bias=False), nn.Linear(48, 8, bias=False)).to(device)
    twin = copy.deepcopy(model)
    expected = take_steps(twin, torch.optim.Muon(twin.parameters(), 0.1, 0.5, adjust_lr_fn="match_rms_adamw"))
    moved = take_steps(model, build(model, dtype, name="Muon", lr=0.1, weight_decay=0.5))
    for ours, theirs in zip(moved, expected, strict=True):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_muon_orthogonalises_in_the_runs_precision():
    layer = nn.Sequential(nn.Linear(16, 16, bias=False))
    copies = {dtype: copy.deepcopy(layer) for dtype in (torch.float32, torch.bfloat16)}
    full, half = (take_steps(model, build(model, dtype, name="Muon"))[0] for dtype, model in copies.items())
    assert 1e-3 < (full - half).norm() / full.norm() < 0.1


@pytest.mark.parametrize("shape", [(3, 6, 20), (3, 20, 6)])
def test_each_matrix_of_a_stack_gets_the_quintic_of_its_own_singular_values(shape):
    scales = torch.tensor([1e-9, 1, 1e3])[:, None, None]
    stack = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * scales
    u, s, vh = torch.linalg.svd(stack.double(), full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(orthogonalise(stack, 5), (u * s[:, None] @ vh).float())
    assert not orthogonalise(torch.zeros(shape), 5).any()


@pytest.mark.parametrize("tied", [False, True])
def test_muon_leaves_embeddings_head_and_norms_to_adamw(tied):
    algorithms = settings_of(llama(tie_embeddings=tied), "name", name="Muon")
    assert algorithms == {name: "Muon" if ".w" in name.removesuffix(".weight") else "AdamW" for name in algorithms}


def test_muon_finds_the_hidden_matrices_of_an_outside_model():
    model, block = nn.Module(), nn.Module()
    block.experts, block.expert_bias = nn.Parameter(torch.zeros(2, 4, 4)), nn.Parameter(torch.zeros(2, 4))
    block.convolution, block.values = nn.Conv1d(4, 4, 3), nn.Embedding(9, 4)
    model.words, model.places = nn.Embedding(9, 4), nn.Parameter(torch.zeros(5, 4))
    model.blocks, model.mixer, model.last = nn.ModuleList([block]), nn.Linear(4, 9), nn.Linear(9, 9)
    algorithms = settings_of(model, "name", name="Muon")
    assert {name for name in algorithms if algorithms[name] == "Muon"} == {"blocks.0.experts", "mixer.weight"}


def test_later_groups_override_earlier_ones_key_by_key():
    groups = [
        {"pattern": "layers.*", "lr": 0.5, "weight_decay": 0.2},
        {"pattern": "layers.1.attention.w[qk].*", "lr_scale": 0.1, "weight_decay": 0.4},
        {"pattern": "output.weight", "lr_scale": 3.0},
    ]
    rates, decays = (settings_of(llama(), key, lr=1.0, groups=groups) for key in ("lr", "weight_decay"))
    expected = {
        "layers.1.attention.wq.weight": (0.05, 0.4),
        "layers.1.attention.wv.weight": (0.5, 0.2),
        "layers.0.ffn_norm.weight": (0.5, 0.2),
        "output.weight": (3.0, 0.1),
        "norm.weight": (1.0, 0.0),
    }
    assert {name: (rates[name], decays[name]) for name in expected} == expected


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"pattern": "attention"}, "'attention' matches no trained"),
        ({"pattern": "*", "name": "Muon"}, "needs matrices"),
    ],
)
def test_a_group_that_cannot_be_honoured_is_refused(group, message):
    with pytest.raises(ConfigError, match=message):
        build(llama(), groups=[group])


def test_a_weight_that_is_stored_transposed_gets_the_same_update():
    plain, transposed = (nn.ParameterList([ones]) for ones in (torch.ones(3, 5), torch.ones(5, 3).T))
    torch.testing.assert_close(*(take_steps(model, build(model, lr=0.1)) for model in (plain, transposed)))


def test_a_setting_that_the_algorithm_does_not_read_is_pointed_out(capsys):
    build(llama(), name="Muon", groups=[{"pattern": "output.*", "momentum": 0.0}])
    assert "for 'output.*', momentum has no effect with AdamW" in capsys.readouterr().err
    build(llama(), name="Muon", beta1=0.5, momentum=0.5, groups=[{"pattern": "layers.*", "eps": 1, "momentum": 0}])
    assert capsys.readouterr().err == ""
    build(llama(), momentum=0.5)
    assert "optimizer.momentum has no effect with AdamW" in capsys.readouterr().err


def test_a_frozen_model_has_no_state_and_still_shows_the_base_rate():
    model = llama().requires_grad_(False)
    optimizers = build(model, lr=0.25)
    assert not any(moved.any() for moved in take_steps(model, optimizers))
    (optimizer,) = optimizers
    assert optimizer.param_groups[0]["lr"] == 0.25 and not optimizer.state
