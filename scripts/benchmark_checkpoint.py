"""How long a save blocks training, on a Llama of about 100M parameters with AdamW's state.

Usage: python scripts/benchmark_checkpoint.py [--rounds 3] [--folder FOLDER]
Exits 1 if an asynchronous save blocks for longer than both a tenth of a synchronous one and one copy of the state.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from torchtitan_like import Trainer
from torchtitan_like.callback import Callback, StepResult
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.checkpoint.capture import capture
from torchtitan_like.config import config_from_dict

MODEL = {"dim": 768, "n_layers": 8, "n_heads": 12, "n_kv_heads": 4, "ffn_dim": 2048, "vocab_size": 32768}
MODES = ("async", "disabled")


class TimedSaves(Callback):
    """Saves after every step, in the two modes by turns, and copies the state for comparison."""

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.copies: list[torch.Tensor] = []

    def time(self, name: str, work: Callable[[], object]) -> None:
        start = time.perf_counter()
        work()
        self.seconds[name].append(time.perf_counter() - start)

    def after_step(self, trainer: Trainer, result: StepResult) -> None:
        checkpointer, mode = trainer.checkpointer, MODES[(trainer.step - 1) % 2]
        checkpointer.settings.async_mode = mode
        self.time(mode, lambda: checkpointer.save(trainer))
        checkpointer.wait()
        if mode == "async":
            state = [tensor.detach() for tensor in capture(trainer)[0].values()]
            self.copies = self.copies or [torch.empty_like(tensor, device="cpu") for tensor in state]
            self.time("copy", lambda: [copy.copy_(tensor) for copy, tensor in zip(self.copies, state, strict=True)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="saves in each mode, after the first")
    parser.add_argument("--folder", help="a folder on the disk to measure (default: the temporary folder)")
    options = parser.parse_args()
    saves = TimedSaves()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        Path(folder, "text.txt").write_text("The loss falls on every rank. " * 100)
        training = {"steps": 2 * options.rounds + 2, "seq_len": 8, "global_batch_size": 1}
        config = {
            "job": {"dump_folder": f"{folder}/run"},
            "model": {"args": MODEL},
            "training": {**training, "dataset_path": f"{folder}/text.txt"},
            "lr_scheduler": {"warmup_steps": 1},
            "data": {"cache_folder": f"{folder}/cache"},
            "compile": {"enable": False},
            "checkpoint": {"keep_latest_k": 0},  # Deleting would count against the synchronous save.
        }
        trainer = Trainer(config_from_dict(config), [saves])
        trainer.train()
        saves.time("verify", lambda: open_checkpoint(f"{folder}/run"))

    parameters = sum(parameter.numel() for parameter in trainer.blueprint.parameters())
    print(f"{parameters / 1e6:.0f}M parameters, {sum(copy.nbytes for copy in saves.copies) / 1e9:.2f} GB of state")
    print(f"{'seconds':<28}{'first':>8}{'later':>8}")
    first = {name: times[0] for name, times in saves.seconds.items()}
    later = {name: statistics.median(times[1:] or times) for name, times in saves.seconds.items()}
    for name, label in [("disabled", "synchronous save"), ("async", "asynchronous save blocks"), ("copy", "one copy")]:
        print(f"{label:<28}{first[name]:>8.3f}{later[name]:>8.3f}")
    print(f"{'verifying a checkpoint':<28}{first['verify']:>8.3f}")
    verdicts = [times["async"] <= max(times["disabled"] / 10, times["copy"]) for times in (first, later)]
    print(f"{'within the target':<28}" + "".join(f"{'yes' if verdict else 'no':>8}" for verdict in verdicts))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
