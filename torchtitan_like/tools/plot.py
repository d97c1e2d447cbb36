"""The loss and throughput of several runs, in one picture."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from torchtitan_like.errors import ConfigError
from torchtitan_like.metrics.records import FILE_NAME, Record, read_records

FORMATS = (".png", ".svg", ".pdf")


def plot(runs: Sequence[str | Path], output: Path, x: str = "tokens") -> None:
    if output.suffix.lower() not in FORMATS:
        raise ConfigError(f"--output {output} must end in one of {', '.join(FORMATS)}")
    figure = draw(runs, x)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, dpi=120)
    except OSError as error:
        raise ConfigError(f"--output {output} cannot be written: {error.strerror}") from None


def draw(runs: Sequence[str | Path], x: str = "tokens") -> Figure:
    """Training loss as lines, validation loss as dots; beside them, tokens per second. `x` is tokens or step."""
    folders = [_dump_folder(Path(run)) for run in runs]
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    loss, speed = figure.subplots(1, 2)
    lines = []
    for folder in folders:
        records = _records(folder)
        (line,) = loss.plot(*_series(records, x, "loss"), marker=".", markersize=2)
        loss.plot(*_series(records, x, "val_loss"), "o", color=line.get_color(), markeredgecolor="black")
        speed.plot(*_series(records, x, "tokens_per_second"), marker=".", markersize=2, color=line.get_color())
        lines.append(line)
    for axes, title in ((loss, "loss (dots: validation)"), (speed, "tokens per second")):
        axes.set(title=title, xlabel=x)
        axes.xaxis.set_major_formatter(EngFormatter())
        axes.grid(alpha=0.3)
    speed.set_ylim(bottom=0)
    shared = os.path.commonpath([folder.parent for folder in folders])
    for text in loss.legend(lines, [str(folder.relative_to(shared)) for folder in folders]).get_texts():
        text.set_parse_math(False)  # A folder's name is no formula.
    return figure


def _dump_folder(run: Path) -> Path:
    """From the folder itself, its metrics file, or one of its checkpoints."""
    path = Path(os.path.abspath(run.expanduser()))
    above = list(path.parents)[:2] if path.name == FILE_NAME or path.name.startswith("step-") else []
    for folder in [path, *above] if path.exists() else []:
        if (folder / FILE_NAME).is_file():
            return folder
    raise ConfigError(f"{run} has no {FILE_NAME}; give a run's job.dump_folder")


def _records(folder: Path) -> list[Record]:
    try:
        records = read_records(folder)
    except OSError as error:
        raise ConfigError(f"{folder / FILE_NAME} cannot be read: {error.strerror}") from None
    if not any("loss" in record for record in records):
        raise ConfigError(f"{folder / FILE_NAME} has no logged step (JSON Lines in UTF-8, with step and loss)")
    return records


def _series(records: list[Record], x: str, key: str) -> tuple[np.ndarray, np.ndarray]:
    """A validation line has only its step, so its tokens come from the steps around it."""
    known = [(0, 0), *((record["step"], _number(record[x])) for record in records if x in record)]
    points = np.array([(record["step"], _number(record[key])) for record in records if key in record]).reshape(-1, 2)
    return np.interp(points[:, 0], *np.array(known).T), points[:, 1]


def _number(value: object) -> float:
    """A null, which stands for a figure that was not finite, leaves a gap."""
    return float(value) if isinstance(value, int | float) else math.nan
