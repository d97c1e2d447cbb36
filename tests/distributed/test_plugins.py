"""Plugins keep the promise that the layout never changes the run."""

from tests.distributed.layouts import SGD, assert_same, check_layouts
from tests.distributed.test_layouts import AWKWARD, AXES, FULL, SELECTIVE, ZERO_BUBBLE

# B starts at zero, so A has a gradient only from the second step. With no floor, it is compared at its own size.
LORA = AWKWARD | SGD | {"plugins.lora": {"rank": 3, "alpha": 12}}
OUTSIDE = SGD | {"training.steps": 2, "plugins.lora.rank": 4}


def test_lora_on_each_axis_gives_the_run_of_one_process(tmp_path):
    cases = {axis: (axis, LORA) for axis in AXES}
    cases |= {"recomputed shards": ("dp_shard=2", LORA | FULL), "recomputed tp": ("tp=2", LORA | SELECTIVE)}
    cases["zero bubble"] = ("pp=2", LORA | ZERO_BUBBLE)
    for layer in (0, 2):  # One stage is all frozen.
        one_layer = LORA | {"plugins.lora.targets": f"layers.{layer}"}
        cases |= {f"{layer}": ("pp=2", one_layer), f"{layer} zero bubble": ("pp=2", one_layer | ZERO_BUBBLE)}
    cases["head"] = ("tp=2", OUTSIDE | {"plugins.lora.targets": "output,wo"})
    cases["biases"] = ("tp=2", OUTSIDE | {"model.name": "described"})
    cases["no blocks"] = ("dp_shard=2", OUTSIDE | {"model.name": "bigram"})
    assert_same(check_layouts(tmp_path, cases, floor=0))


def test_lora_on_two_axes_gives_the_run_of_one_process(tmp_path):
    last_layer = LORA | {"plugins.lora.targets": "layers.2"}
    cases = {"tp": ("dp_shard=2,tp=2", LORA), "pp": ("dp_shard=2,pp=2", LORA | FULL)}
    cases["frozen stage"] = ("dp_shard=2,pp=2", last_layer)
    assert_same(check_layouts(tmp_path, cases, floor=0))
