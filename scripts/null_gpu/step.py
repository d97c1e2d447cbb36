"""Three steps of one rank, in a process that has the null GPU loaded. `measure` in report.py starts it.

The first step compiles. The second shows recompiles, launches, waits and memory. The third is counted by operator.
"""

import json
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import _meta_registrations as shape_functions
from torch._dynamo.utils import counters

from scripts import gpu_runs
from scripts.null_gpu.counting import Counting, driver_counts
from torchtitan_like.nn import experts
from torchtitan_like.parallel import branching, schedule
from torchtitan_like.runtime import world
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.tools.plan import fake

_aten = torch.library.Library("aten", "IMPL")


def stand_in_for_values() -> None:
    """Replace what needs a real library or real values."""
    cudnn = "_scaled_dot_product_cudnn_attention"
    _aten.impl(cudnn, shape_functions.meta__scaled_dot_product_cudnn_attention, "CUDA")
    _aten.impl(f"{cudnn}_backward", shape_functions.meta__scaled_dot_product_cudnn_backward, "CUDA")
    torch.cuda._device_count_nvml = lambda: -1  # So that it asks the runtime.
    torch.nn.init.trunc_normal_ = lambda tensor, *_, **__: tensor  # It draws until its values are in range.
    experts.has_values = lambda tensor: False  # Tokens are then routed evenly.
    branching.SameOrder._fail = lambda _: None  # Its wait is counted, but what it reads means nothing.


def stand_in_for_other_ranks(ranks: int, rank: int) -> None:
    """On torch's fake process group, collectives return at once. What ranks tell each other, this one decides alone."""
    dist.init_process_group("fake", rank=rank, world_size=ranks)
    world.wait_for_all = dist.ProcessGroup.set_timeout = lambda *_: None
    alone, make_ranks = ParallelDims(), Ranks.__init__
    Ranks.__init__ = lambda self, dims: make_ranks(self, alone)

    def gather_own(values: list[Any], value: Any, group: Any = None) -> None:
        values[:] = [value if other is None else other for other in values]
        values[dist.get_rank(group)] = value

    def make_schedule(*arguments: Any, plain: Any = schedule.build_schedule) -> Any:
        fake.skip_shape_vote(built := plain(*arguments))
        return built

    dist.all_gather_object, schedule.build_schedule = gather_own, make_schedule


class Steps:
    def __init__(self) -> None:
        self.done, self.figures = -1, dict[str, Any]()
        self.counting, self._stack, self._before = Counting(), ExitStack(), Counter[str]()

    def between(self) -> bool:
        self.done += 1
        counts = driver_counts() + Counter(recompiles=counters["stats"]["unique_graphs"])
        if self.done == 1:
            torch.cuda.reset_peak_memory_stats()
            self._before = counts
        elif self.done == 2:
            self.figures = {name: counts[name] - self._before[name] for name in ("launches", "waits", "recompiles")}
            self.figures["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
            self.figures["graph_breaks"] = [reason.strip().splitlines()[0] for reason in counters["graph_break"]]
            self._stack.enter_context(self.counting.with_kernels())
        elif self.done == 3:
            self._stack.close()
            self.figures["other_gb"] = self.counting.total("bytes", "other") / 1e9
            self.figures["product_gb"] = self.counting.total("bytes", "product") / 1e9
            self.figures["product_tflop"] = self.counting.total("flops", "product") / 1e12
            self.figures["operators"] = self.counting.rows
        return self.done < 3


def main(out: str, trainer: str, base: str | None, settings: dict[str, Any], ranks: int, rank: int) -> None:
    stand_in_for_values()
    if ranks > 1:
        stand_in_for_other_ranks(ranks, rank)
    steps = Steps()
    with tempfile.TemporaryDirectory() as folder:
        gpu_runs.TRAINERS[trainer](gpu_runs.config_for(settings, Path(folder), base), steps.between)
    Path(out).write_text(json.dumps(steps.figures))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
