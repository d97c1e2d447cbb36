"""Console, JSON Lines, TensorBoard and Weights & Biases logs; FLOPs, memory, time and the profiler."""

from torchtitan_like.callback import Callback
from torchtitan_like.config import JobConfig
from torchtitan_like.metrics.peak import matmul_rate
from torchtitan_like.metrics.processor import MetricsLogger, build_metrics_processor, log_figures, log_text
from torchtitan_like.metrics.records import read_records
from torchtitan_like.metrics.reporter import Reporter
from torchtitan_like.model.flops import flops_per_token
from torchtitan_like.runtime.stopwatch import Stopwatch

__all__ = [
    "MetricsLogger",
    "Stopwatch",
    "build_metrics_callbacks",
    "build_metrics_processor",
    "flops_per_token",
    "log_figures",
    "log_text",
    "matmul_rate",
    "read_records",
]


def build_metrics_callbacks(config: JobConfig) -> list[Callback]:
    if not (config.profiling.enable_profiling or config.profiling.enable_memory_snapshot):
        return [Reporter()]
    from torchtitan_like.metrics.profiler import Profiler

    return [Reporter(), Profiler(config.profiling)]
