"""The loss of small runs in float32, in bfloat16, and with the optimizer's state in bfloat16 too.

Runs of one seed have the same weights and batches. A line has the mean training loss of each quarter of a run.

    python scripts/compare_precision.py [--models dense experts hybrid] [--seeds 3] [--steps 120]
"""

import argparse
import itertools
import tempfile
from typing import Any

import numpy as np

from torchtitan_like import Trainer
from torchtitan_like.config import config_from_dict
from torchtitan_like.console import quiet
from torchtitan_like.metrics import read_records

SIZE = {"dim": 384, "n_layers": 2, "n_heads": 6, "n_kv_heads": 2}  # The narrowest for which `auto` takes bfloat16.
MODELS: dict[str, dict[str, Any]] = {
    "dense": {"name": "llama3", "args": SIZE | {"ffn_dim": 512}},
    "experts": {"name": "qwen3", "flavor": "tiny_moe", "args": SIZE | {"expert_dim": 96}},
    "hybrid": {"name": "qwen3_next", "flavor": "tiny_dense", "args": SIZE | {"ffn_dim": 512, "layer_pattern": "LF"}},
}
PRECISIONS = [("float32", "float32"), ("bfloat16", "float32"), ("bfloat16", "bfloat16")]


def losses(model: str, seed: int, steps: int, compute: str, state: str) -> list[float]:
    training = {"steps": steps, "seed": seed, "seq_len": 128, "local_batch_size": 2, "mixed_precision_param": compute}
    with tempfile.TemporaryDirectory() as folder, quiet():
        sections = {"job": {"dump_folder": folder}, "checkpoint": {"enable": False}, "metrics": {"log_freq": 1}}
        sections |= {"model": MODELS[model], "training": training, "optimizer": {"state_dtype": state}}
        Trainer(config_from_dict(sections)).train()
        return [record["loss"] for record in read_records(folder)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=120)
    options = parser.parse_args()
    for model, seed, (compute, state) in itertools.product(options.models, range(options.seeds), PRECISIONS):
        quarters = np.array_split(losses(model, seed, options.steps, compute, state), 4)
        print(
            f"{model:<8} seed {seed}  {compute:<9} state {state:<9}", *(f"{q.mean():.4f}" for q in quarters), flush=True
        )


if __name__ == "__main__":
    main()
