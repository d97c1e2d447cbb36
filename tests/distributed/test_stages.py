"""Scheduled lengths, scaled rates and task scores in one launch, against one process."""

import pytest

from tests.step.test_tasks import write_tasks
from tests.tiny import logged, tiny_config
from torchtitan_like import Callback, Trainer, engine, score
from torchtitan_like.errors import ConfigError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime.layouts import parse_layout

LAYOUTS = ("dp_shard=2", "tp=2", "cp=2", "pp=2")
SETTINGS = {
    "training.seq_len_schedule": [{"step": 2, "seq_len": 24}, {"step": 4, "seq_len": 16}],
    "training.steps": 4,
    "model.base_args": {"dim": 16, "n_heads": 2, "n_kv_heads": 1, "ffn_dim": 24, "n_layers": 1},
    "model.args.tie_embeddings": True,
    "optimizer.lr": 0.01,
    "checkpoint.enable": False,
}
KEYS = ("loss", "grad_norm", "tokens", "flops", "val_loss", "val_acc/choice", "val_answer_bits_per_byte/choice", "mine")


class Scoring(Callback):
    def after_step(self, trainer, result):
        first, second = score(trainer, [("the", " loss"), ([1, 2], [3])])
        result.metrics["mine"] = first.log_probability + 2 * second.log_probability


def train_all(configs):
    for config in configs:
        Trainer(config, [Scoring()]).train()
        engine.world.wait_for_all()


def test_every_layout_gives_the_run_and_the_scores_of_one_process(tmp_path):
    settings = SETTINGS | {"validation": {"enable": True, "freq": 2, "steps": 1, "tasks": write_tasks(tmp_path)}}
    train_all([alone := tiny_config(tmp_path, settings)])
    configs = [tiny_config(tmp_path, settings | parse_layout(each).overrides(), each) for each in LAYOUTS]
    run_ranks(2, train_all, configs)
    assert logged(alone, "tokens") == [64, 160, 256, 320]
    for config in configs:
        for key in KEYS:
            assert logged(config, key) == pytest.approx(logged(alone, key), rel=1e-5), (config.job.dump_folder, key)


@pytest.mark.parametrize(("layout", "seq_len"), [("tp=2", 17), ("cp=2", 18)])
def test_a_later_length_that_the_layout_cannot_cut_is_refused_at_the_start(tmp_path, layout, seq_len):
    settings = {"training.seq_len_schedule": [{"step": 3, "seq_len": seq_len}], **parse_layout(layout).overrides()}
    with pytest.raises(ConfigError, match=f"seq_len = {seq_len}"):
        engine.resolve(tiny_config(tmp_path, settings), runs_model=False)
