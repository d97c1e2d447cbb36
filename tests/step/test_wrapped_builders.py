"""Wrapping a default builder changes nothing that is checked or allowed."""

import dataclasses
from functools import partial, wraps

import pytest

from tests.tiny import logged, tiny_config
from torchtitan_like import ConfigError, Trainer, engine
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime import world
from torchtitan_like.runtime.layouts import parse_layout

BASE = {"job.imports": ["tests.specs", "tests.model.faulty"], "checkpoint.enable": False, "training.steps": 2}
VALIDATES = {"validation.enable": True, "validation.fraction": 0.3, "validation.steps": 1}


def hidden(builder):
    return lambda *args, **kwargs: builder(*args, **kwargs)


WRAPPERS = {"function": hidden, "wraps": lambda builder: partial(wraps(builder)(hidden(builder)))}


def outcome(config, wrapper=None):
    """The run's losses, or the first sentence of its refusal."""
    spec = engine.find_spec(config)
    if wrapper:
        builders = {name: builder for name, builder in vars(spec).items() if name.endswith("_fn") and builder}
        spec = dataclasses.replace(spec, **{name: WRAPPERS[wrapper](builder) for name, builder in builders.items()})
    try:
        Trainer(config, spec=spec).train()
    except ConfigError as error:
        return str(error).partition(". Nearest layouts")[0]
    world.wait_for_all()
    return logged(config) + logged(config, "val_loss")


def both_outcomes(pairs, wrapper):
    return [(outcome(bare), outcome(wrapped, wrapper)) for bare, wrapped in pairs]


def assert_unchanged(folder, cases, wrapper, ranks):
    """Each case is a layout, settings, and a part of the refusal or None."""
    pairs = [
        [tiny_config(folder, BASE | settings | parse_layout(layout).overrides(), f"{n}-{side}") for side in "ab"]
        for n, (layout, settings, _) in enumerate(cases)
    ]
    found = run_ranks(ranks, both_outcomes, pairs, wrapper)[0]
    for (bare, wrapped), (_, _, refusal) in zip(found, cases, strict=True):
        assert wrapped == bare
        assert refusal in bare if refusal else isinstance(bare, list)


@pytest.mark.parametrize("wrapper", ["function", "wraps"])
def test_in_one_process(tmp_path, wrapper):
    cases = [
        ("dp_shard=1", VALIDATES | {"training.exact": True, "training.z_loss": 0.01}, None),
        ("dp_shard=1", {"model.name": "quirky", "model.flavor": "peeking"}, "lets a token see later ones"),
        ("dp_shard=1", {"model.name": "described", "training.z_loss": 0.01}, "belongs to the default loss"),
        ("dp_shard=1", {"model.name": "mean_of_each"}, "not a sum over each sample's tokens"),
        ("dp_shard=1", VALIDATES | {"model.name": "stock_torch"}, "own dataloader holds nothing out"),
    ]
    assert_unchanged(tmp_path, cases, wrapper, 1)


def test_on_ranks(tmp_path):
    longer = {"training.seq_len_schedule": [{"step": 2, "seq_len": 32}]}
    cases = [
        ("pp=2", {"training.exact": True, "distillation.teacher": "sample-teacher"} | longer, None),
        ("pp=2", {"training.global_batch_size": 1}, "needs 2 microbatches"),
        ("tp=2", {"model.name": "plain"}, "has no `sharding`"),
        ("tp=2", {"model.name": "quirky", "model.flavor": "recurrent"}, "needs more than the slice"),
    ]
    assert_unchanged(tmp_path, cases, "function", 2)
