"""Compare `plan`'s memory with the peak of live tensors in real runs on four CPU ranks. Exits 1 past 10%."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from torchtitan_like import Callback, JobConfig, Trainer, load_config
from torchtitan_like.callback import StepResult
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime.layouts import parse_layout
from torchtitan_like.tools.plan import Planner
from torchtitan_like.tools.plan.fake import LiveTensors

TOLERANCE = 0.1
BASE = {
    "model": {"args": {"dim": 128, "n_layers": 4, "n_heads": 4, "vocab_size": 2048}},
    "training": {"steps": 2, "seq_len": 128, "local_batch_size": 2, "global_batch_size": 8, "device": "cpu"},
    "checkpoint": {"enable": False},
    "compile": {"enable": False},
    "metrics": {"enable_tensorboard": False},
}
SCHEDULE = "parallelism.pipeline_parallel_schedule"
CASES: list[tuple[str, str, dict[str, Any]]] = [
    ("dp_shard=1", "none", {}),
    ("dp_shard=1", "full", {"training.local_batch_size": 8}),
    ("dp_shard=1", "selective", {"model.name": "qwen3", "model.flavor": "tiny"}),
    ("dp_shard=4", "none", {}),
    ("dp_shard=4", "selective", {}),
    ("dp_shard=4", "full", {"training.local_batch_size": 1}),
    ("dp_replicate=2,dp_shard=2", "selective", {"activation_checkpoint.selective_ac_option": 2}),
    ("dp_replicate=4", "none", {"optimizer.name": "SGD"}),
    ("tp=4", "none", {}),
    ("dp_shard=2,tp=2", "full", {"training.local_batch_size": 12, "training.global_batch_size": 24}),
    ("dp_shard=2,cp=2", "none", {}),
    ("pp=4", "none", {}),
    ("dp_shard=2,pp=2", "full", {}),
    ("tp=2,pp=2", "none", {SCHEDULE: "GPipe"}),
    ("dp_shard=2,pp=2", "none", {SCHEDULE: "Interleaved1F1B"}),
    ("dp_shard=4,ep=2", "none", {"model.name": "deepseek_v3", "model.flavor": "tiny"}),
    ("dp_shard=1", "none", {"training.mixed_precision_param": "bfloat16"}),
    ("dp_shard=4", "full", {"training.mixed_precision_param": "bfloat16"}),
    ("cp=2,tp=2", "selective", {"training.seq_len": 1024, "training.global_batch_size": 2}),
    ("dp_shard=4", "none", {"plugins.lora.rank": 8}),
    ("dp_shard=2,pp=2", "none", {SCHEDULE: "InterleavedZeroBubble", "optimizer.name": "Muon"}),
    ("dp_shard=1", "none", {"model.name": "gpt_oss"}),
    ("dp_shard=2,cp=2", "none", {"model.name": "qwen3_next"}),
    ("dp_shard=1", "none", {"model.name": "deepseek_v3", "model.flavor": "tiny", "model.args.mtp_layers": 2}),
    ("dp_shard=2,pp=2", "none", {"model.name": "deepseek_v3", "model.flavor": "tiny", "model.args.mtp_layers": 1}),
    (
        "dp_shard=4",
        "none",
        {"distillation.teacher": "sample-teacher", "model.args.vocab_size": 0, "model.args.dim": 32},
    ),
]


def case_config(folder: str, number: int) -> JobConfig:
    layout, mode, more = CASES[number]
    settings = {"job.dump_folder": f"{folder}/{number}", "training.dataset_path": f"{folder}/text.txt"}
    settings |= {"activation_checkpoint.mode": mode, "training.mixed_precision_param": "float32"}
    return load_config(BASE, settings | parse_layout(layout).overrides() | more)


class PeakOfStep(Callback):
    def __init__(self, live: LiveTensors) -> None:
        self.live, self.peak = live, 0

    def before_step(self, trainer: Trainer) -> None:
        self.live.peak = self.live.total

    def after_step(self, trainer: Trainer, result: StepResult) -> None:
        self.peak = self.live.peak


def measure(configs: list[JobConfig]) -> list[int]:
    """On each rank: the peak in the last step of each run."""
    peaks = []
    for config in configs:
        live = LiveTensors()
        trainer = Trainer(config, [watcher := PeakOfStep(live)])
        for part in [
            *trainer.model_parts,
            *(p for each in trainer.runner.teachers.values() for p in each.model.parts),
        ]:
            for parameter in part.parameters():
                live.add(parameter)
        with live:
            trainer.train()
        peaks.append(watcher.peak)
    return peaks


def compare(folder: str, numbers: list[int]) -> dict[int, tuple[int, int]]:
    """For each case, the measured and the planned bytes of its fullest rank."""
    results = {}
    Path(folder, "text.txt").write_text("Memory does not depend on the words. " * 400)
    for size in (1, 4):
        configs = {n: case_config(folder, n) for n in numbers if parse_layout(CASES[n][0]).world_size == size}
        if configs:
            by_rank = run_ranks(size, measure, list(configs.values()))
            for (number, config), *peaks in zip(configs.items(), *by_rank, strict=True):
                planned = Planner(config, size, "cpu").as_configured()
                results[number] = max(peaks), planned.memory.total if planned else 0
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=int, help="their numbers (default: all)")
    with tempfile.TemporaryDirectory() as folder:
        results = compare(folder, parser.parse_args().cases or list(range(len(CASES))))
    print("| layout | recompute | other settings | measured MiB | planned MiB | error |\n|---|---|---|---|---|---|")
    for number, (measured, planned) in results.items():
        layout, mode, more = CASES[number]
        other = ", ".join(f"{key.rpartition('.')[2]} {value}" for key, value in more.items())
        sizes = f"{measured / 2**20:.1f} | {planned / 2**20:.1f} | {planned / measured - 1:+.1%}"
        print(f"| {parse_layout(layout)} | {mode} | {other} | {sizes} |")
    return any(abs(planned / measured - 1) > TOLERANCE for measured, planned in results.values())


if __name__ == "__main__":
    sys.exit(main())
