"""Every valid layout of a job, each with its fastest setting that fits."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import psutil

from torchtitan_like.config import JobConfig
from torchtitan_like.engine import build_blueprint
from torchtitan_like.errors import ConfigError
from torchtitan_like.metrics.gpus import GPU, gpu_named
from torchtitan_like.parallel.pipeline_rules import count_stages, least_microbatches, plan_microbatches
from torchtitan_like.parallel.rules import microbatch_rows, uses_fsdp
from torchtitan_like.plugins.float8 import Float8
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.layouts import KEYS, Layout, all_layouts, divisors
from torchtitan_like.tools.plan.job import plan_job
from torchtitan_like.tools.plan.memory import Memory, peak_memory
from torchtitan_like.tools.plan.speed import Clock, Efficiency, Speed
from torchtitan_like.tools.plan.split import ModelCosts, Setting, Split
from torchtitan_like.tools.plan.teachers import TeacherCosts

USABLE = 0.9
"""The share of a GPU's memory for tensors. The rest is for its context, NCCL and the allocator's gaps."""
MAX_GPUS = 2**17
MAX_PIPELINE = 16
_RECOMPUTE, _SCHEDULE = "activation_checkpoint.mode", "parallelism.pipeline_parallel_schedule"
_BATCH, _OFFLOAD = "training.local_batch_size", "activation_checkpoint.offload"


@dataclass
class Candidate:
    layout: Layout
    overrides: dict[str, Any]
    setting: Setting
    memory: Memory
    fullest_stage: int
    fits: bool
    speed: Speed
    tokens_per_second: float
    days: float


def hardware_named(name: str, count: int) -> GPU:
    """`cpu` stands for processes of this host, with figures that are only of the right order."""
    if name.lower() != "cpu":
        return gpu_named(name)
    memory = psutil.virtual_memory().total / 2**30 / count
    return GPU(
        memory_gib=memory, bf16_tflops=0.1, memory_gb_per_s=10, link_gb_per_s=1, network_gb_per_s=1, gpus_per_host=count
    )


class Planner:
    """The keys in `pinned` keep the config's values; the layout, recomputation and microbatch are otherwise free."""

    def __init__(self, config: JobConfig, gpus: int, gpu: str | GPU, pinned: Collection[str] = ()) -> None:
        if gpus > MAX_GPUS:
            raise ConfigError(f"{gpus} GPUs are more than {MAX_GPUS}, the limit for a plan")
        self.gpu = hardware_named(gpu, gpus) if isinstance(gpu, str) else gpu
        self.pinned, self.efficiency = set(pinned), Efficiency()
        self.sets_batch = config.training.global_batch_size is None
        config = config.model_copy(deep=True)
        table = config.plugins.pop("float8", False)  # Compiled, its casts are fused; traced, they would be tensors.
        self._float8 = None if table is False else Float8({"float8": table})
        self.float8 = self._float8 is not None and not self._float8.settings.emulate
        if self.float8 and not self.gpu.float8_tflops:
            raise ConfigError("plugins.float8 is on, but this --gpu has no float8_tflops; add --plugins.float8 false")
        self.job = plan_job(config, gpus, "cpu" if str(gpu).lower() == "cpu" else "cuda")
        self.config, self.costs = self.job.run.config, ModelCosts(self.job)
        self.teachers = [TeacherCosts(teacher, self.job) for teacher in self.job.run.teachers.values()]
        self._trial = self.config.model_copy(deep=True)
        run = self.job.run
        self.rules = replace(run.rules, config=self._trial, own_parallelize=False, own_pipeline=False)
        # float8 acts before LoRA replaces the linears.
        self._in_float8 = self._float8.choose(build_blueprint(run.spec, run.model_args)) if self._float8 else {}
        self._allows = cache(self._allows_uncached)

    def rank(self) -> list[Candidate]:
        """Those that fit come first, fastest first; then the others, smallest first."""
        entries = [entry for layout in self._layouts() if (entry := self.best(layout))]
        if not entries:
            problem = self._problem(self.job.layout) or "its batch is too small for the pipeline"
            raise ConfigError(f"no layout suits {self.job.world_size} GPUs and the given settings: {problem}")
        return sorted(entries, key=lambda e: (not e.fits, -e.tokens_per_second if e.fits else e.memory.total))

    def as_configured(self) -> Candidate | None:
        """The config's own layout and settings, if the default splitting can do them."""
        return None if self._problem(self.job.layout) else self.best(self.job.layout, {_RECOMPUTE, _SCHEDULE, _BATCH})

    def best(self, layout: Layout, pinned: Collection[str] = ()) -> Candidate | None:
        choices = dict(self._settings(layout, {*pinned, *self.pinned}))
        if not choices:
            return None
        split = Split(self.costs, layout)
        clock = Clock(split, self.gpu, self.float8, self.efficiency)
        limit = USABLE * self.gpu.memory_gib * 2**30
        # Memory rises with the rows, and falls with recomputation, so the last setting of each schedule is its leanest.
        leanest = {setting.schedule: setting for setting in choices}.values()
        memories = {setting: self._memory(split, setting) for setting in leanest}
        chosen = min(memories, key=lambda setting: memories[setting][0].total)
        if memories[chosen][0].total <= limit:
            for chosen in sorted(choices, key=lambda setting: self._speed(clock, setting).step_seconds):
                memories[chosen] = memories.get(chosen) or self._memory(split, chosen)
                if memories[chosen][0].total <= limit:
                    break
        (memory, stage), speed, training = memories[chosen], self._speed(clock, chosen), self.config.training
        rate = training.batch_size_at(1) * training.seq_len / speed.step_seconds
        days = training.samples_after(training.steps) * training.seq_len / rate / 86_400
        batch = {"training.global_batch_size": training.global_batch_size} if self.sets_batch else {}
        overrides = layout.overrides() | choices[chosen] | batch
        return Candidate(layout, overrides, chosen, memory, stage, memory.total <= limit, speed, rate, days)

    def _memory(self, split: Split, setting: Setting) -> tuple[Memory, int]:
        memory, stage = peak_memory(split, setting)
        for teacher in self.teachers:
            memory = teacher.memory(split, setting, memory)
        return memory, stage

    def _speed(self, clock: Clock, setting: Setting) -> Speed:
        speed = clock.step(setting)
        for teacher in self.teachers:
            speed = teacher.speed(clock, setting, speed)
        return speed

    def _problem(self, layout: Layout) -> str | None:
        return replace(self.rules, config=self.config).problem(layout, self.job.world_size)

    def _layouts(self) -> Iterator[Layout]:
        own, seq_len = self.job.layout, self.config.training.seq_len
        fixed = {axis for axis, key in KEYS.items() if f"parallelism.{key}" in self.pinned}
        fixed -= {"dp_shard"} if self.config.parallelism.data_parallel_shard_degree == -1 else set()
        most = {"tp": self.gpu.gpus_per_host, "cp": max(8, seq_len // 4096), "pp": MAX_PIPELINE}
        for layout in all_layouts(self.job.world_size, experts=bool(self.costs.experts)):
            if any(getattr(layout, axis) != getattr(own, axis) for axis in fixed):
                continue
            if any(getattr(own, axis) != getattr(layout, axis) > limit for axis, limit in most.items()):
                continue
            data = Layout(dp_shard=min(2, layout.dp_replicate * layout.dp_shard))
            parts = data, Layout(tp=layout.tp, cp=layout.cp), Layout(dp_shard=layout.ep, ep=layout.ep)
            if all(map(self._allows, parts)):
                yield layout

    def _allows_uncached(self, layout: Layout, schedule: str = "") -> bool:
        """It is asked about one or two axes at a time, which makes few questions to cache.

        The rules read the schedule from `_trial`; as an argument, it keeps the cached answers apart.
        """
        if self._float8:
            try:
                self._float8.check_shards(self.rules.model, self._in_float8, layout.tp)
            except ConfigError:
                return False
        return self.rules.problem(layout) is None

    def _settings(self, layout: Layout, pinned: set[str]) -> Iterator[tuple[Setting, dict[str, Any]]]:
        """Yields each setting that the layout allows, with the overrides that select it."""
        config, trial, pp = self.config, self._trial, layout.pp
        data_ranks, local = layout.dp_replicate * layout.dp_shard, config.training.local_batch_size
        share = -(-config.training.batch_size_at(1) // data_ranks)
        sizes = [local] if _BATCH in pinned else [n for n in divisors(share) if n <= max(local, 8)][::-1]
        modes = self._modes(pinned)
        own = config.parallelism.pipeline_parallel_schedule
        schedules = [own] if _SCHEDULE in pinned or pp == 1 else ["1F1B", "Interleaved1F1B"]
        for schedule in schedules:
            trial.parallelism.pipeline_parallel_schedule = schedule  # type: ignore[assignment]
            trial.training.local_batch_size = local
            if pp > 1 and not self._allows(Layout(pp=pp), schedule):
                continue
            layers = self.costs.layers(trial, pp, count_stages(trial.parallelism, pp) if pp > 1 else 1)
            for size in sizes:
                trial.training.local_batch_size = size
                rows, number = (
                    plan_microbatches(trial, data_ranks, pp) if pp > 1 else self._accumulate(layout, share, size)
                )
                if number < least_microbatches(schedule, pp) or rows > size:
                    continue
                for mode in modes:
                    every = config.activation_checkpoint.selective_ac_option
                    overrides = {_RECOMPUTE: mode, _BATCH: size} | ({_SCHEDULE: schedule} if pp > 1 else {})
                    if mode == "offload":
                        overrides |= {_RECOMPUTE: "full", _OFFLOAD: True}
                    elif config.activation_checkpoint.offload:
                        overrides[_OFFLOAD] = False
                    yield Setting(rows, number, mode, every, schedule, layers), overrides

    def _modes(self, pinned: set[str]) -> list[str]:
        """Returns the modes of recomputation, from the one that keeps the most to the one that keeps the least."""
        own, may_offload = self.config.activation_checkpoint, self.costs.kind.is_accelerator
        if own.offload and may_offload and pinned & {_RECOMPUTE, _OFFLOAD}:
            return ["offload"]
        if _RECOMPUTE in pinned:
            return [own.mode]
        modes = ["none", "selective", "full"]
        return [*modes, "offload"] if may_offload and _OFFLOAD not in pinned else modes

    def _accumulate(self, layout: Layout, share: int, rows: int) -> tuple[int, int]:
        """The size and number of microbatches, as `Runner` cuts them."""
        if not uses_fsdp(ParallelDims(*layout), self.config):
            rows = microbatch_rows(rows, self.config.training.seq_len, self.costs.kind, sparsity=self.costs.sparsity)
        return min(rows, share), -(-share // rows)
