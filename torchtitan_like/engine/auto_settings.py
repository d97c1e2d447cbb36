"""Settings that a config may leave to the model and the device: the run's length, its precision, and compiling.

Each `decide_` function writes its decision into the config that it is given, while the run is being resolved.
"""

import os
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from torchtitan_like.checkpoint import stored_run_of
from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.checkpoint.migrate import precision_of
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.metrics.reporter import Reporter
from torchtitan_like.model.flops import count_parameters, flops_per_token, has_frozen_weights, needed_flops, width_of
from torchtitan_like.model.info import image_encoder_of
from torchtitan_like.runtime import world
from torchtitan_like.runtime.cache import cache_root
from torchtitan_like.runtime.device import DeviceKind, compute_dtype, kind_of, missing_for_compile


def length_needs_model(config: JobConfig) -> bool:
    return bool(config.training.flops or config.training.tokens_per_parameter)


def decide_length(config: JobConfig, blueprint: nn.Module, model_args: Any) -> None:
    """Turn `training.flops` or `tokens_per_parameter` into `training.steps`. A branch's inherited steps count too."""
    training = config.training
    done = stored_run_of(config).resumed or SavedState(step=0)
    if training.flops and image_encoder_of(blueprint):
        raise ConfigError("training.flops cannot know how many images will come; set training.tokens or steps instead")
    if training.flops:
        per_token = cache(partial(needed_flops, blueprint, model_args))
        if per_token(training.seq_len) <= 0:
            raise ConfigError("training.flops: this model counts no FLOPs; give it flops_per_token, or set steps")
        spent = done.callbacks.get(Reporter.name, {}).get("flops", done.tokens * per_token(training.seq_len))
        if stored_run_of(config).record.migrated and has_frozen_weights(blueprint):
            # The release that began this run counted frozen weights as trained, and the run keeps that length.
            per_token = cache(partial(flops_per_token, blueprint, model_args))
            unscheduled = done.tokens - training.cost_after(done.step)
            spent = training.cost_after(done.step, per_token) + unscheduled * per_token(training.seq_len)
        training.steps = training.steps_for(training.flops, (done.step, spent), per_token)
    elif training.tokens_per_parameter:
        tokens = training.tokens_per_parameter * count_parameters(blueprint)[0]
        training.steps = training.steps_for(tokens, (done.step, done.tokens))
    training.flops = training.tokens_per_parameter = None


def decide_precision(config: JobConfig, blueprint: nn.Module, kind: DeviceKind, resumed: SavedState | None) -> None:
    """Decide `auto` by the device and the whole model's width, whatever the layout. A resume keeps its precision."""
    if config.training.mixed_precision_param != "auto":
        return
    device = torch.device(kind.name)
    dtype = best = compute_dtype("auto", device, width_of(blueprint))
    if resumed:
        dtype = compute_dtype(precision_of(resumed), device)
    config.training.mixed_precision_param = name = "bfloat16" if dtype == torch.bfloat16 else "float32"
    if dtype != best:
        other = str(best).removeprefix("torch.")
        notice(f"Keeping the run's {name}. A new run here would take --training.mixed_precision_param {other}.")


def decide_compile(config: JobConfig, blueprint: nn.Module, model_args: Any, ranks: int, kind: DeviceKind) -> None:
    """Decide `auto` by each rank's FLOPs. An exact run uses the total, since its bits must not follow the ranks."""
    training = config.training
    flops = training.cost_after(training.steps, partial(flops_per_token, blueprint, model_args, runs_model=False))
    per_rank = flops if training.exact else flops / ranks
    config.compile.enable = should_compile(config.compile.enable, per_rank, torch.device(kind.name))


def should_compile(setting: bool | str, flops_per_rank: float, device: torch.device) -> bool:
    if not setting or (setting == "auto" and flops_per_rank < kind_of(device).flops_that_pay):
        return False
    if missing := missing_for_compile(kind_of(device)):
        notice(f"Training without torch.compile, which needs {missing}.")
        return False
    # torch's default is under /tmp, which does not outlive a reboot or a container. Importing it fills the variable in.
    # Several hosts keep it: a home folder is on a network there, where ranks that compile at once break each other.
    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    is_default = folder is None or os.path.basename(folder).startswith("torchinductor_")
    if is_default and not world.has_several_hosts():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_root() / "compiled")
    return True
