"""One runner serves training, validation and scoring, and gives each step's results as values."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

from tests.tiny import tiny_config
from torchtitan_like import Callback, Trainer, score
from torchtitan_like.engine import build

PLAIN = {"job.imports": ["tests.specs"], "checkpoint.enable": False, "training.steps": 1}


def test_validation_and_scoring_use_the_kernels_of_training(tmp_path, monkeypatch):
    in_use, passes = [], []

    @contextmanager
    def kernels():
        in_use.append(True)
        yield
        in_use.pop()

    class Scores(Callback):
        def on_validation(self, trainer, metrics):
            assert passes[-1] == (False, True)
            passes.clear()
            score(trainer, [("the loss", " falls")])

    monkeypatch.setattr(build, "kernels_for_steps", lambda *_: kernels)
    trainer = Trainer(
        tiny_config(tmp_path, PLAIN | {"validation.enable": True, "validation.fraction": 0.3}), [Scores()]
    )
    block = trainer.model_parts[0].layers[0]
    block.register_forward_hook(lambda *_: passes.append((block.training, bool(in_use))))
    trainer.train()
    assert passes == [(False, True)]


@pytest.mark.parametrize(("name", "smoothing"), [("uneven", 0.0), ("described", 0.1)])
def test_the_result_has_each_samples_loss_whatever_the_microbatches_and_chunks(tmp_path, name, smoothing):
    settings = {"model.name": name, "training.global_batch_size": 5, "training.local_batch_size": 2}
    trainer = Trainer(tiny_config(tmp_path, PLAIN | settings))
    trainer.close()
    trainer.runner.objective.chunk_tokens = 7
    inputs, labels = share = next(iter(trainer.dataloader))
    result = trainer.runner.accumulate(share, step=1, by_sample=True)

    logits = trainer.model_parts[0](inputs["input"])
    expected = F.cross_entropy(logits.mT, labels, reduction="none", label_smoothing=smoothing).sum(1)
    assert list(result.samples.numbers) == [0, 1, 2, 3, 4]
    torch.testing.assert_close(result.samples.values.float(), expected)
    torch.testing.assert_close(result.loss, expected.sum() / (labels != -100).sum())
