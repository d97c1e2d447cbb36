"""`[plugins.dpo]` beside TRL's `DPOTrainer`, on a published model: losses, gradients, speed and memory.

    pip install trl
    python scripts/compare_trl.py              # The same losses and gradients, with SGD.
    python scripts/compare_trl.py --benchmark  # Seconds of a step and peak memory, with AdamW.

Each side has its own process, and computes in float32 on the CPU. The model is downloaded.
"""

import argparse
import json
import os
import random
import resource
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from torchtitan_like.launch.spawn import run_ranks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["the", "a", "model", "learns", "which", "answer", "people", "like", "better", "and", "why", "not"]
STEPS, BETA, TOLERANCE = 3, 0.1, 1e-3


class Setting(NamedTuple):
    pairs: int
    prompt_words: range
    answer_words: range
    seq_len: int
    optimizer: str
    lr: float


CHECK = Setting(2, range(3, 9), range(2, 12), 128, "SGD", 1e-3)
BENCHMARK = Setting(8, range(30, 60), range(80, 160), 512, "AdamW", 1e-6)


def made_up_pairs(setting: Setting) -> list[dict[str, Any]]:
    draw = random.Random(0)

    def turn(role: str, lengths: range) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(draw.choices(WORDS, k=draw.choice(lengths))) + "."}]

    return [
        {"prompt": turn("user", setting.prompt_words)}
        | {side: turn("assistant", setting.answer_words) for side in ("chosen", "rejected")}
        for _ in range(STEPS * setting.pairs)
    ]


def outcome(losses: list[float], times: list[float]) -> dict[str, Any]:
    seconds = min(end - start for start, end in pairwise(times))
    return {"losses": losses, "seconds": seconds, "GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def run_ours(setting: Setting, folder: Path) -> dict[str, Any]:
    from torchtitan_like import Callback, Trainer, load_config

    losses, times = [], []

    class Watch(Callback):
        def before_update(self, trainer: Any, result: Any) -> None:
            losses.append(float(result.loss))
            times.append(time.perf_counter())
            if setting.optimizer == "SGD" and trainer.step == STEPS:
                gradients = {name: p.grad for name, p in trainer.model_parts[0].named_parameters()}
                torch.save(trainer.spec.state_dict_adapter(trainer.model_args).to_hf(gradients), folder / "ours.pt")

    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in made_up_pairs(setting)))
    settings = {"job.dump_folder": str(folder / "ours"), "model.name": "llama3", "plugins.dpo.beta": BETA}
    settings |= {"checkpoint": {"initial_load_path": MODEL, "initial_load_in_hf": True, "enable": False}}
    settings |= {"training.dataset_path": str(folder / "pairs.jsonl"), "data.shuffle": False}
    settings |= {"training.steps": STEPS, "training.seq_len": setting.seq_len, "training.max_norm": 0.0}
    settings |= {"training.local_batch_size": setting.pairs, "training.mixed_precision_param": "float32"}
    settings |= {"optimizer": {"name": setting.optimizer, "lr": setting.lr, "weight_decay": 0.0}}
    settings |= {"lr_scheduler": {"warmup_steps": 0, "decay_ratio": 0.0}, "training.device": "cpu"}
    Trainer(load_config({}, settings), [Watch()]).train()
    return outcome(losses, times)


def run_theirs(setting: Setting, folder: Path) -> dict[str, Any]:
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # TRL would look for a process group.
        os.environ.pop(name, None)
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import DPOConfig, DPOTrainer

    times = []

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
            times.append(time.perf_counter())
            if setting.optimizer == "SGD" and len(times) == STEPS:
                torch.save({name: p.grad for name, p in model.named_parameters()}, folder / "theirs.pt")

    settings = DPOConfig(
        output_dir=str(folder / "theirs"),
        model_init_kwargs={"dtype": torch.float32},
        beta=BETA,
        max_steps=STEPS,
        per_device_train_batch_size=setting.pairs,
        train_sampling_strategy="sequential",
        optim="sgd" if setting.optimizer == "SGD" else "adamw_torch_fused",
        learning_rate=setting.lr,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    pairs = Dataset.from_list(made_up_pairs(setting))
    (trainer := DPOTrainer(MODEL, args=settings, train_dataset=pairs, callbacks=[Watch()])).train()
    return outcome([line["loss"] for line in trainer.state.log_history if "loss" in line], times)


def run(side: Any, setting: Setting, folder: Path, threads: int) -> dict[str, Any]:
    torch.set_num_threads(threads)
    return side(setting, folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--benchmark", action="store_true")
    setting = BENCHMARK if parser.parse_args().benchmark else CHECK
    with tempfile.TemporaryDirectory() as name:
        folder, threads = Path(name), torch.get_num_threads()
        sides = (run_ours, run_theirs)
        ours, theirs = (run_ranks(1, run, side, setting, folder, threads, timeout=3600)[0] for side in sides)
        print(f"ours: {ours}\nTRL:  {theirs}")
        gaps = [abs(own - other) for own, other in zip(ours["losses"], theirs["losses"], strict=True)]
        print(f"The losses differ by {max(gaps):.1e} at most.")
        if setting is CHECK:
            found, wanted = (torch.load(folder / f"{side}.pt") for side in ("ours", "theirs"))
            gaps += [worst := max(float((found[key] - x).norm() / x.norm()) for key, x in wanted.items())]
            print(f"At step {STEPS}, a parameter's gradient differs by {worst:.1e} of its norm at most.")
    return int(max(gaps) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
