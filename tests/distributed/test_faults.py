import math
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from tests.faults.test_stopping import SignalAt
from tests.tiny import tiny_config
from torchtitan_like.callback import Callback
from torchtitan_like.errors import RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.trainer import Trainer


class NanOnRankOne(Callback):
    def __init__(self):
        self.skipped = []

    def on_train_start(self, trainer):
        def spoil(module, inputs, output):
            if trainer.step == 2 and dist.get_rank() == 1 and output.requires_grad:
                output.register_hook(lambda gradient: gradient * math.nan)

        for module in trainer.model_parts[0].modules():
            if isinstance(module, torch.nn.RMSNorm):
                module.register_forward_hook(spoil)

    def after_step(self, trainer, result):
        self.skipped.append(result.skipped)


def troubled_rank(configs):
    outcomes = []
    for config in configs:
        nan = NanOnRankOne()
        trainer = Trainer(config, [nan, SignalAt(4 if dist.get_rank() == 1 else None, signal.SIGUSR1)])
        trainer.train()
        outcomes.append((nan.skipped, trainer.step, trainer.stop_reason))
    return outcomes


def test_all_ranks_skip_and_stop_together_when_one_has_the_nan_or_the_signal(tmp_path):
    axes = ["data_parallel_shard_degree", "pipeline_parallel_degree"]
    configs = [tiny_config(tmp_path, {"training.steps": 9, f"parallelism.{axis}": 2}, axis) for axis in axes]
    assert run_ranks(2, troubled_rank, configs, timeout=120) == [[([False, True, False, False], 4, "SIGUSR1")] * 2] * 2
    assert all((tmp_path / axis / "checkpoint" / "step-4").is_dir() for axis in axes)


class SlowThenHung(Callback):
    def before_step(self, trainer):
        if trainer.step == 1:
            time.sleep(4)  # Longer than the timeout, as compiling is.
        if trainer.step == 3 and dist.get_rank() == 1:
            self.the_culprit()

    def the_culprit(self):
        time.sleep(600)


def hanging_rank(config, log):
    with open(log, "a") as file:
        os.dup2(file.fileno(), 2)
    Trainer(config, [SlowThenHung()]).train()


def test_a_hung_rank_ends_the_job_with_every_ranks_stack(tmp_path):
    config = tiny_config(tmp_path, {"comm.train_timeout_seconds": 3.0})
    with pytest.raises(RunError, match="rank . (died|failed)"):
        run_ranks(2, hanging_rank, config, tmp_path / "log", timeout=120)
    _, report = (tmp_path / "log").read_text().split("error: step 3 made no progress for 3 s")
    waiting, hung = report.split("\nrank 1:\n")
    assert "comm.train_timeout_seconds\n\nrank 0:\n" in waiting and "train_step" in waiting
    assert "the_culprit" in hung and "the_culprit" not in waiting
    assert "waits in gloo:all_reduce of the group" in waiting and "waits in" not in hung
    assert sorted(path.name for path in (tmp_path / "run" / "collectives").iterdir()) == ["rank_0", "rank_1"]
