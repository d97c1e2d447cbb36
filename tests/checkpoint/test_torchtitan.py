"""torchtitan's checkpoints. scripts/check_torchtitan.py runs its own models; here plain PyTorch stands in for Llama."""

import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.checkpoint.runs import assert_identical, build, live_state, saved_state, stop_at, train
from tests.tiny import logged
from torchtitan_like import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def as_torchtitan(state):
    """Its keys, and its order of a head's features: ours i and i + 4 are its 2i and 2i + 1."""
    theirs = {"train_state.step": 2}
    for key, value in state.items():
        kind, name, *part = key.split("/")
        tensor = torch.tensor(value)
        if name.endswith(("wq.weight", "wk.weight")) and tensor.ndim:
            tensor = torch.stack(tensor.view(-1, 2, 4, 32).unbind(1), dim=2).reshape(tensor.shape)
        theirs[name if kind == "model" else f"optimizer.state.{name}.{part[0]}"] = tensor
    return theirs


@pytest.fixture
def theirs(unbroken, tmp_path):
    state = as_torchtitan(saved_state(unbroken.run / "checkpoint/step-2"))
    dcp.save(state, checkpoint_id=tmp_path / "theirs/checkpoint/step-2", no_dist=True)
    return {"checkpoint.initial_load_path": str(tmp_path / "theirs"), "checkpoint.initial_load_model_only": False}


def test_a_run_goes_on_from_it_with_the_optimizer_and_the_step_and_then_resumes(theirs, tmp_path, unbroken):
    train(tmp_path, theirs, [stop_at(3)])
    resumed = train(tmp_path, theirs)
    assert logged(resumed.config) == unbroken.losses[2:]
    assert_identical(live_state(resumed), unbroken.state)


def test_another_model_or_its_old_dump_folder_is_refused_with_the_way_to_go_on(theirs, tmp_path):
    with pytest.raises(ConfigError, match="does not fit the model: layers.1.* has no place"):
        build(tmp_path, theirs | {"model.args.n_layers": 1})
    with pytest.raises(ConfigError, match="is torchtitan's checkpoint.*--checkpoint.initial_load_path"):
        build(tmp_path, run="theirs")


@pytest.mark.parametrize("file", [".metadata", "__0_0.distcp"])
def test_no_code_in_it_runs(theirs, tmp_path, file):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "it ran"),)

    path = tmp_path / "theirs/checkpoint/step-2" / file
    path.write_bytes(pickle.dumps(MakesAFolder()).ljust(path.stat().st_size))
    with pytest.raises(ConfigError, match="no part of the format|holds more than tensors"):
        build(tmp_path, theirs)
    assert not (tmp_path / "it ran").exists()
