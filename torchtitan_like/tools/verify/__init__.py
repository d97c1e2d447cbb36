"""`verify`: a few steps of the trainer, in each layout and under all that must not matter, against a plain loop."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.model.info import mixtures_of
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.tools.verify.findings import CHECKS, Findings
from torchtitan_like.tools.verify.laptop import (
    choose_layouts,
    in_float32,
    in_layout,
    laptop_config,
    look_at,
    own_layout,
)
from torchtitan_like.tools.verify.rows import Rows, prepare
from torchtitan_like.tools.verify.runs import compare, record
from torchtitan_like.tools.verify.teacher import with_teacher, without_teacher

__all__ = ["CHECKS", "Findings", "verify"]

Row = Layout | str
_ONE_PROCESS = Layout()


def verify(
    config: JobConfig, layouts: Sequence[Layout] = (), checks: Collection[str] = CHECKS
) -> Iterator[tuple[Row, Findings]]:
    """One process, then the given layouts (by default each axis alone and the config's own), then the `checks`.

    Under `training.exact`, a layout must have the bits of the fewest ranks at its tensor, context and expert degrees,
    and those fewest are compared with the plain loop.
    """
    with tempfile.TemporaryDirectory(prefix="verify-") as temporary:
        folder, must_save = Path(temporary), config.checkpoint.enable
        small = laptop_config(without_teacher(config), layouts, folder / "unused", bitwise=config.training.exact)
        as_trained = with_teacher(small, config, folder / "teacher")
        config, seq_len = in_float32(as_trained), config.training.seq_len
        required = layouts or [own_layout(config)]
        layouts = choose_layouts(config, layouts, seq_len)
        bases = {layout: layout.fewest_ranks() if config.training.exact else layout for layout in layouts}
        routes = mixtures_of(look_at(config).blueprint)

        @cache
        def reseeded() -> Rows:
            other = config.model_copy(deep=True)
            other.training.seed ^= 1
            rows, _ = _launch(1, other, prepare, other, folder / "second", must_save)[0]
            _measure(rows, [_ONE_PROCESS])  # The layouts resume from its checkpoint.
            return rows

        rows, notes = _launch(1, config, prepare, config, folder / "first", must_save)[0]
        for note in notes:
            notice(note)
        split = [layout for layout in dict.fromkeys(bases.values()) if layout != _ONE_PROCESS]
        results: Iterable[tuple[Row, Findings]] = _each_row(rows, split, [each for each in CHECKS if each in checks])
        if config.training.exact and rows.start.draws:  # The layouts can still be held to each other's bits.
            results = [(_ONE_PROCESS, Findings(skipped="the plain loop cannot repeat the model's random draws"))]
        for row, findings in results:
            last_line = (findings.error or "").strip().rpartition("\n")[2]
            if row in split and row not in required and last_line.startswith("NotImplementedError"):
                notice(f"Not checking {row}, which the spec turns down with {last_line}")
                continue
            if routes and findings.failures and not findings.error:
                # Two experts' scores may tie to within rounding, by chance. A fault shows under any seed.
                notice(f"{row} differs, perhaps by a tie in expert routing; trying it with another seed.")
                second = reseeded()
                for run in ("stopped", "stopped-plain", "resumed") if row == _ONE_PROCESS else ():
                    shutil.rmtree(second.folder / run, ignore_errors=True)
                (findings,) = _measure(second, [row])
            yield row, findings
        for index, base in enumerate(dict.fromkeys(bases.values())):
            larger = [layout for layout in layouts if bases[layout] == base != layout]
            yield from _same_bits(as_trained, larger, base, folder / f"exact-{index}")


def _launch(ranks: int, config: JobConfig, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    return run_ranks(ranks, function, *arguments, device=config.training.device, timeout=1800)


def _each_row(rows: Rows, layouts: Sequence[Layout], checks: Sequence[str]) -> Iterator[tuple[Row, Findings]]:
    """On a CPU, the checks run beside the layouts. Compiling takes longest, and gets a process of its own."""
    groups = [[check for check in checks if (check == "compiling") == compiles] for compiles in (False, True)]
    with ThreadPoolExecutor(len(groups)) as beside:
        results: list[Callable[[], list[Findings]]] = [partial(_measure, rows, group) for group in groups]
        if rows.config.training.device == "cpu":
            results = [beside.submit(result).result for result in results]
        for layout in (_ONE_PROCESS, *layouts):
            yield layout, _measure(rows, [layout])[0]
        for group, result in zip(groups, results, strict=True):
            yield from zip(group, result(), strict=True)


def _measure(rows: Rows, wanted: Sequence[Row]) -> list[Findings]:
    """One layout, or any number of rows of one process."""
    if not wanted:
        return []
    findings, first = Findings(), wanted[0]
    try:
        if isinstance(first, str) or first == _ONE_PROCESS:
            return _launch(1, rows.config, _each, rows, [str(row) for row in wanted])[0]
        findings.merge(*_launch(first.world_size, rows.config, rows.there, first))
        if rows.start.saves:
            findings.merge(*_launch(1, rows.config, rows.and_back, first))
    except (ConfigError, RunError) as error:
        findings.error = str(error)
    return [findings] * len(wanted)


def _each(rows: Rows, names: Sequence[str]) -> list[Findings]:
    os.environ["HF_MODULES_CACHE"] = str(rows.folder / "modules")  # `transformers` copies an export's code there.
    tqdm.set_lock(threading.RLock())  # The compiler's bar would take a semaphore, which is reported as leaked.
    return rows.each(names)


def _same_bits(
    config: JobConfig, layouts: Sequence[Layout], base: Layout, folder: Path
) -> Iterator[tuple[Layout, Findings]]:
    """With the run's own precision and dropout. Each run stops one step short, and goes on in the other layout."""
    if not layouts:
        return
    folder.mkdir()
    stop = config.training.steps - 1

    def on_ranks(function: Callable[..., Any], layout: Layout, run: Path, *arguments: Any) -> list[Any]:
        given = in_layout(config, layout, run)
        return _launch(layout.world_size, config, partial(function, bitwise=True), given, folder, *arguments)

    on_ranks(record, base, folder / "unbroken")
    repeated = Findings(same_bits_as=base)
    repeated.merge(*on_ranks(compare, base, folder / "stopped", stop))
    if not repeated.same:
        notice(f"The run of {base} does not repeat itself, so something draws random numbers outside the seed.")
        yield base, repeated
        return
    for index, layout in enumerate(layouts):
        fresh, resumed = folder / f"fresh-{index}", folder / f"resumed-{index}"
        shutil.copytree(folder / "stopped", resumed)
        findings = Findings(same_bits_as=base)
        try:
            for where, run, until in ((layout, fresh, stop), (layout, resumed, None), (base, fresh, None)):
                findings.merge(*on_ranks(compare, where, run, until))
        except (ConfigError, RunError) as error:
            findings.error = str(error)
        yield layout, findings
