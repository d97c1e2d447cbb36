"""Exact runs, and their bits as the checkpoint and the log have them. Many cases share one launch of ranks."""

import hashlib

import torch

from tests.tiny import tiny_config
from torchtitan_like import Trainer
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.metrics import read_records
from torchtitan_like.runtime import world
from torchtitan_like.runtime.layouts import parse_layout

EXACT = {"training.exact": True, "job.imports": ["tests.exact.models"], "checkpoint.async_mode": "disabled"}
# Nothing divides evenly: 7 samples in units of 2, 3 layers, 45 features and 263 tokens. Clipping is active.
AWKWARD = EXACT | {
    "model.name": "uneven",
    "model.args.n_layers": 3,
    "model.args.ffn_dim": 45,
    "model.args.vocab_size": 263,
    "model.args.tie_embeddings": True,
    "data.document_masking": True,
    "training.global_batch_size": 7,
    "training.local_batch_size": 2,
    "training.max_norm": 0.5,
    "training.steps": 2,
}
BFLOAT16 = {"training.mixed_precision_param": "bfloat16"}
THREADS = "threads"  # A setting of these tests alone.
_FREE = ("parallelism.", "activation_checkpoint.", "training.enable_cpu_offload", "faults.", THREADS)
_WATCHED = ("weight_norm/", "update_ratio/", "activation_", "attention_logit")


def bits(config):
    """A hash of every tensor in the last checkpoint, and every logged figure that belongs to the run."""
    saved = open_checkpoint(config.job.dump_folder)
    found = {
        key: hashlib.sha256(saved.read(key).flatten().view(torch.uint8).numpy()).hexdigest() for key in saved.index
    }
    for record in read_records(config.job.dump_folder):
        kept = ("loss", "val_", "grad_norm", "fingerprint", "expert_load", *_WATCHED)
        found |= {f"{key} of step {record['step']}": value for key, value in record.items() if key.startswith(kept)}
    return found


def differences(config, reference):
    ours, theirs = bits(config), bits(reference)
    assert "fingerprint of step 1" in theirs and any(key.startswith("model") for key in theirs)
    return sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))


def train_all(runs):
    for config, threads in runs:
        torch.set_num_threads(threads)
        Trainer(config).train()
        assert torch.get_num_threads() == threads
        world.wait_for_all()


def check_exact(folder, cases):
    """`cases` maps a name to (layout, settings). Returns, for each that is not the same, what differs from the run on
    the fewest ranks that its tensor, context and expert degrees allow.
    """
    launches, references, pairs = {}, {}, {}

    def add(layout, settings, name):
        settings = dict(settings)
        threads = settings.pop(THREADS, 1)
        config = tiny_config(folder, settings | layout.overrides(), name)
        launches.setdefault(layout.world_size, []).append((config, threads))
        return config

    for index, (name, (text, settings)) in enumerate(cases.items()):
        layout = parse_layout(text or "dp_shard=1")
        plain = layout.fewest_ranks(), {key: value for key, value in settings.items() if not key.startswith(_FREE)}
        if repr(plain) not in references:
            references[repr(plain)] = add(*plain, f"reference-{index}")
        pairs[name] = add(layout, settings, f"case-{index}"), references[repr(plain)]
    for size, runs in launches.items():
        run_ranks(size, train_all, runs, timeout=3600)
    return {name: found[:6] for name, pair in pairs.items() if (found := differences(*pair))}
