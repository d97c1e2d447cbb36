"""A flavor, with `[model.args]` and the tokenizer's vocabulary applied."""

import copy
import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from torchtitan_like.config import JobConfig
from torchtitan_like.config.keys import type_name
from torchtitan_like.config.section import alternatives, as_meant
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.train_spec import TrainSpec


def find_flavor(spec: TrainSpec, config: JobConfig) -> str:
    flavor = config.model.flavor or next(iter(spec.model_args), "")
    for known in sorted(spec.model_args, key=lambda known: known != flavor):
        if known.lower() == flavor.lower():
            return known
    raise ConfigError(
        f"model.flavor = {flavor!r} is not a flavor of {config.model.name} ({', '.join(spec.model_args)})"
        + did_you_mean(flavor, spec.model_args)
    )


def resolve_model_args(spec: TrainSpec, config: JobConfig, tokenizer: Any) -> Any:
    """The args that the model is built from. The flavor's name is written back to the config."""
    config.model.flavor = find_flavor(spec, config)
    args = override(spec.model_args[config.model.flavor], config.model.args, "model.args")
    if "vocab_size" in fields_of(args):
        size = fields_of(args)["vocab_size"]
        if tokenizer is None and not size:
            raise ConfigError("the spec has no tokenizer to take the vocabulary from; set model.args.vocab_size")
        if not size:
            args = override(args, {"vocab_size": tokenizer.vocab_size}, "model.args")
        elif tokenizer is not None and 0 < size < tokenizer.vocab_size:
            raise ConfigError(
                f"model.tokenizer has {tokenizer.vocab_size} tokens, more than the model's vocab_size of {size}; "
                f"use another tokenizer, or set model.args.vocab_size = {tokenizer.vocab_size}"
            )
    try:
        if hasattr(args, "update_from_config"):
            args.update_from_config(config)
        if hasattr(args, "complete"):
            args.complete()
    except ValueError as error:
        raise ConfigError(
            f"model.args.{error}" if str(error).split(" ")[0] in fields_of(args) else str(error)
        ) from None
    return args


def with_vocabulary(config: JobConfig, model_args: Any) -> JobConfig:
    """The config with the model's vocabulary spelled out, so that a loader can check token ids against it."""
    size = {key: value for key, value in fields_of(model_args).items() if key == "vocab_size"}
    return config.model_copy(update={"model": config.model.model_copy(update={"args": config.model.args | size})})


def fields_of(args: Any) -> dict[str, Any]:
    if isinstance(args, Mapping):
        return dict(args)
    if dataclasses.is_dataclass(args):
        return {field.name: getattr(args, field.name) for field in dataclasses.fields(args) if field.init}
    return {name: value for name, value in getattr(args, "__dict__", {}).items() if not name.startswith("_")}


def override(args: Any, values: Mapping[str, Any], prefix: str) -> Any:
    """A copy of a dataclass, a mapping or a plain object, with some fields changed and checked against their types."""
    current = fields_of(args)
    try:
        hints = typing.get_type_hints(type(args))
    except NameError:  # Annotations that name what only a type checker imports.
        hints = {}
    changes = {}
    for name, value in values.items():
        if name not in current:
            hint = did_you_mean(name, current) or f"; it has {', '.join(current)}"
            raise ConfigError(f"{prefix}.{name} is not a field of this model{hint}")
        kind = hints.get(name, Any if current[name] is None else type(current[name]))
        changes[name] = _checked(value, current[name], kind, f"{prefix}.{name}")
    args = copy.deepcopy(args)
    if isinstance(args, Mapping):
        return {**args, **changes}
    if dataclasses.is_dataclass(args) and not isinstance(args, type):
        try:
            return dataclasses.replace(args, **changes)
        except ValueError as error:
            raise ConfigError(f"{prefix}: {error}") from None
    vars(args).update(changes)
    return args


def _checked(value: Any, current: Any, kind: Any, key: str) -> Any:
    kinds = alternatives(kind)
    if type(None) in kinds and (value is None or str(value).lower() == "none"):
        return None
    nested = next((k for k in kinds if dataclasses.is_dataclass(k)), None)
    if nested and isinstance(value, Mapping):
        return override(current if current is not None else nested(), value, key)  # type: ignore[operator]
    refusal = ConfigError(f"{key} = {value!r}: expected {type_name(kind)}")
    if isinstance(value, bool) and bool not in kinds and kind is not Any:
        raise refusal
    if kind is torch.dtype and isinstance(getattr(torch, str(value), None), torch.dtype):
        return getattr(torch, value)
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))
        return adapter.validate_python(as_meant(value, kind))
    except (ValidationError, PydanticUserError):
        raise refusal from None
