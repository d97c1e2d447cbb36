"""Compare `plan`'s speed with the runs that torchtitan's authors published in December 2024 (Llama 3.1 on H100).

With --fit, find the efficiencies that suit the runs marked `fitted`. The others take no part in that.
"""

import argparse
import math
from dataclasses import replace
from typing import NamedTuple

from torchtitan_like import load_config
from torchtitan_like.metrics.gpus import gpu_named
from torchtitan_like.runtime.layouts import parse_layout
from torchtitan_like.tools.plan import Planner
from torchtitan_like.tools.plan.speed import Efficiency

# Their H100s had 96 GB of the slower HBM2e.
GPU = gpu_named("h100").model_copy(update={"memory_gib": 95, "memory_gb_per_s": 2400})
FITTED = ("matmul", "attention", "float8", "compiled_traffic")


class Run(NamedTuple):
    flavor: str
    layout: str
    batch: int
    recompute: str
    float8: bool
    published: int
    """Tokens per second and GPU."""
    fitted: bool = False
    seq_len: int = 8192
    compiled: bool = True
    schedule: str = "1F1B"


RUNS = [
    Run("8B", "dp_shard=8", 2, "selective", False, 5762, fitted=True, compiled=False),
    Run("8B", "dp_shard=8", 2, "selective", False, 6667, fitted=True),
    Run("8B", "dp_shard=8", 2, "selective", True, 8532, fitted=True),
    Run("8B", "dp_shard=8", 1, "full", True, 3890, fitted=True, seq_len=32_768),
    Run("8B", "dp_shard=128", 2, "selective", False, 6514),
    Run("8B", "dp_shard=128", 2, "selective", True, 8380),
    Run("8B", "dp_shard=2,cp=4", 1, "full", True, 1071, seq_len=131_072),
    Run("70B", "dp_shard=32,tp=8", 16, "full", True, 829),
    Run("405B", "dp_shard=8,tp=8,pp=8", 32, "full", True, 100),
    Run("405B", "dp_shard=8,tp=8,pp=8", 32, "full", True, 128, schedule="Interleaved1F1B"),
]


def planner_of(run: Run) -> Planner:
    layout = parse_layout(run.layout)
    settings = {
        "model.flavor": run.flavor,
        "training.seq_len": run.seq_len,
        "training.local_batch_size": run.batch,
        "training.global_batch_size": run.batch * layout.dp_shard,
        "activation_checkpoint.mode": run.recompute,
        "compile.enable": run.compiled,
        "parallelism.pipeline_parallel_schedule": run.schedule,
        "plugins.float8": {} if run.float8 else None,
    }
    return Planner(load_config({}, settings | layout.overrides()), layout.world_size, GPU)


def estimate(planner: Planner, efficiency: Efficiency) -> float:
    planner.efficiency = efficiency
    entry = planner.as_configured()
    assert entry is not None
    return entry.tokens_per_second / planner.job.world_size


def fit(planners: dict[Run, Planner]) -> Efficiency:
    """Least squares of the logarithms, by stepping one figure at a time in hundredths."""
    fitted = {run: planner for run, planner in planners.items() if run.fitted}

    def misfit(efficiency: Efficiency) -> float:
        return sum(math.log(estimate(planner, efficiency) / run.published) ** 2 for run, planner in fitted.items())

    best = Efficiency()
    while True:
        steps = ((name, round(getattr(best, name) + step, 2)) for name in FITTED for step in (-0.01, 0.01))
        nearest = min([best, *(replace(best, **{name: value}) for name, value in steps if value > 0)], key=misfit)
        if nearest is best:
            return best
        best = nearest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true")
    wants_fit = parser.parse_args().fit
    planners = {run: planner_of(run) for run in RUNS}
    efficiency = fit(planners) if wants_fit else Efficiency()
    print(", ".join(f"{name} {getattr(efficiency, name)}" for name in FITTED), end="\n\n")
    print("| model | layout | settings | published | estimate | error | |\n|---|---|---|---|---|---|---|")
    for run, planner in planners.items():
        notes = [f"batch {run.batch}", run.recompute, *["float8"] * run.float8, *["eager"] * (not run.compiled)]
        notes += [f"sequence {run.seq_len:,}"] * (run.seq_len != 8192) + [run.schedule] * ("pp" in run.layout)
        rate, use = estimate(planner, efficiency), "fitted" if run.fitted else "held out"
        figures = f"{run.published:,} | {rate:,.0f} | {rate / run.published - 1:+.0%}"
        print(f"| {run.flavor} | {run.layout} | {', '.join(notes)} | {figures} | {use} |")


if __name__ == "__main__":
    main()
