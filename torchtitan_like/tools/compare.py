"""Groups of runs side by side: means and spreads over seeds, and each group's difference from the first."""

import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torchtitan_like.console import printable
from torchtitan_like.tools.estimates import CONFIDENCE, difference, spread
from torchtitan_like.tools.logs import SEED, Group, RunLog, is_weight, read_groups, require_metric, shown
from torchtitan_like.tools.table import aligned

VERSION = 1
_TOTALS = ("parameters", "active_parameters", "tokens", "flops")
_EQUAL_BUDGETS = 0.01
_TRAINING_DATA = ("training.dataset", "data.sources")
_VALIDATION_DATA = ("validation.dataset", "validation.sources")
Report = dict[str, Any]


def compare(places: Sequence[str | Path], metric: str | None = None, ignore: Sequence[str] = ()) -> Report:
    """JSON values. A run counts with the last value that it logged."""
    groups = read_groups(places, ignore)
    runs = [run for group in groups for run in group.runs]
    validate = all(run.series("val_loss") or run.settings.get("validation.enable") for run in runs)
    metric = metric or ("val_loss" if validate and any(run.series("val_loss") for run in runs) else "loss")
    require_metric(groups, metric)
    rows = [_summary(group, metric) for group in groups]
    return {
        "version": VERSION,
        "metric": metric,
        "confidence": CONFIDENCE,
        "groups": rows,
        "differences": [_difference(row, rows[0]) for row in rows[1:]],
        "fingerprints": _fingerprints(runs) if len(runs) == 2 else None,
        "warnings": [*_unfinished(groups, metric), *_unequal(groups, metric)],
    }


def _summary(group: Group, metric: str) -> Report:
    """One seed that diverged or crashed leaves the group without a mean, which the others' would flatter."""
    values = [None if run.divergence else run.last(metric) for run in group.runs]
    finite = [value for value in values if value is not None and math.isfinite(value)]
    is_whole = len(finite) == len(values)
    totals = {key: [run.last(key) or 0 for run in group.runs] for key in _TOTALS}
    return {
        "name": group.name,
        "settings": group.settings,
        "runs": [str(run.folder) for run in group.runs],
        "seeds": [run.settings.get(SEED) for run in group.runs],
        "values": [value if value in finite else None for value in values],
        "mean": statistics.fmean(finite) if is_whole else None,
        "std": spread(finite) if is_whole else None,
        **{key: statistics.fmean(each) if all(n > 0 for n in each) else None for key, each in totals.items()},
    }


def _difference(row: Report, baseline: Report) -> Report:
    found: Report = {"group": row["name"], "baseline": baseline["name"], "mean": None, "interval": None, "pairs": 0}
    if row["mean"] is None or baseline["mean"] is None:
        return found
    by_seed = (dict(zip(each["seeds"], each["values"], strict=True)) for each in (row, baseline))
    return found | difference(*by_seed)._asdict()


def _fingerprints(runs: list[RunLog]) -> Report | None:
    """Of the steps that both runs logged: the first at which their weights differ, and the last before that."""
    one, other = (run.fingerprints for run in runs)
    steps = sorted(one.keys() & other.keys())
    first = next((step for step in steps if one[step] != other[step]), None)
    same = [step for step in steps if first is None or step < first]
    return {"first_difference": first, "last_equal": max(same, default=None)} if steps else None


def _unfinished(groups: list[Group], metric: str) -> Iterator[str]:
    for run in (run for group in groups for run in group.runs):
        step, steps = max(run.series(metric), default=None), run.settings.get("training.steps", 0)
        if step is None:
            yield f"{run.folder} has logged no {metric}"
        elif not math.isfinite(run.series(metric)[step]):
            yield f"{run.folder} has diverged: its {metric} is not finite at step {step}"
        elif run.divergence:
            yield f"{run.folder} has diverged: {run.divergence}"
        elif step < steps:
            yield f"{run.folder} may be unfinished: its last {metric} is from step {step} of {steps}"


def _unequal(groups: list[Group], metric: str) -> Iterator[str]:
    runs = [run for group in groups for run in group.runs]
    key = "flops" if all(run.series("flops") for run in runs) else "tokens"  # Release 0.1.0 logged no FLOPs.
    spent = [run.last(key) or 0 for run in runs]
    rounding = max(total / max(1, *run.series("loss")) for total, run in zip(spent, runs, strict=True))  # One step.
    if max(spent) - min(spent) > max(_EQUAL_BUDGETS * max(spent), min(rounding, 0.1 * max(spent))):
        amounts = f"{min(spent):.3g} to {max(spent):.3g} {'FLOPs' if key == 'flops' else key}"
        yield f"the budgets are unequal, from {amounts}; give all runs the same training.flops"
    for key, fix in _yardsticks(runs[0].settings, metric).items():
        for name in (name for name in groups[0].settings if name.startswith(key)):
            values = [group.settings[name] for group in groups]
            if is_weight(name) and metric.startswith("val_"):  # What is held out does not follow the weights.
                continue
            if any(value != values[0] for value in values):
                yield f"{name} differs, so {metric} does not measure the same thing in all groups; {fix}"
                return


def _yardsticks(settings: dict[str, Any], metric: str) -> dict[str, str]:
    """The settings that decide what a figure is measured on, each with the way to a fair one."""
    kind, again = metric.partition("/")[0], "run `eval` on each with the same setting"
    found = {"model.tokenizer": "compare val_bits_per_byte"} if "loss" in kind else {}
    if kind == "loss":
        return found | dict.fromkeys((*_TRAINING_DATA, "training.seq_len"), "validate all on the same data")
    if kind not in ("val_loss", "val_bits_per_byte"):
        return found | ({"validation.tasks": again} if kind.startswith("val_") else {})
    found |= dict.fromkeys((*_VALIDATION_DATA, "validation.fraction", "validation.steps", "training.seq_len"), again)
    if not any(key.startswith(_VALIDATION_DATA) for key in settings):
        found |= dict.fromkeys(_TRAINING_DATA, "give all the same validation.dataset_path")
    if settings.get("validation.steps", -1) > 0:
        found["training.global_batch_size"] = "validation.steps counts batches, so set it to -1"
    return found


def as_text(report: Report) -> str:
    groups, percent = report["groups"], f"{report['confidence']:.0%}"
    table = [["group", "runs", report["metric"], "std", "parameters", "tokens", "FLOPs"]]
    for row in groups:
        counts = [_figure(row["parameters"], ",.0f"), _figure(row["tokens"], ",.0f"), _figure(row["flops"], ".3g")]
        table.append([row["name"], str(len(row["runs"])), _figure(row["mean"], ".5g"), _figure(row["std"]), *counts])
    settings = [[key, *(shown(row["settings"][key])[:60] for row in groups)] for key in groups[0]["settings"]]
    differences = [
        [
            row["group"],
            _figure(row["mean"], "+.3g"),
            "{:+.3g} to {:+.3g}".format(*row["interval"]) if row["interval"] else _why_no_interval(row),
            f"{row['pairs']} paired seeds" if row["pairs"] > 1 else "unpaired" if row["interval"] else "",
        ]
        for row in report["differences"]
    ]
    tables = [table]
    tables += [[["setting", *(row["name"] for row in groups)], *settings]] if settings else []
    tables += [[[f"minus {groups[0]['name']}", "mean", f"{percent} interval", ""], *differences]] if differences else []
    verdicts = [_about_fingerprints(**report["fingerprints"])] if report["fingerprints"] else []
    return printable("\n\n".join([*map(aligned, tables), *verdicts]))


def _about_fingerprints(first_difference: int | None, last_equal: int | None) -> str:
    if first_difference is None:
        return f"The fingerprints are equal at every step that both runs logged, up to step {last_equal}."
    before = "" if last_equal is None else f"; they were equal at step {last_equal}"
    return f"The fingerprints first differ at step {first_difference}{before}."


def _why_no_interval(difference: Report) -> str:
    return "-" if difference["mean"] is None else "needs two seeds or more"


def _figure(value: float | None, form: str = ".2g") -> str:
    return "-" if value is None else format(value, form)
