"""An estimate of a step's time: arithmetic, memory traffic, communication and the pipeline's bubble."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchtitan_like.metrics.gpus import GPU
from torchtitan_like.parallel.pipeline_rules import defers_weight_gradients
from torchtitan_like.tools.plan.memory import FLOAT32
from torchtitan_like.tools.plan.split import Setting, Split, Stretch
from torchtitan_like.tools.plan.trace import HEAD


@dataclass(frozen=True)
class Efficiency:
    """Shares of the makers' figures. scripts/compare_speed.py fits the first four; the rest are rules of thumb."""

    matmul: float = 0.41
    attention: float = 0.22
    float8: float = 0.32
    compiled_traffic: float = 0.29
    """The share of eager mode's memory traffic that is left after compiling."""
    memory: float = 0.8
    network: float = 0.7
    half_rate_tokens: int = 256
    """A matrix product over so few tokens runs at half its rate."""
    launch_seconds: float = 1e-5
    hop_seconds: float = 3e-6
    host_gb_per_s: float = 25
    exposed: float = 0.1
    """The share of overlapped communication that still slows the computation."""
    split_attention: float = 0.75
    """The share of attention's rate that is left on the chunks of context parallel, which take other kernels."""


class Speed(NamedTuple):
    step_seconds: float
    sent_bytes: float
    """By the slowest rank in a step."""
    waiting: float
    """The share of the step that goes to communication which no computation hides."""
    bubble: float


class _Time(NamedTuple):
    busy: float = 0
    waiting: float = 0
    sent: float = 0


class Clock:
    """Times for one layout on one kind of GPU."""

    def __init__(self, split: Split, gpu: GPU, float8: bool, efficiency: Efficiency) -> None:
        self.split, self.gpu, self.efficiency, dims = split, gpu, efficiency, split.dims
        self.compiled = split.config.compile.enable is not False
        # Without tensor cores, float32 gets about a fifteenth of their rate.
        peak = (
            gpu.bf16_tflops * 1e12 / (15 if (split.job.dtype, split.job.device_type) == (torch.float32, "cuda") else 1)
        )
        self.plain_rate, self.attention_rate = peak * efficiency.matmul, peak * efficiency.attention
        self.attention_rate *= efficiency.split_attention if dims.cp > 1 else 1
        self.block_rate = (gpu.float8_tflops or 0) * 1e12 * efficiency.float8 if float8 else self.plain_rate
        self.spans = {axis: dims.span(axis) for axis in ("tp", "cp", "ep", "pp", "fsdp", "efsdp", "dp_replicate")}

    def step(self, setting: Setting) -> Speed:
        slowest = max(
            (self._rank(setting, stages) for stages in self.split.ranks(setting).values()), key=lambda t: t[0] + t[1]
        )
        pp, stages = self.split.dims.pp, len(setting.layers)
        fills = defers_weight_gradients(setting.schedule, self.compiled, setting.recompute)
        idle = (pp - 1) * pp / stages / setting.microbatches / (3 if fills else 1)
        seconds = (slowest.busy + slowest.waiting) * (1 + idle)
        return Speed(seconds, slowest.sent, slowest.waiting / seconds, idle / (1 + idle))

    def _rank(self, setting: Setting, stages: list[list[Stretch]]) -> _Time:
        split, dims, number, rates = self.split, self.split.dims, setting.microbatches, self.efficiency
        times = [
            [value * run.repeats * number for value in self._segment(run, setting.rows)] for s in stages for run in s
        ]
        busy, waiting, sent = map(math.fsum, zip(*times, strict=True))
        weights, groups = split.weights(stages), sum(run.repeats for stage in stages for run in stage)

        # A pipeline gathers and reduces once a step, with little to hide it behind; otherwise each microbatch does.
        rounds, width = 1 if dims.pp > 1 else number, split.job.dtype.itemsize * (1 + split.reshards)
        each = rounds * (width + FLOAT32 * weights.trained / weights.whole)
        messages = [
            ("fsdp", each * (weights.whole - weights.experts) * (1 - 1 / dims.size("fsdp")), 3 * groups * rounds),
            ("efsdp", each * weights.experts * (1 - 1 / dims.size("efsdp")), 3 * groups * rounds),
            ("dp_replicate", 2 * FLOAT32 * weights.trained_shard * (1 - 1 / dims.dp_replicate), 2 * groups),
        ]
        hidden = sum(self._transfer(*message) for message in messages)
        cover = busy / (number if dims.pp > 1 else 1)
        waiting += max(0, hidden - cover) + rates.exposed * min(hidden, cover)
        passed = 2 * len(stages) * number * setting.rows * split.hidden * (dims.pp > 1)
        waiting += self._transfer("pp", passed, 0)

        state = FLOAT32 * (4 * weights.trained_shard + 2 * weights.optimizer)
        if split.config.training.enable_cpu_offload:
            busy += (state + 3 * rounds * FLOAT32 * weights.shard) / (rates.host_gb_per_s * 1e9)
        else:
            busy += state / (self.gpu.memory_gb_per_s * 1e9 * rates.memory)
        return _Time(busy, waiting, sent + passed + sum(size for _, size, _ in messages))

    def _segment(self, run: Stretch, rows: int) -> _Time:
        """One microbatch through one segment, forward and backward."""
        segment, dims, rates = run.segment, self.split.dims, self.efficiency
        forward, backward, tokens = segment.forward.counts, segment.backward.counts, rows * self.split.tokens_per_row
        again, all_again = run.recompute != "none", run.recompute in ("full", "offload")
        passes = 2 + segment.weights.trained / max(1, segment.weights.whole) + all_again
        rate = self.plain_rate if segment.name == HEAD else self.block_rate
        each = (
            segment.linear_flops - segment.expert_flops
        ) / rate + segment.expert_flops / self.plain_rate  # No float8 there.
        seconds = (tokens + rates.half_rate_tokens) * each * passes / 3 / dims.tp
        seconds += tokens * segment.attention_flops * (1 + all_again / 3) / self.attention_rate / dims.tp
        traffic = rows * (forward["traffic"] * (1 + again) + backward["traffic"])
        fused = rates.compiled_traffic if self.compiled else 1
        seconds += traffic * fused / (self.gpu.memory_gb_per_s * 1e9 * rates.memory)
        launches = (segment.forward.operators * (1 + again) + segment.backward.operators) * fused * rates.launch_seconds

        sent = {axis: rows * (forward[axis] * (1 + again) + backward[axis]) for axis in ("tp", "cp")}
        sent["ep"] = rows * self.split.hidden * segment.routed * (4 + 2 * all_again) * (1 - 1 / dims.ep)
        waiting = sum(self._transfer(axis, size, 4 + 2 * again) for axis, size in sent.items())
        if run.recompute == "offload":
            copies = 2 * rows * self.split.hidden / (rates.host_gb_per_s * 1e9)
            seconds = max(seconds, copies) + rates.exposed * min(seconds, copies)
        return _Time(max(seconds, launches), waiting, sum(sent.values()))

    def _transfer(self, axis: str, size: float, collectives: float) -> float:
        if not size:
            return 0
        (ranks, stride), gpu = self.spans[axis], self.gpu
        rate = gpu.link_gb_per_s
        if ranks * stride > gpu.gpus_per_host:
            # A ring leaves each host once, over the ports of all its members there; other patterns use their own.
            together = max(1, gpu.gpus_per_host // stride)
            rate = min(rate, gpu.network_gb_per_s * (1 if axis in ("ep", "pp") else together))
        return size / (rate * 1e9 * self.efficiency.network) + collectives * ranks * self.efficiency.hop_seconds
