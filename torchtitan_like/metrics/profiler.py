"""`[profiling]`: a trace and a memory snapshot of each rank, every `profile_freq` steps."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.config.metrics import Profiling
from torchtitan_like.console import Dispensable, notice
from torchtitan_like.metrics.memory import snapshot
from torchtitan_like.runtime import torch_private
from torchtitan_like.runtime.device import kind_of


class Profiler(Callback):
    """Windows end at the multiples of `profile_freq`, so a resumed run traces the same steps."""

    def __init__(self, config: Profiling) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or its `USDT` lines break up the progress bar.
        self.config = config
        self._profile: Any = None
        self._tracing = False
        self._recording_gpu = False
        self._guard = Dispensable("Profiling")

    def on_train_start(self, trainer: TrainState) -> None:
        every, steps = self.config.profile_freq, trainer.config.training.steps
        if trainer.step < steps and trainer.step // every == steps // every:
            notice(f"Nothing will be profiled: no step that is left is a multiple of profiling.profile_freq = {every}.")
        if self.config.enable_memory_snapshot and kind_of(trainer.device).is_accelerator:
            torch_private.record_gpu_allocations(True)
            self._recording_gpu = True

    def before_step(self, trainer: TrainState) -> None:
        with self._guard:
            self._start(trainer)

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        if trainer.step % self.config.profile_freq == 0:
            with self._guard:
                self._write(trainer)

    def _start(self, trainer: TrainState) -> None:
        config = self.config
        steps_to_end = -trainer.step % config.profile_freq
        if self._profile is None and steps_to_end < config.profiler_active + config.profiler_warmup:
            activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (kind_of(trainer.device).is_accelerator)
            self._profile = profile(
                activities=activities, record_shapes=True, profile_memory=config.enable_memory_snapshot, acc_events=True
            )
            self._profile.prepare_trace()
        if not self._tracing and steps_to_end < config.profiler_active:
            self._profile.start_trace()
            self._tracing = True

    def _write(self, trainer: TrainState) -> None:
        config, finished = self.config, self._stop()
        with tempfile.TemporaryDirectory() as scratch:
            trace = Path(scratch) / "trace.json"
            if config.enable_profiling:
                trace = _path(trainer, config.save_traces_folder, "trace.json")
            finished.export_chrome_trace(str(trace))
            if config.enable_memory_snapshot:
                path = _path(trainer, config.save_memory_snapshot_folder, "memory_snapshot.json")
                path.write_text(json.dumps(snapshot(trainer, json.loads(trace.read_bytes())["traceEvents"]), indent=2))
                if self._recording_gpu:
                    torch_private.dump_gpu_allocations(str(path.with_suffix(".pickle")))

    def close(self) -> None:
        if self._profile is not None:
            with self._guard:
                self._stop()
        if self._recording_gpu:
            torch_private.record_gpu_allocations(False)
            self._recording_gpu = False

    def _stop(self) -> profile:
        finished, self._profile = self._profile, None
        if not self._tracing:  # torch can end a warmup only through a trace.
            finished.start_trace()
        finished.stop_trace()
        self._tracing = False
        return finished


def _path(trainer: TrainState, folder: str, name: str) -> Path:
    parent = Path(trainer.config.job.dump_folder) / folder / f"iteration_{trainer.step}"
    parent.mkdir(parents=True, exist_ok=True)
    notice(f"Writing each rank's {name} to {parent}")
    return parent / f"rank{trainer.parallel_dims.rank}_{name}"
