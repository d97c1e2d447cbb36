"""A config as a job of some size on some kind of device, resolved without its data, tokenizer or hardware."""

from dataclasses import dataclass, replace

import torch

from torchtitan_like import engine
from torchtitan_like.capabilities import Capability, can
from torchtitan_like.config import JobConfig
from torchtitan_like.config.training import SeqLenChange
from torchtitan_like.console import notice
from torchtitan_like.runtime.device import kind_of
from torchtitan_like.runtime.layouts import Layout


@dataclass
class PlannedJob:
    run: engine.ResolvedRun
    world_size: int
    layout: Layout
    """The config's own, which may not suit `world_size`."""
    device_type: str
    dtype: torch.dtype

    @property
    def own_builders(self) -> list[str]:
        """The spec's own functions that bear on memory and that a plan cannot follow."""
        followed: dict[str, Capability] = {
            "parallelize_fn": "follows_sharding",
            "pipelining_fn": "takes_microbatches",
            "build_optimizers_fn": "follows_optimizer_config",
        }
        builders = {name: getattr(self.run.spec, name) for name in followed}
        return [name for name, builder in builders.items() if builder and not can(builder, followed[name])]

    @property
    def title(self) -> str:
        config, size = self.run.config, sum(parameter.numel() for parameter in self.run.blueprint.parameters())
        shape = config.checkpoint.initial_load_path if config.checkpoint.initial_load_in_hf else config.model.flavor
        return f"{config.model.name} {shape} ({size:,} parameters)"


def plan_job(config: JobConfig, world_size: int, device_type: str = "cuda") -> PlannedJob:
    run = engine.resolve(config, world_size, planned=kind_of(device_type))
    if len((training := run.config.training).lengths) > 1:
        notice(f"This is for the longest sequences of training.seq_len_schedule, {training.lengths[-1]:,} tokens.")
        late = [SeqLenChange(step=2**62 + n, seq_len=each) for n, each in enumerate(training.lengths)]  # For the rules.
        training = training.model_copy(update={"seq_len": training.lengths[-1], "seq_len_schedule": late})
        run = replace(run, config=run.config.model_copy(update={"training": training}))
    return PlannedJob(run, world_size, run.layout, device_type, run.dtype)
