"""The long demonstrations of `training.exact`, on a tiny Llama in bfloat16.

    python scripts/same_bits.py kills [--steps 200] [--kills 10] [--seed 0]
    python scripts/same_bits.py audits [--steps 1000]

`kills` sends SIGKILL to a random rank at random moments, restarts each time on another number of ranks and stages, and
compares the final weights and optimizer state, and the log, with those of one unbroken process. `audits` audits every
step on two ranks, and must raise no alarm.
"""

import argparse
import hashlib
import logging
import os
import random
import signal
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchtitan_like import Callback, JobConfig, Trainer, load_config
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.console import quiet
from torchtitan_like.errors import RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.metrics import read_records
from torchtitan_like.runtime.layouts import Layout

LAYOUTS = [
    (Layout(dp_shard=2), "1F1B"),
    (Layout(pp=3), "GPipe"),
    (Layout(dp_replicate=2, dp_shard=2), "1F1B"),
    (Layout(pp=2), "InterleavedZeroBubble"),
    (Layout(dp_shard=3), "1F1B"),
    (Layout(dp_shard=2, pp=2), "1F1B"),
    (Layout(), "1F1B"),
    (Layout(pp=2), "Interleaved1F1B"),
]
"""Neighbours differ in their ranks and in their stages, as far as one stage allows."""
SETTINGS = {
    "model.args": {"dim": 32, "n_layers": 3, "n_heads": 4, "n_kv_heads": 2, "ffn_dim": 45, "tie_embeddings": True},
    "training.exact": True,
    "training.mixed_precision_param": "bfloat16",
    "training.device": "cpu",
    "training.seq_len": 16,
    "training.global_batch_size": 7,
    "training.local_batch_size": 2,
    "training.max_norm": 0.5,
    "data.document_masking": True,
    "checkpoint.interval": 5,
    "checkpoint.keep_latest_k": 2,
    "validation.enable": False,
    "metrics.log_freq": 1,
    "metrics.enable_tensorboard": False,
}


@dataclass
class Kill(Callback):
    step: int
    rank: int
    fuse: float

    def before_step(self, trainer: Any) -> None:
        if trainer.parallel_dims.rank == self.rank and trainer.step >= self.step:
            fuse = threading.Timer(self.fuse, os.kill, [os.getpid(), signal.SIGKILL])
            fuse.start()
            if trainer.step > self.step + 1:
                fuse.join()


def train(config: JobConfig, callbacks: list[Callback]) -> int:
    """Returns how many passes over a batch it made."""
    logging.disable(logging.ERROR)  # A pipeline that loses a peer lists its whole schedule.
    with quiet():
        trainer, passes = Trainer(config, callbacks), []
        accumulate = trainer.runner.accumulate
        vars(trainer.runner)["accumulate"] = lambda *given, **named: (passes.append(1), accumulate(*given, **named))[1]
        trainer.train()
    return len(passes)


def launch(run: Path, settings: dict[str, Any], layout: Layout, *callbacks: Callback) -> int:
    if not (corpus := run.parent / "corpus.jsonl").exists():
        corpus.write_text("".join(f'{{"text": "{n} squared is {n * n}."}}\n' for n in range(1000)))
    places = {"job.dump_folder": str(run), "training.dataset_path": str(corpus)}
    config = load_config("debug", SETTINGS | settings | places | layout.overrides())
    return run_ranks(layout.world_size, train, config, list(callbacks), timeout=10**5)[0]


def sha256(run: Path) -> str:
    """Of every tensor in the last checkpoint, and each step's logged loss, norm and fingerprint."""
    saved, digest = open_checkpoint(run), hashlib.sha256()
    for key in sorted(saved.index):
        digest.update(key.encode() + saved.read(key).flatten().view(torch.uint8).numpy().tobytes())
    log = [[record.get(key) for key in ("step", "loss", "grad_norm", "fingerprint")] for record in read_records(run)]
    digest.update(repr(log).encode())
    return digest.hexdigest()


def survives(folder: Path, steps: int, kills: int, draw: random.Random) -> bool:
    launch(folder / "unbroken", {"training.steps": steps}, Layout())
    first = draw.randrange(len(LAYOUTS))
    for number in range(kills + 1):
        layout, schedule = LAYOUTS[(first + number) % len(LAYOUTS)]
        settings = {"training.steps": steps, "parallelism.pipeline_parallel_schedule": schedule}
        step = (number + 1) * steps // (kills + 1) - draw.randrange(3)
        kill = Kill(step, draw.randrange(layout.world_size), draw.uniform(0, 0.1))
        try:
            launch(folder / "killed", settings, layout, *[kill] * (number < kills))
        except RunError as error:
            if number == kills or not ("exit status -9" in str(error) or "Connection" in str(error)):
                raise
            print(f"{layout}{f' ({schedule})' * (layout.pp > 1)}: rank {kill.rank} killed near step {step}", flush=True)
        else:
            if number < kills:
                raise RunError(f"launch {number + 1} ended before its kill; give more steps")
            print(f"{layout}: ran to the end")
    hashes = {name: sha256(folder / name) for name in ("unbroken", "killed")}
    print(*(f"{name:<9}{digest}" for name, digest in hashes.items()), sep="\n")
    return len(set(hashes.values())) == 1


def stays_calm(folder: Path, steps: int) -> bool:
    small = {"model.args.n_layers": 1, "training.global_batch_size": 4, "checkpoint.enable": False}
    passes = launch(folder / "run", small | {"training.steps": steps, "faults.audit_every": 1}, Layout(dp_shard=2))
    print(f"{passes - steps} audits in {steps} steps raised no alarm")
    return passes == 2 * steps


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["kills", "audits"])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="same-bits-") as folder:
        if options.what == "audits":
            return 0 if stays_calm(Path(folder), options.steps or 1000) else 1
        return 0 if survives(Path(folder), options.steps or 200, options.kills, random.Random(options.seed)) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
