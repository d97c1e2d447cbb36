import json
import math

import pytest

from torchtitan_like.tools.plot import draw

RECORDS = [
    {"step": 1, "loss": 3.0, "tokens": 10, "tokens_per_second": 5.0},
    {"step": 2, "val_loss": 2.5},
    {"step": 3, "loss": None, "tokens": 30, "tokens_per_second": 7.0},
]


def write_run(folder, encoding="utf-8", newline="\n"):
    (folder / "checkpoint/step-3").mkdir(parents=True)
    text = "".join(json.dumps(record) + "\n" for record in RECORDS) + '\n{"step": 4, "lo'
    (folder / "metrics.jsonl").write_text(text, encoding=encoding, newline=newline)
    return folder


def test_each_run_gets_its_loss_validation_and_throughput(tmp_path):
    runs = [write_run(tmp_path / "a/run"), write_run(tmp_path / "b/run", "utf-8-sig", "\r\n") / "checkpoint/step-3"]
    loss, speed = draw(runs).axes
    assert [text.get_text() for text in loss.get_legend().get_texts()] == ["a/run", "b/run"]
    for training, validation in (loss.lines[:2], loss.lines[2:]):
        assert training.get_xydata().ravel().tolist() == pytest.approx([10, 3, 30, math.nan], nan_ok=True)
        assert validation.get_xydata().tolist() == [[20, 2.5]]
    assert [line.get_xydata().tolist() for line in speed.lines] == [[[10, 5], [30, 7]]] * 2


def test_the_command_writes_a_png_whatever_the_run_is_called(tmp_path, cli):
    output = tmp_path / "new/runs.png"
    assert cli("plot", write_run(tmp_path / r"_$\frac$"), "--x", "step", "-o", output)[:2] == (0, f"{output}\n")
    assert output.read_bytes().startswith(b"\x89PNG")


def test_a_damaged_line_is_named(tmp_path, capsys):
    with (write_run(tmp_path) / "metrics.jsonl").open("a") as file:
        file.write("\n")
    draw([tmp_path])
    assert "line 5" in capsys.readouterr().err


def test_the_command_refuses_a_folder_without_metrics_and_an_output_that_is_no_picture(tmp_path, cli):
    run = write_run(tmp_path / "run")
    status, _, error = cli("plot", tmp_path, "-o", tmp_path / "plot.png")
    assert status == 2 and "has no metrics.jsonl" in error
    status, _, error = cli("plot", run, "-o", run / "metrics.jsonl")
    assert status == 2 and ".png" in error
