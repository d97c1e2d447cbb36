"""Measures train_configs/speedrun.toml against its targets, on one CPU thread. See docs/recipe.md.

python scripts/speedrun.py tinyshakespeare.txt [--only race short long ablations stdlib] [--seeds 3]
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import speedrun_baseline
import torch

from torchtitan_like import Trainer, load_config
from torchtitan_like.callback import Callback, StepResult
from torchtitan_like.cli.parser import positive_int
from torchtitan_like.metrics import read_records

QUIET = "--checkpoint.no-enable --metrics.no-enable_tensorboard --training.device cpu --validation.freq 1000000"
SHORT = "--training.tokens 99840"
# The shipped recipe, cut down to what reaches the baseline's loss soonest.
TINY = (
    "--model.flavor tiny --training.seq_len 64 --training.global_batch_size 8 --training.local_batch_size 8 "
    "--optimizer.lr 7e-3 --optimizer.weight_decay 0 --optimizer.newton_schulz_steps 3 " + SHORT
)
ABLATIONS = {
    "without n-grams": "--model.args.ngram_slots 1",
    "without mixing": "--model.args.mixed_positions 0",
    "with AdamW": "--optimizer.name AdamW --optimizer.newton_schulz_steps 5",
}
# The default config's batches, length and validation set, for both models.
STDLIB = (
    "--training.dataset python-stdlib --training.seq_len 128 --training.global_batch_size 8 "
    "--training.tokens 153600 --validation.steps 32"
)


def train(config: str, overrides: list[str], seed: int, callbacks: Sequence[Callback] = ()) -> tuple[float, int]:
    """One run's last validation loss, and its tokens."""
    with tempfile.TemporaryDirectory() as folder:
        own = ["--training.seed", str(seed), "--job.dump_folder", folder]
        trainer = Trainer(load_config(config, [*overrides, *QUIET.split(), *own]), callbacks)
        trainer.train()
        return [record["val_loss"] for record in read_records(folder) if "val_loss" in record][-1], trainer.tokens


def report(name: str, runs: Sequence[tuple[float, int]]) -> None:
    losses = [loss for loss, _ in runs]
    each = ", ".join(f"{loss:.4f}" for loss in losses)
    print(f"{name}: loss {statistics.mean(losses):.4f} after {runs[0][1]:,} tokens (by seed: {each})", flush=True)


class Race(Callback):
    """Spreads the baseline's steps between those of our runs, so that both sides meet the same machine.

    It counts the process's CPU time, which other programs do not add to. Start-up and validation are left out.
    """

    def __init__(self, baseline: speedrun_baseline.Baseline, runs: int) -> None:
        self.baseline_steps, self.runs = baseline.steps(), runs
        self.own_seconds = self.baseline_seconds = self.since = 0.0

    def before_step(self, trainer: Trainer) -> None:
        if trainer.step == 1:
            self.since = time.process_time()

    def after_step(self, trainer: Trainer, result: StepResult) -> None:
        steps = trainer.config.training.steps
        if trainer.step % 20 and trainer.step < steps:  # In stretches, so that each side runs with warm caches.
            return
        paused = time.process_time()
        self.own_seconds += (paused - self.since) / self.runs
        share = -(-speedrun_baseline.STEPS // (self.runs * -(-steps // 20)))
        list(itertools.islice(self.baseline_steps, share))
        self.since = time.process_time()
        self.baseline_seconds += self.since - paused


def race(data: list[str], texts: Sequence[bytes], seeds: range) -> None:
    baseline = speedrun_baseline.Baseline(texts[0], texts[1], seed=0)
    clock = Race(baseline, len(seeds))
    report("tiny", [train("speedrun", [*data, *TINY.split()], seed, [clock]) for seed in seeds])
    tokens = speedrun_baseline.STEPS * speedrun_baseline.BATCH * speedrun_baseline.CONTEXT
    report("baseline", [(baseline.validation_loss(), tokens)])
    ours, theirs = clock.own_seconds, clock.baseline_seconds
    print(f"training time: tiny {ours:.1f} s, baseline {theirs:.1f} s, {theirs / ours:.1f} times as long", flush=True)


def main() -> None:
    parts = ["race", "short", "long", "ablations", "stdlib"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="its first 90%% trains, and all of the rest validates")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", type=positive_int, default=3)
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    torch.set_num_threads(1)
    text, seeds = options.text.read_bytes(), range(options.seeds)
    cut = len(text) * 9 // 10
    while text[cut : cut + 1] and text[cut] >> 6 == 2:  # Not inside a UTF-8 character.
        cut += 1
    with tempfile.TemporaryDirectory() as folder:
        data = ["--data.cache_folder", str(Path(folder) / "tokens")]
        for section, part in (("training", text[:cut]), ("validation", text[cut:])):
            (path := Path(folder) / f"{section}.txt").write_bytes(part)
            data += [f"--{section}.dataset_path", str(path)]
        if "race" in options.only:
            race(data, (text[:cut], text[cut:]), seeds)
        if "short" in options.only:
            report("small, short", [train("speedrun", [*data, *SHORT.split()], seed) for seed in seeds])
        if "long" in options.only:
            report("small", [train("speedrun", data, seed) for seed in seeds])
        for name, change in ABLATIONS.items() if "ablations" in options.only else ():
            report(f"tiny, {name}", [train("speedrun", data + f"{TINY} {change}".split(), seed) for seed in seeds])
    for config in ("speedrun", "debug") if "stdlib" in options.only else ():
        report(f"{config} on python-stdlib", [train(config, STDLIB.split(), seed) for seed in seeds])


if __name__ == "__main__":
    main()
