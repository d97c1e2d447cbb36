"""The three experiments of docs/research.md, on Python's standard library as bytes. The same command continues them.

    python scripts/research.py transfer    # the best learning rate at each width, with the scaling on and off
    python scripts/research.py ladder      # predict a larger run, then train it
    python scripts/research.py averaging   # averaged checkpoints against a cooldown

Each prints its table, and draws its picture into --out.
"""

import argparse
import json
import statistics
import sys
from contextlib import chdir
from pathlib import Path
from typing import Any

import tomli_w
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from torchtitan_like import Trainer, cli, load_config
from torchtitan_like.config import to_toml
from torchtitan_like.console import quiet
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.metrics import read_records
from torchtitan_like.tools.average import average
from torchtitan_like.tools.estimates import PowerLaw, difference
from torchtitan_like.tools.evaluate import evaluate
from torchtitan_like.tools.sweep.ladder import picture
from torchtitan_like.tools.table import aligned

COMMON = {
    "job.sample_tokens": 0,
    "model.args.n_layers": 2,
    "training.seq_len": 64,
    "training.local_batch_size": 16,
    "training.global_batch_size": 16,
    "training.mixed_precision_param": "float32",
    "lr_scheduler.warmup_steps": 20,
    "compile.enable": False,
    "validation.freq": 10**6,
    "validation.steps": 128,
    "metrics.log_freq": 100,
    "metrics.enable_tensorboard": False,
}
BASE = 32
ONE_HEAD = COMMON | {"model.args.n_heads": 1, "lr_scheduler.warmup_steps": 50}  # Many small heads are slow on a CPU.


def width(dim: int, table: str = "args") -> dict[str, Any]:
    return {f"model.{table}.dim": dim, f"model.{table}.n_heads": dim // 16}


def trained(folder: Path, settings: dict[str, Any], config: Any = "debug") -> float:
    """The last validation loss of a run, which is trained unless it has been."""
    if not any(folder.glob("finished-at-step-*")):
        print(f"Training {folder}", file=sys.stderr, flush=True)
        with quiet():
            Trainer(load_config(config, settings | {"job.dump_folder": str(folder)})).train()
    return [record["val_loss"] for record in read_records(folder) if "val_loss" in record][-1]


def transfer(out: Path) -> None:
    rates, widths = [2.0**power for power in range(-11, -4)], (32, 64, 128, 256)
    short = COMMON | {"training.steps": 200, "validation.steps": 32, "checkpoint.enable": False}
    short |= {"lr_scheduler.warmup_steps": 60}
    figure = Figure(figsize=(8, 3), layout="constrained")
    rows = [["scaling", "width", *(f"{rate:.2g}" for rate in rates), "best"]]
    for axes, mode in zip(figure.subplots(1, 2, sharey=True), ("on", "off"), strict=True):
        for dim in widths:
            is_scaled = mode == "on" and dim != BASE  # At the base shape, both are one run.
            settings = short | width(dim) | (width(BASE, "base_args") if is_scaled else {})
            name = f"{dim}{'-scaled' * is_scaled}"
            losses = [trained(out / f"transfer/{name}/{rate}", settings | {"optimizer.lr": rate}) for rate in rates]
            best = rates[losses.index(min(losses))]
            rows.append([mode, str(dim), *(f"{loss:.3f}" for loss in losses), f"{best:.2g}"])
            (line,) = axes.plot(rates, losses, marker=".", label=f"width {dim}")
            axes.plot([best], [min(losses)], "o", color=line.get_color(), markeredgecolor="black")
        axes.set(title=f"scaling {mode}", xlabel="optimizer.lr", xscale="log")
    figure.axes[0].set(ylabel="val_loss")
    figure.axes[0].legend()
    figure.savefig(out / "transfer.png", dpi=80)
    print(aligned(rows))


def ladder(out: Path, rate: float) -> None:
    folder = out / "ladder"
    folder.mkdir(exist_ok=True)
    settings = ONE_HEAD | {"optimizer.name": "Muon", "optimizer.lr": rate, "training.tokens_per_parameter": 20}
    (folder / "config.toml").write_text(to_toml(load_config("debug", settings)))
    arms = {f"width-{dim}": {"model.args.dim": dim} for dim in (24, 32, 40, 48, 56)}
    sweep = {"config": "config.toml", "folder": "sweep", "arms": arms, "predict": {"model.args.dim": 84}}
    (folder / "ladder.toml").write_text(tomli_w.dumps(sweep))
    with chdir(folder):  # A sweep copies the working directory.
        if cli.main(["sweep", "ladder.toml"]):
            sys.exit(1)
    record = json.loads((folder / "sweep/ladder.json").read_text())
    predicted, measured = record["prediction"], trained(folder / "predicted", {}, folder / "sweep/predicted.toml")
    law = PowerLaw.fit({size["flops"]: size["values"] for size in record["sizes"].values()})
    (out / "ladder.png").write_bytes(picture(law, predicted["flops"], "val_loss", measured))
    tokens = [record["tokens"] for record in read_records(folder / "predicted") if "tokens" in record][-1]
    error = predicted["value"] / measured - 1
    print(f"Measured after {tokens:,} tokens: {measured:.4f}. The prediction is off by {error:+.2%}.")


def averaging(out: Path, rate: float) -> None:
    steps, cooldown = 1600, 320
    settings = ONE_HEAD | {"model.args.dim": BASE, "optimizer.lr": rate, "training.steps": steps}
    constant = {"lr_scheduler.decay_ratio": 0.0, "checkpoint.interval": cooldown // 8}
    losses: dict[str, dict[int, float]] = {}
    for seed in range(3):
        folder, own = out / f"averaging/seed-{seed}", settings | {"training.seed": seed}
        branch = {
            "lr_scheduler.decay_ratio": cooldown / steps,
            "checkpoint.initial_load_path": str(folder / f"constant/checkpoint/step-{steps - cooldown}"),
            "checkpoint.initial_load_model_only": False,
        }
        found = {"the last checkpoint": trained(folder / "constant", own | constant)}
        for last in (2, 4, 8):
            with quiet():
                if not (mean := folder / f"last-{last}").exists():
                    average([str(folder / "constant")], mean, last=last)
                found[f"the mean of the last {last}"] = evaluate(TrainedModel(mean))["loss"]
        found["a cooldown"] = trained(folder / "cooldown", own | branch)
        for name, loss in found.items():
            losses.setdefault(name, {})[seed] = loss
    rows = [["weights", "val_loss", "minus the cooldown", "95% interval"]]
    figure = Figure(figsize=(6, 2.6), layout="constrained")
    axes = figure.add_subplot(xlabel="val_loss of each seed")
    for name, by_seed in losses.items():
        gap, (low, high), _ = difference(by_seed, losses["a cooldown"])
        rows.append([name, f"{statistics.fmean(by_seed.values()):.4f}", f"{gap:+.4f}", f"{low:+.4f} to {high:+.4f}"])
        axes.scatter(list(by_seed.values()), [name] * len(by_seed), c=[f"C{seed}" for seed in by_seed])
    figure.savefig(out / "averaging.png", dpi=80)
    print(aligned(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=("transfer", "ladder", "averaging"))
    parser.add_argument("--out", type=Path, default=Path("outputs/research"))
    parser.add_argument("--lr", type=float, default=2.0**-7, help="for ladder and averaging")
    options = parser.parse_args()
    out = options.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    if options.experiment == "transfer":
        transfer(out)
    else:
        {"ladder": ladder, "averaging": averaging}[options.experiment](out, options.lr)


if __name__ == "__main__":
    main()
