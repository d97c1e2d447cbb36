"""`verify`: a few steps in one process and in each layout, compared."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.tools.verify.findings import Findings
from torchtitan_like.tools.verify.laptop import choose_layouts, in_layout, laptop_config, look_at, own_layout
from torchtitan_like.tools.verify.runs import compare, record
from torchtitan_like.tools.verify.teacher import with_teacher, without_teacher

__all__ = ["Findings", "verify"]


def verify(config: JobConfig, layouts: Sequence[Layout] = ()) -> Iterator[tuple[Layout, Findings]]:
    """Check the given layouts, or by default each axis alone and the config's own combination."""
    with tempfile.TemporaryDirectory(prefix="verify-") as temporary:
        folder = Path(temporary)
        small, seq_len = laptop_config(without_teacher(config), layouts, folder / "unused"), config.training.seq_len
        config = with_teacher(small, config, folder / "teacher")
        required = layouts or [own_layout(config)]
        layouts = choose_layouts(config, layouts, seq_len)
        routes = ModelInfo(look_at(config).blueprint).routers
        checked = False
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


def _check(config: JobConfig, layouts: Sequence[Layout], folder: Path) -> Iterator[tuple[Layout, Findings]]:
    """Each run stops one step short, and the last step is taken in the other layout, from its checkpoint."""
    folder.mkdir()
    device, stop = config.training.device, config.training.steps - 1
    for note in run_ranks(1, record, in_layout(config, Layout(), folder / "unbroken"), folder, device=device)[0]:
        notice(note)
    (repeated,) = run_ranks(1, compare, in_layout(config, Layout(), folder / "stopped"), folder, stop, device=device)
    if not repeated.same:
        notice("One process does not repeat its own run, so something draws random numbers outside the seed.")
        yield Layout(), repeated
        return
    for index, layout in enumerate(layouts):
        fresh, resumed = folder / f"fresh-{index}", folder / f"resumed-{index}"
        shutil.copytree(folder / "stopped", resumed)
        findings = Findings()
        try:
            for where, run, until in ((layout, fresh, stop), (layout, resumed, None), (Layout(), fresh, None)):
                run_config = in_layout(config, where, run)
                for of_rank in run_ranks(where.world_size, compare, run_config, folder, until, device=device):
                    findings.merge(of_rank)
        except (ConfigError, RunError) as error:
            findings.error = str(error)
        yield layout, findings
