import dataclasses
import json
import math
import os
import pty
import resource
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.tiny import logged, tiny_config
from torchtitan_like import get_train_spec
from torchtitan_like.callback import Callback
from torchtitan_like.errors import ConfigError
from torchtitan_like.metrics import build_metrics_processor, log_text, read_records
from torchtitan_like.metrics.display import format_line
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.trainer import Trainer

TORCHTITAN_TAGS = {
    *("loss_metrics/global_avg_loss", "loss_metrics/global_max_loss", "grad_norm", "lr", "n_tokens_seen"),
    *("throughput(tps)", "tflops", "mfu(%)", "memory/max_active(GiB)", "memory/max_reserved(GiB)"),
    *("time_metrics/end_to_end(s)", "time_metrics/data_loading(s)", "time_metrics/data_loading(%)"),
    "validation_metrics/loss",
}


class Witness(Callback):
    def __init__(self):
        self.losses = {}

    def after_step(self, trainer, result):
        self.losses[trainer.step] = float(result.loss)
        result.metrics["mine"] = torch.tensor(trainer.step / 2)

    def on_train_end(self, trainer):
        log_text(trainer, "sample", "# a\x1b[2J\n<b>")


def opened(config, steps_done=0, dims=None):
    logger = build_metrics_processor(config, dims or ParallelDims(), None)
    logger.open(steps_done)
    return logger


def log_steps(config, steps, loss=1.0):
    logger = opened(config, steps[0] - 1)
    for step in steps:
        logger.log(step, loss, loss, 1.0)
        logger.log_validation(loss, step)
    logger.close()
    return Path(config.job.dump_folder) / "metrics.jsonl"


def events(config):
    return EventAccumulator(str(Path(config.job.dump_folder) / "tb")).Reload()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, witness = tmp_path_factory.mktemp("logs"), Witness()
    settings = {"training.steps": 5, "metrics.log_freq": 2, "metrics.enable_tensorboard": True}
    validation = {"enable": True, "dataset_path": str(folder / "corpus.jsonl"), "steps": 1}
    config = tiny_config(folder, {**settings, "validation": validation})
    Trainer(config, [witness]).train()
    return config, witness


def test_the_first_last_and_every_nth_step_are_logged_at_full_precision(run):
    config, witness = run
    records = [record for record in read_records(config.job.dump_folder) if "loss" in record]
    assert {record["step"]: record["loss"] for record in records} == {n: witness.losses[n] for n in (1, 2, 4, 5)}
    assert logged(config, "tokens") == [64, 128, 256, 320]
    assert logged(config, "mine") == [0.5, 1, 1.5, 2, 2.5]  # Also of step 3, which is not logged.
    assert len(logged(config, "val_loss")) == len(logged(config, "val_bits_per_byte")) == 1
    for record in records:
        assert record["tokens_per_second"] * record["step_seconds"] == pytest.approx(64)
        parts = [record[f"{section}_seconds"] for section in ("data", "compute", "optimizer")]
        assert min(parts) > 0 and sum(parts) <= record["step_seconds"]
        assert record["mfu"] > 0 and record["peak_memory_bytes"] > 2**26


def test_tensorboard_has_torchtitans_tags_and_plugins_text(run):
    config, _ = run
    board = events(config)
    assert set(board.Tags()["scalars"]) >= TORCHTITAN_TAGS
    assert [event.value for event in board.Scalars("loss_metrics/global_avg_loss")] == logged(config)
    assert [event.value for event in board.Scalars(min(board.Tags()["scalars"]))] == logged(config)  # Shown first.
    assert board.Scalars("mfu(%)")[0].value == pytest.approx(100 * logged(config, "mfu")[0])
    (text,) = board.Tensors("sample/text_summary")
    assert text.tensor_proto.string_val == [b"    # a\x1b[2J\n    <b>"]


def test_running_a_finished_run_again_touches_no_log(run, capsys):
    config, _ = run
    folder = Path(config.job.dump_folder)

    def logs():
        return {path: path.stat().st_mtime_ns for path in [folder / "metrics.jsonl", *folder.glob("tb/*")]}

    before = logs()
    Trainer(config, [Witness()]).train()
    assert logs() == before
    assert "# a\\x1b[2J\n<b>" in capsys.readouterr().err


def test_tensorboards_throughput_is_for_one_device_and_only_rank_0_writes(tmp_path):
    for rank in (1, 0):
        config = tiny_config(tmp_path, {"metrics.enable_tensorboard": True})
        logger = opened(config, dims=ParallelDims(dp_shard=4, rank=rank))
        logger.log(1, 1.0, 1.0, 1.0, {"tokens_per_second": 100.0})
        logger.close()
        assert Path(config.job.dump_folder).exists() == (rank == 0)
    assert events(config).Scalars("throughput(tps)")[0].value == 25


@pytest.mark.parametrize("lost_bytes", [0, 1, 9])
@pytest.mark.parametrize("resume_at", [3, 5])
def test_a_resume_leaves_each_step_once_also_after_a_torn_line(tmp_path, lost_bytes, resume_at):
    config = tiny_config(tmp_path)
    path = log_steps(config, range(1, 5))
    os.truncate(path, path.stat().st_size - lost_bytes)
    log_steps(config, range(resume_at, 7), loss=2.0)
    assert logged(config) == [1.0] * (resume_at - 1) + [2.0] * (7 - resume_at)
    assert len(logged(config, "val_loss")) == 6 - (resume_at == 5 and lost_bytes > 1)


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    config = tiny_config(tmp_path, {"metrics.enable_tensorboard": True})
    log_steps(config, range(1, 5))
    (first,) = (tmp_path / "run/tb").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))  # Files are read by name, which starts with the second.
    log_steps(config, range(3, 6), loss=2.0)
    shown = [(event.step, event.value) for event in events(config).Scalars("loss_metrics/global_avg_loss")]
    assert shown == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]


def test_figures_that_are_not_finite_leave_valid_json(tmp_path):
    config = tiny_config(tmp_path)
    logger = opened(config)
    logger.log(1, math.nan, math.nan, math.inf, {"by_layer": torch.tensor([1, -math.inf])})
    logger.close()
    record = json.loads((tmp_path / "run/metrics.jsonl").read_text(), parse_constant=pytest.fail)
    assert (record["loss"], record["grad_norm"], record["by_layer"]) == (None, None, [1, None])


def test_a_log_of_a_newer_version_is_refused_and_kept(tmp_path):
    config = tiny_config(tmp_path)
    path = log_steps(config, [1])
    path.write_text(newer := path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ConfigError, match="version 2"):
        opened(config)
    assert path.read_text() == newer


def test_a_specs_own_processor_needs_only_the_protocols_methods(tmp_path, capsys):
    calls = []

    class Own:
        def should_log(self, step):
            return step == 2

        def log(self, step, global_avg_loss, global_max_loss, grad_norm, extra_metrics=None):
            calls.append((step, extra_metrics["tokens"]))

        def close(self):
            calls.append("closed")

    spec = dataclasses.replace(get_train_spec("llama3"), build_metrics_processor_fn=lambda *_: Own())
    Trainer(tiny_config(tmp_path), [Witness()], spec).train()
    assert calls == [(2, 128), "closed"]
    assert "sample:" in capsys.readouterr().err


def test_plain_lines_show_the_time_split_and_the_time_left(tmp_path, capsys):
    logger = opened(tiny_config(tmp_path, {"training.steps": 100}))
    logger.log(10, 2.5, 2.5, 1.0, {"step_seconds": 2.0, "data_seconds": 0.5, "compute_seconds": 1.5})
    logger.close()
    line = "step  10/100  loss 2.5000  grad norm 1.000  ETA 0:03:00  data 25%\n"
    assert capsys.readouterr() == ("", line)


def test_a_line_fits_100_columns_and_keeps_its_figures():
    record = {"step": 10**6, "loss": 10.5, "grad_norm": 123.4, "lr": 1e-3, "tokens_per_second": 1.2e7, "mfu": 0.4}
    record |= {"step_seconds": 9.0, "data_seconds": 4.0, "peak_memory_bytes": 2**36, "loss/balance": 2.0}
    lines = format_line(record, 10**7, eta=True).splitlines()
    lines += format_line({"step": 1, **{f"val_loss/set-{n}": n for n in range(9)}}, 10).splitlines()
    assert max(map(len, lines)) <= 100
    assert all(text in "".join(lines) for text in ("loss 10.5", "MFU 40", "loss/balance 2", "val_loss/set-8 8"))


def test_a_terminal_gets_a_progress_bar_and_its_cursor_back(tmp_path, monkeypatch):
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", stderr)
        logger = opened(tiny_config(tmp_path))
        logger.display.advance(2)
        logger.log(2, 2.5, 2.5, 1.0)
        logger.close()
        stderr.write("the end")
    shown = ""
    while "the end" not in shown:
        shown += os.read(screen, 65536).decode(errors="replace")
    os.close(screen)
    assert "loss 2.5000" in shown and "━" in shown and "ETA" in shown and "\x1b[?25h" in shown


def test_wandb_gets_the_same_tags_offline_and_a_resume_continues_its_run(tmp_path, monkeypatch):

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    config, seen = tiny_config(tmp_path, {"metrics.enable_wandb": True}), []
    try:
        for step in (1, 2):
            logger = opened(config, step - 1)
            logger.log(step, step / 4, 1.0, 1.0)
            logger.log_text(step, "sample", "<b>")
            seen.append((wandb.run.id, wandb.run.config["training"]["seq_len"]))
            logger.close()
    finally:
        wandb.teardown()
    assert seen[0] == seen[1] and seen[0][1] == 16
    assert b"loss_metrics/global_avg_loss" in next((tmp_path / "run/wandb").glob("offline-*/*.wandb")).read_bytes()
    assert "&lt;b&gt;" in next((tmp_path / "run/wandb").glob("offline-*/files/media/html/*")).read_text()


def test_logs_and_profiles_that_cannot_be_written_do_not_end_the_run(tmp_path, capfd):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").symlink_to("/dev/full")
    for name in ("tb", "profile_traces", "provenance"):
        (tmp_path / "run" / name).touch()
    profiling = {"enable_profiling": True, "profile_freq": 1}
    Trainer(tiny_config(tmp_path, {"metrics.enable_tensorboard": True, "profiling": profiling})).train()
    err = capfd.readouterr().err
    assert err.count("The run goes on.") == 4 and "Saved" in err and "Traceback" not in err


def test_lines_that_a_full_disk_refused_are_written_once_it_has_room(tmp_path, capsys):
    config, limits = (
        tiny_config(tmp_path, {"metrics.enable_tensorboard": True}),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    logger = opened(config)
    try:
        for step in range(1, 9):
            resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]) if step < 7 else limits)
            logger.log(step, float(step), 1.0, 1.0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    logger.close()
    assert logged(config) == [event.value for event in events(config).Scalars("loss_metrics/global_avg_loss")]
    assert logged(config) == [*range(1, 9)] and capsys.readouterr().err.count("File too large") == 2
