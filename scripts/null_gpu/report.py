"""Count what one step of a config asks of an H100, on a machine without a GPU. It needs torch's CUDA build.

    python -m scripts.null_gpu.report 1.7B                     # a shape of scripts/gpu_runs.py
    python -m scripts.null_gpu.report 1.7B --trainer torchtitan
    python -m scripts.null_gpu.report llama3_8b --ranks 64 --model.args.n_layers 4    # a config, and overrides

The real trainer runs, down to compiled kernels, on a stand-in for CUDA that computes nothing. So there are no values,
times, races or NCCL here. The data is made up, nothing is saved, and tokens go evenly to experts.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts.gpu_runs import SHAPES, TRAINERS
from scripts.null_gpu import library
from torchtitan_like.config.overrides import split_flags
from torchtitan_like.runtime.cache import cache_root


def measure(
    settings: dict[str, Any], base: str | None = None, trainer: str = "ours", ranks: int = 1, rank: int = 0
) -> dict[str, Any]:
    """The figures of step.py. If the run fails, a `RuntimeError` has what it printed."""
    with tempfile.NamedTemporaryFile() as out:
        job = {"out": out.name, "trainer": trainer, "base": base, "settings": settings, "ranks": ranks, "rank": rank}
        command = [sys.executable, "-m", "scripts.null_gpu.step", json.dumps(job)]
        environment = library.environment(cache_root() / "null_gpu")
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            raise RuntimeError(f"{done.stdout}\nThe run ended with status {done.returncode}.")
        return json.load(out)


def summary(figures: dict[str, Any]) -> str:
    return (
        "{launches:,} launches, {waits} waits, {recompiles} recompiles, {peak_gib:.1f} GiB at the peak, "
        "{other_gb:.1f} GB moved outside products and attention, "
        "{product_tflop:.1f} TFLOP and {product_gb:.1f} GB in products"
    ).format(**figures)


def table(operators: dict[str, dict[str, int]], most: int) -> str:
    lines = [f"{'launches':>8} {'GB':>8} {'TFLOP':>8} {'waits':>5}  operator"]
    by_cost = sorted(operators.items(), key=lambda item: (item[1].get("waits", 0), item[1]["bytes"]), reverse=True)
    for name, row in by_cost[:most]:
        launches, flops, waits = (row.get(key, 0) for key in ("launches", "flops", "waits"))
        lines.append(f"{launches:8} {row['bytes'] / 1e9:8.2f} {flops / 1e12:8.2f} {waits:5}  {name[:110]}")
    return "\n".join(lines)


def _value(text: str | None) -> Any:
    try:
        return json.loads("true" if text is None else text)
    except ValueError:
        return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", help=f"a config's name or file, or one of the shapes {', '.join(SHAPES)}")
    parser.add_argument("--trainer", choices=TRAINERS, default="ours")
    parser.add_argument("--ranks", type=int, default=1, help="in the job, of which one runs")
    parser.add_argument("--rank", type=int, default=0, help="the one that runs")
    parser.add_argument("--rows", type=int, default=30, help="of the table")
    options, flags = parser.parse_known_args()
    settings = SHAPES.get(options.config, {}) | {key: _value(text) for key, text in split_flags(flags)}
    base = None if options.config in SHAPES else options.config
    if base and Path(base).exists():
        base = str(Path(base).resolve())
    try:
        figures = measure(settings, base, options.trainer, options.ranks, options.rank)
    except RuntimeError as error:
        sys.exit(str(error))
    print(table(figures["operators"], options.rows))
    print(*(f"graph break: {reason}" for reason in figures["graph_breaks"]), summary(figures), sep="\n")


if __name__ == "__main__":
    main()
