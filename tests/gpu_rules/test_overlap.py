"""On two ranks with a GPU's choices: what travels while a rank computes, and that the gradients stay the same."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.families import DEEPSEEK
from tests.gpu_rules.stand_in import StandInKernels, as_on_a_gpu
from tests.gpu_rules.traffic import Traffic
from tests.tiny import tiny_config
from torchtitan_like import Callback, Trainer
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.model.names import named_parameters, whole
from torchtitan_like.nn import experts
from torchtitan_like.parallel import offload
from torchtitan_like.runtime import collectives
from torchtitan_like.runtime.device import MemoryUse
from torchtitan_like.runtime.layouts import parse_layout
from torchtitan_like.step import gathering

BASE = {"optimizer.name": "SGD", "optimizer.lr": 0.5, "checkpoint.enable": False, "data.num_workers": 0}
BASE |= {"training.local_batch_size": 1}
MODELS = {"dense": {}, "experts": DEEPSEEK | {"model.args.n_layers": 2}}
FULL = {"activation_checkpoint.mode": "full"}
CASES = {
    "context": ("cp=2", "dense", {}),
    "context, compiled": ("cp=2", "dense", {"compile.enable": True, "activation_checkpoint.mode": "selective"}),
    "experts": ("dp_shard=2,ep=2", "experts", {}),
    "experts, recomputed": ("dp_shard=2,ep=2", "experts", FULL),
    "roomy": ("dp_shard=2", "dense", {}),
    "one rank is full": ("dp_shard=2", "dense", {}),
    "offloaded": ("dp_shard=2", "dense", FULL | {"activation_checkpoint.offload": True, "compile.enable": True}),
}


class LastGradient(Callback):
    def __init__(self, events=()):
        self.events, self.steps = events, []

    def before_step(self, trainer):
        self.steps.append(len(self.events))

    def before_update(self, trainer, result):
        self.last_step = self.events[self.steps[-1] :]
        found = named_parameters(trainer.model_parts).items()
        self.gradients = {name: whole(parameter.grad).clone().numpy() for name, parameter in found}


def train_each(configs):
    found = {}
    for name, config in configs.items():
        traffic, events = Traffic(), []
        with as_on_a_gpu(compiles=config.compile.enable is True), pytest.MonkeyPatch.context() as patch:
            patch.setattr(StandInKernels, "has_parts", lambda *_: True)
            is_full = name == "one rank is full" and torch.distributed.get_rank() == 1
            patch.setattr(gathering, "memory_use", lambda device, room=1 if is_full else 2**30: MemoryUse(0, 0, room))
            watched = {
                "send": (collectives, "start_all_to_all"),
                "gather": (collectives, "start_all_gather"),
                "scatter": (collectives, "start_reduce_scatter"),
                "wait": (collectives, "wait_for"),
                "attend": (StandInKernels, "attention_part"),
                "attend back": (StandInKernels, "attention_part_backward"),
                "experts": (experts.Experts, "forward"),
                "release": (offload._Input, "release"),
            }
            for event, (owner, attribute) in watched.items():
                if not config.compile.enable or event == "release":
                    patch.setattr(owner, attribute, noting(getattr(owner, attribute), events, event))
            if name in ("roomy", "one rank is full"):
                traffic.train(config, [last := LastGradient(traffic.calls)])
            else:
                Trainer(config, [last := LastGradient(events)]).train()
        found[name] = last.gradients, last.last_step
    return found


def noting(function, events, event):
    def call(*args, **kwargs):
        events.append(event)
        result = function(*args, **kwargs)
        if event == "experts" and result.requires_grad:
            result.register_hook(lambda gradient: events.append("experts back"))
        return result

    return call


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, alone, split = tmp_path_factory.mktemp("overlap"), {}, {}
    for model, settings in MODELS.items():
        Trainer(tiny_config(folder, BASE | settings, model), [alone.setdefault(model, LastGradient())]).train()
    for number, (name, (layout, model, own)) in enumerate(CASES.items()):
        settings = BASE | {"compile.enable": False} | MODELS[model] | own | parse_layout(layout).overrides()
        split[name] = tiny_config(folder, settings, str(number))
    found = run_ranks(2, train_each, split)[0]
    return {name: (alone[CASES[name][1]].gradients, *found[name]) for name in CASES}


@pytest.mark.parametrize("name", CASES)
def test_the_third_steps_gradients_are_one_processs(runs, name):
    expected, found, _ = runs[name]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def test_a_rank_attends_to_its_own_chunks_while_keys_and_their_gradients_travel(runs):
    events = runs["context"][2]
    assert events[:5] == ["gather", "attend", "attend", "wait", "attend"]
    assert events[-5:] == ["attend back", "scatter", "attend back", "attend back", "wait"]


def test_experts_work_on_one_half_of_the_rows_while_the_other_travels(runs):
    events = runs["experts"][2]
    assert events[:10] == ["send", "send", *["wait", "experts", "send"] * 2, "wait", "wait"]
    assert events[10:20] == ["send", "send", *["wait", "experts back", "send"] * 2, "wait", "wait"]


def test_weights_are_gathered_once_a_step_if_they_fit_on_every_rank(runs):
    def gathers(name):
        return sum(call.by_fsdp and call.kind == "all_gather" for call in runs[name][2])

    groups, passes = 4, 2  # Two blocks, the head and the root. Only the first block is freed after its forward pass.
    assert (gathers("roomy"), gathers("one rank is full")) == (groups, passes * (groups + 1))


def test_each_input_but_the_last_leaves_the_device(runs):
    assert runs["offloaded"][2] == ["release"] * 2


@pytest.mark.parametrize("blocks", [1, 3])
def test_an_offloaded_input_that_is_changed_in_place_is_an_error_as_in_plain_checkpointing(blocks):
    layers = [torch.nn.Linear(4, 4) for _ in range(blocks)]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    offload.offload_inputs(layers, torch.device("cpu"))
    x = torch.randn(2, 4, requires_grad=True) * 1
    with pytest.raises(RuntimeError, match="inplace"):
        for layer in layers:
            x += layer(x)
        x.sum().backward()
