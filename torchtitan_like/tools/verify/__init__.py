"""`verify`: a few steps in one process and in each layout, compared."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.tools.verify.findings import Findings
from torchtitan_like.tools.verify.laptop import (
    choose_layouts,
    in_float32,
    in_layout,
    laptop_config,
    look_at,
    own_layout,
)
from torchtitan_like.tools.verify.runs import compare, record
from torchtitan_like.tools.verify.teacher import with_teacher, without_teacher

__all__ = ["Findings", "verify"]


def verify(config: JobConfig, layouts: Sequence[Layout] = ()) -> Iterator[tuple[Layout, Findings]]:
    """Check the given layouts, or by default each axis alone and the config's own combination.

    Under `training.exact`, each must have the bits of the fewest ranks at its tensor, context and expert degrees. Those
    fewest are compared with one process, to rounding.
    """
    with tempfile.TemporaryDirectory(prefix="verify-") as temporary:
        folder = Path(temporary)
        small = laptop_config(without_teacher(config), layouts, folder / "unused", bitwise=config.training.exact)
        as_trained = with_teacher(small, config, folder / "teacher")
        config, seq_len = in_float32(as_trained), config.training.seq_len
        required = layouts or [own_layout(config)]
        layouts = choose_layouts(config, layouts, seq_len)
        routes = ModelInfo(look_at(config).blueprint).routers
        checked = False
        if config.training.exact:
            bases = list(dict.fromkeys(layout.fewest_ranks() for layout in layouts))
            for index, base in enumerate(bases):
                alike = [each for each in layouts if each.fewest_ranks() == base]
                if larger := [each for each in alike if each != base or base == Layout()]:
                    checked = True
                    yield from _check(as_trained, larger, folder / f"exact-{index}", base)
            layouts = [base for base in bases if base != Layout()]
        for index, (layout, findings) in enumerate(_check(config, layouts, folder / "first")):
            last_line = (findings.error or "").strip().rpartition("\n")[2]
            if layout not in required and last_line.startswith("NotImplementedError") and not findings.worst:
                notice(f"Not checking {layout}, which the spec turns down with {last_line}")
                continue
            if routes and findings.failures and not findings.error:
                # Two experts' scores may tie to within rounding, by chance. A fault shows under any seed.
                notice(f"{layout} differs, perhaps by a tie in expert routing; trying it with another seed.")
                reseeded = config.model_copy(deep=True)
                reseeded.training.seed ^= 1
                ((_, findings),) = _check(reseeded, [layout], folder / f"second-{index}")
            checked = True
            yield layout, findings
        if not checked:
            raise RunError("the spec runs in no layout, so there was nothing to compare")


def _check(
    config: JobConfig, layouts: Sequence[Layout], folder: Path, same_bits_as: Layout | None = None
) -> Iterator[tuple[Layout, Findings]]:
    """Each run stops one step short, and the last step is taken in the other layout, from its checkpoint."""
    if not layouts:
        return
    folder.mkdir()
    base, stop = same_bits_as or Layout(), config.training.steps - 1

    def on_ranks(function: Callable[..., Any], layout: Layout, run: Path, *arguments: Any) -> list[Any]:
        function, given = partial(function, bitwise=bool(same_bits_as)), in_layout(config, layout, run)
        return run_ranks(layout.world_size, function, given, folder, *arguments, device=config.training.device)

    for note in on_ranks(record, base, folder / "unbroken")[0]:
        notice(note)
    repeated = Findings(same_bits_as=same_bits_as)
    repeated.merge(*on_ranks(compare, base, folder / "stopped", stop))
    if not repeated.same:
        notice(f"The run of {base} does not repeat itself, so something draws random numbers outside the seed.")
        yield base, repeated
        return
    for index, layout in enumerate(layouts):
        fresh, resumed = folder / f"fresh-{index}", folder / f"resumed-{index}"
        shutil.copytree(folder / "stopped", resumed)
        findings = Findings(same_bits_as=same_bits_as)
        try:
            for where, run, until in ((layout, fresh, stop), (layout, resumed, None), (base, fresh, None)):
                findings.merge(*on_ranks(compare, where, run, until))
        except (ConfigError, RunError) as error:
            findings.error = str(error)
        yield layout, findings
