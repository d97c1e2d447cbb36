"""The log on standard error: plain lines, under which a terminal also gets a progress bar."""

import os
import sys
from datetime import timedelta
from typing import Any

from torchtitan_like.console import printable
from torchtitan_like.metrics.records import Record

_FIGURES = {
    "loss": "loss {:.4f}",
    "grad_norm": "grad norm {:.3f}",
    "lr": "lr {:.2e}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
}
WIDTH, _LONGEST_KEY = 100, 60
_WAITS = ("data", "checkpoint")
_FILES_ONLY = {"step", "max_rank_loss", "tokens", "tflops", "slowest_rank", "slowest_rank_ratio"}
_FILES_ONLY |= {"flops", "parameters", "active_parameters", "fingerprint"}
_MOST_EXTRAS = 4  # A plugin may log a figure for every layer.


def format_line(record: Record, steps: int, eta: bool = False) -> str:
    """At most `WIDTH` columns. A step's line ends where it is full, and a validation's goes on in further lines."""
    head = f"step {record['step']:>{len(str(steps))}}/{steps}"
    figures = {key: template.format(record[key]) for key, template in _FIGURES.items() if key in record}
    shown = {*_FIGURES, *_FILES_ONLY}
    extras = [key for key in record if key not in shown and not key.endswith(("_seconds", "_memory_bytes"))]
    # A lone validation set's own figure, `val_loss/NAME`, only repeats `val_loss`.
    extras = [key for key in extras if "/" not in key or record[key] != record.get(key.partition("/")[0])]
    parts = [f"{key[-_LONGEST_KEY:]} {record[key]:.5g}" for key in extras if isinstance(record[key], int | float)]
    if "loss" not in record:
        lines = [head]
        for part in parts[: 3 * _MOST_EXTRAS]:
            if len(lines[-1]) + 2 + len(part) > WIDTH:
                lines.append(head)
            lines[-1] += f"  {part}"
        return "\n".join(lines)
    left = (steps - record["step"]) * record.get("step_seconds", 0) if eta and record["step"] > 1 else 0
    wanted = [*figures.values(), *([f"ETA {timedelta(seconds=round(left))}"] if left > 0 else []), *_warnings(record)]
    if "peak_memory_bytes" in record:
        wanted.append(f"{record['peak_memory_bytes'] / 2**30:.2f} GiB")
    line = _filled(head, wanted)
    return line + "\n" + _filled(" " * len(head), parts[:_MOST_EXTRAS]) if parts else line


def _warnings(record: Record) -> list[str]:
    """Where time is lost. The files have all of it."""
    shares = {name: record.get(f"{name}_seconds", 0) / (record.get("step_seconds") or 1) for name in _WAITS}
    found = [f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.05]
    is_slow = record.get("slowest_rank_ratio", 0) >= 1.1
    return found + ([f"rank {record['slowest_rank']} {record['slowest_rank_ratio']:.2f}x"] if is_slow else [])


def _filled(line: str, parts: list[str]) -> str:
    for part in parts:
        line += f"  {part}" if len(line) + 2 + len(part) <= WIDTH else ""
    return line


class Display:
    def __init__(self, steps: int, colour: bool) -> None:
        self._steps, self._colour = steps, colour
        self._bar: Any = None

    def show_bar(self, steps_done: int) -> None:
        """Only on a terminal, and only on rank 0, since two bars would draw over each other."""
        if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
            return
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            "ETA",
            progress.TimeRemainingColumn(),
            console=Console(stderr=True, no_color=None if self._colour else True, soft_wrap=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),  # Results that go to a file or a pipe must stay there.
            refresh_per_second=2,
            speed_estimate_period=600,
        )
        self._task = self._bar.add_task("", total=self._steps, completed=steps_done)
        self._bar.start()

    def advance(self, step: int) -> None:
        if self._bar:
            self._bar.update(self._task, completed=step)

    def hide_bar(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def write(self, record: Record) -> None:
        print(format_line(record, self._steps, eta=not self._bar), file=sys.stderr, flush=True)

    def write_text(self, step: int, name: str, text: str) -> None:
        print(f"step {step}/{self._steps}  {name}:\n{printable(text)}", file=sys.stderr, flush=True)

    def flush(self) -> None:
        """Every line is flushed as it is printed."""

    def close(self) -> None:
        self.hide_bar()
