"""Measures train_configs/efficient.toml against a tuned AdamW Llama, on one CPU thread. See docs/recipe.md.

python scripts/recipe.py novels/ [--only race ingredients baseline] [--sizes small medium large] [--seeds 3]
"""

import argparse
import itertools
import json
import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import torch

from torchtitan_like import Trainer, load_config
from torchtitan_like.cli.parser import positive_int
from torchtitan_like.config.data import Source
from torchtitan_like.metrics import read_records
from torchtitan_like.tools.compare import compare
from torchtitan_like.tools.estimates import difference
from torchtitan_like.tools.train_tokenizer import train_tokenizer

Settings = dict[str, Any]


class Size(NamedTuple):
    dim: int
    n_layers: int
    n_heads: int
    tokens: int
    """The baseline's. The recipe gets `RECIPE_SHARE` of them."""
    baseline_batch: int


SIZES = {
    "small": Size(48, 2, 2, 400_000, 3),
    "medium": Size(72, 2, 3, 600_000, 3),
    "large": Size(96, 3, 4, 1_000_000, 4),
}
RECIPE_SHARE = 0.375
TRAINING, TUNING, VALIDATION = "train-0[0-6].jsonl.zst", "train-07.jsonl.zst", "validation.jsonl.zst"
VALIDATION_SAMPLES = 384
TURNS = 40

BASELINE: Settings = {
    "model.name": "llama3",
    "model.flavor": "debugmodel",
    "model.args.init_std": 0.08,
    "model.base_args": {"dim": 48, "n_heads": 2},
    "optimizer": {"name": "AdamW", "lr": 8e-3, "weight_decay": 0.1, "beta1": 0.5, "beta2": 0.99},
    "lr_scheduler": {"warmup_steps": 40, "decay_ratio": 0.5},
    "training.batch_size_schedule": [],
}
BASELINE_NEIGHBOURS: list[Settings] = [
    {key: value}
    for key, values in {
        "optimizer.lr": (4e-3, 1.4e-2),
        "optimizer.weight_decay": (0.03, 0.3),
        "training.global_batch_size": (2, 4),
        "model.args.init_std": (0.04, 0.16),
    }.items()
    for value in values
]
GROUPS = [group.model_dump(exclude_none=True) for group in load_config("efficient").optimizer.groups]
INGREDIENTS: dict[str, Settings] = {
    "whole": {},
    "without n-grams": {
        "model.args.ngram_order": 1,
        "optimizer.groups": [group for group in GROUPS if "ngrams" not in group["pattern"]],
    },
    "without repeats": {
        "model.args.repeat_order": 0,
        "optimizer.groups": [group for group in GROUPS if "followers" not in group["pattern"]],
    },
    "without Muon": {"optimizer.groups": [*GROUPS, {"pattern": "*.w?.weight", "name": "AdamW", "lr_scale": 0.4}]},
    "without large embeddings": {
        "model.args.init_std": 0.02,
        "optimizer.groups": [*GROUPS, {"pattern": "tok_embeddings.*", "lr_scale": 1}],
    },
    "without the position before": {
        "plugins.freeze.patterns": ["shares"],
        "optimizer.groups": [group for group in GROUPS if "shares" not in group["pattern"]],
    },
}


class Bench:
    """Builds runs on one corpus, with their tokenizer, cache and logs in `out`."""

    def __init__(self, corpus: Path, out: Path) -> None:
        self.corpus, self.out = corpus, out
        if not (out / "tokenizer").exists():
            train_tokenizer([Source(path=str(corpus / TRAINING))], out / "tokenizer", 2048, [], 10_000_000, False)
        with fsspec.open(corpus / TUNING, "rt", compression="zstd", encoding="utf-8") as lines:
            novels = [json.loads(line)["text"] for line in lines]
        excerpts = (json.dumps({"text": novel[len(novel) // 2 :][:12_000]}) for novel in novels)
        (out / "tuning.jsonl").write_text("".join(f"{excerpt}\n" for excerpt in excerpts))

    def trainer(self, side: str, size: Size, changes: Settings, final: bool = False) -> Trainer:
        """Only a `final` run reads the validation file. The others validate on the tuning novels."""
        settings: Settings = {
            "job.dump_folder": tempfile.mkdtemp(prefix=f"{side}-{size.dim}-", dir=self.out),
            "job.sample_tokens": 0,
            "model.tokenizer": str(self.out / "tokenizer"),
            "model.args": {"dim": size.dim, "n_layers": size.n_layers, "n_heads": size.n_heads},
            "training.dataset_path": str(self.corpus / TRAINING),
            "training.tokens": round(size.tokens * RECIPE_SHARE),
            "training.device": "cpu",
            "data.cache_folder": str(self.out / "cache"),
            "checkpoint.enable": False,
            "metrics.enable_tensorboard": False,
            "metrics.log_freq": 1000,
            "validation.freq": 10**6,
            "validation.dataset_path": str(self.corpus / VALIDATION if final else self.out / "tuning.jsonl"),
        }
        if side == "baseline":
            settings |= BASELINE | {"training.tokens": size.tokens, "training.global_batch_size": size.baseline_batch}
        config = load_config("efficient", settings | changes)
        if final:
            config.validation.steps = VALIDATION_SAMPLES // config.training.batch_size_at(1)
        return Trainer(config)


def timed_steps(trainer: Trainer) -> Iterator[float]:
    """Runs `Trainer.train`'s loop, and yields each step's CPU seconds: data, both passes, clipping and the update."""
    with closing(trainer):
        trainer.call("on_train_start")
        batches = trainer.batches()
        while trainer.step < trainer.config.training.steps:
            trainer.step += 1
            trainer.call("before_step")
            start = time.process_time()
            result = trainer.train_step(batches)
            seconds = time.process_time() - start
            trainer.call("after_step", result)
            yield seconds
        trainer.call("on_train_end")


def take_turns(*trainers: Trainer) -> list[float]:
    """Trains all to the end, a little of each at a time so that all meet the same machine. Returns their seconds."""
    runs, seconds = [timed_steps(trainer) for trainer in trainers], [0.0] * len(trainers)
    for _ in range(TURNS + 1):  # In the last turn, every run finds that it has ended.
        for index, trainer in enumerate(trainers):
            seconds[index] += sum(itertools.islice(runs[index], math.ceil(trainer.config.training.steps / TURNS)))
    return seconds


def last_loss(trainer: Trainer) -> float:
    return [record["val_loss"] for record in read_records(trainer.config.job.dump_folder) if "val_loss" in record][-1]


def with_interval(mean: float, interval: tuple[float, float] | None) -> str:
    return f"{mean:.3f}" + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")


def race(bench: Bench, name: str, seeds: int) -> None:
    folders, shares = [], {}
    for seed in range(seeds):
        pair = [bench.trainer(side, SIZES[name], {"training.seed": seed}, True) for side in ("baseline", "recipe")]
        seconds = take_turns(*pair)
        shares[seed] = seconds[1] / seconds[0]
        folders += [trainer.config.job.dump_folder for trainer in pair]
        each = (f"{last_loss(trainer):.4f} in {own:.1f} s" for trainer, own in zip(pair, seconds, strict=True))
        print(f"{name}, seed {seed}: baseline {', recipe '.join(each)}", flush=True)
    report, share = compare(folders), difference(shares, dict.fromkeys(shares, 0.0))
    (baseline, recipe), (gap,) = report["groups"], report["differences"]
    print(
        f"{name}: baseline {baseline['mean']:.3f} for {baseline['flops']:.2g} FLOPs, recipe {recipe['mean']:.3f}, "
        f"difference {with_interval(gap['mean'], gap['interval'])}, "
        f"share of the time {with_interval(share.mean, share.interval)}",
        flush=True,
    )


def trials(bench: Bench, side: str, variants: dict[str, Settings], seeds: int) -> None:
    for name, changes in variants.items():
        losses = []
        for seed in range(seeds):
            trainer = bench.trainer(side, SIZES["small"], changes | {"training.seed": seed})
            trainer.train()
            losses.append(last_loss(trainer))
        print(f"{side} {name}: {statistics.fmean(losses):.3f} ({', '.join(f'{x:.3f}' for x in losses)})", flush=True)


def main() -> None:
    parts = ["race", "ingredients", "baseline"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help=f"a folder with {TRAINING}, {TUNING} and {VALIDATION}")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--seeds", type=positive_int, default=3)
    parser.add_argument("--out", type=Path, default=Path("outputs/recipe"), help="for the tokenizer and the runs")
    options = parser.parse_args()
    for pattern in (TRAINING, TUNING, VALIDATION):
        if not any(options.corpus.glob(pattern)):
            parser.error(f"{options.corpus} has no {pattern}")
    torch.set_num_threads(1)
    bench = Bench(options.corpus, options.out)
    if "race" in options.only:
        for name in options.sizes:
            race(bench, name, options.seeds)
    if "ingredients" in options.only:
        trials(bench, "recipe", INGREDIENTS, options.seeds)
    if "baseline" in options.only:
        trials(bench, "baseline", {str(changes): changes for changes in [{}, *BASELINE_NEIGHBOURS]}, options.seeds)


if __name__ == "__main__":
    main()
