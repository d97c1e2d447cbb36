"""Which settings each parameter gets. They follow from its name and role, so every layout agrees on them."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import compress
from typing import Any

import torch
from torch import nn

from torchtitan_like.config.optim import BUILT_IN, Optimizer, ParameterGroup
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.model.names import named_parameters
from torchtitan_like.runtime.dims import ParallelDims

_DEFAULT_MOMENTUM = {"Muon": 0.95}
_READ_BY = {
    "beta1": {"AdamW", "Adam"},
    "beta2": {"AdamW", "Adam"},
    "eps": {"AdamW", "Adam"},
    "momentum": {"Muon", "SGD"},
    "newton_schulz_steps": {"Muon"},
}


def parameter_groups(parts: Sequence[nn.Module], config: Optimizer, dims: ParallelDims) -> list[dict[str, Any]]:
    """torch's parameter groups. The first has the config's own settings, even where no parameter takes them."""
    parameters = {name: parameter for name, parameter in named_parameters(parts).items() if parameter.requires_grad}
    roles = {name: role for part in parts for name, role in ModelInfo(part).roles.items()}
    base = config.model_dump(exclude={"groups", "whole_tensors", "qk_clip"})
    groups = [{**_resolve(base), "params": [], "param_names": []}]
    for name, parameter in parameters.items():
        settings = dict(base)
        if roles[name] == "gain":
            settings["weight_decay"] = 0.0
        if config.name == "Muon" and roles[name] not in ("matrix", "expert"):
            settings["name"] = "AdamW"
        for entry in config.groups:
            if fnmatchcase(name, entry.pattern):
                inherited = settings["args"] if entry.name in (None, settings["name"]) else {}
                settings |= entry.model_dump(exclude={"pattern"}, exclude_none=True)
                settings["args"] = inherited | (entry.args or {})
        if settings["name"] == "Muon" and parameter.ndim < 2:
            raise ConfigError(f"optimizer.groups gives {name} to Muon, which needs matrices; narrow the pattern")
        settings = _resolve(settings)
        group = next((group for group in groups if settings.items() <= group.items()), None)
        if group is None:
            groups.append(group := {**settings, "params": [], "param_names": []})
        group["params"].append(parameter)
        group["param_names"].append(name)
    _check_entries({name: group["name"] for group in groups for name in group["param_names"]}, config, dims)
    in_use = {config.name, *(entry.name for entry in config.groups), *["AdamW"] * (config.name == "Muon")}
    _check_unread("optimizer.", config, in_use)
    if config.whole_tensors and not config.outside_names:
        raise ConfigError(f"optimizer.whole_tensors is for a package.Class, and {config.name} is built in; remove it")
    for group in groups:
        _check_args(group, config)
    return groups


def _resolve(settings: dict[str, Any]) -> dict[str, Any]:
    resolved = dict(settings)
    resolved["lr"] *= resolved.pop("lr_scale", 1.0)
    if resolved["momentum"] is None:
        resolved["momentum"] = _DEFAULT_MOMENTUM.get(resolved["name"], 0.0)
    return resolved


def _check_entries(algorithms: dict[str, str], config: Optimizer, dims: ParallelDims) -> None:
    """Each entry must match a parameter of some pipeline stage. `algorithms` has those of this one, by name."""
    kinds = (*BUILT_IN, *sorted(config.outside_names))
    for entry in config.groups:
        own = {algorithm for name, algorithm in algorithms.items() if fnmatchcase(name, entry.pattern)}
        found = [int(kind in own) for kind in kinds]
        if dims.pp > 1:
            found = dims.all_reduce(torch.tensor(found, device=dims.device), "pp").tolist()
        if not any(found):
            raise ConfigError(
                f"optimizer.groups: the pattern {entry.pattern!r} matches no trained parameter; "
                f"it must match a whole name, such as {', '.join(list(algorithms)[:3])}, with * for any text"
            )
        _check_unread(f"optimizer.groups: for {entry.pattern!r}, ", entry, set(compress(kinds, found)))


def _check_unread(where: str, settings: Optimizer | ParameterGroup, in_use: set[Any]) -> None:
    names = " and ".join(sorted(filter(None, in_use)))
    for key in settings.model_dump(exclude_unset=True, exclude_none=True):
        if key not in _READ_BY or _READ_BY[key] & in_use:
            continue
        problem = f"{where}{key} has no effect with {names}; it is for {' and '.join(sorted(_READ_BY[key]))}"
        if in_use - {None, *BUILT_IN}:  # Even our default is not the class's.
            raise ConfigError(
                f"{problem}. Remove it: a class takes its own settings from `args`, such as betas = [0.9, 0.99]"
            )
        if key in settings.model_dump(exclude_defaults=True):
            notice(f"{problem}.")


def _check_args(group: dict[str, Any], config: Optimizer) -> None:
    name = group["name"]
    if name in BUILT_IN:
        if group["args"]:
            raise ConfigError(f"optimizer.args is for a package.Class, and {name} has keys of its own; remove it")
        return
    from torchtitan_like.optim.outside.classes import named_arguments

    takes_decay = "weight_decay" in named_arguments(name)
    for key in group["args"].keys() & {"params", "lr", *(["weight_decay"] if takes_decay else [])}:
        raise ConfigError(f"optimizer.args.{key} is the trainer's to give; set optimizer.lr and optimizer.weight_decay")
    if group["params"] and group["weight_decay"] and not takes_decay:
        if "weight_decay" in config.model_fields_set or _has_own_decay(group, config):
            where = "optimizer.weight_decay = 0" if name == config.name else "weight_decay = 0 in its group"
            raise ConfigError(f"{name} has no argument weight_decay; set {where}")
        notice(f"{name} has no argument weight_decay, so its parameters get none.")
    if group["params"] and config.state_dtype != "float32":
        raise ConfigError(f"optimizer.state_dtype cannot change the state of {name}; leave it at float32")


def _has_own_decay(group: dict[str, Any], config: Optimizer) -> bool:
    patterns = [entry.pattern for entry in config.groups if entry.weight_decay]
    return any(fnmatchcase(name, pattern) for name in group["param_names"] for pattern in patterns)
