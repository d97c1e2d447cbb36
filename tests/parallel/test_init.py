import pytest
import torch
from torch import nn

from tests.tiny import tiny_config
from torchtitan_like import ConfigError, Trainer, TrainSpec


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
