import dataclasses
import os

import numpy as np
import pytest
import torch.distributed as dist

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
from tests.checkpoint.test_frozen import adapted_spec
from tests.checkpoint.test_resume import Counting
from tests.tiny import logged, tiny_config, write_corpus
from torchtitan_like import ConfigError, Trainer, get_train_spec
from torchtitan_like.callback import Callback
from torchtitan_like.checkpoint import open_checkpoint, run_folder, writer
from torchtitan_like.errors import RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.model.names import named_weights, whole
from torchtitan_like.runtime.store import Location

# An odd vocabulary and tied embeddings, which give uneven strided shards and a weight on two stages.
MODEL = {"model.args.vocab_size": 301, "model.args.tie_embeddings": True, "training.steps": 8}
TP, PP = {"parallelism.tensor_parallel_degree": 2}, {"parallelism.pipeline_parallel_degree": 2}
HSDP = {"parallelism.data_parallel_replicate_degree": 2}


class Negated(Callback):
    """One tensor for each of this stage's weights, offered before the restore, as a plugin would."""

    trainer = None

    def state_dict(self):
        weights = named_weights(self.trainer.model_parts)
        return {"step": self.trainer.step, **{name: -weight.detach() for name, weight in weights.items()}}

    def load_state_dict(self, state):
        self.loaded = state


def launch(folder, layout, stop):
    """One launch. Returns the state that it restored, and the one that it stopped with."""

    class Attached(Trainer):
        def _attach(self, callbacks):
            negated.trainer = self
            super()._attach(callbacks)

    negated = Negated()
    trainer = Attached(tiny_config(folder, {**MODEL, **layout, "checkpoint.interval": 1}), [negated, stop_at(stop)])
    before = live_state(trainer)
    if trainer.step:
        assert negated.loaded.pop("step") == trainer.step
        own = {f"model/{name}": -whole(tensor).numpy() for name, tensor in negated.loaded.items()}
        assert_identical(own, {key: value for key, value in before.items() if key.startswith("model/")})
    trainer.train()
    return before, live_state(trainer)


def launches(folder, layouts):
    return [launch(folder, layout, stop) for layout, stop in layouts]


def test_any_layout_loads_what_any_other_saved_and_sees_the_same_batches(tmp_path):
    reference = train(tmp_path, MODEL, run="reference")
    states = [launch(tmp_path, {}, 1)]
    for size, layouts in [(4, [(TP, 2), (PP, 3), (HSDP, 4), (TP | PP, 5)]), (3, [({}, 7)])]:
        for ranks in zip(*run_ranks(size, launches, tmp_path, layouts), strict=True):
            states.append([{key: value for rank in ranks for key, value in rank[end].items()} for end in (0, 1)])
    states.append(launch(tmp_path, {}, 8))

    for step, (_, saved), (restored, _) in zip((1, 2, 3, 4, 5, 7), states, states[1:], strict=False):
        assert_identical(restored, saved)
        assert_identical(saved_state(tmp_path / f"run/checkpoint/step-{step}"), saved)
    losses = logged(open_checkpoint(tmp_path / "run").config)
    np.testing.assert_allclose(losses, logged(reference.config), rtol=1e-5)
    sizes = [open_checkpoint(tmp_path / f"run/checkpoint/step-{step}").manifest.size for step in range(1, 9)]
    assert max(sizes) < 1.1 * sizes[0]  # Replicas and tied weights are written once.


def resumes_twice(folder):
    whole_run = live_state(train(folder, run="whole"))
    train(folder, callbacks=[stop_at(1)])
    train(folder, callbacks=[stop_at(5)])
    if dist.get_rank() == 0:
        flip_byte(folder / "run/checkpoint/step-5/rank-00001.safetensors")
        (folder / "run/checkpoint/step-4/rank-00001.safetensors").unlink()
    resumed = build(folder)
    assert resumed.step == 2
    resumed.train()
    assert_identical(live_state(resumed), whole_run)


def survives_one_ranks_full_disk(folder):
    with pytest.MonkeyPatch.context() as patch:
        real = writer.write_file

        def fill(trainer):
            trainer.checkpointer.wait()
            if dist.get_rank() == 1:
                patch.setattr(writer, "write_file", lambda _, tensors: real(Location.at("/dev/full"), tensors))

        with pytest.raises(RunError, match="No space left.*Step 2 is saved"):
            train(folder, callbacks=[At(3, fill)], run="full")
    dist.barrier()
    assert listing(folder / "full/checkpoint") == ["step-2"]


def saves_by_one_ranks_clock(folder):
    def age(trainer):
        trainer.checkpointer._last_save_time -= 3600 * dist.get_rank()

    train(folder, {"checkpoint.interval": 100, "checkpoint.interval_minutes": 59}, [At(3, age)], run="clock")
    assert listing(folder / "clock/checkpoint") == ["step-3", "step-6"]


def keeps_frozen_weights_once(folder):
    train(folder, callbacks=[stop_at(3)], run="frozen", spec=adapted_spec())
    resumed = train(folder, TP, run="frozen", spec=adapted_spec())
    assert_identical(saved_state(folder / "frozen"), live_state(resumed))
    assert sum(name.startswith("frozen") for name in listing(folder / "frozen/checkpoint")) == 1


def own_loader():
    return dataclasses.replace(get_train_spec("llama3"), build_dataloader_fn=Counting)


def keeps_each_ranks_loader_state(folder):
    train(folder, callbacks=[stop_at(1)], run="own", spec=own_loader())
    resumed = train(folder, callbacks=[stop_at(3)], run="own", spec=own_loader())
    assert resumed.dataloader.state["position"][0] == 100 * dist.get_rank() + 3


def refuses_a_folder_that_is_not_shared(folder):
    """Each rank has a working directory of its own, as two hosts have a disk each."""
    run_folder._SHARING_TIMEOUT = 0
    (folder / f"host-{dist.get_rank()}").mkdir()
    os.chdir(folder / f"host-{dist.get_rank()}")
    with pytest.raises(ConfigError, match="checkpoint.folder: rank 1 .* does not see what rank 0 wrote"):
        build(folder, {"job.dump_folder": "run"})
    train(folder, {"job.dump_folder": "run", "checkpoint.folder": str(folder / "shared"), "training.steps": 1})
    assert open_checkpoint(folder / "shared").step == 1


def two_rank_cases(folder):
    resumes_twice(folder)
    survives_one_ranks_full_disk(folder)
    saves_by_one_ranks_clock(folder)
    keeps_frozen_weights_once(folder)
    keeps_each_ranks_loader_state(folder)
    refuses_a_folder_that_is_not_shared(folder)


def test_two_ranks_save_fail_and_resume_together(tmp_path, capfd):
    write_corpus(tmp_path / "corpus.jsonl")
    run_ranks(2, two_rank_cases, tmp_path)

    with pytest.raises(ConfigError, match="cannot follow the change from 2 to 1 data ranks"):
        train(tmp_path, run="own", spec=own_loader())
    over = train(tmp_path, {"checkpoint.exclude_from_loading": ["dataloader"]}, run="own", spec=own_loader())
    assert (over.step, over.dataloader.state["position"][0]) == (6, 3)
    assert "Starting afresh, as checkpoint.exclude_from_loading asks: dataloader" in capfd.readouterr().err


def resumes_with_an_empty_shard(folder):
    """Three ranks hold 2, 2 and 0 elements of the plugin's parameter."""
    saved = live_state(train(folder, {"checkpoint.async_mode": "disabled"}, [stop_at(3)], spec=adapted_spec()))
    resumed = build(folder, spec=adapted_spec())
    assert_identical(live_state(resumed), saved)
    assert_identical(saved_state(folder / "run"), saved)
    return resumed.model_parts[0].gain.to_local().numel()


def test_a_rank_may_hold_nothing_of_a_weight(tmp_path):
    write_corpus(tmp_path / "corpus.jsonl")
    assert run_ranks(3, resumes_with_an_empty_shard, tmp_path) == [2, 2, 0]
