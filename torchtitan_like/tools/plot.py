"""Any logged figures of several runs in one picture, with a band for the runs that differ only by seed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from torchtitan_like.errors import ConfigError
from torchtitan_like.tools.logs import Group, read_groups, require_metric

FORMATS = (".png", ".svg", ".pdf")
_USUAL = {"loss (dots: validation)": ("loss", "val_loss"), "tokens per second": ("tokens_per_second",)}
_AXES = {"flops": "FLOPs", "time": "seconds of training"}


def plot(
    runs: Sequence[str | Path], output: Path, x: str = "tokens", metrics: Sequence[str] = (), ignore: Sequence[str] = ()
) -> None:
    if output.suffix.lower() not in FORMATS:
        raise ConfigError(f"--output {output} must end in one of {', '.join(FORMATS)}")
    figure = draw(runs, x, metrics, ignore)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, dpi=120)
    except OSError as error:
        raise ConfigError(f"--output {output} cannot be written: {error.strerror}") from None


@rc_context({"text.parse_math": False})  # A folder's name is no formula.
def draw(
    runs: Sequence[str | Path], x: str = "tokens", metrics: Sequence[str] = (), ignore: Sequence[str] = ()
) -> Figure:
    """A panel for each metric; without any, the loss and the throughput. `x` is tokens, step, flops or time."""
    groups = read_groups(runs, ignore)
    for metric in metrics:
        require_metric(groups, metric)
    panels: dict[str, tuple[str, ...]] = {metric: (metric,) for metric in metrics} or _USUAL
    columns = min(3, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(7, 5.5 * columns), 4.2 * rows), layout="constrained")
    for place, (title, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=title, xlabel=_AXES.get(x, x))
        lines = [_draw_group(axes, group, x, keys, f"C{number}") for number, group in enumerate(groups)]
        axes.xaxis.set_major_formatter(EngFormatter())
        axes.grid(alpha=0.3)
        if keys == ("tokens_per_second",):
            axes.set_ylim(bottom=0)
        if place == 1:
            axes.legend(lines, [each.name + f" ({len(each.runs)} seeds)" * (len(each.runs) > 1) for each in groups])
    return figure


def _draw_group(axes: Any, group: Group, x: str, keys: Sequence[str], colour: str) -> Any:
    """The mean, and a band from the lowest seed to the highest, at the steps that all have logged. NaN leaves a gap."""
    lines: list[Any] = []
    for key in keys:
        series = [run.series(key) for run in group.runs]
        steps = sorted(set(series[0]).intersection(*series))
        values = np.array([[each[step] for step in steps] for each in series])
        places = np.mean([run.at(x, steps) for run in group.runs], 0)
        dots = {"linestyle": "", "marker": "o", "markeredgecolor": "black"}
        lines += axes.plot(places, values.mean(0), color=colour, **dots if lines else {"marker": ".", "markersize": 3})
        if len(series) > 1 and key == keys[0]:
            axes.fill_between(places, values.min(0), values.max(0), color=colour, alpha=0.2, linewidth=0)
    return lines[0]
