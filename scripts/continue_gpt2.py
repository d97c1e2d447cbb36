"""Continue pretraining a published model on two ranks, and compare the first loss and the export with `transformers`.

python scripts/continue_gpt2.py --out DIR [--model ID] [--SECTION.KEY VALUE ...]
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchtitan_like import Trainer, cli, load_config
from torchtitan_like.config import JobConfig
from torchtitan_like.data import build_dataloader, load_tokenizer
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.metrics.records import each_record
from torchtitan_like.tools.generate import load_model

CONFIG = """
[model]
name = "transformers"
[checkpoint]
initial_load_in_hf = true
[training]
device = "cpu"
steps = 2
seq_len = 32
local_batch_size = 1
global_batch_size = 2
mixed_precision_param = "float32"
[lr_scheduler]
warmup_steps = 1
[optimizer]
lr = 5e-5
[metrics]
log_freq = 1
enable_tensorboard = false
"""


def train(config: JobConfig) -> None:
    Trainer(config).train()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub id or a folder")
    options, overrides = parser.parse_known_args()
    options.out.mkdir(parents=True)
    file, run, export, corpus = (str(options.out / name) for name in ("run.toml", "run", "export", "corpus.md"))
    Path(file).write_text(CONFIG, encoding="utf-8")
    Path(corpus).write_bytes((Path(__file__).parents[1] / "README.md").read_bytes())
    flags = ["--job.dump_folder", run, "--checkpoint.initial_load_path", options.model]
    flags += ["--training.dataset_path", corpus, *overrides]
    run_ranks(2, train, config := load_config(file, flags), timeout=3600, from_here=True)
    if status := cli.main(["export", run, export]):
        return status

    tokenizer = load_tokenizer(options.model)
    inputs, labels = next(iter(build_dataloader(dp_world_size=1, dp_rank=0, tokenizer=tokenizer, job_config=config)))
    with torch.no_grad():
        before, after = (
            AutoModelForCausalLM.from_pretrained(place)(inputs["input"]).logits.double()  # For the sum over classes.
            for place in (options.model, export)
        )
        ours = load_model(run, "cpu")[0](inputs["input"])
    first = next(record["loss"] for record in each_record(run) if "loss" in record)
    expected, error = F.cross_entropy(before.mT, labels).item(), ((ours - after).abs().max() / after.abs().max()).item()
    ids = [AutoTokenizer.from_pretrained(place)(CONFIG).input_ids for place in (options.model, export)]
    print(f"The first loss is {first:.6f}, and {expected:.6f} in transformers.")
    print(f"On that batch the export's is {F.cross_entropy(after.mT, labels):.6f}; its logits are ours to {error:.1e}.")
    return 0 if abs(first / expected - 1) < 1e-5 and error < 1e-5 and ids[0] == ids[1] else 1


if __name__ == "__main__":
    sys.exit(main())
