"""Every pipeline stage runs the model's `forward`, which therefore may only pass the hidden state along."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from torchtitan_like import ConfigError, Sharding, get_train_spec
from torchtitan_like.model.ends import check_forward


class Stack(nn.Module):
    sharding = Sharding(after=())

    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.tok_embeddings, self.output = nn.Embedding(8, 4), nn.Linear(4, 8)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def embed(self, tokens):
        return self.tok_embeddings(tokens)

    def head(self, hidden):
        return self.output(hidden)

    def forward(self, tokens):
        first = hidden = self.embed(tokens) * 2 if self.fault == "scale" else self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden, first if self.fault == "skip" else tokens)
        return self.head(hidden.tanh() if self.fault == "squash" else hidden)


@pytest.mark.parametrize(("fault", "where"), [("scale", "layers.0"), ("skip", "layers.0"), ("squash", "head")])
def test_work_that_every_stage_would_repeat_is_refused(fault, where):
    check_forward(Stack(None), 4)
    with pytest.raises(ConfigError, match=f"but {where} gets"):
        check_forward(Stack(fault), 4)


@pytest.mark.parametrize("name", ["llama3", "qwen3", "deepseek_v3", "diffusion", "speedrun"])
def test_the_shipped_models_pass(name):
    spec = get_train_spec(name)
    args = replace(next(iter(spec.model_args.values())), vocab_size=8)
    args.complete()
    with torch.device("meta"):
        check_forward(spec.model_cls(args), args.dim)
