"""Throughput and memory of the trainer, beside a stock `transformers` loop and the hardware's limit.

Every side lives in its own process and they take turns, one step each, so that a machine whose speed drifts treats
all alike. Only ratios within one run mean anything. Each shape's table is printed as soon as it is done.
All sides are in memory at once, which takes 16 GiB for shape b, so name the float32 peers in a run of their own.

    python scripts/benchmark.py [--shape a b experts hybrid packed] [--sides ours eager compiled ...] [--device cuda]
    python scripts/benchmark.py --shape a --profile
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
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torchtitan_like import Callback, JobConfig, Trainer, engine, get_train_spec
from torchtitan_like.config import config_from_dict
from torchtitan_like.config.overrides import set_key
from torchtitan_like.kernels.own import LEAST_WIDTH, kernels_for_steps
from torchtitan_like.metrics import flops_per_token
from torchtitan_like.metrics.memory import peak_memory
from torchtitan_like.metrics.peak import large_products
from torchtitan_like.runtime.cores import usable_cores
from torchtitan_like.runtime.device import bfloat16_instructions, compute_dtype, device_name


class Shape(NamedTuple):
    model: str
    args: dict[str, Any]
    seq_len: int
    batch: int
    document_len: int | None = None


def sizes(*values: int, **more: Any) -> dict[str, Any]:
    return dict(zip(("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size"), values, strict=True)) | more


DELTA_NET = {"linear_key_heads": 4, "linear_value_heads": 8, "linear_key_dim": 128, "n_experts": 0}
SHAPES = {
    "a": Shape("llama3", sizes(512, 8, 8, 4, 32_768), 512, 8),
    "b": Shape("llama3", sizes(576, 30, 9, 3, 49_152, ffn_dim=1536, tie_embeddings=True), 1024, 2),  # SmolLM2-135M
    "experts": Shape("qwen3", sizes(640, 6, 10, 2, 8000, n_experts=24, top_k=4, expert_dim=256), 512, 6),
    "hybrid": Shape("qwen3_next", sizes(512, 8, 8, 2, 8000, **DELTA_NET), 1024, 2),
    "packed": Shape("llama3", sizes(512, 8, 8, 4, 8000), 4096, 1, document_len=1000),
    "tiny": Shape("llama3", sizes(32, 2, 4, 2, 512), 32, 2),
}
DEGREES = {"fsdp": "data_parallel_shard_degree", "tp": "tensor_parallel_degree", "pp": "pipeline_parallel_degree"}
OURS: dict[str, dict[str, Any]] = {
    "ours": {},
    "ours-eager": {"compile.enable": False},
    "ours-float32": {"training.mixed_precision_param": "float32"},
    "ours-state": {"optimizer.state_dtype": "bfloat16"},
    "ours-transformers": {"model.name": "transformers", "model.args": {}, "model.tokenizer": "bytes"},
    **{side: {f"parallelism.{key}": 2} for side, key in DEGREES.items()},
}
OURS |= {f"{side}-exact": OURS[side] | {"training.exact": True} for side in ("ours", "fsdp")}
TWO_RANKS = {*DEGREES, "fsdp-exact"}
PEERS = ("eager", "compiled", "eager-float32", "compiled-float32")
EOS = 256  # Of the default tokenizer.
Report = dict[str, Any]


def our_config(shape: Shape, side: str, device: str, folder: str) -> JobConfig:
    """The defaults, for a run long enough that `compile.enable = "auto"` compiles."""
    training = {"steps": 10**6, "seq_len": shape.seq_len, "device": device}
    source = {"path": f"{folder}/tokens.npy", "eos_id": EOS}
    raw = {
        "job": {"dump_folder": f"{folder}/{side}"},
        "model": {"name": shape.model, "flavor": "tiny" if shape.model != "llama3" else None, "args": dict(shape.args)},
        "training": training | {"local_batch_size": shape.batch, "global_batch_size": shape.batch},
        "data": {"sources": [source], "document_masking": bool(shape.document_len)},
        "checkpoint": {"enable": False},
        "metrics": {"log_freq": 1},
    }
    for key, value in (OURS[side] | ({"model.flavor": folder} if side == "ours-transformers" else {})).items():
        set_key(raw, key, value)
    return config_from_dict(raw)


def write_inputs(shape: Shape, folder: str) -> int:
    """The tokens, and the peer's config.json. Returns the FLOPs of a token, without those that documents mask."""
    tokens = np.random.default_rng(0).integers(EOS + 1, shape.args["vocab_size"], size=10**6, dtype=np.int32)
    tokens[(length := shape.document_len or 10**5) - 1 :: length] = EOS
    np.save(f"{folder}/tokens.npy", tokens)
    spec: Any = get_train_spec(shape.model)
    args = engine.resolve_model_args(spec, our_config(shape, "ours", "cpu", folder), None)
    Path(folder, "config.json").write_text(json.dumps(spec.state_dict_adapter(args).hf_config()))
    return flops_per_token(engine.build_blueprint(spec, args), args, shape.document_len or shape.seq_len)


def best_dtype(device: torch.device) -> torch.dtype:
    return compute_dtype("auto", device, width=sys.maxsize)


def described(dtype: torch.dtype, compiled: object) -> str:
    return f"{str(dtype).removeprefix('torch.')}, {'compiled' if compiled else 'eager'}"


class Turns(Callback):
    """Waits for this side's turn before each step, and reports once everything between two steps is done."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.start, self.busy = device, time.perf_counter(), time.thread_time()

    def next(self, **figures: Any) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        report = {"seconds": time.perf_counter() - self.start, "busy": time.thread_time() - self.busy}
        print(json.dumps(report | {"bytes": peak_memory(self.device)[0], **figures}), flush=True)
        if not (line := sys.stdin.readline()):
            os._exit(0)
        self.start, self.busy = time.perf_counter(), time.thread_time()
        return float(line)

    def before_step(self, trainer: Trainer) -> None:
        self.next(how=described(trainer.parallel_dims.compute_dtype, trainer.config.compile.enable))


def run_peer(side: str, shape: Shape, turns: Turns, folder: str) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    device, compiled = turns.device, side.startswith("compiled")
    dtype = torch.float32 if side.endswith("float32") else best_dtype(device)
    config = AutoConfig.from_pretrained(folder, use_cache=False)
    model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device).train()
    if compiled:  # Layer by layer, as ours is, and the loss.
        model.loss_function = torch.compile(model.loss_function)
        for layer in model.model.layers:
            layer.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    positions = torch.arange(shape.seq_len, device=device)[None] % (shape.document_len or shape.seq_len)
    while True:
        turns.next(how=described(dtype, compiled))
        tokens = torch.randint(config.vocab_size, (shape.batch, shape.seq_len), device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = model(tokens, labels=tokens, **({"position_ids": positions} if shape.document_len else {})).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def run_limit(turns: Turns) -> None:
    """Each turn is as long as asked, and repeats one large product: the fastest of torch's and ours."""
    device, size = turns.device, 8192 if turns.device.type == "cuda" else 2048
    products = large_products(device, best_dtype(device), size)
    ours = kernels_for_steps(LEAST_WIDTH, compiled=False) if device.type == "cpu" else ExitStack

    def rate(kernels: Callable[[], Any], product: Callable[[], Any], seconds: float) -> float:
        count, began = 0, time.perf_counter()
        with kernels():
            while not count or time.perf_counter() - began < seconds:
                product()
                count += 1
                if device.type == "cuda":
                    torch.cuda.synchronize()
        return count * 2 * size**3 / (time.perf_counter() - began)

    ways = {"our product": partial(rate, ours, products["mm"])}
    ways |= {f"torch's {name}": partial(rate, ExitStack, product) for name, product in products.items()}
    turns.next()
    name = max((way(0.15), name) for _ in range(4) for name, way in ways.items())[1]
    seconds = turns.next()
    while True:
        seconds = turns.next(rate=ways[name](seconds), how=name)


def work(side: str, shape: Shape, device: str, folder: str) -> None:
    turns = Turns(torch.device(device))
    if side == "limit":
        run_limit(turns)
    elif side in PEERS:
        run_peer(side, shape, turns, folder)
    else:
        Trainer(our_config(shape, side, device, folder), [turns]).train()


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


def take_turn(workers: dict[str, list[Any]], folder: str, side: str, seconds: float | None = 0) -> Report:
    """With `seconds` None it only waits until the side is ready."""
    for rank in workers[side] if seconds is not None else ():
        print(seconds, file=rank.stdin, flush=True)
    reports = [next((json.loads(line) for line in rank.stdout if line.startswith("{")), {}) for rank in workers[side]]
    if not all(reports):
        raise SystemExit(f"{side} failed:\n{Path(folder, f'{side}.log').read_text()[-3000:]}")
    return {key: (statistics.mean if key == "busy" else max)(r[key] for r in reports) for key in reports[0]}


def measure(name: str, sides: list[str], device: str, rounds: int, other_rounds: int) -> None:
    """The first side's step has the limit just before and after it. The others follow, in the first `other_rounds`."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        flops = write_inputs(SHAPES[name], folder)
        workers = {side: start(side, name, device, folder, stack) for side in ["limit", *sides]}
        turn = partial(take_turn, workers, folder)
        for side in workers:
            turn(side, None)
        for side in workers:
            turn(side)
        results: list[dict[str, Report]] = []
        own, after = turn(sides[0]), None
        for index in range(rounds):
            before, own = after or turn("limit", own["seconds"]), turn(sides[0])
            after = turn("limit", own["seconds"])
            seconds = SHAPES[name].seq_len * SHAPES[name].batch * flops * 2 / (before["rate"] + after["rate"])
            others = {side: turn(side) for side in sides[1:] if index < other_rounds}
            results.append({"limit": {"seconds": seconds, "how": after["how"]}, sides[0]: own, **others})
            after = None if others else after
    print(f"\n{name}: {SHAPES[name]}\n{flops / 1e6:.0f} MFLOP a token; medians (least to most)")
    report(results, SHAPES[name].seq_len * SHAPES[name].batch)


def report(results: list[dict[str, Report]], tokens: int) -> None:
    def spread(values: Iterable[float], form: str) -> str:
        values = list(values)
        return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    for side in results[0] if results else ():
        first, rounds = list(results[0])[1], [each for each in results if side in each]
        last, speeds = rounds[-1][side], spread((tokens / each[side]["seconds"] for each in rounds), ",.0f")
        cells = [f"{side:<19}{last['how']:<20}{len(rounds)} rounds  {speeds + ' tokens/s':<36}"]
        if side == first:
            cells.append(f"{spread((r['limit']['seconds'] / r[side]['seconds'] for r in rounds), '.0%')} of the limit")
        elif side != "limit":
            cells.append(f"{spread((r[side]['seconds'] / r[first]['seconds'] for r in rounds), '.2f')} times as long")
        if side in TWO_RANKS:  # The rest of the time is gloo's copies, and waiting.
            cells.append(f"computing {spread((r[side]['busy'] / r[first]['seconds'] for r in rounds), '.2f')}")
        print("  ".join(cells), f" {last['bytes'] / 2**30:.2f} GiB" if "bytes" in last else "", flush=True)


class Profile(Callback):
    """Prints the operators that take the most of the third step. A compiled block's own time is its fused loops."""

    def before_step(self, trainer: Trainer) -> None:
        if trainer.step == 3:
            self.profiler = torch.profiler.profile()
            self.profiler.start()
            self.began = time.perf_counter()

    def after_step(self, trainer: Trainer, result: object) -> None:
        if trainer.step == 3:
            whole, times = time.perf_counter() - self.began, Counter[str]()
            self.profiler.stop()
            for event in self.profiler.key_averages():
                times[re.sub(r"## Call .*", "compiled loops", event.key)] += event.self_cpu_time_total
            print(f"{whole:.2f} s", *(f"{t / 1e6 / whole:6.1%} {key}" for key, t in times.most_common(20)), sep="\n")
            trainer.stop_reason = "profiled"


def profile(name: str, side: str, device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(SHAPES[name], folder)
        Trainer(our_config(SHAPES[name], side, device, folder), [Profile()]).train()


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
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=[name for name in SHAPES if name != "tiny"])
    parser.add_argument("--sides", nargs="+", choices=[*OURS, *PEERS], default=["ours", "eager", "compiled"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=9, help="of the first side; 0 only fills the compile caches")
    parser.add_argument("--other-rounds", type=int, default=5, help="in how many of them the other sides take part")
    parser.add_argument("--profile", action="store_true", help="say where the first side's step goes instead")
    parser.add_argument("--start-up", action="store_true", help="time the default config to its first step instead")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(options.work[0], SHAPES[options.shape[0]], options.device, options.work[1])
    if options.start_up:
        return start_up(options.rounds)
    print(device_name(torch.device(options.device)), *bfloat16_instructions(), f"torch {torch.__version__}", sep=", ")
    for name in options.shape:
        if options.profile:
            profile(name, options.sides[0], options.device)
        else:
            measure(name, options.sides, options.device, options.rounds, options.other_rounds)


if __name__ == "__main__":
    main()
