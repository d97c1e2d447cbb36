"""Runs that are too large for their machine: refused where that is certain, and otherwise ended with a clear error."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from rich.filesize import decimal

from torchtitan_like.engine.unsplit import UnsplitModel
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.parallel.rules import largest_batch
from torchtitan_like.runtime.cores import total_memory
from torchtitan_like.runtime.device import DeviceKind
from torchtitan_like.runtime.layouts import Layout


def check_host_memory(run: UnsplitModel, layout: Layout, kind: DeviceKind) -> None:
    """Refuse a run whose weights, gradients or batch cannot fit this host, whatever its optimizer."""
    training = run.config.training
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    available = total_memory(with_swap=True)
    if not kind.is_accelerator or training.enable_cpu_offload:
        parameters = list(run.blueprint.parameters())
        whole = sum(parameter.nbytes * (1 + parameter.requires_grad) for parameter in parameters)
        if (needed := whole * layout.dp_replicate * ranks // layout.world_size) > available:
            raise ConfigError(
                f"the model has {sum(p.numel() for p in parameters):,} parameters, whose weights and gradients need "
                f"{decimal(needed)} on this host, which has {decimal(available)}; shrink model.args, or see `plan`"
            )
    samples = largest_batch(run.config)
    if (needed := 16 * samples * training.seq_len * ranks // (layout.dp_replicate * layout.dp_shard)) > available:
        raise ConfigError(
            f"training.global_batch_size = {samples:,} counts samples of {training.seq_len:,} tokens, and one batch "
            f"would take {decimal(needed)} on this host, which has {decimal(available)}; lower it"
        )


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        raise RunError(
            "out of memory; lower training.local_batch_size, set activation_checkpoint.mode, or see `plan` for a "
            f"layout that fits. {' '.join(str(error).split())}"
        ) from error
