"""Throughput and memory of the trainer, beside a stock `transformers` loop and the hardware's limit.

Every side lives in its own process and they take turns, one step each, so that a machine whose speed drifts treats
all alike. Only ratios within one run mean anything.

    python scripts/benchmark.py [--shape a b] [--sides ours eager compiled fsdp tp pp] [--device cuda]
    python scripts/benchmark.py --start-up
"""

import argparse
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torchtitan_like import Callback, JobConfig, Trainer, engine, get_train_spec
from torchtitan_like.config import config_from_dict
from torchtitan_like.metrics import flops_per_token, matmul_rate
from torchtitan_like.metrics.memory import peak_memory
from torchtitan_like.runtime.cores import usable_cores
from torchtitan_like.runtime.device import compute_dtype


class Shape(NamedTuple):
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    ffn_dim: int
    vocab_size: int
    tie_embeddings: bool
    seq_len: int
    batch: int


SHAPES = {
    "a": Shape(512, 8, 8, 4, 1536, 32_768, False, seq_len=512, batch=8),
    "b": Shape(576, 30, 9, 3, 1536, 49_152, True, seq_len=1024, batch=2),  # SmolLM2-135M
    "tiny": Shape(32, 2, 4, 2, 64, 512, False, seq_len=32, batch=2),
}
TWO_RANKS = {"fsdp": "data_parallel_shard_degree", "tp": "tensor_parallel_degree", "pp": "pipeline_parallel_degree"}
PEERS = ("eager", "compiled")
SIDES = ("ours", "ours-eager", *PEERS, *TWO_RANKS)
WARMUP_ROUNDS = 2


def our_config(shape: Shape, side: str, device: str, folder: str) -> JobConfig:
    """The defaults, for a run long enough that `compile.enable = "auto"` compiles."""
    args = {name: value for name, value in shape._asdict().items() if name not in ("seq_len", "batch")}
    training = {"steps": 10**6, "seq_len": shape.seq_len, "dataset_path": f"{folder}/tokens.npy", "device": device}
    return config_from_dict(
        {
            "job": {"dump_folder": f"{folder}/{side}"},
            "model": {"args": args},
            "training": training | {"local_batch_size": shape.batch, "global_batch_size": shape.batch},
            "parallelism": {TWO_RANKS[side]: 2} if side in TWO_RANKS else {},
            "compile": {"enable": False} if side == "ours-eager" else {},
            "checkpoint": {"enable": False},
            "metrics": {"log_freq": 1},
        }
    )


class Turns(Callback):
    """Waits for this side's turn before each step, and reports once everything between two steps is done."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.start = device, time.perf_counter()

    def next(self, **figures: float) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        report = {"seconds": time.perf_counter() - self.start, "bytes": peak_memory(self.device)[0], **figures}
        print(json.dumps(report), flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        self.start = time.perf_counter()

    def before_step(self, trainer: Trainer) -> None:
        self.next()


def peer_step(shape: Shape, device: torch.device, compiled: bool) -> Callable[[], None]:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=shape.dim,
        num_hidden_layers=shape.n_layers,
        num_attention_heads=shape.n_heads,
        num_key_value_heads=shape.n_kv_heads,
        intermediate_size=shape.ffn_dim,
        vocab_size=shape.vocab_size,
        tie_word_embeddings=shape.tie_embeddings,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(device).train()
    forward = torch.compile(model) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        tokens = torch.randint(shape.vocab_size, (shape.batch, shape.seq_len), device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=compute_dtype("auto", device) == torch.bfloat16):
            loss = forward(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def work(side: str, shape: Shape, device_type: str, folder: str) -> None:
    device = torch.device(device_type)
    if side in PEERS:
        os.environ.pop("THP_MEM_ALLOC_ENABLE", None)  # Importing the trainer sets it, and a stock loop does not.
    turns = Turns(device)
    if side == "limit":
        turns.next()
        while True:
            turns.next(rate=matmul_rate(device, compute_dtype("auto", device), seconds=0.4))
    elif side in PEERS:
        step = peer_step(shape, device, compiled=side == "compiled")
        while True:
            turns.next()
            step()
    else:
        Trainer(our_config(shape, side, device_type, folder), [turns]).train()


def start(side: str, name: str, device: str, folder: str, stack: ExitStack) -> list[subprocess.Popen[str]]:
    size = 2 if side in TWO_RANKS else 1
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(size)}
    environment = os.environ | world | {"OMP_NUM_THREADS": str(max(1, usable_cores() // size))}
    command = [sys.executable, __file__, "--work", side, folder, "--shape", name, "--device", device]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    log = stack.enter_context(open(f"{folder}/{side}.log", "a"))  # noqa: SIM115
    ranks = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
    return [stack.enter_context(subprocess.Popen(command, env=environment | r, stderr=log, **pipes)) for r in ranks]


def take_turn(side: str, ranks: list[Any], folder: str, go: bool = True) -> dict[str, float]:
    for rank in ranks if go else ():
        print(file=rank.stdin, flush=True)
    reports = [next((json.loads(line) for line in rank.stdout if line.startswith("{")), {}) for rank in ranks]
    if not all(reports):
        raise SystemExit(f"{side} failed:\n{Path(folder, f'{side}.log').read_text()[-3000:]}")
    return {key: max(report[key] for report in reports) for key in reports[0]}


def measure(name: str, sides: list[str], device: str, rounds: int) -> None:
    shape = SHAPES[name]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        np.save(f"{folder}/tokens.npy", np.random.default_rng(0).integers(shape.vocab_size, size=10**6, dtype=np.int32))
        workers = {side: start(side, name, device, folder, stack) for side in ["limit", *sides]}
        for side, ranks in workers.items():
            take_turn(side, ranks, folder, go=False)
        turns = [
            {s: take_turn(s, ranks, folder) for s, ranks in workers.items()} for _ in range(WARMUP_ROUNDS + rounds)
        ]
        spec = get_train_spec("llama3")
        args = engine.resolve_model_args(spec, our_config(shape, "ours", device, folder), None)
    flops = flops_per_token(engine.build_blueprint(spec, args), args, shape.seq_len)
    report(name, sides, turns[WARMUP_ROUNDS:], flops)


def report(name: str, sides: list[str], turns: list[dict[str, dict[str, float]]], flops: int) -> None:
    tokens = SHAPES[name].seq_len * SHAPES[name].batch
    speeds = {side: [tokens / turn[side]["seconds"] for turn in turns] for side in sides}
    speeds["limit"] = [turn["limit"]["rate"] / flops for turn in turns]

    def spread(values: list[float], form: str) -> str:
        return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    def ratio(side: str, other: str, form: str) -> str:
        return spread([a / b for a, b in zip(speeds[side], speeds[other], strict=True)], form)

    print(f"\nshape {name}: {SHAPES[name]}")
    print(f"{flops / 1e6:.0f} MFLOP a token; medians (least to most) of {len(turns)} rounds")
    print(f"{'side':<11}{'tokens/s':<28}{'of the limit':<22}{'ours / this':<22}peak memory of a process")
    for side in ["limit", *sides]:
        ours = ratio("ours", side, ".2f") if "ours" in sides and side not in ("limit", "ours") else ""
        memory = "" if side == "limit" else f"{turns[-1][side]['bytes'] / 2**30:.2f} GiB"
        print(
            f"{side:<11}{spread(speeds[side], ',.0f'):<28}{ratio(side, 'limit', '.0%'):<22}{ours:<22}{memory}",
            flush=True,
        )


def start_up(rounds: int) -> None:
    """From the command to the log line of step 1, for the default config. The first start fills the caches."""
    times = []
    for _ in range(1 + rounds):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "torchtitan_like", "train", "--job.dump_folder", folder]
            began = time.perf_counter()
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
                next(line for line in job.stderr or () if re.match(r"step +1/", line))
                times.append(time.perf_counter() - began)
                job.kill()
    print(f"warm start to step 1: {statistics.median(times[1:]):.1f} s ({min(times[1:]):.1f} to {max(times[1:]):.1f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=["a", "b"])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=["ours", *PEERS])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--start-up", action="store_true", help="time the default config to its first step instead")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work(options.work[0], SHAPES[options.shape[0]], options.device, options.work[1])
    elif options.start_up:
        start_up(options.rounds)
    else:
        for name in options.shape:
            measure(name, options.sides, options.device, options.rounds)


if __name__ == "__main__":
    main()
