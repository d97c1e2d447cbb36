"""What a search found, as objects, a table, a CSV file and a plot."""

import csv
import io
import json
import statistics
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, get_args

from torchtitan_like.runtime.cache import write_atomically
from torchtitan_like.tools.estimates import spread
from torchtitan_like.tools.sweep.settings import ARM, SEED
from torchtitan_like.tools.sweep.space import Choices, Range, Space
from torchtitan_like.tools.table import aligned

State = Literal["complete", "pruned", "failed"]
_STATES = get_args(State)


@dataclass(frozen=True)
class Outcome:
    state: State
    value: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class TrialRecord:
    number: int
    params: dict[str, Any] = field(repr=False)
    shown_params: dict[str, Any]
    """The same, with `***` for each secret."""
    state: State
    value: float | None
    """The result, or the last figure of a pruned trial."""
    reason: str | None
    """Why it failed or was pruned."""
    folder: Path
    curve: dict[int, float] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Replicates:
    """The trials that differ only by seed. One that did not complete decides for all."""

    trials: list[TrialRecord]

    @property
    def worst(self) -> TrialRecord:
        return max(self.trials, key=lambda trial: _STATES.index(trial.state))

    @property
    def values(self) -> list[float]:
        values = [trial.value for trial in self.trials if trial.value is not None]
        return values if len(values) == len(self.trials) else []

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None


@dataclass(frozen=True)
class SweepResult:
    """`best_params` and `best_value` are None when no trial completed. With several seeds, their mean decides."""

    trials: list[TrialRecord]
    folder: Path
    direction: Literal["minimize", "maximize"]
    seeds: int = 1

    @cached_property
    def settings(self) -> list[Replicates]:
        """Complete ones from the best down, then pruned ones, then failed ones."""
        sign = 1 if self.direction == "minimize" else -1
        found = (Replicates([*trials]) for _, trials in groupby(self.trials, lambda trial: trial.number // self.seeds))
        return sorted(found, key=lambda each: (_STATES.index(each.worst.state), sign * (each.mean or 0)))

    @property
    def best_setting(self) -> Replicates | None:
        return next((each for each in self.settings if each.worst.state == "complete"), None)

    def ranked(self) -> list[TrialRecord]:
        return [trial for each in self.settings for trial in each.trials]

    @property
    def best_trial(self) -> TrialRecord | None:
        """Of the best setting, that with the first seed."""
        return self.best_setting.trials[0] if self.best_setting else None

    @property
    def best_params(self) -> dict[str, Any] | None:
        return self.best_trial.params if self.best_trial else None

    @property
    def best_value(self) -> float | None:
        return self.best_setting.mean if self.best_setting else None


def show(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _rows(trials: list[TrialRecord], metric: str) -> list[list[Any]]:
    body = [[trial.number, trial.state, trial.value, *trial.shown_params.values(), trial.reason] for trial in trials]
    return [["trial", "state", metric, *trials[0].params, "reason"], *body]


def table(result: SweepResult, metric: str) -> str:
    rows = _rows(result.ranked(), metric)
    if result.seeds > 1:
        names = [name for name in result.trials[0].params if name != SEED]
        rows = [["trials", "state", f"mean {metric}", "std", *names, "reason"]]
        for each in result.settings:
            numbers, trial = f"{each.trials[0].number}-{each.trials[-1].number}", each.worst
            values = [trial.shown_params[name] for name in names]
            rows.append([numbers, trial.state, each.mean, spread(each.values), *values, trial.reason])
    return aligned([[show(cell) for cell in row] for row in rows])


def write_csv(result: SweepResult, metric: str) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(map(_csv_cell, row) for row in _rows(result.trials, metric))
    write_atomically(result.folder / "trials.csv", text.getvalue().encode(errors="replace"))


def _csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula, unless a quote comes first."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else value
    return value if type(value) in (int, float) else show(value)


def write_plot(result: SweepResult, metric: str, space: Space) -> None:
    """Every trial's curve, then the metric against each parameter. `space` is the one without secrets."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    columns = min(3, len(space) + 1)
    rows = len(space) // columns + 1
    with rc_context({"text.parse_math": False}):  # A `$` in a name or a choice is text.
        figure = Figure(figsize=(4.5 * columns, 3.5 * rows), layout="constrained")
        curves = figure.add_subplot(rows, columns, 1, xlabel="step", ylabel=metric)
        for trial in result.trials:
            curves.plot(list(trial.curve), list(trial.curve.values()), **_style(trial, result))
        for index, (name, dimension) in enumerate(space.items(), start=2):
            axes = figure.add_subplot(rows, columns, index, xlabel=name, ylabel=metric)
            if isinstance(dimension, Choices):
                axes.set_xticks(range(dimension.size()), [show(value)[:24] for value in dimension.values])
            elif dimension.log:
                axes.set_xscale("log")
                axes.xaxis.set_major_formatter("{x:g}")
                axes.tick_params(which="minor", labelbottom=False)
            for trial in result.trials:
                value = trial.shown_params[name]
                x = value if isinstance(dimension, Range) else dimension.values.index(value)
                if trial.value is None:
                    axes.axvline(x, color="tab:red", linestyle=":", label="failed")
                else:
                    axes.plot([x], [trial.value], **_style(trial, result))
        lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
        figure.legend(lines.values(), lines, loc="outside upper center", ncols=4, frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=120)
    write_atomically(result.folder / "sweep.png", image.getvalue())


def _style(trial: TrialRecord, result: SweepResult) -> dict[str, Any]:
    if ARM in trial.params:
        colour = f"C{list(dict.fromkeys(each.params[ARM] for each in result.trials)).index(trial.params[ARM])}"
        return {"label": trial.params[ARM], "color": colour, "marker": "o", "markersize": 4}
    label = "best" if result.best_setting and trial in result.best_setting.trials else trial.state
    colours = {"best": "tab:orange", "complete": "tab:blue", "pruned": "tab:gray", "failed": "tab:red"}
    return {"label": label, "color": colours[label], "marker": "o", "markersize": 4, "zorder": 2 + (label == "best")}
