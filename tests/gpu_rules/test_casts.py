"""A single process's mixed precision, against plain autograd on a bfloat16 copy of the model or under autocast."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.stateless import _reparametrize_module as swapped_weights
from torch.utils.checkpoint import checkpoint

from torchtitan_like.kernels import library, products
from torchtitan_like.kernels.own import WithOwnProducts
from torchtitan_like.nn.kernels import on_cpu_tensors
from torchtitan_like.parallel.casts import CastsInProducts, WeightCasts
from torchtitan_like.runtime.device import has_wide_products
from torchtitan_like.step.objective.fused import fused_loss


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8, bias=False)
        self.unused, self.frozen = nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh()) + self.frozen(x)


class Looped(nn.Module):
    """Each weight is used more than once in a pass."""

    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(11, 8, padding_idx=3), nn.ModuleList([Block(), Block()])
        self.output = nn.Linear(8, 11, bias=False)
        self.output.weight = self.embedding.weight

    def forward(self, tokens, call):
        x = self.embedding(tokens)
        for block in [*self.layers, *self.layers]:
            x = call(block, x)
        return self.output(x).float().square().mean()


def plainly(block, x):
    return block(x)


def with_an_inner_gradient(block, x):
    """As in a gradient penalty. It must add nothing to the weights' gradients by itself."""
    (slope,) = torch.autograd.grad(block(x).sum(), x, create_graph=True)
    return block(x) + 0.1 * slope


def with_other_weights(block, x):
    """As in weight noise or a fast-weight update: the layers are called with tensors that are not their own."""
    doubled = {name: 2 * weight for name, weight in block.named_parameters()}
    return block(x) + torch.func.functional_call(block, doubled, x)


CALLS = {
    "eager": plainly,
    "compiled": torch.compile(plainly, fullgraph=True),
    "recomputed": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "inner gradient": with_an_inner_gradient,
    "other weights": with_other_weights,
}


@pytest.mark.parametrize(("way", "passes"), [("eager", 1), *((way, 3) for way in CALLS)])
def test_gradients_add_up_in_float32_as_in_plain_pytorch(way, passes):
    torch.manual_seed(0)
    model, batches = Looped(), torch.randint(11, (2, passes, 2, 9))
    narrow, expected = copy.deepcopy(model).bfloat16(), {}
    for tokens in batches.flatten(0, 1):
        narrow(tokens, CALLS[way]).backward()
        for name, weight in narrow.named_parameters():
            if weight.grad is not None:
                expected[name], weight.grad = expected.get(name, 0) + weight.grad.float(), None

    casts, weights = WeightCasts(model, torch.bfloat16), list(model.parameters())
    for share in batches:  # The second call adds to the first's gradients.
        with casts.in_use(passes):
            for tokens in share:
                model(tokens, CALLS[way]).backward()
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    assert type(model.layers[0].up) is nn.Linear
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert found.keys() == expected.keys()
    for name, gradient in found.items():
        assert gradient.dtype == torch.float32
        assert (gradient - expected[name]).norm() < 2e-2 * expected[name].norm(), name


@pytest.mark.parametrize("way", CALLS)
def test_casting_inside_our_products_gives_the_gradients_of_autocast(way, monkeypatch):
    torch.manual_seed(0)
    model, batches, kernels = Looped(), torch.randint(11, (2, 2, 2, 9)), []
    plain = copy.deepcopy(model)
    for each in (model, plain):
        each.layers[1].up.weight.register_hook(lambda gradient: 3 * gradient)

    def run(model, share):
        for tokens in share:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(tokens, CALLS[way])
            loss.backward()

    run(plain, batches.flatten(0, 1))
    monkeypatch.setattr(products, "call", lambda name, *rest: (kernels.append(name), library.call(name, *rest)))
    casts = CastsInProducts(model)
    for share in batches:
        with on_cpu_tensors(WithOwnProducts()), casts.in_use(len(share)):
            run(model, share)
    assert "product" in kernels
    for (name, weight), wanted in zip(model.named_parameters(), plain.parameters(), strict=True):
        if wanted.grad is None:
            assert weight.grad is None, name
        else:
            assert (weight.grad - wanted.grad).norm() < 2e-2 * wanted.grad.norm(), name


def test_the_padding_row_of_an_embedding_gets_no_gradient():
    model = Looped()
    with WeightCasts(model, torch.bfloat16).in_use(backward_passes=2):
        model.embedding(torch.tensor([2, 3, 2])).sum().backward()
    assert model.embedding.weight.grad[:, 0].tolist() == [0, 0, 2, *[0] * 8]


def test_the_embedding_and_the_loss_can_be_called_with_other_weights():
    model, tokens = Looped(), torch.tensor([[2, 4, 2]])
    narrow = copy.deepcopy(model).bfloat16()

    def run(model, loss):
        table = 2 * model.embedding.weight
        hidden = torch.func.functional_call(model.embedding, {"weight": table}, tokens)
        with swapped_weights(model.output, {"weight": table}):
            loss(model.output, hidden).backward()

    run(narrow, lambda output, x: nn.functional.cross_entropy(output(x)[0].float(), tokens[0], reduction="sum"))
    with WeightCasts(model, torch.bfloat16).in_use(backward_passes=2):
        run(model, lambda output, x: fused_loss(output, output, x, tokens, 1.0))
    expected = narrow.embedding.weight.grad.float()
    assert (model.embedding.weight.grad - expected).norm() < 2e-2 * expected.norm()


@pytest.mark.gpu
def test_a_gpu_adds_products_into_float32():
    assert has_wide_products(torch.device("cuda")) == (torch.cuda.get_device_capability() >= (8, 0))


def test_a_steps_copies_and_gradients_are_freed_without_the_garbage_collector():
    """Training turns it off, so a reference cycle would keep them all for many steps."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
    casts = WeightCasts(model, torch.bfloat16)
    gc.disable()
    try:
        with casts.in_use(2):
            made = [weakref.ref(copy) for copy in model.parameters()]
            model(torch.ones(2, 4, dtype=torch.bfloat16)).sum().backward()
        made += [weakref.ref(weight.grad) for weight in model.parameters()]
        model.zero_grad()
        assert [ref() for ref in made] == [None] * 8
    finally:
        gc.enable()
