"""Refusing a launch that can be seen to fail, before any rank starts. A lone process is checked too."""

import os
from collections.abc import Mapping
from dataclasses import replace

import torch

from torchtitan_like.config import JobConfig
from torchtitan_like.errors import ConfigError
from torchtitan_like.launch.settings import Launch, parse_count
from torchtitan_like.runtime.cores import total_memory
from torchtitan_like.runtime.device import device_type
from torchtitan_like.runtime.layouts import resolve_layout

_LEAST_BYTES_PER_RANK = 200 * 2**20  # An interpreter with torch imported.


def complete_launch(launch: Launch, config: JobConfig | None) -> Launch:
    """Fill in the number of ranks, and refuse what can be seen to fail before any of them starts."""
    gpus = torch.cuda.device_count() if device_type(config.training.device if config else "auto") == "cuda" else 0
    nproc = launch.nproc or gpus or 1
    most = gpus or total_memory() // _LEAST_BYTES_PER_RANK
    if nproc > most:
        capacity = f"has {gpus} GPUs" if gpus else f"has memory for {most} at most"
        raise ConfigError(
            f"{nproc} processes are too many: this host {capacity}. Lower NGPU or --nproc; or, to rehearse a larger "
            "job, set COMM_MODE=fake_backend for run_train.sh"
        )
    is_rank = all(name in os.environ for name in ("WORLD_SIZE", "RANK", "MASTER_ADDR"))  # Of another launcher.
    if is_rank and replace(launch, nproc=nproc) == Launch():
        return Launch()
    _check_world_size(os.environ, launch, nproc)
    _check_log_rank(os.environ.get("LOG_RANK", ""), nproc * launch.hosts[0])
    if config:
        _check_layouts(config, launch.hosts, nproc)
    return replace(launch, nproc=nproc)


def _check_layouts(config: JobConfig, host_counts: range, nproc: int) -> None:
    for hosts in host_counts:
        try:
            resolve_layout(config.parallelism, nproc * hosts)
        except ConfigError as error:
            if len(host_counts) == 1:
                raise
            raise ConfigError(f"NNODES allows a job of {hosts} hosts, but in that job {error}") from None


def _check_world_size(environment: Mapping[str, str], launch: Launch, nproc: int) -> None:
    """Refuse a WORLD_SIZE that would be ignored. Kubeflow's PyTorchJob counts either ranks or hosts in it."""
    size = parse_count("WORLD_SIZE", environment.get("WORLD_SIZE", "").strip() or "1")
    if launch.rendezvous:
        agrees = any(size in (hosts, hosts * nproc) for hosts in launch.hosts)
    else:
        agrees = size == nproc and "RANK" not in environment
    if size > 1 and not agrees:
        raise ConfigError(
            f"WORLD_SIZE={size} would be ignored, since this launcher starts its own job of {nproc * launch.hosts[-1]} "
            "ranks. For several hosts, set NNODES and RDZV_ENDPOINT instead; or start each rank yourself, with "
            "`python -m torchtitan_like.train`"
        )


def _check_log_rank(text: str, world_size: int) -> None:
    if text:
        ranks = [parse_count("LOG_RANK", part, least=0) for part in text.replace(" ", "").rstrip(",").split(",")]
        if min(ranks) >= world_size:
            raise ConfigError(f"LOG_RANK={text} would print nothing: the job's last rank is {world_size - 1}")
