"""What `training.mixed_precision_param = "auto"` comes to."""

import torch
from torch import nn

from torchtitan_like.checkpoint.manifest import Run
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.model.flops import width_of
from torchtitan_like.runtime.device import DeviceKind, compute_dtype


def with_precision_decided(config: JobConfig, blueprint: nn.Module, kind: DeviceKind, resumed: Run | None) -> JobConfig:
    """By the device and the unsplit model, so the layout has no say. A run that resumes keeps what it had."""
    if config.training.mixed_precision_param != "auto":
        return config
    config, device = config.model_copy(deep=True), torch.device(kind.name)
    dtype = best = compute_dtype("auto", device, width_of(blueprint))
    if resumed:
        setting = resumed.precision or resumed.setting("training", "mixed_precision_param")
        dtype = compute_dtype(setting if setting in ("float32", "bfloat16") else "auto", device)
    config.training.mixed_precision_param = name = "bfloat16" if dtype == torch.bfloat16 else "float32"
    if dtype != best:
        other = str(best).removeprefix("torch.")
        notice(f"Keeping the run's {name}. A new run here would take --training.mixed_precision_param {other}.")
    return config
