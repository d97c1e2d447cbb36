"""A config as a job of some size on some kind of device, drafted without its data, tokenizer or hardware."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from torchtitan_like import engine
from torchtitan_like.config import JobConfig
from torchtitan_like.engine.model_args import fields_of, find_flavor
from torchtitan_like.runtime.device import compute_dtype
from torchtitan_like.runtime.layouts import Layout, wanted_layout
from torchtitan_like.train_spec import TrainSpec


@dataclass
class Job:
    draft: engine.UnsplitModel
    world_size: int
    layout: Layout
    """The config's own, which may not suit `world_size`."""
    device_type: str
    dtype: torch.dtype

    @property
    def own_builders(self) -> list[str]:
        """The spec's own functions that bear on memory and that a plan cannot follow."""
        names = ["parallelize_fn", "pipelining_fn", "build_optimizers_fn"]
        return [name for name in names if getattr(self.draft.spec, name) not in (None, getattr(TrainSpec, name))]

    @property
    def title(self) -> str:
        config, size = self.draft.config, sum(parameter.numel() for parameter in self.draft.blueprint.parameters())
        shape = config.checkpoint.initial_load_path if config.checkpoint.initial_load_in_hf else config.model.flavor
        return f"{config.model.name} {shape} ({size:,} parameters)"


def draft_job(config: JobConfig, world_size: int, device_type: str = "cuda") -> Job:
    config = config.model_copy(deep=True)
    layout = wanted_layout(config.parallelism, world_size)
    config.training.settle(layout.dp_replicate * layout.dp_shard)
    spec = engine.find_spec(config)

    def tokenizer_if_needed(config: JobConfig) -> Any:
        args = fields_of(spec.model_args[find_flavor(spec, config)]) | config.model.args
        return None if args.get("vocab_size", 1) or not spec.build_tokenizer_fn else spec.build_tokenizer_fn(config)

    draft = engine.draft_model(
        config, replace(spec, build_tokenizer_fn=spec.build_tokenizer_fn and tokenizer_if_needed)
    )
    draft.config.training.settle(layout.dp_replicate * layout.dp_shard)
    engine.check_settings(spec, draft.blueprint, draft.config)
    setting = draft.config.training.mixed_precision_param
    on_gpu = "bfloat16" if setting == "auto" and device_type == "cuda" else setting
    return Job(draft, world_size, layout, device_type, compute_dtype(on_gpu, torch.device("cpu")))
