import copy

import pytest
import torch
from torch import nn

from tests import families
from tests.tiny import tiny_config
from torchtitan_like import ConfigError, Trainer, TrainSpec, engine
from torchtitan_like.model import init


def built(tmp_path, settings=None, spec=None):
    trainer = Trainer(tiny_config(tmp_path, settings), spec=spec)
    trainer.close()
    return trainer.model_parts[0]


def test_a_weight_depends_on_the_seed_and_its_name_but_not_on_the_other_weights(tmp_path):
    model, wider = built(tmp_path), built(tmp_path, {"model.args.ffn_dim": 64})
    weight = model.layers[1].attention.wq.weight
    assert torch.equal(weight, wider.layers[1].attention.wq.weight)
    assert not torch.equal(weight, model.layers[0].attention.wq.weight)
    assert not torch.equal(weight, built(tmp_path, {"training.seed": 1}).layers[1].attention.wq.weight)


class Buffered(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4, bias=args["bias"]), nn.Linear(4, 4, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("constructed", torch.ones(3, 3).tril().bool())
        self.register_buffer("written", torch.empty(2))
        self.register_buffer("assigned", torch.empty(2), persistent=False)

    def init_weights(self, buffer_device=None):
        nn.init.normal_(self.first.weight)
        self.written.fill_(7)
        self.assigned = torch.arange(2.0, device=buffer_device)


def test_ties_and_buffers_survive_the_meta_device(tmp_path):
    model = built(tmp_path, {"model.args": None}, TrainSpec(Buffered, {"only": {"bias": False}}))
    assert model.second.weight is model.first.weight
    assert torch.equal(model.constructed, torch.ones(3, 3).tril().bool())
    assert (model.written.tolist(), model.assigned.tolist()) == ([7, 7], [0, 1])


def test_a_parameter_that_init_weights_misses_is_named(tmp_path):
    with pytest.raises(ConfigError, match="leaves first.bias unset"):
        built(tmp_path, {"model.args": None}, TrainSpec(Buffered, {"only": {"bias": True}}))


def two_layers(tmp_path, init):
    class Two(nn.Module):
        def __init__(self, args):
            super().__init__()
            self.a, self.b = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
            self.mask = torch.ones(2, 2).tril()

        def init_weights(self):
            init(self)

    return built(tmp_path, {"model.args": None}, TrainSpec(Two, {"only": {}}))


def by_global_seed(model):
    torch.manual_seed(42)
    for parameter in model.parameters():
        nn.init.normal_(parameter)


def by_own_generator(model):
    generator = torch.Generator().manual_seed(42)
    for parameter in model.parameters():
        nn.init.trunc_normal_(parameter, generator=generator)


def by_assignment(model):
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape)


@pytest.mark.parametrize("init", [by_global_seed, by_own_generator, by_assignment])
def test_layers_differ_from_each_other_however_init_weights_draws_them(tmp_path, init):
    model = two_layers(tmp_path, init)
    assert not torch.equal(model.a.weight, model.b.weight)
    assert torch.equal(model.b.weight, two_layers(tmp_path, init).b.weight)


def test_a_tensor_that_is_no_buffer_keeps_its_value(tmp_path):
    assert two_layers(tmp_path, by_global_seed).mask.tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("then", "message"),
    [
        (lambda model: setattr(model.b, "weight", model.a.weight), "ties or freezes b.weight"),
        (lambda model: model.b.requires_grad_(False), "ties or freezes b.weight"),
        (lambda model: model.b.weight.copy_(model.a.weight), "reads a parameter's values"),
    ],
)
def test_an_init_weights_that_cannot_be_honoured_is_refused(tmp_path, then, message):
    with pytest.raises(ConfigError, match=message):
        two_layers(tmp_path, lambda model: (by_global_seed(model), then(model)))


@pytest.mark.parametrize("family", ["QWEN3_MOE", "MTP", "GPT_OSS", "QWEN3_NEXT"])
def test_a_shipped_init_weights_runs_once_and_draws_what_it_would_for_each_parameter(tmp_path, monkeypatch, family):
    unsplit = engine.build_unsplit(tiny_config(tmp_path, getattr(families, family) | {"plugins.lora.rank": 2}))
    cpu, runs, run_init = torch.device("cpu"), [], init._run_init
    unsplit.fill_buffers(cpu)

    def drawn():
        init.materialise(model := copy.deepcopy(unsplit.blueprint), unsplit.blueprint, cpu, offload=False)
        init.initialise([model], unsplit.blueprint, 0, cpu)
        return model.state_dict()

    monkeypatch.setattr(init, "_run_init", lambda *args, **options: runs.append(run_init(*args, **options)))
    replayed = drawn()
    assert len(runs) == 1
    monkeypatch.setattr(init, "_plain_writes", lambda *args: None)
    torch.testing.assert_close(replayed, drawn(), rtol=0, atol=0)
