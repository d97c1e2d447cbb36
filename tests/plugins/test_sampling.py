"""`sample` during a run."""

from tests.tiny import logged, tiny_config
from torchtitan_like import Callback, Trainer, sample
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime.layouts import parse_layout


class Sampler(Callback):
    def __init__(self):
        self.texts = []

    def after_step(self, trainer, result):
        self.texts.append(sample(trainer, ["the", "loss", "the"], 8) + sample(trainer, ["loss"], 8))


def texts_of(configs):
    samplers = [Sampler() for _ in configs]
    for config, sampler in zip(configs, samplers, strict=True):
        Trainer(config, [sampler]).train()
    return [sampler.texts for sampler in samplers]


def test_draws_follow_the_step_and_the_prompt_and_every_rank_of_every_layout_gets_them(tmp_path):
    slow = {"optimizer.lr": 1e-9, "training.local_batch_size": 2}
    alone, *split = (
        tiny_config(tmp_path, slow | parse_layout(layout).overrides(), layout)
        for layout in ("dp_shard=1", "tp=2", "pp=2")
    )
    (texts,) = texts_of([alone])
    the, loss, the_again, loss_alone = texts[0]
    assert loss == loss_alone and the != the_again and texts[0] != texts[1]
    assert run_ranks(2, texts_of, split) == [[texts] * 2] * 2
    Trainer(silent := tiny_config(tmp_path, slow, "silent")).train()
    assert logged(silent) == logged(alone)
