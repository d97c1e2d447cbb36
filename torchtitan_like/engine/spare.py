"""A spare is a process that waits to replace a rank after a restart. Meanwhile it does the slow parts of a start."""

import torch

from torchtitan_like.capabilities import can
from torchtitan_like.data import build_dataloader, open_validation_sets
from torchtitan_like.engine.resolved import ResolvedRun
from torchtitan_like.runtime import spare


def warm_up(run: ResolvedRun) -> None:
    """In a spare, prepare the data and load the compiler, which need no other rank. Otherwise do nothing."""
    if not spare.is_spare():
        return
    config = run.config
    if can(run.spec.build_dataloader_fn, "reads_sources"):
        build_dataloader(dp_world_size=1, dp_rank=0, tokenizer=run.tokenizer, job_config=config)
    if config.validation.enable and can(run.spec.build_validator_fn, "reads_sources"):
        open_validation_sets(config, run.tokenizer)
    if config.compile.enable:
        _load_compiler()


def _load_compiler() -> None:
    """Compile once, since the first use imports the compiler, hashes its source, and tries out the C++ compiler."""
    torch.compile(lambda x: x.sin().sum(), dynamic=False)(torch.ones(64, device="cpu", requires_grad=True)).backward()
