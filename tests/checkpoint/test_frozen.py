import dataclasses
import shutil

import pytest
import torch

from tests.checkpoint.runs import (
    At,
    assert_identical,
    build,
    flip_byte,
    listing,
    live_state,
    saved_state,
    stop_at,
    train,
)
from torchtitan_like import get_train_spec
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.errors import RunError


def adapted_spec():
    """Llama with one trained parameter of a plugin's, and all else but the norms frozen."""
    spec = get_train_spec("llama3")

    class Adapted(spec.model_cls):
        added_parameters = ("gain",)

        def __init__(self, args):
            super().__init__(args)
            for name, parameter in self.named_parameters():
                parameter.requires_grad_("norm" in name)
            self.gain = torch.nn.Parameter(torch.empty(4))

        def init_added_parameters(self):
            torch.nn.init.ones_(self.gain)

        def init_weights(self, *arguments, **options):
            super().init_weights(*arguments, **options)
            self.init_added_parameters()

    return dataclasses.replace(spec, model_cls=Adapted)


def test_frozen_weights_are_written_once_and_outlive_retention(tmp_path, unbroken):
    settings = {"checkpoint.initial_load_path": str(unbroken.run), "checkpoint.keep_latest_k": 1}
    whole = train(tmp_path, settings, run="whole", spec=adapted_spec())
    train(tmp_path, settings, [stop_at(3)], spec=adapted_spec())
    resumed = train(tmp_path, settings, spec=adapted_spec())

    frozen, step = listing(tmp_path / "run/checkpoint")
    saved = open_checkpoint(tmp_path / "run")
    assert (frozen, step) == (saved.run.frozen.folder, "step-6")
    assert all("norm" in key or "gain" in key for key in saved.manifest.tensors)
    assert_identical(live_state(resumed), live_state(whole))
    assert_identical(saved_state(tmp_path / "run"), live_state(whole))

    flip_byte(tmp_path / "run/checkpoint" / frozen / "rank-00000.safetensors")
    with pytest.raises(RunError, match=f"{frozen}/rank-00000.safetensors does not match"):
        build(tmp_path, settings, spec=adapted_spec())


def test_a_frozen_weight_that_changes_after_all_is_saved(tmp_path):
    def nudge(trainer):
        next(p for p in trainer.model_parts[0].parameters() if not p.requires_grad).data[0] += 1

    trainer = train(tmp_path, callbacks=[At(3, nudge)], spec=adapted_spec())
    assert_identical(saved_state(tmp_path / "run"), live_state(trainer))


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda folder: flip_byte(folder / "rank-00000.safetensors")])
def test_frozen_weights_that_are_lost_during_the_run_are_written_again(tmp_path, damage):
    def lose(trainer):
        trainer.checkpointer.wait()
        damage(*(tmp_path / "run/checkpoint").glob("frozen-*"))
        shutil.rmtree(tmp_path / "run/checkpoint/tokenizer")

    trainer = train(tmp_path, callbacks=[At(3, lose)], spec=adapted_spec())
    assert_identical(saved_state(tmp_path / "run"), live_state(trainer))
    assert open_checkpoint(tmp_path / "run/checkpoint/step-2").tokenizer_folder
