"""The default metrics processor: it hands each record to the console, the run's file and the dashboards."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from torchtitan_like.callback import TrainState
from torchtitan_like.config import JobConfig
from torchtitan_like.console import Dispensable, is_speaker, notice, printable
from torchtitan_like.errors import ConfigError, require_extra
from torchtitan_like.metrics.dashboards import TensorBoard, WeightsAndBiases
from torchtitan_like.metrics.display import Display
from torchtitan_like.metrics.records import FILE_NAME, Record, RecordFile
from torchtitan_like.redact import redact
from torchtitan_like.runtime.dims import ParallelDims


class Sink(Protocol):
    def write(self, record: Record) -> None: ...
    def write_text(self, step: int, name: str, text: str) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class MetricsLogger:
    """Until `open` it only prints, so a finished run, or one that is only evaluated, keeps its files as they are."""

    def __init__(self, job_config: JobConfig, parallel_dims: ParallelDims, model_args: Any = None) -> None:
        if job_config.metrics.enable_wandb:
            require_extra("wandb", "wandb", "metrics.enable_wandb")
        self.config, self.parallel_dims = job_config, parallel_dims
        self.display = Display(job_config.training.steps, colour=not job_config.metrics.disable_color_printing)
        self.sinks: list[Sink] = [self.display] if is_speaker() else []
        self._guards: dict[Sink, Dispensable] = {}

    def open(self, steps_done: int) -> None:
        """Continue the logs from a step, dropping what was written after it."""
        config, folder = self.config, Path(self.config.job.dump_folder)
        self.close()
        if is_speaker():
            self.sinks.append(self.display)
            self.display.show_bar(steps_done)
        if self.parallel_dims.rank == 0:
            dashboard = config, steps_done, self.parallel_dims.world_size
            self._add(f"Writing {folder / FILE_NAME}", lambda: RecordFile(folder, steps_done))
            if config.metrics.enable_tensorboard:
                self._add("Writing TensorBoard's events", lambda: TensorBoard(*dashboard))
            if config.metrics.enable_wandb:
                self._add("Logging to Weights & Biases", lambda: WeightsAndBiases(*dashboard))

    def should_log(self, step: int) -> bool:
        return step in (1, self.config.training.steps) or step % self.config.metrics.log_freq == 0

    def log(
        self,
        step: int,
        global_avg_loss: float,
        global_max_loss: float,
        grad_norm: float,
        extra_metrics: dict[str, Any] | None = None,
    ) -> None:
        record = {"step": step, "loss": global_avg_loss, "grad_norm": grad_norm, "max_rank_loss": global_max_loss}
        self._write(record, extra_metrics)

    def log_validation(self, loss: float, step: int, extra_metrics: dict[str, Any] | None = None) -> None:
        self._write({"step": step, "val_loss": loss}, extra_metrics)

    def log_figures(self, step: int, figures: dict[str, Any]) -> None:
        self._write({"step": step}, figures)

    def log_text(self, step: int, name: str, text: str) -> None:
        self._each(lambda sink: sink.write_text(step, name, redact(text)))

    def flush(self) -> None:
        """Make what is logged outlast a crash of the host."""
        self._each(lambda sink: sink.flush())

    def close(self) -> None:
        self._each(lambda sink: sink.close())
        self.sinks, self._guards = [], {}

    def _add(self, what: str, build: Callable[[], Sink]) -> None:
        guard = Dispensable(what)
        try:
            self.sinks.append(build())
        except ConfigError:  # Such as a log of a later release, which this one would spoil.
            raise
        except Exception as error:
            guard.report(error)
        else:
            self._guards[self.sinks[-1]] = guard

    def _each(self, action: Callable[[Sink], None]) -> None:
        for sink in self.sinks:
            with self._guards.setdefault(sink, Dispensable("Logging")):
                action(sink)

    def _write(self, record: Record, extra: Record | None) -> None:
        record |= {key: value for key, value in (extra or {}).items() if key not in record}
        plain = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in record.items()}
        self._each(lambda sink: sink.write(plain))


def build_metrics_processor(
    job_config: JobConfig, parallel_dims: ParallelDims, model_args: Any = None
) -> MetricsLogger:
    return MetricsLogger(job_config, parallel_dims, model_args)


def log_figures(trainer: TrainState, figures: dict[str, Any]) -> None:
    """Give figures a line of their own at this step. Rank 0's are kept; no collective is involved."""
    if hasattr(trainer.metrics, "log_figures"):
        trainer.metrics.log_figures(trainer.step, figures)
    else:
        notice("  ".join([f"step {trainer.step}", *(f"{key} {value}" for key, value in figures.items())]))


def log_text(trainer: TrainState, name: str, text: str) -> None:
    """Show text, such as a sample, on the console and the dashboards. Rank 0's is kept; no collective is involved."""
    if hasattr(trainer.metrics, "log_text"):
        trainer.metrics.log_text(trainer.step, name, text)
    else:
        notice(f"step {trainer.step}  {name}:\n{printable(text)}")
